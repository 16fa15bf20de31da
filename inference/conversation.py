"""A conversation as the ids after which the next reply begins."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

from slmkit.common.errors import UserError
from slmkit.common.messages import say
from slmkit.data.formats.chat_fields import NotAChat
from slmkit.data.formats.turns import read_turns
from slmkit.tokenizer import Chat

Conversation = Sequence[Mapping[str, Any]]


def _read(conversation: Conversation) -> list[dict[str, Any]]:
    """As training data is read, so that the model is shown what it was trained on."""
    left_out: set[str] = set()
    try:
        messages = read_turns(list(conversation), "messages", left_out)
    except NotAChat as error:
        raise UserError(str(error)) from None
    if left_out:
        raise UserError(f"the model cannot be shown {', '.join(sorted(left_out))}")
    if not messages or messages[-1]["role"] not in ("user", "tool"):
        raise UserError("the last message must be the user's, or a tool's result")
    return messages


def encode_conversation(
    chat: Chat,
    conversation: Conversation,
    context: int,
    max_new_tokens: int,
    tools: Conversation = (),
) -> list[int]:
    """The oldest exchanges are left out if the reply needs their room. A system prompt stays."""
    messages = _read(conversation)
    room = context - min(max_new_tokens, context // 4)
    if len(ids := chat.encode_prompt(messages, tools)) <= room:
        return ids
    starts = [number for number, message in enumerate(messages) if message["role"] == "user"]
    if len(starts) < 2:
        return ids

    def from_turn(start: int) -> list[int]:
        system = [message for message in messages[:start] if message["role"] == "system"]
        return chat.encode_prompt(system + messages[start:], tools)

    say("(the context is full, so the start of the conversation is forgotten)")
    first = bisect_left(starts[:-1], True, key=lambda start: len(from_turn(start)) <= room)
    return from_turn(starts[first])
