"""Splits that follow a run's ancestors: what they held out or trained on stays so."""

import numpy as np

from .leaks import Division
from .lineage import Fingerprints
from .passages import Overlap, Span, scored_text
from .splits import CARVED, DROPPED, MAX_HELD_OUT_BYTES, TEST, TRAIN, VAL, Shares

HELD_BEFORE, TRAINED_BEFORE = "an earlier run held it out", "an earlier run trained on it"
SEARCH_ROUNDS = 8


def hold_out_again(
    division: Division, earlier: Fingerprints, hashes: np.ndarray, shares: Shares
) -> None:
    """Where this run has no such split, the text is dropped."""
    trained_whole = earlier.had(hashes, TRAIN)
    for split, share in ((VAL, shares.val), (TEST, shares.test)):
        label = split if share else DROPPED
        same = division.training & earlier.had(hashes, split) & ~trained_whole
        division.split_labels[same] = label
        if label == DROPPED:
            division.dropped[HELD_BEFORE] += np.flatnonzero(same).tolist()
        else:
            reason = f"documents held out ({HELD_BEFORE})"
            division.changed.update((reason, row) for row in np.flatnonzero(same).tolist())
    for split, share in ((VAL, shares.val), (TEST, shares.test)):
        if split in earlier.held_out:
            for row, document, overlap in division.training_overlaps(earlier.held_out[split]):
                if not trained_whole[row]:
                    label = split if share else DROPPED
                    division.move(row, document, overlap, TRAIN, label, HELD_BEFORE)


def find_unseen(
    division: Division,
    earlier: Fingerprints,
    rows: np.ndarray,
    hashes: np.ndarray,
    sizes: np.ndarray,
    shares: Shares,
) -> np.ndarray:
    """Enough of `rows` to fill the held-out splits from, none of which was mostly trained on."""
    enough = 4 * min((shares.val + shares.test) * sizes[rows].sum(), 2 * MAX_HELD_OUT_BYTES)
    rows = rows[~(earlier.had(hashes[rows], TRAIN) | earlier.had(hashes[rows], CARVED))]
    rows = rows[np.argsort(hashes[rows], kind="stable")]  # the order in which they are held out
    rounds = (np.cumsum(sizes[rows]) - sizes[rows]) // max(enough, 2**20)
    unseen: list[int] = []
    for number in range(SEARCH_ROUNDS):
        for own, documents in division.units.read(np.sort(rows[rounds == number])):
            seen = earlier.trained_passages(list(map(scored_text, documents)))
            unseen += [row for n, row in enumerate(own) if n not in seen or seen[n].share < 0.5]
        if sizes[unseen].sum() >= enough / 2:
            break
    return np.array(unseen, np.int64)


def longest_unseen(text: str, earlier: Fingerprints, taken: list[Span]) -> Span:
    """The longest stretch of a book that was not trained on, and is not `taken`."""
    seen = earlier.trained_passages([text]).get(0, Overlap([], 0)).spans
    best, position = (0, 0), 0
    for start, end in sorted([*seen, *taken, (len(text), len(text))]):
        if start - position > best[1] - best[0]:
            best = position, start
        position = max(position, end)
    return best


def release_the_seen(
    division: Division, earlier: Fingerprints, hashes: np.ndarray, given: np.ndarray
) -> None:
    """Move what was trained on from the held-out splits to training; or drop it, if `given`."""
    held_out, trained_whole = list(division.held_out()), earlier.had(hashes, TRAIN)
    seen = earlier.trained_passages([scored_text(text) for *_, text in held_out])
    for number, (row, document, (start, end, split), _) in enumerate(held_out):
        overlap = Overlap([(0, end - start)], 1) if trained_whole[row] else seen.get(number)
        if overlap:
            spans = [(start + first, start + last) for first, last in overlap.spans]
            label = DROPPED if given[row] else TRAIN
            division.move(
                row, document, overlap._replace(spans=spans), split, label, TRAINED_BEFORE
            )
