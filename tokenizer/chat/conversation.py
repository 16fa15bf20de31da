"""Conversations to ids, by a chat template: the same in training, sampling and export."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import filterfalse
from typing import Any

import numpy as np

from ..base import Tokenizer, well_formed
from ..bpe import BPETokenizer
from ..errors import TokenizerError
from . import omissions
from .templates import BOS, CHATML, PLAIN_CHATML, WITH_MARKER, Unwritable, freeze_date, from_file

# Each has a role and a content, and perhaps reasoning_content or tool_calls, as in transformers.
Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]
Replies = list[tuple[int, int]]  # where each one starts and ends
Encoded = tuple[list[int], Replies]  # a reply includes the marker that closes it
# Breaks up a message's own spelling of a marker. No well-formed text holds a lone surrogate.
_LITERAL = "\udfff"
_ROLES = ("user", "assistant", "system", "tool")
_PROBE = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "\ue000"}]
_CALL = {"type": "function", "id": "abcdef123", "function": {"name": "f", "arguments": {}}}
_CALL_PROBE: Messages = [_PROBE[0], {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
_BARRED = re.compile(r"<[|｜][\w▁]+[|｜]>")
_TAG = re.compile(r"<[|｜/]?[^\W\d][\w▁]*[|｜]?>|<</?[A-Z]+>>|\[/?[A-Z_]{3,}\]")
# These stay text, since servers hide special tokens from what a model writes.
_TEXT_TAGS = ("<think>", "</think>")


def set_chat_template(
    tokenizer: Tokenizer, template: str | None = None, response_marker: str | None = None
) -> None:
    """A Jinja template, a tokenizer_config.json's text, or a plain template around a marker.

    By default the present one, or ChatML. The template's markers become special tokens.
    """
    if template and response_marker:
        raise TokenizerError("give chat_template or response_marker, not both")
    present = tokenizer.chat_template
    if present and not (template or response_marker):
        outdated = present.removeprefix(BOS) == PLAIN_CHATML
        kept = present.replace(PLAIN_CHATML, CHATML) if outdated else freeze_date(present)
        tokenizer.chat_template = kept
        return
    if response_marker:
        markers = [response_marker.strip()]
        template = WITH_MARKER.replace("MARKER", repr(markers[0]))
        tokenizer.chat_template = template
    else:
        template = freeze_date(from_file(template or CHATML, tokenizer.roles))
        tokenizer.chat_template = template
        markers = _new_markers(Chat(tokenizer))
    tokenizer.add_special(markers)
    opening = tokenizer.document_frame()[0]
    if opening[:1] == [tokenizer.bos_token_id] != Chat(tokenizer).encode_prompt(_PROBE[:1])[:1]:
        tokenizer.chat_template = BOS + template
    Chat(tokenizer).check()


def _new_markers(chat: "Chat") -> list[str]:
    """Each `<|name|>`, even one that is put together from parts, and the tags around turns."""
    found = _BARRED.findall(chat.template) + _TAG.findall(chat.render(_PROBE))
    with suppress(TokenizerError):  # not every template takes every kind of turn
        found += _TAG.findall(chat.render([{"role": "system", "content": "S"}, *_PROBE]))
    with suppress(TokenizerError):
        result = {"role": "tool", "content": "R", "name": "f", "tool_call_id": _CALL["id"]}
        found += _BARRED.findall(chat.render([*_CALL_PROBE, result]))
    return [name for name in found if name not in chat.tokenizer.ids and name not in _TEXT_TAGS]


def _with_thought(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """For a template that has no place for reasoning."""
    rest = {k: v for k, v in message.items() if k not in ("reasoning_content", "thinking")}
    if reasoning := message.get("reasoning_content"):
        rest["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
    return rest


class Chat:
    Unwritable = Unwritable  # for `data`, which does not import this package

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.chat_template:
            raise TokenizerError(
                "this model has no chat template; fine-tune it with config/chat.py"
            )
        self.tokenizer, self.template = tokenizer, tokenizer.chat_template
        markers = "|".join(map(re.escape, sorted(tokenizer.special_tokens, key=len, reverse=True)))
        self._marker, self._before_marker = (
            re.compile(f"({markers})"),
            re.compile(f"(?={markers})(.)"),
        )
        # The template's own few words come again in every conversation.
        self._encode_short = lru_cache(256)(tokenizer._encode)
        self._left_out = lru_cache(4096)(partial(omissions.left_out, self.render))
        self._is_chatml = self.template.removeprefix(BOS) in (CHATML, PLAIN_CHATML)
        self._opening = tokenizer.roles.get("bos", "") if self.template.startswith(BOS) else ""
        self._special_ids = tokenizer.special_ids

    def __reduce__(self) -> tuple[Any, ...]:
        return Chat, (self.tokenizer,)

    @cached_property
    def _compiled(self) -> Any:
        from .jinja import compile_template

        return compile_template(self.template, **self.tokenizer.roles)

    def _is_plain(self, messages: Messages, tools: Tools) -> bool:
        """ChatML with nothing but roles and contents, which needs neither Jinja nor checks."""
        return self._is_chatml and not tools and sum(map(len, messages)) == 2 * len(messages)

    def _render_plain(
        self, messages: Messages, add_generation_prompt: bool = False, tools: Tools = ()
    ) -> str:
        """As Jinja would, many times faster."""
        turns = [f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages]
        return self._opening + "".join(turns) + "<|im_start|>assistant\n" * add_generation_prompt

    def render(
        self, messages: Messages, add_generation_prompt: bool = False, tools: Tools = ()
    ) -> str:
        if self._is_plain(messages, tools):
            return self._render_plain(messages, add_generation_prompt)
        try:
            text = self._compiled.render(
                messages=messages, add_generation_prompt=add_generation_prompt, tools=tools or None
            )
        except TokenizerError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise Unwritable(f"the chat template fails: {error}") from None
        if "\\udfff" in text:  # a template that prints an object spells our break out
            for marker in self.tokenizer.special_tokens:
                spelled = f"{marker[0]}\\udfff{marker[1:]}"
                text = text.replace(spelled, marker[0] + _LITERAL + marker[1:])
        return text

    @cached_property
    def _closing(self) -> tuple[str, str]:
        """The marker that ends a reply, and what the template writes after it."""
        _, found, after = self.render(_PROBE).partition(_PROBE[1]["content"])
        parts = self._marker.split(after, 1)
        if not found or len(parts) < 3:
            raise TokenizerError(
                "the chat template must write each reply and then a special token, such as "
                "{{ eos_token }} or <|end|>, or the model could never stop"
            )
        return parts[1], parts[2]

    @cached_property
    def end_ids(self) -> list[int]:
        """The ids at which a reply is over."""
        ends = [self.tokenizer.ids[self._closing[0]], self.tokenizer.eos_token_id]
        with suppress(TokenizerError):  # some templates end a call with a marker of its own
            last = self.encode(_CALL_PROBE)[0][-1]
            ends += [last] if last in self._special_ids else []
        return list(dict.fromkeys(ends))

    @cached_property
    def example_call(self) -> str:
        """What a model writes to call a tool named f. Empty if that takes special tokens."""
        ids, ((start, end),) = self.encode(_CALL_PROBE)
        if not self._special_ids.isdisjoint(ids[start : end - 1]):  # which are never sampled
            return ""
        return self.tokenizer.decode(ids[start : end - 1])

    @cached_property
    def _token_sizes(self) -> np.ndarray | None:
        """Where a token is the same bytes wherever it stands, sizes add up without decoding."""
        if not isinstance(self.tokenizer, BPETokenizer):
            return None
        sizes = np.array([len(self.tokenizer._bytes[i]) for i in range(len(self.tokenizer))])
        sizes[list(self._special_ids)] = 0
        return sizes

    def text_bytes(self, ids: np.ndarray) -> int:
        """The size in UTF-8 of what `ids` spell, without special tokens."""
        if self._token_sizes is not None:
            return int(self._token_sizes.take(ids).sum())
        ordinary = filterfalse(self._special_ids.__contains__, ids.tolist())
        return len(self.tokenizer._decode(list(ordinary)).encode())

    def _encode_marked(self, text: str) -> list[int]:
        ids: list[int] = []
        for number, part in enumerate(self._marker.split(text)):
            if number % 2:
                ids.append(self.tokenizer.ids[part])
            elif part:
                encode = self._encode_short if len(part) <= 10 else self.tokenizer._encode
                ids += encode(part.replace(_LITERAL, ""))
        return ids

    def _as_text(self, value: Any) -> Any:
        """A copy in which no string, however deep, spells a marker."""
        if isinstance(value, str):
            text = well_formed(value)
            spelled = self._marker.search(text)
            return self._before_marker.sub(rf"\1{_LITERAL}", text) if spelled else text
        if isinstance(value, Mapping):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        return [self._as_text(item) for item in value] if isinstance(value, list | tuple) else value

    def _message(self, given: Mapping[str, Any]) -> dict[str, Any]:
        role = given["role"] if given["role"] in _ROLES else self._as_text(given["role"])
        message = {"role": role, "content": self._as_text(given.get("content") or "")}
        if len(given) > 2 or "content" not in given:
            for key in ("reasoning_content", "tool_calls", "name", "tool_call_id"):
                if given.get(key):
                    message[key] = self._as_text(given[key])
            if "reasoning_content" in message:  # transformers offers it under both names
                message["thinking"] = message["reasoning_content"]
        return message

    def _writable(self, messages: Messages, tools: Tools) -> tuple[Messages, Tools]:
        """What to give the template, once it is known to write all of it."""
        messages = [self._message(message) for message in messages]
        if self._is_plain(messages, tools):
            return messages, tools
        missing = self._left_out(omissions.outline_of(messages), bool(tools))
        if omissions.REASONING in missing:
            messages = [_with_thought(message) for message in messages]
            missing = self._left_out(omissions.outline_of(messages), bool(tools))
        if missing:
            raise Unwritable(f"the chat template leaves out {' and '.join(missing)}")
        return messages, tools and self._as_text(tools)

    def _assemble(self, messages: Messages, tools: Tools) -> tuple[list[Encoded], str]:
        """The examples, each up to the end of its last reply; and the last one's text."""
        render = self._render_plain if self._is_plain(messages, tools) else self.render
        ids: list[int] = []
        replies: Replies = []
        examples, done = [(ids, replies)], ""
        for number, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            before = render(messages[:number], True, tools)
            through = render(messages[: number + 1], False, tools).removesuffix(self._closing[1])
            if not through.startswith(before):
                raise TokenizerError(
                    "the chat template rewrites earlier text as a reply is added, so a model "
                    "would be prompted in a way that it was not trained"
                )
            if not before.startswith(done):
                ids, replies, done = [], [], ""
                examples.append((ids, replies))
            # A reply is encoded apart from its prompt, just as the model will have to write it.
            ids += self._encode_marked(before[len(done) :])
            start = len(ids)
            ids += self._encode_marked(through[len(before) :])
            replies.append((start, len(ids)))
            done = through
        return examples, done

    def examples(self, messages: Messages, tools: Tools = ()) -> list[Encoded]:
        """What to train on, with every reply once. That is usually one example.

        Qwen3's template drops a reply's reasoning once it is not the last. Then a new one begins.
        """
        return self._assemble(*self._writable(messages, tools))[0]

    def encode(self, messages: Messages, tools: Tools = ()) -> Encoded:
        """The example that ends in the last reply."""
        return self.examples(messages, tools)[-1]

    def check(self) -> None:
        """Refuse a template that rewrites, or leaves out, part of the simplest conversation."""
        self._assemble(_PROBE, ())
        self._writable(_PROBE, ())

    def encode_prompt(self, messages: Messages, tools: Tools = ()) -> list[int]:
        """The ids after which the next reply begins."""
        messages, tools = self._writable(messages, tools)
        examples, done = self._assemble(messages, tools)
        text = self.render(messages, True, tools)
        if not text.startswith(done):
            return self._encode_marked(text)
        return examples[-1][0] + self._encode_marked(text[len(done) :])

    @cached_property
    def _reply_opening(self) -> str:
        return self.render(_PROBE[:1], True).removeprefix(self.render(_PROBE[:1]))

    @cached_property
    def _signs_of_a_turn(self) -> set[str]:
        markers = set(self._marker.findall(self.render(_PROBE)))
        own = markers - set(self.tokenizer.roles.values())  # any text may end in EOS
        return ({*own, self._reply_opening.strip()} - {""}) or markers

    def has_turn(self, text: str) -> bool:
        """Whether `text` is formatted by this template at all."""
        return any(sign in text for sign in self._signs_of_a_turn)

    @cached_property
    def _reply(self) -> re.Pattern[str]:
        opening, closing = re.escape(self._reply_opening), re.escape(self._closing[0])
        return re.compile(f"(?s)(?<={opening})(.*?{closing})")

    def parse(self, text: str) -> Encoded:
        """As `encode`, for text that is already formatted: here alone, markers are markers."""
        t, text = self.tokenizer, well_formed(text)
        if not text.rstrip().endswith(tuple(t.convert_ids_to_tokens(self.end_ids))):
            text += self._closing[0] if self.has_turn(text) else t.roles["eos"]
        if t.document_frame()[0][:1] == [t.bos_token_id] and not text.startswith(t.roles["bos"]):
            text = t.roles["bos"] + text
        ids: list[int] = []
        edges = []
        for part in self._reply.split(text.rstrip()):
            ids += self._encode_marked(part)
            edges.append(len(ids))
        return ids, list(zip(edges[::2], edges[1::2], strict=False))
