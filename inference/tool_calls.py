"""The tools that a model is offered, and the calls in its reply. No call is ever made here."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from slmkit.common.errors import UserError
from slmkit.data.formats.chat_fields import NotAChat
from slmkit.data.formats.chat_text import Message, Tool
from slmkit.data.formats.tool_use import read_calls, read_tools, with_calls
from slmkit.tokenizer import Chat

Tools = Sequence[Mapping[str, Any]]


def offered_tools(chat: Chat, tools: Tools) -> list[Tool]:
    """As training data is read, so that the model is shown what it was trained on."""
    try:
        offered = read_tools(list(tools) if isinstance(tools, tuple) else tools, "tools", set())
    except NotAChat as error:
        raise UserError(str(error)) from None
    if offered and "tool_calls" not in parse_reply(
        chat.example_call, [{"function": {"name": "f"}}]
    ):
        raise UserError(
            "this model's chat template writes tool calls neither between <tool_call> tags nor as "
            "plain JSON, so they cannot be read back"
        )
    return offered


def parse_reply(text: str, tools: Sequence[Tool]) -> Message:
    """The message, as `chat` takes it back. What is no well-formed call of a tool stays text.

    >>> tools = [{"function": {"name": "add"}}]
    >>> parse_reply('{"name": "add", "parameters": {"a": 1}}', tools)["tool_calls"]
    [{'type': 'function', 'function': {'name': 'add', 'arguments': {'a': 1}}}]
    """
    as_text: Message = {"role": "assistant", "content": text}
    message = with_calls(as_text, "", set())
    thought, end, rest = text.rpartition("</think>")
    if message is as_text and rest.lstrip().startswith("{"):  # as Llama 3 writes one
        with suppress(NotAChat):
            message = as_text | {
                "content": thought + end,
                "tool_calls": read_calls(rest, "", set()),
            }
    names = {tool["function"]["name"] for tool in tools}
    functions = [call["function"] for call in message.get("tool_calls", [])]
    well_formed = all(f["name"] in names and isinstance(f["arguments"], dict) for f in functions)
    return message if well_formed else as_text
