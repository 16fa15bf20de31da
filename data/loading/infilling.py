"""Fill-in-the-middle (FIM): a text is cut in three, and its middle is moved to its end.

    BOS <|fim_prefix|> prefix <|fim_suffix|> suffix <|fim_middle|> middle EOS

Rows are changed as they are drawn, and not documents as they are stored. So all three parts lie in
one context, every epoch cuts anew, and held-out text stays in its own order.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

FEWEST_TOKENS = 16  # a shorter piece of a document stays as it is


class Infilling:
    def __init__(self, tokenizer: Any, markers: Sequence[str], rates: Mapping[str, float]) -> None:
        """`rates` gives, for a source, the share of its rows to change."""
        self.tokenizer, self.rates = tokenizer, rates
        self.prefix, self.suffix, self.middle = (tokenizer.ids[marker] for marker in markers)
        self.opening = tokenizer.document_frame()[0]

    def rearrange(self, row: np.ndarray, source: str, seed: Sequence[int]) -> None:
        """In place. Each document in the row keeps its place and its number of tokens."""
        chance = np.random.default_rng(seed)
        if chance.random() >= self.rates[source]:
            return
        ends = np.flatnonzero(row[:-1] == self.tokenizer.eos_token_id) + 1
        for start, end in pairwise([0, *ends.tolist(), len(row)]):
            if end - start >= FEWEST_TOKENS:
                row[start:end] = self._rearranged(row[start:end].tolist(), chance)

    def _rearranged(self, ids: list[int], chance: np.random.Generator) -> list[int]:
        # A row may begin or end inside a character.
        text = self.tokenizer.decode(ids, skip_special_tokens=True).strip("\ufffd")
        # Between characters, not tokens: an editor's cursor may stand in the middle of a word.
        first, last = np.sort(chance.integers(len(text) + 1, size=2)).tolist()
        parts = text[:first], text[first:last], text[last:]
        prefix, middle, suffix = (self.tokenizer.encode(part) for part in parts)
        # The markers take the place of the tokens that lie furthest from the middle.
        excess = len(self.opening) + len(prefix) + len(middle) + len(suffix) + 4 - len(ids)
        if not 0 <= excess <= len(prefix) + len(suffix):
            return ids
        from_prefix = (
            min(excess, len(prefix)) if len(prefix) > len(suffix) else max(0, excess - len(suffix))
        )
        prefix, suffix = prefix[from_prefix:], suffix[: len(suffix) - (excess - from_prefix)]
        asked = [*self.opening, self.prefix, *prefix, self.suffix, *suffix, self.middle]
        return [*asked, *middle, self.tokenizer.eos_token_id]
