"""Fitting whole examples into rows. Only their lengths are looked at."""

from collections import Counter

import numpy as np

from ..errors import DataError


def _patterns(counts: np.ndarray, capacity: int) -> list[tuple[list[int], int]]:
    """Rows as lists of lengths, each with how many rows are like it. Uses up `counts`.

    Examples of one length are interchangeable, so the work grows with `capacity` and not with
    their number. A row takes the longest that fit, but ends with a pair that fills it exactly
    if there is one.
    """
    left: list[int] = counts.tolist()
    stocked, patterns = bytearray(counts.astype(bool).tobytes()), []
    present = np.frombuffer(stocked, bool)  # the same memory, for numpy

    def take(length: int, times: int) -> None:
        left[length] -= times
        stocked[length] = left[length] > 0

    while (longest := stocked.rfind(1)) > 0:
        row: list[int] = []
        room = capacity
        while (length := stocked.rfind(1, 0, min(room, longest) + 1)) > 0:
            if row and length < room <= 2 * length:
                low = room - length  # a pair is length - n and low + n, for some n
                half = (length - low + 1) // 2
                both = present[low : low + half] & present[length - half + 1 : length + 1][::-1]
                if both.any():  # the most even pair spares the short examples, which fit anywhere
                    length -= half - 1 - int(both[::-1].argmax())
            # All but the last two of one length go in at once.
            times = min(left[length], max(1, room // length - 1))
            row += [length] * times
            room -= length * times
            take(length, times)
        uses = Counter(row)
        more = min(left[length] // times for length, times in uses.items())
        for length, times in uses.items():
            take(length, more * times)
        patterns.append((row, 1 + more))
    return patterns


def pack(lengths: np.ndarray, capacity: int, multiple: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Every example's number, row by row; and where each row starts among them, then the end.

    Each length is first rounded up to a `multiple`.

    >>> examples, starts = pack(np.array([5, 3, 2, 6]), 8)
    >>> [row.tolist() for row in np.split(examples, starts[1:-1])]
    [[3, 2], [0, 1]]
    """
    lengths, capacity = -(-lengths // multiple) if multiple > 1 else lengths, capacity // multiple
    if len(lengths) and not 0 < lengths.min() <= lengths.max() <= capacity:
        raise DataError(f"examples must have from 1 to {capacity * multiple} tokens to be packed")
    counts = np.bincount(lengths, minlength=capacity + 1)
    # On 16-bit keys, numpy's stable sort is a radix sort.
    by_length = np.argsort(lengths.astype(np.min_scalar_type(capacity)), kind="stable")
    first: list[int] = (np.cumsum(counts) - counts).tolist()
    patterns, examples, filled = _patterns(counts, capacity), np.empty_like(by_length), 0
    for row, repeats in patterns:
        end = filled + len(row) * repeats
        for place, length in enumerate(row, filled):
            examples[place : end : len(row)] = by_length[first[length] : first[length] + repeats]
            first[length] += repeats
        filled = end
    sizes = np.repeat([0, *(len(row) for row, _ in patterns)], [1, *(n for _, n in patterns)])
    return examples, np.cumsum(sizes)
