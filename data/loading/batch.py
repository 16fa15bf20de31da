"""What a training step takes, however its rows were filled."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

IGNORE_INDEX = -100  # a target that adds nothing to the loss


class Example(NamedTuple):
    """One stored document."""

    ids: np.ndarray
    size: int  # in UTF-8 bytes
    mask: np.ndarray | None = None  # which ids are scored; None is all of them

    @property
    def prompt_ids(self) -> list[int]:
        """Of a chat: those before its first scored one, or all if none is scored."""
        scored = self.mask is not None and self.mask.any()
        return self.ids[: np.argmax(self.mask) if scored else None].tolist()  # type: ignore[arg-type]


class Batch(NamedTuple):
    """Arrays or tensors, each (rows, length). Without segments, a row is one running text.

    Those of preference pairs are (pairs, 2, length), with the chosen side first.
    """

    ids: Any
    targets: Any
    positions: Any = None  # from 0 in each segment
    segments: Any = None  # a token sees only those of its row that have the same number
    extras: Mapping[str, Any] = {}  # for the objective, and for all rows alike
    reference: Any = None  # the starting model's log-probability of each target, or side of a pair
    advantages: Any = None  # with rewards, (rows, 1): how much better a reply is than its group

    @property
    def inputs(self) -> dict[str, Any]:
        """What the model takes: `model(**batch.inputs)`."""
        return {"ids": self.ids, "positions": self.positions, "segments": self.segments}

    @property
    def arrays(self) -> dict[str, Any]:
        named = self.inputs | {"targets": self.targets}
        named |= {"reference": self.reference, "advantages": self.advantages}
        return {name: array for name, array in named.items() if array is not None}

    def map(self, change: Callable[[Any], Any]) -> "Batch":
        """With `change` applied to each of its arrays."""
        return self._replace(**{name: change(array) for name, array in self.arrays.items()})

    def rows(self, start: int, end: int) -> "Batch":
        return self.map(lambda array: array[start:end])

    @property
    def cu_seqlens(self) -> np.ndarray:
        """Where each segment starts in the flattened batch, then the end, for varlen kernels."""
        starts = np.zeros(self.ids.shape, bool)
        starts[:, 0] = True
        if self.segments is not None:
            starts[:, 1:] = np.diff(np.asarray(self.segments.tolist())) != 0
        return np.append(np.flatnonzero(starts), starts.size).astype(np.int32)


def fill_rows(
    rows: Sequence[Sequence[Example]],
    pad_id: int,
    length: int | None = None,
    multiple: int = 1,
    left: bool = False,
) -> Batch:
    """Whole examples side by side, padded to `length` or else to the longest row.

    An example takes one place fewer than it has ids, since its last is only a target; and then
    as many more as round that up to a `multiple`.

    >>> batch = fill_rows([[Example(np.array([1, 2, 3]), 0), Example(np.array([4, 5]), 0)]], 9, 4)
    >>> [part[0].tolist() for part in batch[:4]]
    [[1, 2, 4, 9], [2, 3, 5, -100], [0, 1, 0, 0], [1, 1, 2, 0]]
    """
    places = [[len(e.ids) - 1 + (1 - len(e.ids)) % multiple for e in row] for row in rows]
    shape = len(rows), length or max(map(sum, places))
    batch = Batch(pad_id, IGNORE_INDEX, 0, 0).map(lambda value: np.full(shape, value, np.int64))
    for row, (examples, sizes) in enumerate(zip(rows, places, strict=True)):
        start = shape[1] - sum(sizes) if left else 0
        for number, ((ids, _, mask), size) in enumerate(zip(examples, sizes, strict=True), 1):
            used, whole = slice(start, start + len(ids) - 1), slice(start, start + size)
            batch.ids[row, used], batch.targets[row, used] = ids[:-1], ids[1:]
            if mask is not None:
                batch.targets[row, used][~mask[1:]] = IGNORE_INDEX
            batch.positions[row, whole], batch.segments[row, whole] = np.arange(size), number
            start += size
    return batch
