"""One token for each frequent word. Case, spacing and rare words are lost."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import repeat
from pathlib import Path
from typing import Any, Self

from .base import Tokenizer, reserved_by, well_formed
from .errors import TokenizerError
from .reserved import check_room
from .storage import SETTINGS, replace_file

WORD_ROLES = {"unk": "<unk>", "bos": "<s>", "eos": "</s>", "pad": "<pad>"}
_SPECIAL = re.compile(f"({'|'.join(WORD_ROLES.values())})")
_PUNCTUATION = [mark for mark in string.punctuation if mark not in "<>"]
_NOT_ASCII = re.compile(r"[^\x00-\x7f\w\s]")
_SEPARATOR = re.compile(r"^<\|endoftext\|>$", re.MULTILINE)
# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words.
_UNSPACED = (
    "[\u0e01-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3041-\u30ff\u3400-\u9fff"
    "\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
)
_UNSPACED_LETTER = re.compile(f"({_UNSPACED})")
_SPACE_BETWEEN_UNSPACED = re.compile(f" (?<={_UNSPACED} )(?={_UNSPACED})")


def _space_punctuation(text: str) -> str:
    marks = _PUNCTUATION
    if not text.isascii():
        found = set(_NOT_ASCII.findall(text))
        marks = marks + [mark for mark in found if unicodedata.category(mark).startswith("P")]
    for mark in marks:
        if mark in text:
            text = text.replace(mark, f" {mark} ")
    return text


def _read_blocks(path: str | Path) -> Iterator[str]:
    """The file's text, a megabyte at a time, never cut inside a word."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            rest = ""
            while block := file.read(2**20):
                block = rest + block
                cut = max(block.rfind("\n"), block.rfind(" ")) + 1
                yield block[:cut]
                rest = block[cut:]
            yield rest
    except UnicodeDecodeError:
        raise TokenizerError(f"{path} is not UTF-8 text; save it as UTF-8") from None


class WordTokenizer(Tokenizer):
    """Starts empty: fill it with `create_vocab` or `load_tokenizer`."""

    kind = "word"
    stored = ("lower",)
    lossless = False
    split_unspaced = False  # each character of a script without spaces is a word

    def __init__(self, lower: bool = True, **settings: Any) -> None:
        """`settings` are those of `tokenizer(text)`, such as `max_sequence_length=5`."""
        self.lower = lower
        for name, value in settings.items():
            if name not in SETTINGS:
                raise TypeError(f"unknown setting {name}; there are {', '.join(SETTINGS)}")
            setattr(self, name, value)
        super().__init__([], WORD_ROLES.values(), WORD_ROLES)

    word2idx = property(lambda self: self.ids, lambda self, ids: setattr(self, "ids", ids))
    idx2word = property(lambda self: self.tokens, lambda self, new: setattr(self, "tokens", new))

    def word_tokenize(self, text: str) -> list[str]:
        if self.lower:
            text = text.lower()
        if self.split_unspaced:
            text = " ".join(_UNSPACED_LETTER.split(text))
        parts = _SPECIAL.split(text) if "<" in text else [text]
        parts[::2] = map(_space_punctuation, parts[::2])
        return " ".join(parts).split()

    def preprocess(self, text: str) -> str:
        """
        >>> WordTokenizer().preprocess("  Well, a <unk> DOG ran!?")
        'well , a <unk> dog ran ! ?'
        """
        return " ".join(self.word_tokenize(text))

    def _commonest(self, texts: Iterable[str], more_often_than: int) -> list[str]:
        counts: Counter[str] = Counter()
        for text in texts:
            counts.update(self.word_tokenize(well_formed(text)))
        for token in self.special_tokens:
            del counts[token]
        frequent = [word for word, count in counts.items() if count > more_often_than]
        return sorted(frequent, key=lambda word: (-counts[word], word))

    def create_vocab(
        self, path: str | Path, freq_threshold: int = 30, add_special_tokens: bool = True
    ) -> None:
        """Keep the words seen more than `freq_threshold` times, by count, then spelling."""
        blocks = (_SEPARATOR.sub("", block) for block in _read_blocks(path))
        words = self._commonest(blocks, freq_threshold)
        self.tokens = (self.special_tokens if add_special_tokens else []) + words
        self._rebuild()

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int, like: Self | None = None) -> Self:
        tokenizer = cls(lower=like.lower if like else True)
        tokenizer.special_tokens = reserved_by(like, tokenizer.special_tokens)
        check_room(vocab_size, len(tokenizer.special_tokens) + 1)
        texts = list(texts)
        # Otherwise whole clauses would be words, and nearly all of them unknown.
        tokenizer.split_unspaced = any(
            not t.isascii() and _UNSPACED_LETTER.search(t) for t in texts
        )
        # Words seen once stay unknown, which teaches the model how often UNK turns up.
        tokenizer.tokens = (tokenizer.special_tokens + tokenizer._commonest(texts, 1))[:vocab_size]
        tokenizer._rebuild()
        return tokenizer

    def save_tokenizer(self, path: str | Path) -> None:
        """One token a line; the line number, from 0, is its id."""
        replace_file(Path(path), "".join(f"{self.tokens[i]}\n" for i in range(len(self))))

    def load_tokenizer(self, path: str | Path) -> None:
        tokens = [line.strip() for line in "".join(_read_blocks(path)).rstrip().splitlines()]
        seen: set[str] = set()
        for line, token in enumerate(tokens, 1):
            if len(token.split()) != 1 or token in seen:
                raise TokenizerError(f"{path}, line {line}: expected one new token, not {token!r}")
            seen.add(token)
        self.tokens = tokens
        self._rebuild()

    def _encode(self, text: str) -> list[int]:
        words, unk = self.word_tokenize(text), self.unk_token_id
        ids: list[Any] = list(map(self.ids.get, words, repeat(unk)))
        if not set(self.special_tokens).isdisjoint(words):  # text never yields a control id
            special = self.special_ids
            ids = [unk if index in special else index for index in ids]
        if unk is None and None in ids:
            word = words[ids.index(None)]
            raise TokenizerError(f"{word!r} is not in the vocabulary, which has no <unk>")
        return ids

    def _decode(self, ids: list[int]) -> str:
        text = " ".join([self.tokens[index] for index in ids])
        return _SPACE_BETWEEN_UNSPACED.sub("", text) if self.split_unspaced else text

    def __getstate__(self) -> dict[str, Any]:
        # Stored only when set, so that a tokenizer saved without it keeps its digest.
        return super().__getstate__() | ({"split_unspaced": True} if self.split_unspaced else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.split_unspaced = state.get("split_unspaced", False)
        super().__setstate__(state)

    def _spellings(self, word: str) -> list[str]:
        return self.word_tokenize(word) or [word]
