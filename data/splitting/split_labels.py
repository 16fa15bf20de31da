"""What becomes of each curated text: dropped as a copy, or put in a split with its like."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..sources import Source
from . import duplicates, inheritance, splits
from .leaks import Division
from .lineage import Fingerprints
from .splits import CARVED, DROPPED, TRAIN, VAL, Shares
from .units import Units

LEAST_TO_CARVE = 2000  # characters of a book that are new since an earlier run
Arrays = dict[str, np.ndarray]  # of the units, with a row for each text


def _drop_copies(
    sources: Sequence[Source], owner: np.ndarray, units: Units, arrays: Arrays
) -> tuple[Division, np.ndarray]:
    """Also returns the number of the document that each text is a part of."""

    def where(setting: str) -> np.ndarray:
        return np.array([getattr(source, setting) for source in sources], bool)[owner]

    rows, (_, starts, ends) = np.arange(len(owner)), arrays["traits"].T.astype(bool)
    original = duplicates.first_equal(arrays["hashes"])
    near = duplicates.near_copies(units.column("signatures"))
    copies = duplicates.groups(len(rows), np.hstack([near, np.stack([rows, original])]))
    given = where("validation")
    exact = (original != rows) & where("drop_duplicates")
    leaks = given[copies] & ~given & ~exact
    similar = (copies != rows) & where("drop_near_duplicates") & ~exact & ~leaks

    continues = ~starts & ~np.roll(ends, 1) & (owner == np.roll(owner, 1)) & (rows > 0)
    document = np.maximum.accumulate(np.where(continues, 0, rows))
    links = np.hstack([np.stack([rows, copies]), np.stack([rows, document])])
    if any(source.records == "pairs" for source in sources):  # pairs with one prompt share a split
        same_prompt = duplicates.first_equal(units.column("prompt_hashes"))
        links = np.hstack([links, np.stack([rows, same_prompt])])
    split_labels = np.where(given, VAL, TRAIN).astype(np.uint8)
    division = Division(units, split_labels, duplicates.groups(len(rows), links))
    reasons = {"duplicate": exact, "near duplicate": similar, "copy of validation": leaks}
    for reason, marked in reasons.items():
        split_labels[marked] = DROPPED
        division.dropped[reason] = np.flatnonzero(marked).tolist()
    return division, document


def _groups_of_one_source(division: Division, owner: np.ndarray) -> np.ndarray:
    """-1 for a group in two sources, which one could hold out while the other trains on it."""
    group, kept = division.group, division.split_labels != DROPPED
    lowest, highest = (
        np.full(len(owner), len(owner) + owner.max(initial=0)),
        np.full(len(owner), -1),
    )
    np.minimum.at(lowest, group[kept], owner[kept])
    np.maximum.at(highest, group[kept], owner[kept])
    return np.where(lowest[group] == highest[group], group, -1)


def _carve_books(
    division: Division, hashes: np.ndarray, shares: Shares, earlier: Fingerprints | None
) -> None:
    books = division.split_labels == CARVED
    if earlier:
        books &= ~(earlier.had(hashes, TRAIN) | earlier.had(hashes, CARVED))
    for rows, documents in division.units.read(np.flatnonzero(books)):
        for row, document in zip(rows, documents, strict=True):
            pieces, whole = division.pieces_of(row, document), (0, len(document.text))
            taken = [(start, end) for start, end, split in pieces if split != TRAIN]
            new = inheritance.longest_unseen(document.text, earlier, taken) if earlier else whole
            if new == whole or new[1] - new[0] >= LEAST_TO_CARVE:
                for start, end, split in splits.carve(document.text, new, shares):
                    pieces = splits.relabelled(pieces, (start, end), TRAIN, split)
                division.pieces[row] = pieces


def divide(
    sources: Sequence[Source],
    owner: np.ndarray,
    units: Units,
    arrays: Arrays,
    shares: Shares,
    earlier: Fingerprints | None,
) -> Division:
    """`owner` is each text's source. `earlier` is of the runs that this one goes on from."""
    division, document = _drop_copies(sources, owner, units, arrays)
    split_labels, sizes, hashes = division.split_labels, arrays["sizes"], arrays["hashes"]
    group, given = _groups_of_one_source(division, owner), split_labels == VAL
    if earlier:
        inheritance.hold_out_again(division, earlier, hashes, shares)
    for index, source in enumerate(sources):
        own = np.flatnonzero((owner == index) & (split_labels != DROPPED) & ~given)
        held: Counter[int] = Counter(dict(enumerate(np.bincount(split_labels[own], sizes[own]))))
        barred = np.zeros(len(own), bool)
        if earlier:
            in_pieces = [row for row in division.pieces if owner[row] == index]
            for start, end, split in (piece for row in in_pieces for piece in division.pieces[row]):
                held[split] += end - start  # characters, which are bytes enough for this
            open_rows = np.setdiff1d(own[split_labels[own] == TRAIN], in_pieces)
            unseen = inheritance.find_unseen(division, earlier, open_rows, hashes, sizes, shares)
            barred = np.isin(group[own], group[np.setdiff1d(own, unseen)])
        known = sizes[own], document[own], group[own], hashes[own]
        chosen = splits.assign(*known, shares, not source.chat, barred, held)
        split_labels[own] = np.where(split_labels[own] == TRAIN, chosen, split_labels[own])
    _carve_books(division, hashes, shares, earlier)
    if earlier:
        inheritance.release_the_seen(division, earlier, hashes, given)
    return division
