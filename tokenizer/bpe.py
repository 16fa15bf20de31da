"""Byte-level BPE: learned with `tokenizers`, encoded with tiktoken."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np

from .base import Tokenizer, reserved_by, well_formed
from .reserved import ROLES, check_room, check_size

# Qwen2's split pattern, unchanged: llama.cpp knows only fixed patterns.
PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

# A token's name spells its bytes in GPT-2's printable alphabet, where a space is "Ġ".
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_SHIFTED = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {byte: byte for byte in _PRINTABLE} | {256 + n: byte for n, byte in enumerate(_SHIFTED)}
_LETTER_OF = {byte: letter for letter, byte in _BYTE_OF.items()}

# tiktoken's regex engine overflows its stack on about a million blanks in a row.
_MAX_BLANKS = 100_000
_LONG_BLANK = re.compile(rf"(?<!\s)\s{{{_MAX_BLANKS},}}")
# Learning merges is quadratic in the length of a word, and nothing is learned from a huge one.
_HUGE_WORD = re.compile(r"(?<!\s)\s{256,}|(?<!\S)\S{256,}")


def name_of(piece: bytes) -> str:
    return piece.decode("latin-1").translate(_LETTER_OF)


def bytes_of(name: str) -> bytes:
    return name.translate(_BYTE_OF).encode("latin-1")


def _cut_runs(text: str, runs: re.Pattern[str], length: int) -> Iterator[str]:
    """Cut `text` every `length` characters inside each of its `runs`."""
    start = 0
    for run in runs.finditer(text):
        for end in range(run.start() + length, run.end(), length):
            yield text[start:end]
            start = end
    yield text[start:]


def _learnable(texts: Iterable[str]) -> Iterator[str]:
    return chain.from_iterable(_cut_runs(well_formed(text), _HUGE_WORD, 256) for text in texts)


def _learn(texts: Iterable[str], size: int, splitter: Any, alphabet: list[str]) -> list[str]:
    """The alphabet, then what each merge makes, in the order learned."""
    import tokenizers

    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = splitter
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=alphabet, min_frequency=2, show_progress=False
    )
    learner.train_from_iterator(texts, trainer)
    vocab = learner.get_vocab()
    return sorted(vocab, key=vocab.__getitem__)


class BPETokenizer(Tokenizer):
    """Ids rise in the order of the merges, so the token list alone defines the encoding."""

    kind = "bpe"
    stored = ("pattern", "words")

    def __init__(
        self,
        tokens: Iterable[str],
        special_tokens: Iterable[str],
        roles: dict[str, str] = ROLES,
        pattern: str = PATTERN,
    ) -> None:
        self.pattern = pattern
        self.words: list[str] = []  # added tokens, which are matched before any merge
        super().__init__(tokens, special_tokens, roles)

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int, like: Self | None = None) -> Self:
        from tokenizers import Regex
        from tokenizers import pre_tokenizers as pre

        special, pattern = reserved_by(like), like.pattern if like else PATTERN
        check_room(vocab_size, 256 + len(special))
        to_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        splitter = pre.Sequence([pre.Split(Regex(pattern), "isolated"), to_bytes])
        alphabet = pre.ByteLevel.alphabet()
        learned = _learn(_learnable(texts), vocab_size - len(special), splitter, alphabet)
        tokens = special + [token for token in learned if token not in special]
        return cls(tokens, special, like.roles if like else ROLES, pattern)

    @classmethod
    def gpt2(cls, tokenizer_json: str) -> Self:
        """GPT-2's ids. It has one special token, and saw no BOS in training."""
        vocab = json.loads(tokenizer_json)["model"]["vocab"]
        end, pad = ROLES["eos"], ROLES["pad"]
        tokens = [*sorted(vocab, key=vocab.__getitem__), pad]
        roles = {"bos": end, "eos": end, "unk": end, "pad": pad}
        tokenizer = cls(tokens, [end, pad], roles, GPT2_PATTERN)
        tokenizer.set_templates(document=f"A {end}", prompt="A", pair=f"A B {end}")
        return tokenizer

    def learn_merges(self, texts: Iterable[str], count: int) -> None:
        """Carry on training where it stopped, for up to `count` more tokens."""
        import regex
        from tokenizers.pre_tokenizers import WhitespaceSplit

        check_size(len(self) + count)
        split, first = regex.compile(self.pattern).findall, 0x10000

        def respelled(text: str) -> str:
            # With each present token as one letter, the trainer starts from today's encoding.
            words = map(self._encoding.encode_ordinary, split(text))
            return " ".join("".join(chr(first + index) for index in word) for word in words)

        alphabet = [chr(first + index) for index in range(len(self))]
        corpus = map(respelled, _learnable(texts))
        learned = _learn(corpus, len(self) + count, WhitespaceSplit(), alphabet)[len(self) :]
        names = ("".join(self.tokens[ord(letter) - first] for letter in word) for word in learned)
        self.tokens += [name for name in dict.fromkeys(names) if name not in self.ids]
        self._rebuild()

    def merges(self) -> list[tuple[str, str]]:
        """Each merged token's two halves, in order: where encoding its own bytes ends up."""
        unmerged, found = {*self.special_tokens, *self.words}, []
        ranks = {name: index for name, index in self.ids.items() if name not in unmerged}
        for name in ranks:
            parts = list(name)
            while len(parts) > 2:
                pairs = [ranks.get(a + b, math.inf) for a, b in pairwise(parts)]
                if min(pairs) == math.inf:
                    break  # no merge leads to it: it is only ever matched as a whole word
                at = pairs.index(min(pairs))
                parts[at : at + 2] = [parts[at] + parts[at + 1]]
            if len(parts) == 2:
                found.append((parts[0], parts[1]))
        return found

    def as_tokenizer_json(self) -> dict[str, Any]:
        """The merges and the split, as `tokenizers` describes them. Nothing in it is special."""
        plain = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        split = {"type": "Split", "pattern": {"Regex": self.pattern}, "behavior": "Isolated"}
        steps = [split | {"invert": False}, plain | {"use_regex": False}]
        ours, gpt2 = {"type": "Sequence", "pretokenizers": steps}, plain | {"use_regex": True}
        model = {"type": "BPE", "vocab": self.ids, "merges": self.merges(), "ignore_merges": True}
        return {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": gpt2 if self.pattern == GPT2_PATTERN else ours,
            "model": model,
            "decoder": gpt2,
        }

    @staticmethod
    def has_long_blank(text: str) -> bool:
        # Such a run covers one of these windows, so the rest of the text need not be looked at.
        half = _MAX_BLANKS // 2
        return any(text[at : at + half].isspace() for at in range(0, len(text) - half + 1, half))

    def _rebuild(self) -> None:
        super()._rebuild()
        self.__dict__.pop("_encoding", None)
        special = set(self.special_tokens)
        self._bytes = [name.encode() if name in special else bytes_of(name) for name in self.tokens]
        self._word_ids = {bytes_of(name).decode(): self.ids[name] for name in self.words}
        longest_first = sorted(self._word_ids, key=len, reverse=True)
        self._find_words = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    @cached_property
    def _encoding(self) -> Any:
        import tiktoken

        unmerged = self.special_ids | set(self._word_ids.values())
        ranks = {piece: index for index, piece in enumerate(self._bytes) if index not in unmerged}
        # Never allowed, so never produced. With none at all, it looks for one at every byte.
        unused = {"\0<|unused|>": len(self)}
        return tiktoken.Encoding(
            "slmkit", pat_str=self.pattern, mergeable_ranks=ranks, special_tokens=unused
        )

    def _encode(self, text: str) -> list[int]:
        if not self.words and (len(text) < _MAX_BLANKS or not self.has_long_blank(text)):
            return self._encoding.encode_ordinary(text)
        return self._encode_array(text).tolist()

    def _encode_array(self, text: str) -> np.ndarray:
        rows = []
        for position, part in enumerate(self._find_words.split(text) if self.words else [text]):
            if position % 2:
                rows.append(np.array([self._word_ids[part]]))
                continue
            long = self.has_long_blank(part)
            pieces = _cut_runs(part, _LONG_BLANK, _MAX_BLANKS) if long else [part]
            rows += [self._encoding.encode_to_numpy(p, disallowed_special=()) for p in pieces]
        return (rows[0] if len(rows) == 1 else np.concatenate(rows)).astype(self.id_type)

    def _decode(self, ids: list[int]) -> str:
        return b"".join([self._bytes[index] for index in ids]).decode(errors="replace")

    def _put(self, index: int, token: str, special: bool) -> None:
        if not special:
            token = name_of(token.encode())
            if token in self.ids:
                return
            self.words.append(token)
        super()._put(index, token, special)

    def _droppable(self) -> list[int]:
        # Last merge first, so that every merge that stays keeps both of its parts.
        return [index for index in super()._droppable() if len(self._bytes[index]) > 1]

    def _keep(self, ids: list[int]) -> None:
        super()._keep(ids)
        kept = set(self.tokens)
        self.words = [word for word in self.words if word in kept]
