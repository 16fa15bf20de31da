"""Shards to training rows. Row number N is a pure function of the seed and N, so the loader has no
state: resuming, or sharing a batch among processes, is asking for the right numbers."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

import numpy as np

from ..errors import DataError
from ..shards import Shards
from .batch import IGNORE_INDEX, Batch
from .infilling import Infilling
from .spans import NO_SPANS, merged, rows_between

# For some sources, the spans that have had their turn in an epoch which is under way.
Seen = Mapping[str, np.ndarray]
NOTHING_SEEN: Seen = MappingProxyType({})
_WEIGHT_STEPS = 2**20  # weights become whole numbers, which keeps the interleaving exact


def _hash(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))


def shuffled(positions: np.ndarray, count: int, keys: np.ndarray) -> np.ndarray:
    """What stands at `positions` in the permutation of range(count) that each key stands for.

    A Feistel network permutes numbers of 2 * half bits without a table; a result past `count` goes
    through again.

    >>> sorted(shuffled(np.arange(5), 5, np.full(5, 9, np.uint64)).tolist())
    [0, 1, 2, 3, 4]
    """
    half = np.uint64((max(count - 1, 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    result, pending = positions.astype(np.uint64), np.arange(len(positions))
    while len(pending):
        left, right = result[pending] >> half, result[pending] & mask
        for turn in range(4):
            left, right = (
                right,
                left ^ (_hash(right + keys[pending] + np.uint64(turn << 40)) & mask),
            )
        result[pending] = (left << half) | right
        pending = pending[result[pending] >= count]
    return result.astype(np.int64)


def mix_shares(tokens: Mapping[str, int], weights: Mapping[str, float | None]) -> dict[str, float]:
    """Each source's share of the training tokens: its weight if they have weights, or its size."""
    given = {name: weight for name, weight in weights.items() if weight is not None}
    if given and len(given) < len(weights):
        raise DataError("give every source a weight, or none")
    for name, weight in given.items():
        if weight < 0 or (weight and name not in tokens):
            raise DataError(f"{name} has weight {weight}, with {tokens.get(name, 0):,} tokens")
    amounts = given or tokens
    if not sum(amounts.values()) > 0:
        raise DataError("weights are all zero")
    return {name: amount / sum(amounts.values()) for name, amount in amounts.items() if amount}


class Order:
    """Which source each position of the stream draws from, and which of its rows.

    A source may have `leftovers`: rows that finish an earlier stage's epoch. They come first, once,
    and are numbered after its other rows.
    """

    def __init__(
        self,
        weights: Sequence[float],
        rows: Sequence[int],
        seed: int,
        leftovers: Sequence[int] = (),
    ) -> None:
        self.weights = [max(1, round(weight / sum(weights) * _WEIGHT_STEPS)) for weight in weights]
        self.rows, self.seed, self.leftovers = rows, seed, leftovers or [0] * len(rows)

    def _rows_at(self, source: int, turns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows that a source gives in those of its own turns, and their epochs' keys."""
        count, leftovers = self.rows[source], self.leftovers[source]
        epochs, within = np.divmod(turns - leftovers, count)
        salt = _hash(np.array([self.seed % 2**32 << 32 | source], np.uint64))
        keys = _hash(salt + epochs.clip(min=-1).astype(np.uint64))
        rows = shuffled(within, count, keys)
        if (early := turns < leftovers).any():
            rows[early] = count + shuffled(turns[early], leftovers, keys[early])
        return rows, keys

    def epochs_so_far(self, count: int) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
        """For each source, after `count` positions: the rows that its current epoch has given,
        their keys, and whether that is still the earlier stage's epoch."""
        for source, weight in enumerate(self.weights):
            remaining, leftovers = sum(self.weights[source:]), self.leftovers[source]
            turns = (count * weight + remaining // 2) // remaining
            count -= turns
            begun = 0
            if turns > leftovers:  # an epoch that has just ended is still the current one
                begun = turns - 1 - (turns - 1 - leftovers) % self.rows[source]
            yield *self._rows_at(source, np.arange(begun, turns)), turns <= leftovers

    def draw(
        self, first: int, count: int
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
        """For each source: the slots of the batch that it fills, their rows, their passes' keys."""
        slots, positions = np.arange(count), np.arange(first, first + count, dtype=np.int64)
        # Each source takes its share of the positions, evenly spaced, and passes on the rest. So
        # every stretch of training has the chosen mix, to within a row or two.
        for source, weight in enumerate(self.weights):
            remaining = sum(self.weights[source:])
            earlier = (positions * weight + remaining // 2) // remaining
            taken = ((positions + 1) * weight + remaining // 2) // remaining > earlier
            if taken.any():
                yield source, slots[taken], *self._rows_at(source, earlier[taken])
            slots, positions = slots[~taken], (positions - earlier)[~taken]


def _read_ring(path: Path, starts: np.ndarray, into: list[np.ndarray]) -> None:
    # Plain reads: the pages of a memory map would pile up in this process's resident memory.
    with open(path, "rb", buffering=0) as file:
        for start, row in zip(starts.tolist(), into, strict=True):
            file.seek(row.itemsize * start)
            filled = file.readinto(row.data) // row.itemsize
            while filled < len(row):
                file.seek(0)
                if not (more := file.readinto(row[filled:].data) // row.itemsize):
                    raise DataError(f"{path} was emptied during training")
                filled += more


class Loader:
    """The documents end to end, cut into rows, which are drawn without replacement in each pass.

    With `isolate`, a token neither sees nor predicts another document.
    """

    def __init__(
        self,
        shards: Shards,
        shares: Mapping[str, float],
        block_size: int,
        seed: int,
        isolate: bool = False,
        seen: Seen = NOTHING_SEEN,
        infilling: Infilling | None = None,
    ) -> None:
        self.infilling = infilling
        self.block_size = self.tokens_per_row = block_size
        self.tokens = [shards.tokens("train")[name] for name in shares]
        self.paths, self.masked = [shards.path(name, "train") for name in shares], shards.masked
        self.offsets = [shards.offsets(name, "train") for name in shares if isolate]
        rows = [max(1, tokens // block_size) for tokens in self.tokens]
        self.names, self.seen, self.id_type = list(shares), seen, shards.id_type
        self.leftovers = [  # where each starts
            rows_between(seen[name], tokens, block_size) if name in seen else np.zeros(0, np.int64)
            for name, tokens in zip(shares, self.tokens, strict=True)
        ]
        self.order = Order(list(shares.values()), rows, seed, list(map(len, self.leftovers)))
        if sum(self.tokens) <= block_size:
            raise DataError(
                f"the training split has {sum(self.tokens):,} tokens, and block_size={block_size} "
                f"needs at least {block_size + 1:,}; add text or lower block_size"
            )

    def _starts(self, source: int, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        # The file is a ring, read from a new offset in each pass so that rows are cut anew.
        tokens, count = self.tokens[source], self.order.rows[source]
        starts = ((keys % np.uint64(tokens)).astype(np.int64) + rows * self.block_size) % tokens
        starts[rows >= count] = self.leftovers[source][rows[rows >= count] - count]
        return starts

    def seen_after(self, count: int) -> Seen:
        """Once the first `count` rows have been trained on."""
        seen = {}
        for source, (rows, keys, inherited) in enumerate(self.order.epochs_so_far(count)):
            name, tokens = self.names[source], self.tokens[source]
            spans = self._starts(source, rows, keys)[:, None] + [0, self.block_size]
            wrapped = spans[spans[:, 1] > tokens] - tokens
            earlier = self.seen.get(name, NO_SPANS) if inherited else NO_SPANS
            seen[name] = merged(earlier, spans, wrapped).clip(0, tokens)
        return seen

    def batch(self, first: int, count: int) -> Batch:
        """Rows `first` to `first + count`."""
        shape, columns = (count, self.block_size + 1), np.arange(self.block_size + 1)
        ids = np.empty(shape, self.id_type)
        scored, opens = np.ones(shape, bool), np.zeros(shape, bool)
        for source, slots, rows, keys in self.order.draw(first, count):
            tokens, path = self.tokens[source], self.paths[source]
            starts = self._starts(source, rows, keys)
            _read_ring(path, starts, [ids[slot] for slot in slots])
            if self.infilling and (name := self.names[source]) in self.infilling.rates:
                for slot in slots.tolist():
                    self.infilling.rearrange(
                        ids[slot], name, (self.order.seed % 2**32, first + slot)
                    )
            if self.masked:
                _read_ring(path.with_suffix(".mask"), starts, [scored[slot] for slot in slots])
            if self.offsets:
                places, offsets = (starts[:, None] + columns) % tokens, self.offsets[source]
                opens[slots] = offsets[np.searchsorted(offsets, places)] == places
        inputs, targets = ids[:, :-1].astype(np.int64), ids[:, 1:].astype(np.int64)
        targets[~scored[:, 1:] | opens[:, 1:]] = IGNORE_INDEX
        if not self.offsets:
            return Batch(inputs, targets)
        positions = columns - np.maximum.accumulate(opens * columns, axis=1)
        return Batch(inputs, targets, positions[:, :-1], opens[:, :-1].cumsum(axis=1))
