"""Finding what a chat template leaves out, by rendering a stand-in with a tag in every field.

That depends only on a conversation's outline, so one answer serves many conversations.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

# For each turn: its role; whether it has content, reasoning, a thought in tags; how many calls.
Outline = tuple[tuple[str, bool, bool, bool, int], ...]
REASONING = "reasoning"
_NAMES = {"system": "a system turn", "tool": "tool results", "assistant": "a reply's text"}


def outline_of(messages: Sequence[Mapping[str, Any]]) -> Outline:
    return tuple(
        (
            m["role"],
            bool(m["content"]),
            bool(m.get("reasoning_content")),
            m["role"] == "assistant" and "</think>" in m["content"],
            len(m.get("tool_calls", ())),
        )
        for m in messages
    )


def left_out(render: Callable[..., str], outline: Outline, has_tools: bool) -> list[str]:
    tags: dict[str, str] = {}

    def tag(what: str) -> str:
        name = f"zq{len(tags):06}z"  # some templates want an id of nine letters and digits
        tags[name] = what
        return name

    def call() -> dict[str, Any]:
        function = {"name": tag("tool calls"), "arguments": {"a": tag("tool calls")}}
        return {"type": "function", "id": "abcdef123", "function": function}

    messages = []
    for role, has_content, has_reasoning, has_thought, calls in outline:
        content = tag(_NAMES.get(role, f"a {role} turn")) if has_content else ""
        thought = f"<think>\n{tag(REASONING)}\n</think>\n\n" if has_thought else ""
        message: dict[str, Any] = {"role": role, "content": thought + content}
        if has_reasoning:
            message["reasoning_content"] = message["thinking"] = tag(REASONING)
        if calls:
            message["tool_calls"] = [call() for _ in range(calls)]
        if role == "tool":
            message |= {"name": "f", "tool_call_id": "abcdef123"}
        messages.append(message)
    tools = []
    if has_tools:
        argument = {"type": "string", "description": "A."}
        parameters = {"type": "object", "properties": {"a": argument}, "required": ["a"]}
        function = {"name": tag("tools"), "description": "F.", "parameters": parameters}
        tools.append({"type": "function", "function": function})
    text = render(messages, tools=tools)
    # A reply's reasoning is trained on if it is written while that reply is the last.
    for end, (_, _, has_reasoning, has_thought, _) in enumerate(outline[:-1], 1):
        if has_reasoning or has_thought:
            earlier = render(messages[:end], tools=tools)
            text += "".join(name for name in tags if tags[name] == REASONING and name in earlier)
    return list(dict.fromkeys(what for name, what in tags.items() if name not in text))
