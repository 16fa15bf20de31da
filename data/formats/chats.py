"""Records of any usual chat format as documents, so that they are curated like other text.

Each field is taken out of the record as it is read. What stays is counted as unused.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ..document import Document
from .chat_fields import NotAChat, as_flag, folded, has_text, take
from .chat_text import Message, as_document, messages_of
from .tool_use import read_tools, untag
from .turns import (
    ROLES,
    read_chosen,
    read_content,
    read_history,
    read_side,
    read_turns,
    take_reasoning,
)

__all__ = ["KEYS", "ROLES", "NotAChat", "chat_document", "messages_of"]

TURNS = ("messages", "conversations", "conversation")
PROMPTS, REPLIES = ("prompt", "instruction"), ("completion", "response", "output")
INPUTS, TOOLS, LABELS = ("input", "context"), ("tools", "functions"), ("label", "kto_tag")
MASKS = ("loss_mask", "mask", "completion_mask", "assistant_masks")
KEYS: tuple[str, ...] = (*TURNS, *PROMPTS, *REPLIES, *INPUTS, *TOOLS, *LABELS, *MASKS)
KEYS += ("system", "history", "chosen", "rejected", "reasoning", "input_ids", "labels", "text")
LABELLED_BAD = "labelled as a bad reply"
_SIGNS_OF_A_CHAT = frozenset((*TURNS, *PROMPTS, *REPLIES, "chosen"))
Fields = dict[str, Any]


def _token_ids(fields: Fields) -> Document:
    ids, mask = fields.pop("input_ids"), take(fields, *MASKS)
    if mask is None and isinstance(fields.get("labels"), list):
        mask = [label != -100 for label in fields["labels"]]
    if not isinstance(ids, list) or not all(type(i) is int and 0 <= i < 2**32 for i in ids):
        raise NotAChat("input_ids must be a list of token ids")
    if not isinstance(mask, list) or len(mask) != len(ids) or any(m not in (0, 1) for m in mask):
        raise NotAChat("input_ids needs a loss_mask of 0s and 1s, or labels, of the same length")
    return Document(f"{' '.join(map(str, ids))}\n{''.join('01'[bool(m)] for m in mask)}", "ids")


def _take_named(fields: Fields, names: tuple[str, ...]) -> tuple[str, Any]:
    for name in names:
        if name in fields:
            return name, fields.pop(name)
    return names[0], None


def _request(fields: Fields, left: set[str]) -> tuple[str, list[Message]]:
    """The prompt's key, and its turns."""
    key, prompt = _take_named(fields, PROMPTS)
    if extra := take(fields, *INPUTS):
        asked = read_content(prompt or "", "the prompt", key, left)
        prompt = "\n\n".join(filter(None, (asked, read_content(extra, "the input", "input", left))))
    if prompt is None and "chosen" in fields:  # which may be a whole conversation
        return key, []
    return key, read_side(prompt, "user", "the prompt or instruction", key, left)


def _with_chosen(
    messages: list[Message], chosen: list[Message], key: str, left: set[str]
) -> list[Message]:
    """`chosen` follows the prompt, or repeats it, or replaces the reply that the turns end in."""
    spoken = [message for message in messages if message["role"] != "system"]
    system = [message for message in messages if message["role"] == "system"]
    if chosen[0]["role"] not in ("system", "user"):
        if not spoken:
            raise NotAChat("chosen has no prompt; name it, as in --columns=prompt=question")
        if spoken[-1]["role"] == "assistant" and messages.pop() not in chosen:
            left.add(key)
        return messages + chosen
    if spoken and spoken[-1]["role"] == "assistant" and spoken[0] not in chosen:
        return messages + chosen
    whole = chosen if chosen[0]["role"] == "system" else system + chosen
    if any(message not in whole for message in messages):
        left.add(key)
    return whole


def _exchanges(fields: Fields, left: set[str], needs_reply: bool) -> tuple[str, list[Message]]:
    """The key that most of the conversation is under, and its turns."""
    key, turns = _take_named(fields, TURNS)
    if turns is None:
        key, messages = _request(fields, left)
    else:
        messages = read_turns(turns, key, left)
    if "chosen" in fields:
        return key, _with_chosen(messages, read_chosen(fields.pop("chosen"), left), key, left)
    unanswered = messages and messages[-1]["role"] == "user"
    if (turns is None and needs_reply) or (unanswered and any(map(fields.get, REPLIES))):
        name, reply = _take_named(fields, REPLIES)
        messages += read_side(reply, "assistant", "the completion, response or output", name, left)
    return key, messages


def _add_surroundings(messages: list[Message], fields: Fields, left: set[str]) -> None:
    """The history, system prompt and reasoning that a record has beside its turns."""
    if "history" in fields:
        start = int(bool(messages) and messages[0]["role"] == "system")
        with suppress(NotAChat):  # the word has other meanings, and then the field is unused
            messages[start:start] = read_history(fields["history"], left)
            del fields["history"]
    if fields.get("system") and not any(message["role"] == "system" for message in messages):
        content = read_content(fields.pop("system"), "system", "system", left)
        messages.insert(0, {"role": "system", "content": content})
    last = messages[-1] if messages else {}
    has_room = last.get("role") == "assistant" and "reasoning_content" not in last
    if has_room and (reasoning := take_reasoning(fields)):
        last["reasoning_content"] = reasoning


def read_conversation(fields: Fields, left: set[str], needs_reply: bool = True) -> Document:
    key, messages = _exchanges(fields, left, needs_reply)
    tools = []
    if fields:
        _add_surroundings(messages, fields, left)
        for name in filter(fields.__contains__, TOOLS):
            with suppress(NotAChat):  # such as a list of names, which is then unused
                tools += read_tools(fields[name], name, left)
                del fields[name]
        # Many sets repeat the first turn under `prompt`, and so nothing of it is lost.
        for name in fields.keys() & ("prompt", "system"):
            if any(fields[name] == message["content"] for message in messages):
                del fields[name]
    return as_document(*untag(messages, tools, key, left))


def read_chat(fields: Fields, left: set[str]) -> Document:
    if "input_ids" in fields:
        return _token_ids(fields)
    if not _SIGNS_OF_A_CHAT.isdisjoint(fields):
        return read_conversation(fields, left)
    if isinstance(fields.get("text"), str):
        return Document(fields.pop("text"), "formatted")
    names = ", ".join(repr(name[:40]) for name in list(fields)[:30])
    raise NotAChat(
        f"no chat format has the keys {names}. Map them, as in "
        "--columns=prompt=question,completion=answer"
    )


def _rename(fields: Fields, columns: Mapping[str, str], left: set[str]) -> None:
    mapped = {ours: fields[theirs] for ours, theirs in columns.items() if theirs in fields}
    for theirs in columns.values():
        fields.pop(theirs, None)
    left.update(ours for ours in mapped if has_text(fields.get(ours)))
    fields |= mapped


def chat_document(
    record: Any,
    columns: Mapping[str, str],
    unused: Counter[str],
    read: Callable[[Fields, set[str]], Document] = read_chat,
) -> Document:
    """Recognises the format by its keys. `columns` gives the record's names for ours.

    `unused` gains the dotted path of each field with text that is left out.
    """
    if not isinstance(record, dict):
        record = {"messages" if isinstance(record, list) else "text": record}
    fields, left = folded(record), set[str]()
    if columns:
        _rename(fields, columns, left)
    try:
        document = read(fields, left)
    except RecursionError:
        raise NotAChat("the record is nested too deeply") from None
    for name, value in fields.items():
        flag = as_flag(value) if name in LABELS else None
        if flag is False:
            document = document._replace(drop_reason=LABELLED_BAD)
        elif flag is None and has_text(value):
            left.add(columns.get(name, name))
    for path in left:
        unused[path] += 1
    return document
