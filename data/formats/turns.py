"""A record's turns as messages. `left` gains the dotted path of each field that is left out."""

import re
from typing import Any

from .chat_fields import NotAChat, as_flag, as_text, folded, has_text, left_over, take
from .chat_text import Message, to_json
from .records import parse_json
from .tool_use import read_calls, without_absent

_SPEAKERS = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_SPEAKERS |= dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant")
_RESULTS = ("tool", "function", "observation", "ipython", "function_response", "tool_response")
ROLES = _SPEAKERS | dict.fromkeys(_RESULTS, "tool")
ROLES |= dict.fromkeys(("function_call", "tool_call"), "call")
REASONING = ("reasoning_content", "reasoning", "thinking")
# Each flag, and the value by which it says that a reply is scored.
_SCORED = dict.fromkeys(("weight", "loss", "loss_mask", "train", "training", "label"), True)
_SCORED["masked"] = False


def read_content(value: Any, name: str, path: str, left: set[str]) -> str:
    if not isinstance(value, list):
        return as_text(value, name)
    texts = []
    for part in value:
        if isinstance(part, dict):
            fields = folded(part)
            fields.pop("type", None)
            part = take(fields, "text", "value")
            left |= left_over(fields, path)
        texts.append(as_text(part, f"a part of {name}"))
    return "".join(texts)


def _is_scored(fields: dict[str, Any], path: str, left: set[str]) -> bool:
    scored = True
    for name in _SCORED.keys() & fields.keys():
        flag = as_flag(value := fields.pop(name))
        if flag is None and value != "":  # a token is scored or not: 0.5 cannot be honoured
            left.add(f"{path}.{name}")
        scored &= flag in (None, _SCORED[name])
    return scored


def _reply(fields: dict[str, Any], name: str, path: str, left: set[str]) -> Message:
    message: Message = {"role": "assistant"}
    for key in ("tool_calls", "function_call", "function_calls"):
        if calls := read_calls(take(fields, key), f"{path}.{key}", left):
            message["tool_calls"] = message.get("tool_calls", []) + calls
    content = take(fields, "content", "value")
    if content is None:
        content = "" if "tool_calls" in message else take(fields, "refusal")
    message["content"] = read_content(content, name, f"{path}.content", left)
    if reasoning := take_reasoning(fields):
        message["reasoning_content"] = reasoning
    return message


def take_reasoning(fields: dict[str, Any]) -> str:
    for key in REASONING:
        if isinstance(fields.get(key), str) and has_text(fields[key]):
            return fields.pop(key)
    return ""


def _call(fields: dict[str, Any], path: str, left: set[str]) -> Message:
    """ShareGPT gives calls a turn of their own, in which a thought may come first."""
    value = take(fields, "content", "value")
    message = {"role": "assistant", "content": ""}
    if isinstance(value, str) and (thought := re.match(r"(?s)\s*<think>(.*?)</think>", value)):
        value = value[thought.end() :]
        fields["reasoning_content"] = thought[1].strip("\n")
    if reasoning := take_reasoning(fields):
        message["reasoning_content"] = reasoning
    return message | {"tool_calls": read_calls(value, f"{path}.function_call", left)}


def _result(fields: dict[str, Any], name: str, path: str, left: set[str]) -> Message:
    value = without_absent(take(fields, "content", "value"))
    in_parts = isinstance(value, list) and all(
        isinstance(part, dict) and part.get("type") == "text" for part in value
    )
    if value is None or isinstance(value, str) or (value and in_parts):
        content = read_content(value, name, f"{path}.content", left)
    else:
        content = to_json(value)
    known = {key: str(fields.pop(key)) for key in ("name", "tool_call_id") if key in fields}
    return {"role": "tool", "content": content} | known


def _add_turn(
    messages: list[Message], fields: dict[str, Any], number: int, path: str, left: set[str]
) -> None:
    given = read_content(take(fields, "role", "from"), f"the role of turn {number}", path, left)
    role = ROLES.get(given.strip().casefold().replace("-", "_"))
    name = f"the content of turn {number}"
    if role is None:
        raise NotAChat(f"unknown role {given[:40]!r}; there are system, user, assistant and tool")
    if role == "assistant":
        message = _reply(fields, name, path, left)
    elif role == "call":
        message = _call(fields, path, left)
    elif role == "tool":
        message = _result(fields, name, path, left)
    else:
        content = read_content(take(fields, "content", "value"), name, f"{path}.content", left)
        message = {"role": role, "content": content}
    if not _is_scored(fields, path, left) and message["role"] == "assistant":
        message["weight"] = 0
    left |= left_over(fields, path)
    if role == "call" and messages and _continues(messages[-1], message):
        messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
    else:
        messages.append(message)


def _continues(last: Message, call: Message) -> bool:
    """A model that has ended its turn is not asked again, so a call joins the reply before it."""
    same_weight = last.get("weight") == call.get("weight")
    return last["role"] == "assistant" and same_weight and "reasoning_content" not in call


def read_turns(value: Any, path: str, left: set[str]) -> list[Message]:
    if isinstance(value, str):  # a list in a spreadsheet's cell
        value = parse_json(value)
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise NotAChat(f"{path} must be a list of turns, each with a role and a content")
    messages: list[Message] = []
    for number, turn in enumerate(value, 1):
        role, content = turn.get("role"), turn.get("content")
        if role is None:
            role, content = turn.get("from"), turn.get("value")
        if len(turn) == 2 and type(content) is type(role) is str and role in _SPEAKERS:
            messages.append({"role": _SPEAKERS[role], "content": content})  # the usual case, fast
        else:
            _add_turn(messages, folded(turn), number, path, left)
    return messages


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and not folded(value).keys().isdisjoint(("role", "from"))


def read_side(value: Any, role: str, name: str, path: str, left: set[str]) -> list[Message]:
    """Text, one turn or a list of turns."""
    if isinstance(value, dict):
        value = [value if _is_turn(value) else value | {"role": role}]
    if isinstance(value, list) and value and _is_turn(value[0]):
        return read_turns(value, path, left)
    return [{"role": role, "content": read_content(value, name, path, left)}]


def read_history(value: Any, left: set[str]) -> list[Message]:
    """Pairs of a request and its reply, or turns."""
    if isinstance(value, str):
        value = parse_json(value.strip() or "[]")
    if isinstance(value, list) and all(isinstance(p, list) and len(p) == 2 for p in value):
        sides = (side for pair in value for side in zip(("user", "assistant"), pair, strict=True))
        value = [{"role": role, "content": text} for role, text in sides]
    return read_turns(value, "history", left)


def read_chosen(value: Any, left: set[str]) -> list[Message]:
    if isinstance(value, str) and re.match(r"\s*Human: (?s:.*)\n\nAssistant:", value):
        _, *pieces = re.split(r"(?:\A\s*|\n\n)(Human|Assistant): ?", value)
        turns = zip(pieces[::2], pieces[1::2], strict=True)
        value = [{"role": role, "content": text} for role, text in turns]
    elif isinstance(value, str) and re.match(r'\[?\s*\{\s*"(role|from|content|value)"', value):
        cell = parse_json(value)  # turns in a spreadsheet's cell
        if _is_turn(cell[0] if isinstance(cell, list) else cell):
            value = cell
    return read_side(value, "assistant", "chosen", "chosen", left)
