"""Rows of whole examples: one to a row and padded, or packed."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import numpy as np

from ..shards import Shards
from ..storage import building, fingerprint, read_arrays, write_arrays
from .batch import Batch, fill_rows
from .loader import NOTHING_SEEN, Order, Seen
from .packing import pack
from .spans import NO_SPANS, covers, merged

PACKED_FILE = "rows.safetensors"


@dataclass(frozen=True)
class Layout:
    block_size: int
    pad_id: int
    packed: bool = True
    multiple: int = 1
    padding_side: Literal["left", "right"] = "right"


def _packed_rows(shards: Shards, name: str, layout: Layout) -> list[np.ndarray]:
    """The result of `pack`, stored, so that it is worked out once."""
    key = fingerprint(shards.digest, name, layout.block_size, layout.multiple, PACKED_FILE)
    folder = shards.folder.parents[1] / "packing" / key
    with building(folder) as work:
        if work is not None:
            places = np.diff(shards.offsets(name, "train")) - 1
            examples, starts = pack(places, layout.block_size, layout.multiple)
            write_arrays(work / PACKED_FILE, {"examples": examples, "starts": starts})
    return read_arrays(folder / PACKED_FILE, "examples", "starts")


def _rows_for(examples: np.ndarray, offsets: np.ndarray, layout: Layout) -> list[np.ndarray]:
    """Rows of just these examples, in the form that `pack` gives."""
    if not (layout.packed and len(examples)):
        return [examples, np.arange(len(examples) + 1)]
    places = offsets[examples + 1] - offsets[examples] - 1
    order, starts = pack(places, layout.block_size, layout.multiple)
    return [examples[order], starts]


class ExampleLoader:
    def __init__(
        self,
        shards: Shards,
        shares: Mapping[str, float],
        layout: Layout,
        seed: int,
        seen: Seen = NOTHING_SEEN,
    ) -> None:
        self.shards, self.names, self.layout, self.seen = shards, list(shares), layout, seen
        self.offsets = [shards.offsets(name, "train")[:: shards.per_record] for name in shares]
        self.packed = [_packed_rows(shards, name, layout) for name in shares if layout.packed]
        rows = [len(starts) - 1 for starts in [starts for _, starts in self.packed] or self.offsets]
        self.leftovers = []
        for name, offsets in zip(shares, self.offsets, strict=True):
            waiting = ~covers(seen[name], offsets[:-1]) if name in seen else np.zeros(0, bool)
            self.leftovers.append(_rows_for(np.flatnonzero(waiting), offsets, layout))
        # Shares are of tokens, so a source with shorter rows needs more of them.
        tokens = shards.tokens("train")
        weights = [
            shares[name] * count / tokens[name] for name, count in zip(shares, rows, strict=True)
        ]
        self.order = Order(weights, rows, seed, [len(starts) - 1 for _, starts in self.leftovers])
        self.tokens_per_row = 1 / sum(weights)

    def _examples_in(self, source: int, row: int) -> list[int]:
        if row >= (count := self.order.rows[source]):
            (examples, starts), row = self.leftovers[source], row - count
        elif self.layout.packed:
            examples, starts = self.packed[source]
        else:
            return [row]
        return examples[starts[row] : starts[row + 1]].tolist()

    def seen_after(self, count: int) -> Seen:
        """Once the first `count` rows have been trained on."""
        seen = {}
        for source, (rows, _, inherited) in enumerate(self.order.epochs_so_far(count)):
            name, offsets = self.names[source], self.offsets[source]
            examples = [n for row in rows.tolist() for n in self._examples_in(source, row)]
            earlier = self.seen.get(name, NO_SPANS) if inherited else NO_SPANS
            spans = np.stack([offsets[:-1][examples], offsets[1:][examples]], axis=1)
            seen[name] = merged(earlier, spans)
        return seen

    def batch(self, first: int, count: int) -> Batch:
        rows, layout = {}, self.layout
        for source, slots, numbers, _ in self.order.draw(first, count):
            chosen = [self._examples_in(source, number) for number in numbers.tolist()]
            spans = (self.offsets[source][n : n + 2].tolist() for row in chosen for n in row)
            found = iter(list(self.shards.read(self.names[source], "train", spans)))
            for slot, row in zip(slots.tolist(), chosen, strict=True):
                rows[slot] = list(islice(found, len(row)))
        length, left = layout.block_size if layout.packed else None, layout.padding_side == "left"
        return fill_rows(
            [rows[n] for n in range(count)], layout.pad_id, length, layout.multiple, left
        )
