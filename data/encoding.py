"""Documents to ids; for chats, also to the mask of the ids that are scored."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, Literal, Protocol

import numpy as np

from .document import Document, Records
from .errors import DataError
from .formats.chat_text import Message, Tool, fields_of, messages_of, pair_of, to_json, tools_of
from .loading.batch import Example

LossOn = Literal["all", "assistant", "last"]
Replies = list[tuple[int, int]]  # where each one starts and ends
Encoded = tuple[list[int], Replies]
TOO_LONG = "longer than the context"
CUT = "cut at a turn to fit the context"
NO_TURN = "plain texts with no chat turn"


class Tokenizer(Protocol):
    @property
    def digest(self) -> str: ...
    @property
    def id_type(self) -> str: ...
    def __len__(self) -> int: ...
    def encode_array(self, text: str) -> np.ndarray: ...
    def document_frame(self) -> tuple[list[int], list[int]]: ...


class Template(Protocol):
    tokenizer: Any

    @property
    def Unwritable(self) -> type[Exception]: ...
    def examples(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[Encoded]: ...
    def encode_prompt(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]: ...
    def parse(self, text: str) -> Encoded: ...
    def has_turn(self, text: str) -> bool: ...
    def text_bytes(self, ids: np.ndarray) -> int: ...


def encode_documents(documents: list[Document], tokenizer: Tokenizer) -> list[Example]:
    """BOS only where a document really starts, and EOS only where it ends."""
    before, after = (np.array(ids, tokenizer.id_type) for ids in tokenizer.document_frame())
    examples = []
    for text, _, starts, ends, *_ in documents:
        parts = (
            before[: len(before) * starts],
            tokenizer.encode_array(text),
            after[: len(after) * ends],
        )
        examples.append(Example(np.concatenate(parts), len(text.encode())))
    return examples


@dataclass(frozen=True)
class ChatEncoder:
    template: Template
    context: int
    loss_on: LossOn | None = None  # None: every reply, but all of a text that came formatted
    records: Records = "chats"
    reply_room: int = 0  # the tokens that a prompt must leave of the context

    def encode(
        self, documents: list[Document], counts: Counter[str], notes: list[str] | None = None
    ) -> list[Example]:
        """`counts` gains what was dropped or cut. A size is that of the scored text.

        A pair gives two examples, the chosen one first. For a prompt, `notes` gains a line of JSON.
        """
        examples = []
        for document in documents:
            try:
                if self.records == "pairs":
                    found = self._pair(document.text, counts)
                elif self.records == "prompts":
                    found = self._prompt(document.text, counts, [] if notes is None else notes)
                else:
                    found = self._scored(document, counts)
            except self.template.Unwritable as error:
                counts[str(error)] += 1
                continue
            for ids, spans in found:
                array, mask = np.array(ids, self._id_type), np.zeros(len(ids), bool)
                for start, end in spans:
                    mask[start or 1 : end] = True
                examples.append(Example(array, self.template.text_bytes(array[mask]), mask))
        return examples

    @cached_property
    def _id_type(self) -> str:
        return self.template.tokenizer.id_type

    def _scored(self, document: Document, counts: Counter[str]) -> list[Encoded]:
        loss_on = self.loss_on or ("all" if document.kind == "formatted" else "assistant")
        if document.kind == "chat":
            parts = self._conversation(document.text)
        elif document.kind == "formatted":
            parts = [(*self.template.parse(document.text), [])]
            if not self.template.has_turn(document.text):
                counts[NO_TURN] += 1
        else:
            parts = [(*self._given(document.text), [])]
        parts = [part for part in parts if len(part[0]) > 1 and (part[1] or loss_on == "all")]
        if not parts:
            counts["no reply"] += 1
            return []
        found, is_cut = [], False
        for ids, replies, unscored in parts[-1:] if loss_on == "last" else parts:
            if len(ids) > self.context + 1:
                replies, is_cut = [r for r in replies if r[1] <= self.context + 1], True
                if not replies:
                    continue
                ids = ids[: replies[-1][1]]
            if loss_on == "all":
                edges = [0, *(edge for span in unscored if span[1] <= len(ids) for edge in span)]
                replies = list(zip(edges[::2], [*edges[1::2], len(ids)], strict=True))
            found.append((ids, replies[-1:] if loss_on == "last" else replies))
        if is_cut:
            counts[CUT if found else TOO_LONG] += 1
        return found

    def _conversation(self, text: str) -> list[tuple[list[int], Replies, Replies]]:
        """For each example: the ids up to its last scored reply, those replies, and the others."""
        messages = messages_of(text)
        examples = self.template.examples(messages, tools_of(text))
        if "\0context\n" not in text:
            return [(ids, replies, []) for ids, replies in examples]
        weights = (m.get("weight", 1) for m in messages if m["role"] == "assistant")
        parts = []
        for ids, replies in examples:
            scored = list(compress(replies, weights))
            unscored = [reply for reply in replies if reply not in scored]
            parts.append((ids[: scored[-1][1] if scored else 0], scored, unscored))
        return parts

    def _pair(self, text: str, counts: Counter[str]) -> list[Encoded]:
        """Only what follows the prompt is scored. A pair is never cut: the end may decide it."""
        prompt, *sides = pair_of(text)
        found = []
        for side in sides:
            ids, replies = self.template.examples(prompt + side, tools_of(text))[-1]
            own = sum(message["role"] == "assistant" for message in side)
            if own > len(replies):
                counts["the chat template rewrites some of the compared replies"] += 1
                return []
            found.append((ids, replies[-own:]))
        if found[0] == found[1]:
            counts["chosen and rejected are the same once curated and encoded"] += 1
        elif max(len(ids) for ids, _ in found) > self.context + 1:
            counts[TOO_LONG] += 1
        else:
            return found
        return []

    def _prompt(self, text: str, counts: Counter[str], notes: list[str]) -> list[Encoded]:
        """With its last reply, if it has one that fits: validation scores that."""
        messages, tools = messages_of(text), tools_of(text)
        answered = messages[-1]["role"] == "assistant"
        asked = messages[:-1] if answered else messages
        prompt = self.template.encode_prompt(asked, tools)
        if len(prompt) + self.reply_room > self.context:
            counts[f"no room for a reply of {self.reply_room:,} tokens"] += 1
            return []
        request = [message["content"] for message in asked if message["role"] == "user"][-1]
        notes.append(to_json({"prompt": request, "record": fields_of(text)}))
        if answered:
            ids, replies = self.template.examples(messages, tools)[-1]
            if len(ids) <= self.context + 1:
                return [(ids, replies[-1:])]
        return [(prompt, [])]

    def _given(self, text: str) -> Encoded:
        numbers, _, mask = text.partition("\n")
        ids, size = list(map(int, numbers.split())), len(self.template.tokenizer)
        if max(ids, default=0) >= size:
            raise DataError(f"input_ids holds {max(ids)}, but the tokenizer has {size:,} ids")
        edges = np.flatnonzero(np.diff(np.frombuffer(f"00{mask[1:]}0".encode(), np.uint8))).tolist()
        return ids, list(zip(edges[::2], edges[1::2], strict=True))
