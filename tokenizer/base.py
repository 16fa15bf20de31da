"""The interface that every kind of tokenizer shares. A kind supplies only `_encode` and `_decode`,
how it trains, and how its vocabulary is edited."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import groupby
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, overload

import numpy as np

from .errors import TokenizerError
from .postprocessor import Postprocessor, Template
from .reserved import RESERVED
from .storage import STORED, digest_of, write_state
from .stream import StreamDecoder
from .vocabulary import Vocabulary, listed

Padding = bool | int | Literal["longest", "max_length"]
Texts = list[str] | tuple[str, ...]


def well_formed(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot hold, with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Tokenizer(Vocabulary):
    """Text to ids and back. Each public method takes one item or a batch."""

    kind: str
    stored: ClassVar[tuple[str, ...]] = ()  # a kind's own attributes that are saved
    lossless = True  # decode(encode(text)) == text, whatever the text

    chat_template: str | None = None  # Jinja; see chat/conversation.py

    # What `tokenizer(text)` does. `encode` takes the last two from here as well.
    add_special_tokens = False
    padding: Padding = False
    truncate = False
    padding_side: Literal["left", "right"] = "right"
    max_sequence_length: int | None = None

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    def _encode_array(self, text: str) -> np.ndarray:
        return np.array(self._encode(text), dtype=self.id_type)

    # Text to ids

    def __call__(self, text: str | Texts, pair: str | Texts | None = None) -> dict[str, Any]:
        """`input_ids` and `attention_mask`, under this instance's own settings."""
        rows = self._rows(text, pair, self.add_special_tokens, self.truncate, "document")
        result = {
            "input_ids": self._pad(rows, self.padding, self.pad_token_id),
            "attention_mask": self._pad([[1] * len(row) for row in rows], self.padding, 0),
        }
        return {key: rows[0] for key, rows in result.items()} if isinstance(text, str) else result

    def tokenize(self, text: str | Texts) -> Any:
        return self.convert_ids_to_tokens(self.encode(text))

    @overload
    def encode(self, text: str, *options: Any, **named: Any) -> list[int]: ...
    @overload
    def encode(self, text: Texts, *options: Any, **named: Any) -> list[list[int]]: ...
    def encode(
        self,
        text: str | Texts,
        add_special_tokens: bool = False,
        padding: Padding = False,
        truncate: bool = False,
        *,
        pair: str | Texts | None = None,
        template: Template = "document",
    ) -> list[int] | list[list[int]]:
        """Plain ids by default. `padding` is True (the longest row), "max_length" or a length."""
        rows = self._rows(text, pair, add_special_tokens, truncate, template)
        if padding:
            rows = self._pad(rows, padding, self.pad_token_id)
        return rows[0] if isinstance(text, str) else rows

    def encode_prompt(self, text: str) -> list[int]:
        """The ids from which a model continues `text`: never empty, never closed by EOS."""
        return self.encode(text, add_special_tokens=True, template="prompt") or [self.eos_token_id]

    def encode_array(self, text: str) -> np.ndarray:
        """`encode(text)` as an array of `id_type`, without making a Python integer of every id."""
        return self._encode_array(well_formed(text))

    def document_frame(self) -> tuple[list[int], list[int]]:
        """The ids that stand before and after a document's text."""
        row = self.postprocessor.apply("document", [[-1]], self.ids)
        return row[: row.index(-1)], row[row.index(-1) + 1 :]

    def _rows(
        self,
        text: str | Texts,
        pair: str | Texts | None,
        add_special_tokens: bool,
        truncate: bool,
        template: Template,
    ) -> list[list[int]]:
        texts = [text] if isinstance(text, str) else text
        rows = [self._encode(well_formed(item)) for item in texts]
        if pair is None and not add_special_tokens and not truncate:
            return rows
        slots = [[row] for row in rows]
        if pair is not None:
            template, seconds = "pair", self._rows(pair, None, False, False, template)
            if len(seconds) != len(rows):
                raise TokenizerError(f"{len(rows)} texts were given with {len(seconds)} pairs")
            slots = [list(both) for both in zip(rows, seconds, strict=True)]
        limit = self._max_length("truncate") if truncate else None
        frame = self.postprocessor if add_special_tokens else Postprocessor("A", "A", "A B")
        return [frame.apply(template, filled, self.ids, limit) for filled in slots]

    def _max_length(self, needed_by: str) -> int:
        if self.max_sequence_length is None:
            raise TokenizerError(f"{needed_by} needs the tokenizer's max_sequence_length to be set")
        return self.max_sequence_length

    def _pad(self, rows: list[list[int]], padding: Padding, fill: int | None) -> list[list[int]]:
        if not padding:
            return rows
        longest = max(map(len, rows), default=0)
        if padding is True or padding == "longest":
            length = longest
        elif padding == "max_length":
            length = self._max_length('padding="max_length"')
        elif isinstance(padding, int):
            length = padding
        else:
            raise TokenizerError(f'padding must be True, "max_length" or a length, not {padding!r}')
        if longest > length:
            raise TokenizerError(f"a row of {longest} ids is over {length}; set truncate=True")
        if fill is None:
            raise TokenizerError("padding needs a PAD token in the vocabulary")
        if self.padding_side not in ("left", "right"):
            raise TokenizerError(f"padding_side must be left or right, not {self.padding_side!r}")
        if self.padding_side == "left":
            return [[fill] * (length - len(row)) + row for row in rows]
        return [row + [fill] * (length - len(row)) for row in rows]

    # Ids to text

    def decode(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        ids = listed(ids)
        ids = [ids] if isinstance(ids, Integral) else list(ids)
        if ids and not isinstance(listed(ids[0]), Integral):
            return [self.decode(row, skip_special_tokens) for row in ids]
        self._check_ids(ids)
        if skip_special_tokens:
            special = self.special_ids
            ids = [index for index in ids if index not in special]
        return self._decode(ids)

    def _decode_runs(self, ids: list[int], decode_ordinary: Any) -> str:
        """For libraries that drop special tokens when decoding: spell them out."""
        special = self.special_ids
        if special.isdisjoint(ids):
            return str(decode_ordinary(ids))
        return "".join(
            "".join(self.tokens[i] for i in run) if is_special else decode_ordinary(list(run))
            for is_special, run in groupby(ids, special.__contains__)
        )

    def stream(self, skip_special_tokens: bool = False) -> StreamDecoder:
        return StreamDecoder(lambda ids: self.decode(ids, skip_special_tokens))

    # Training

    @classmethod
    @abstractmethod
    def train(cls, texts: Iterable[str], vocab_size: int, like: Self | None = None) -> Self:
        """Learn at most `vocab_size` tokens. `like` gives the special tokens to reserve."""

    # Storage

    def __getstate__(self) -> dict[str, Any]:
        names = (*STORED, *self.stored)
        return {name: getattr(self, name) for name in names} | {
            "templates": asdict(self.postprocessor),
            "tokens": [self.tokens[index] for index in range(len(self))],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name in ("tokens", *STORED, *self.stored):
            setattr(self, name, state[name])
        self.postprocessor = Postprocessor(**state["templates"])
        self._rebuild()

    @property
    def digest(self) -> str:
        return digest_of(self.__getstate__())

    def save(self, folder: str | Path) -> None:
        write_state(Path(folder), self.__getstate__())


def reserved_by(like: Tokenizer | None, default: Sequence[str] = RESERVED) -> list[str]:
    return list(like.special_tokens if like is not None else default)
