"""A conversation as one text, so that it is curated like any other, and back.

Each turn is a NUL, a header, a newline, a body and a newline. No body holds a NUL, so no text can
forge a turn. The header is a role, `tools`, or `context` for a reply that is not scored. A reply
with reasoning or calls takes a turn for each part, after a `parts` turn that lists them.

A preference pair is its chosen conversation, a `rejected` turn with the number of messages that the
two share, and then the rest of the rejected one. A prompt is followed by a `field` turn for each
field of its record.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..document import Document

Message = dict[str, Any]  # as transformers takes it, with a weight of 0 if it is not scored
Tool = dict[str, Any]
REJECTED = "\0rejected\n"
_STRING_OR_REDACTED = re.compile(r'("(?:[^"\\]|\\.)*+")|([\w.+-]*+<[A-Z]+>[\w.+<>-]*+)')


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)  # parquet has dates and decimals


def _from_json(text: str) -> Any:
    """What is no JSON stays text, so redaction can never make a document unreadable.

    >>> _from_json('{"password": <KEY>, "to": "<EMAIL>"}')
    {'password': '<KEY>', 'to': '<EMAIL>'}
    """
    for attempt in range(2):
        try:
            return json.loads(_quote_placeholders(text) if attempt else text)
        except (ValueError, RecursionError):
            continue
    return text


def _quote_placeholders(text: str) -> str:
    return _STRING_OR_REDACTED.sub(lambda match: match[1] or f'"{match[2]}"', text)


def _named(name: str, call_id: str, body: str) -> str:
    return "\n".join((name.replace("\n", " "), call_id.replace("\n", " "), body))


def _unnamed(text: str) -> list[str]:
    return [*text.split("\n", 2), "", ""][:3]


def _turns(message: Message) -> list[tuple[str, str]]:
    role, content = message["role"], message["content"]
    if role == "tool":
        return [(role, _named(message.get("name", ""), message.get("tool_call_id", ""), content))]
    header = "context" if message.get("weight") == 0 else role
    calls = message.get("tool_calls", [])
    parts = []
    if "reasoning_content" in message:
        parts.append(("reasoning_content", message["reasoning_content"]))
    if content.strip() or not calls:  # curation drops a chat with a blank reply
        parts.append(("content", content))
    for call in calls:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        parts.append(("call", _named(name, call.get("id", ""), to_json(arguments))))
    listing = " ".join(kind for kind, _ in parts)
    opening = [] if listing == "content" else [("parts", listing)]
    return opening + [(header, body) for _, body in parts]


def as_document(messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Document:
    turns = [("tools", to_json(tool)) for tool in tools]
    for message in messages:
        if len(message) == 2 and message["role"] != "tool":
            turns.append((message["role"], message["content"]))
        else:
            turns += _turns(message)
    texts = [f"\0{header}\n{body.replace(chr(0), chr(0xFFFD))}\n" for header, body in turns]
    return Document("".join(texts), "chat")


def _reply(kinds: list[str], turns: Iterator[tuple[str, str, str]]) -> Message:
    message: Message = {"role": "assistant", "content": ""}
    for kind, (header, _, body) in zip(kinds, turns, strict=False):
        if header == "context":
            message["weight"] = 0
        if kind != "call":
            message[kind] = body
            continue
        name, call_id, arguments = _unnamed(body)
        call = {"type": "function", "function": {"name": name, "arguments": _from_json(arguments)}}
        message.setdefault("tool_calls", []).append(call | ({"id": call_id} if call_id else {}))
    return message


def _result(body: str) -> Message:
    name, call_id, content = _unnamed(body)
    known = {key: value for key, value in (("name", name), ("tool_call_id", call_id)) if value}
    return {"role": "tool", "content": content} | known


def messages_of(text: str) -> list[Message]:
    """
    >>> messages_of(as_document([{"role": "user", "content": " Hi\\n"}]).text)
    [{'role': 'user', 'content': ' Hi\\n'}]
    """
    turns = iter(
        [turn[:-1].partition("\n") for turn in text.partition(REJECTED)[0].split("\0")[1:]]
    )
    messages: list[Message] = []
    for header, _, body in turns:
        if header in ("user", "assistant", "system"):
            messages.append({"role": header, "content": body})
        elif header == "context":
            messages.append({"role": "assistant", "content": body, "weight": 0})
        elif header == "parts":
            messages.append(_reply(body.split(), turns))
        elif header == "tool":
            messages.append(_result(body))
    return messages


def tools_of(text: str) -> list[Tool]:
    if not text.startswith("\0tools\n"):
        return []
    return [_from_json(body) for body in re.findall(r"\0tools\n([^\0]*)\n", text)]


def as_pair(chosen: Document, shared: int, rejected_rest: Sequence[Message]) -> Document:
    return chosen._replace(
        text=f"{chosen.text}{REJECTED}{shared}\n{as_document(rejected_rest).text}"
    )


def pair_of(text: str) -> tuple[list[Message], list[Message], list[Message]]:
    """The prompt, and what follows it in the chosen and in the rejected conversation."""
    count, _, rest = text.partition(REJECTED)[2].partition("\n")
    chosen = messages_of(text)
    return chosen[: int(count)], chosen[int(count) :], messages_of(rest)


def prompt_of_pair(text: str) -> str:
    return as_document(pair_of(text)[0]).text


def with_fields(prompt: Document, record: Mapping[str, Any]) -> Document:
    turns = []
    for name, value in record.items():
        kind, body = ("text", value) if isinstance(value, str) else ("json", to_json(value))
        turns.append(f"\0field\n{_named(str(name), kind, body).replace(chr(0), chr(0xFFFD))}\n")
    return prompt._replace(text=prompt.text + "".join(turns))


def fields_of(text: str) -> dict[str, Any]:
    """
    >>> fields_of(with_fields(Document(""), {"answer": "7", "words": ["a"]}).text)
    {'answer': '7', 'words': ['a']}
    """
    fields = map(_unnamed, re.findall(r"\0field\n([^\0]*)\n", text))
    return {name: body if kind == "text" else _from_json(body) for name, kind, body in fields}
