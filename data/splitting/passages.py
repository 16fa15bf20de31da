"""Finding the passages that texts share, in time that grows with their length.

A gram is the hash of ten words in a row. One side of a comparison keeps the gram at every word,
and the other only every eighth or so: a shared passage is still sure to show in both.
"""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..document import Document
from .words import GAP_BYTES, MIX, Words, find_words, scramble

GRAM_WORDS, GRAM_BITS = 10, 40
STRIDE = 8
PASSAGE_WORDS = 33  # a shorter stretch may be a stock phrase, unless it is most of a document
MOST_SHARERS = 8  # a passage that more unlike documents have is boilerplate, and no leak
# Many chats share a system prompt or tools, and a record's fields are not trained on.
_UNCOMPARED_TURN = re.compile(rb"\0(?:system|tools|field)\n[^\0]*")
_REPLY = re.compile(r"\0assistant\n([^\0]*)")
_OPENS_REPLY, _REPLY_BYTES = b"\0assistant\n", re.compile(_REPLY.pattern.encode())
_CLOSING = re.compile(r"[^\w\s]*\n*")
Span = tuple[int, int]  # of characters


def trained_text(document: Document, encoded: bytes) -> bytes:
    """A chat's replies are put together, since a text that is told over many turns is still it."""
    if document.kind != "chat":
        return encoded
    encoded = _UNCOMPARED_TURN.sub(b"", encoded)
    if encoded.count(_OPENS_REPLY) < 2:
        return encoded
    parts = _REPLY_BYTES.split(encoded)
    return b"".join([*parts[::2], _OPENS_REPLY, *parts[1::2]])


def scored_text(document: Document) -> str:
    """What a held-out document's score is of."""
    return "".join(_REPLY.findall(document.text)) if document.kind == "chat" else document.text


class Grams(NamedTuple):
    """Those of several texts, end to end. A text of under ten words has one, for all of it."""

    values: np.ndarray
    text: np.ndarray  # the number of the text that each is of
    word: np.ndarray  # and its first word's number in that text


def grams_of(words: Words, five_grams: np.ndarray, stride: int) -> Grams:
    lengths = np.diff(words.offsets)
    counts = np.where(lengths, np.maximum(lengths - GRAM_WORDS, 0) // stride + 1, 0)
    text = np.repeat(np.arange(len(lengths)), counts)
    word = stride * (np.arange(len(text)) - (np.cumsum(counts) - counts)[text])
    first = words.offsets[text] + word
    second_half = five_grams.take(first + 5, mode="clip") if len(first) else five_grams[:0]
    both = five_grams[first] * MIX + second_half * (lengths[text] > 5)
    return Grams(scramble(both) >> np.uint64(64 - GRAM_BITS), text, word)


def every_gram(texts: list[str]) -> tuple[Grams, Words]:
    words = find_words([text.encode() for text in texts])
    return grams_of(words, words.five_grams(), 1), words


class GramSet:
    """Grams to look for, each with the number of words that a match through it must have."""

    def __init__(self, values: np.ndarray, needed: np.ndarray | None = None, stride: int = 1):
        if needed is None:
            needed = np.full(len(values), PASSAGE_WORDS, np.uint8)
        both = np.sort(values << np.uint64(8) | needed)
        both = both[np.diff(both >> np.uint64(8), prepend=np.uint64(2**63)) != 0]  # least needed
        self.values, self.needed = both >> np.uint64(8), both.astype(np.uint8)
        self.stride = stride  # between the grams that were kept

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def _sieve(self) -> np.ndarray:
        """Rules out most values at a glance, which a search through a large array would not."""
        sieve = np.zeros(2 ** min(27, len(self).bit_length() + 4), bool)
        sieve[self.values & np.uint64(len(sieve) - 1)] = True
        return sieve

    def find(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of `values` are in the set, and their places in it."""
        maybe = np.flatnonzero(self._sieve[values & np.uint64(len(self._sieve) - 1)])
        places = np.searchsorted(self.values, values[maybe]).clip(max=len(self) - 1)
        there = self.values[places] == values[maybe]
        return maybe[there], places[there]

    def __or__(self, other: "GramSet") -> "GramSet":
        values = np.concatenate([self.values, other.values])
        return GramSet(values, np.concatenate([self.needed, other.needed]), self.stride)

    def without(self, values: np.ndarray) -> "GramSet":
        kept = np.ones(len(self), bool)
        kept[self.find(np.sort(values))[1]] = False
        return GramSet(self.values[kept], self.needed[kept], self.stride)


def held_out_grams(documents: list[Document]) -> GramSet:
    """All of them. A short text counts as found once most of it is, but a short reply does not."""
    grams, words = every_gram([scored_text(document) for document in documents])
    lengths = np.diff(words.offsets)
    is_text = np.array([document.kind != "chat" for document in documents], bool)
    needed = np.where(is_text, np.minimum(PASSAGE_WORDS, lengths * 4 // 5), PASSAGE_WORDS)
    needed = needed.astype(np.uint8)[grams.text]
    # A stretch of a book begins and ends anywhere, so a chapter may have only a little of it.
    starts, ends = np.array([(d.starts, d.ends) for d in documents], bool).reshape(-1, 2).T
    at_a_cut = ~starts[grams.text] & (grams.word < PASSAGE_WORDS)
    at_a_cut |= ~ends[grams.text] & (grams.word >= lengths[grams.text] - PASSAGE_WORDS)
    needed[at_a_cut] = needed[at_a_cut].clip(max=GRAM_WORDS)
    return GramSet(grams.values, needed)


class Overlap(NamedTuple):
    spans: list[Span]
    share: float  # of the text's characters

    @classmethod
    def of(cls, text: str, spans: list[Span]) -> "Overlap":
        spans = joined_spans(spans)
        return cls(spans, sum(end - start for start, end in spans) / len(text))


class Hits(NamedTuple):
    """The grams of some texts that are in a set, in order."""

    text: np.ndarray  # the number of each one's text
    word: np.ndarray  # its first word's number in that text
    length: np.ndarray  # that text's, in words
    place: np.ndarray  # its place in the set

    def where(self, kept: np.ndarray) -> "Hits":
        return Hits(*(array[kept] for array in self))


def find_hits(texts: list[str], known: GramSet) -> Hits:
    grams, words = every_gram(texts)
    found, places = known.find(grams.values)
    text = grams.text[found]
    return Hits(text, grams.word[found], np.diff(words.offsets)[text], places)


def shared_passages(hits: Hits, known: GramSet) -> np.ndarray:
    """(passages, 3): the number of each one's text, of its first word, and of the word after it."""
    stride, short = known.stride, known.stride + 3 * PASSAGE_WORDS // 2  # words, of a short text
    # Stock phrases hit here and there, and a passage at every stride.
    keys = hits.text << 32 | hits.word
    follows = keys[np.searchsorted(keys, keys - stride)] == keys - stride
    in_step = follows.copy()
    in_step[np.searchsorted(keys, keys[follows] - stride)] = True
    telling = in_step | (hits.length <= short) | (known.needed[hits.place] <= GRAM_WORDS)
    hits, keys = hits.where(telling), keys[telling]
    if not len(keys):
        return np.zeros((0, 3), np.int64)

    # A changed word spoils the ten grams around it, and still does not end a passage.
    opens = np.flatnonzero(np.diff(keys, prepend=-(2**40)) > stride + GRAM_WORDS + 2)
    text, start, length, _ = hits.where(opens)
    end = np.minimum(hits.word[np.append(opens[1:], len(keys)) - 1] + GRAM_WORDS, length)
    long_enough = end - start >= np.minimum.reduceat(known.needed[hits.place], opens)
    # Between two kept grams, the passage may go on unseen.
    start, end = np.maximum(start - (stride - 1), 0), np.minimum(end + (stride - 1), length)
    number = np.cumsum(np.diff(text, prepend=-1) > 0) - 1
    most_of_it = (length <= short) & (np.bincount(number, end - start)[number] > 2 / 3 * length)
    return np.stack([text, start, end], axis=1)[long_enough | most_of_it]


def located(passages: np.ndarray, texts: Mapping[int, str] | list[str]) -> dict[int, Overlap]:
    """`shared_passages` in characters, by the numbers of their texts."""
    numbers, own = np.unique(passages[:, 0], return_inverse=True)
    encoded = [texts[number].encode() for number in numbers.tolist()]
    words, sizes = find_words(encoded), np.array(list(map(len, encoded)), np.int64)
    before = (np.cumsum(sizes + GAP_BYTES) - sizes - GAP_BYTES)[own]
    first, last = (words.offsets[own] + passages[:, column] for column in (1, 2))
    starts = np.where(passages[:, 1] == 0, 0, words.starts[first] - before)
    ends = np.where(last == words.offsets[own + 1], sizes[own], words.ends[last - 1] - before)
    in_bytes = np.split(np.stack([starts, ends], axis=1), np.flatnonzero(np.diff(own)) + 1)
    return {
        number: Overlap.of(texts[number], _in_characters(texts[number], spans))
        for number, spans in zip(numbers.tolist(), in_bytes, strict=False)
    }


def overlaps(texts: list[str], known: GramSet) -> dict[int, Overlap]:
    """By their numbers, the texts that share passages with those that `known` was made from."""
    return located(shared_passages(find_hits(texts, known), known), texts) if len(known) else {}


def _in_characters(text: str, in_bytes: np.ndarray) -> list[Span]:
    if not text.isascii():
        begins_one = np.frombuffer(text.encode(), np.uint8) & 0xC0 != 0x80
        in_bytes = np.searchsorted(np.flatnonzero(begins_one), in_bytes)
    # With the punctuation and the line ends that close it.
    return [(start, _CLOSING.match(text, end).end()) for start, end in in_bytes.tolist()]  # type: ignore[union-attr]


def joined_spans(spans: list[Span]) -> list[Span]:
    """
    >>> joined_spans([(5, 9), (0, 2), (1, 5), (11, 12)])
    [(0, 9), (11, 12)]
    """
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            start, end = joined[-1][0], max(end, joined.pop()[1])
        joined.append((start, end))
    return joined
