"""Dividing a source into train, validation and test, by document."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ..document import Document

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST, CARVED, DROPPED = range(5)  # what becomes of a document
MAX_HELD_OUT_BYTES = 4_000_000  # for each source and split: more would only slow evaluation
BOOK_BYTES = 32_000
Piece = tuple[int, int, int]  # of a text: its first character, its end, and its split or DROPPED


@dataclass(frozen=True)
class Shares:
    val: float = 0.02
    test: float = 0.02


def assign(
    sizes: np.ndarray,
    document: np.ndarray,
    group: np.ndarray,
    order: np.ndarray,
    shares: Shares,
    may_carve: bool,
    barred: np.ndarray,
    held: Mapping[int, float],
) -> np.ndarray:
    """The label of each of one source's texts.

    `document` numbers the document that each is a part of. Texts of one `group` stay together, and
    a negative group must stay in train. Groups are held out by rising `order`. The `barred`
    ones are not, and each split has `held` bytes already.
    """
    label, total = np.full(len(sizes), TRAIN, np.uint8), int(sizes.sum())
    if not total or not (shares.val or shares.test):
        return label
    wanted = {VAL: shares.val * total, TEST: shares.test * total}
    # Whole documents cannot be held out of a book or two, so each gives up a stretch of its text.
    _, first, inverse = np.unique(document, return_index=True, return_inverse=True)
    document_size = np.bincount(inverse, sizes)[inverse]
    is_book = (document_size > max(total / 10, BOOK_BYTES)) | (len(first) < 3)
    alone = np.bincount(group[first] + 1, minlength=1)[group + 1] == 1
    label[is_book & alone & (group >= 0) & may_carve] = CARVED
    carved = sizes[label == CARVED].sum() / total

    free = np.flatnonzero((label == TRAIN) & (group >= 0) & ~barred)
    _, first, inverse = np.unique(group[free], return_index=True, return_inverse=True)
    group_size = np.bincount(inverse, sizes[free])
    queue = np.argsort(order[free[first]], kind="stable")
    if len(queue) and not carved and not (barred.any() and held[TRAIN] > group_size.sum()):
        queue = queue[queue != group_size.argmax()]  # whatever else happens, this one trains
    group_label = np.full(len(group_size), TRAIN, np.uint8)
    for split, later in ((VAL, int(shares.test > 0)), (TEST, 0)):
        target = min(wanted[split] * (1 - carved), MAX_HELD_OUT_BYTES)
        if held[split] < 0.75 * target and len(queue):
            target -= held[split]
            fitting = queue[group_size[queue] <= 2 * target]
            taken = fitting[: np.searchsorted(np.cumsum(group_size[fitting]), target) + 1]
            taken = taken[: max(1, len(queue) - later)]
            if not len(taken) and not carved and not held[split]:
                taken = queue[[group_size[queue].argmin()]]
            group_label[taken] = split
            queue = queue[group_label[queue] == TRAIN]
    label[free] = group_label[inverse]
    return label


def _boundary(text: str, position: int, reach: int) -> int:
    """The end of a paragraph, line or word shortly after `position`."""
    for mark, past in (("\n\n", 2), ("\n", 1), (" ", 0)):
        if (found := text.find(mark, position, position + reach)) >= 0:
            return found + past
    return min(position, len(text))


def carve(text: str, within: tuple[int, int], shares: Shares) -> Iterator[Piece]:
    """Validation and test text from a stretch of a book, away from its title page and licence."""
    first, stretch = within[0], text[within[0] : within[1]]
    lengths = [int(share * len(stretch)) + (share > 0) for share in (shares.val, shares.test)]
    reach = max(lengths) // 2 + 16
    start = _boundary(stretch, (len(stretch) - sum(lengths)) * 2 // 3, reach)
    for split, length in zip((VAL, TEST), lengths, strict=True):
        end = _boundary(stretch, start + length, reach) if length else start
        yield first + start, first + end, split
        start = end


def relabelled(
    pieces: list[Piece], span: tuple[int, int], old: int, new: int, scrap: int = 0
) -> list[Piece]:
    """With whatever of `span` is in split `old` put in `new`, and no `scrap` left on either side.

    >>> relabelled([(0, 9, TRAIN), (9, 20, VAL)], (5, 12), TRAIN, DROPPED)
    [(0, 5, 0), (5, 9, 4), (9, 20, 1)]
    """
    result: list[Piece] = []
    for start, end, split in pieces:
        first, last = max(start, span[0]), min(end, span[1])
        parts = [(start, end, split)]
        spills_over = last - first < min(scrap, span[1] - span[0])  # from the piece beside it
        if split == old and first < last and not spills_over:
            first = start if first - start < scrap else first
            last = end if end - last < scrap else last
            parts = [(start, first, old), (first, last, new), (last, end, old)]
        for part in parts:
            if result and result[-1][2] == part[2]:
                result[-1] = result[-1][0], part[1], part[2]
            elif part[0] < part[1]:
                result.append(part)
    return result


def cut_into(document: Document, piece: Piece) -> Document:
    start, end, _ = piece
    starts, ends = document.starts and start == 0, document.ends and end == len(document.text)
    return Document(document.text[start:end], document.kind, starts, ends)
