"""Sets of places in a token file, as arrays of shape (N, 2): each span's start and end."""

import numpy as np

NO_SPANS = np.zeros((0, 2), np.int64)


def merged(*parts: np.ndarray) -> np.ndarray:
    """Their union, in order, and in as few spans as can be.

    >>> merged(np.array([[6, 8], [0, 2]]), np.array([[2, 3], [5, 9]])).tolist()
    [[0, 3], [5, 9]]
    """
    starts, ends = np.sort(np.concatenate([NO_SPANS, *parts]), axis=0).T
    if not len(starts):
        return NO_SPANS
    breaks = starts[1:] > ends[:-1]
    return np.stack([starts[np.r_[True, breaks]], ends[np.r_[breaks, True]]], axis=1)


def covers(spans: np.ndarray, places: np.ndarray) -> np.ndarray:
    """For each place, whether it is in one of the merged `spans`."""
    return np.searchsorted(spans.ravel(), places, side="right") % 2 == 1


def rows_between(spans: np.ndarray, total: int, length: int) -> np.ndarray:
    """The starts of as many rows as fit around the merged `spans`, in a file of `total` tokens.

    >>> rows_between(np.array([[5, 7]]), 10, 2).tolist()
    [0, 2, 7]
    """
    starts, ends = np.r_[0, spans.ravel(), total].reshape(-1, 2).T
    counts = (ends - starts) // length
    earlier_rows = np.cumsum(counts) - counts
    return np.repeat(starts - earlier_rows * length, counts) + np.arange(counts.sum()) * length


def moved(spans: np.ndarray, offsets: np.ndarray, new_starts: np.ndarray) -> np.ndarray:
    """Where the merged `spans` lie once each document has moved from its offset to its new start.

    A document that is gone has a new start of -1.

    >>> moved(np.array([[2, 9]]), np.array([0, 4, 7, 10]), np.array([20, -1, 0])).tolist()
    [[0, 2], [22, 24]]
    """
    cuts = np.union1d(spans, offsets)
    pieces = np.stack([cuts[:-1], cuts[1:]], axis=1)
    documents = np.searchsorted(offsets, pieces[:, 0], side="right") - 1
    kept = covers(spans, pieces[:, 0]) & (new_starts[documents] >= 0)
    shifts = (new_starts - offsets[:-1])[documents]
    return merged((pieces + shifts[:, None])[kept])
