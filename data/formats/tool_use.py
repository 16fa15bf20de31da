"""Tools and calls, from the OpenAI, ShareGPT and Hermes layouts to the one that templates take.

`left` gains the dotted path of each field with text that is left out.
"""

import re
from typing import Any

from .chat_fields import NotAChat, as_text, folded, left_over, take
from .chat_text import Message, Tool
from .records import parse_json

_TOOLS = re.compile(r"(?s)\n?<tools>(\s*[\[{].*?)</tools>")
_RESULT = re.compile(r"(?s)\s*<tool_response>\n?(.*?)\n?</tool_response>\s*")
_CALL = re.compile(r"(?s)\s*<tool_call>(.*?)</tool_call>\s*")


def without_absent(value: Any) -> Any:
    """Parquet gives each object every key that any row has, with None where it was absent."""
    if isinstance(value, dict):
        return {key: without_absent(item) for key, item in value.items() if item is not None}
    return [without_absent(item) for item in value] if isinstance(value, list) else value


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    """One object or a list of them, each of which may be JSON in a string."""
    if isinstance(value, str):
        value = parse_json(value) if value.strip() else None
    else:
        value = without_absent(value)
    items = value if isinstance(value, list) else [] if value is None else [value]
    items = [parse_json(item) if isinstance(item, str) else item for item in items]
    if not all(isinstance(item, dict) for item in items):
        raise NotAChat(f"{name} must be JSON objects, each with a name")
    return [folded(item) for item in items]


def _function(outer: dict[str, Any]) -> dict[str, Any]:
    """Its fields, whether or not they are wrapped in `function`."""
    outer.pop("type", None)
    inner = outer.pop("function") if isinstance(outer.get("function"), dict) else {}
    return outer | folded(inner)


def _parsed(value: Any) -> Any:
    """The object that a string spells, if it spells one."""
    parsed = parse_json(value.strip() or "{}") if isinstance(value, str) else value
    return parsed if isinstance(parsed, dict) else value


def read_tools(value: Any, path: str, left: set[str]) -> list[Tool]:
    """Only what llama.cpp passes on to a template is kept."""
    tools = []
    for fields in map(_function, _objects(value, path)):
        function = {"name": as_text(take(fields, "name"), "the name of a tool")}
        if (description := take(fields, "description")) is not None:
            function["description"] = as_text(description, "the description of a tool")
        if (parameters := take(fields, "parameters", "input_schema")) is not None:
            function["parameters"] = _parsed(parameters)
        left |= left_over(fields, path)
        tools.append({"type": "function", "function": function})
    return tools


def read_calls(value: Any, path: str, left: set[str]) -> list[dict[str, Any]]:
    calls = []
    for fields in map(_function, _objects(value, path)):
        name = as_text(take(fields, "name"), "the name of a tool call")
        arguments = _parsed(take(fields, "arguments", "parameters", "args") or {})
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        if call_id := take(fields, "id"):
            call["id"] = as_text(call_id, "the id of a tool call")
        left |= left_over(fields, path)
        calls.append(call)
    return calls


def _tagged(pattern: re.Pattern[str], text: str) -> list[str]:
    """What is in each pair of tags, if the text has nothing else."""
    pieces = pattern.split(text)
    return [] if any(pieces[::2]) else pieces[1::2]


def with_calls(message: Message, path: str, left: set[str]) -> Message:
    """Calls that are malformed, or in the middle of a reply, stay as they were written."""
    before, tag, rest = message["content"].partition("<tool_call>")
    try:
        calls = read_calls(_tagged(_CALL, tag + rest), path, left)
    except NotAChat:
        return message
    if not calls or "tool_calls" in message:
        return message
    return message | {"content": before.removesuffix("\n"), "tool_calls": calls}


def _tools_in(system: Message, tools: list[Tool], left: set[str]) -> list[Tool]:
    """Takes them out of a system prompt that lists them, or the template would repeat them."""
    if not (listing := _TOOLS.search(system["content"])):
        return tools
    if not tools:
        text = listing[1].strip()
        try:
            tools = read_tools(text if text[0] == "[" else text.splitlines(), "tools", left)
        except NotAChat:
            return []
    if tools and all(tool["function"]["name"] in listing[1] for tool in tools):
        system["content"] = system["content"].replace(listing[0], "", 1)
    return tools


def untag(
    messages: list[Message], tools: list[Tool], path: str, left: set[str]
) -> tuple[list[Message], list[Tool]]:
    """Hermes writes tools, calls and results into the text, between tags."""
    if messages and messages[0]["role"] == "system":
        tools = _tools_in(messages[0], tools, left)
    if not tools and "tool" not in [message["role"] for message in messages]:
        return messages, tools
    untagged = []
    for message in messages:
        if message["role"] == "assistant":
            untagged.append(with_calls(message, path, left))
        elif message["role"] != "system" and (results := _tagged(_RESULT, message["content"])):
            untagged += [message | {"role": "tool", "content": result} for result in results]
        else:
            untagged.append(message)
    return untagged, tools
