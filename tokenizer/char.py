"""One token for each character seen in training."""

import sys
from collections.abc import Iterable
from typing import Self

import numpy as np

from .base import Tokenizer, reserved_by, well_formed
from .errors import TokenizerError
from .reserved import ROLES, check_room


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")


class CharTokenizer(Tokenizer):
    kind = "char"
    lossless = False  # a character that training never saw becomes UNK

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int, like: Self | None = None) -> Self:
        special = reserved_by(like)
        check_room(vocab_size, len(special) + 1)
        counts = np.zeros(sys.maxunicode + 1, dtype=np.int64)
        for text in texts:
            np.add.at(counts, _code_points(well_formed(text)), 1)
        seen = np.flatnonzero(counts)
        commonest = map(chr, seen[np.argsort(-counts[seen], kind="stable")])
        tokens = special + [character for character in commonest if character not in special]
        return cls(tokens[:vocab_size], special, like.roles if like else ROLES)

    def _rebuild(self) -> None:
        super()._rebuild()
        self._table = np.full(sys.maxunicode + 1, self.unk_token_id, dtype=self.id_type)
        for token, index in self.ids.items():
            if token not in self.special_tokens:
                self._table[ord(token)] = index

    def _encode_array(self, text: str) -> np.ndarray:
        return self._table.take(_code_points(text))

    def _encode(self, text: str) -> list[int]:
        return self._encode_array(text).tolist()

    def _decode(self, ids: list[int]) -> str:
        return "".join([self.tokens[index] for index in ids])

    def _spellings(self, word: str) -> list[str]:
        if len(word) != 1:
            raise TokenizerError(f"a char tokenizer can add single characters only, not {word!r}")
        return [word]
