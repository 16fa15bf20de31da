"""Keeping held-out text out of training, passage by passage, also across a line of runs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..document import CHAT_KINDS, Document
from .lineage import SPLIT_LABELS, Fingerprints, document_ids, stride_for
from .passages import (
    GRAM_BITS,
    GRAM_WORDS,
    MOST_SHARERS,
    PASSAGE_WORDS,
    STRIDE,
    GramSet,
    Hits,
    Overlap,
    find_hits,
    held_out_grams,
    located,
    shared_passages,
    trained_text,
)
from .splits import CARVED, DROPPED, TEST, TRAIN, VAL, Piece, cut_into, relabelled
from .units import Units

LONGEST_BOILERPLATE = 400  # words; the usual licence headers have up to 300
SCRAP_CHARS = 40  # so little is not worth a piece of its own
LEAK = "also in a held-out split"
_VERBS = {TRAIN: "kept in training", VAL: "held out", TEST: "held out", DROPPED: "cut"}


@dataclass
class Division:
    """Where each text of a corpus goes: whole, by its label, or in pieces."""

    units: Units
    split_labels: np.ndarray
    group: np.ndarray  # the same number for near copies, and for a long document's parts
    pieces: dict[int, list[Piece]] = field(default_factory=dict)  # by row
    dropped: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))  # by reason
    changed: Counter[tuple[str, int]] = field(default_factory=Counter)  # by reason and row
    boilerplate: list[np.ndarray] = field(default_factory=list)  # grams

    @property
    def training(self) -> np.ndarray:
        return (self.split_labels == TRAIN) | (self.split_labels == CARVED)

    def pieces_of(self, row: int, document: Document) -> list[Piece]:
        label = TRAIN if self.split_labels[row] == CARVED else int(self.split_labels[row])
        return self.pieces.get(row) or [(0, len(document.text), label)]

    def move(
        self, row: int, document: Document, overlap: Overlap, old: int, new: int, reason: str
    ) -> None:
        """Send those of the passages that are in split `old` to `new`. A chat goes whole."""
        if document.kind == "formatted" and overlap.share < 0.8:  # it may be the system prompt
            return
        before = pieces = self.pieces_of(row, document)
        whole = [(0, len(document.text))]
        for span in whole if document.kind in CHAT_KINDS else overlap.spans:
            pieces = relabelled(pieces, span, old, new, SCRAP_CHARS)
        if pieces == before:
            return
        self.pieces[row] = pieces
        if len(pieces) == 1:
            self.split_labels[row] = self.pieces.pop(row)[0][2]
        if self.split_labels[row] == DROPPED:
            self.dropped[reason].append(row)
        else:
            what = "passages" if row in self.pieces else "documents"
            self.changed[f"{what} {_VERBS[new]} ({reason})", row] += 1

    def held_out(self) -> Iterator[tuple[int, Document, Piece, Document]]:
        """Each held-out piece: its row, the whole document, where in that it is, and itself."""
        rows = np.union1d(
            np.flatnonzero(np.isin(self.split_labels, (VAL, TEST))), list(self.pieces)
        )
        for numbers, documents in self.units.read(rows.astype(np.int64)):
            for row, document in zip(numbers, documents, strict=True):
                for piece in self.pieces_of(row, document):
                    if piece[2] in (VAL, TEST):
                        yield row, document, piece, cut_into(document, piece)

    def training_overlaps(self, grams: GramSet) -> Iterator[tuple[int, Document, Overlap]]:
        """The training texts with passages from `grams`, other than boilerplate."""
        if not len(grams):
            return
        never_boilerplate = np.zeros(len(grams), bool)
        hits = self._hits(grams, never_boilerplate)
        never_boilerplate[hits.place[_in_long_runs(hits.text << 32 | hits.word, 1)]] = True
        sharers = _distinct(hits.place << 32 | self.group[hits.text])
        common = np.bincount(sharers >> 32, minlength=len(grams)) > MOST_SHARERS
        if (common & never_boilerplate).any():  # not all who share those were looked at
            hits = self._hits(grams, never_boilerplate)
        common &= ~never_boilerplate
        self.boilerplate.append(grams.values[common])
        # In a handful of short texts, what most of them share is their form.
        usual = np.bincount(sharers >> 32, minlength=len(grams)) > self.training.sum() / 2
        is_form = usual[hits.place] & (hits.length < 3 * PASSAGE_WORDS)
        passages = shared_passages(hits.where(~common[hits.place] & ~is_form), grams)
        for rows, documents in self.units.read(_distinct(passages[:, 0])):
            own_passages = passages[
                slice(*np.searchsorted(passages[:, 0], [rows[0], rows[-1] + 1]))
            ]
            overlaps = located(own_passages, dict(zip(rows, _compared(documents), strict=True)))
            yield from zip(rows, documents, overlaps.values(), strict=True)

    def _hits(self, grams: GramSet, never_boilerplate: np.ndarray) -> Hits:
        found = [Hits(*np.zeros((4, 0), np.int64))]
        for rows, documents in self.units.read(self._suspects(grams, never_boilerplate)):
            own = find_hits(_compared(documents), grams)
            found.append(own._replace(text=np.array(rows)[own.text]))
        return Hits(*map(np.concatenate, zip(*found, strict=True)))

    def _suspects(self, grams: GramSet, never_boilerplate: np.ndarray) -> np.ndarray:
        """The rows worth reading again, going by the few grams that each unit keeps."""
        training, found = self.training, []
        for values, rows, words in self.units.grams():
            hits, places = grams.find(values)
            ends = np.searchsorted(rows, rows[hits], side="right") - 1
            # Two thirds of a short text would hit at least half of its grams.
            count = np.bincount(rows[hits] - rows[:1])[rows[hits] - rows[:1]] if len(hits) else hits
            short = (words[ends] < 2 * PASSAGE_WORDS) & (2 * count * STRIDE >= words[ends])
            found.append(
                np.stack([rows[hits], words[hits], places, short])[:, training[rows[hits]]]
            )
        rows, words, places, short = np.hstack(found)
        # Of the many that share boilerplate, a few are enough to show that it is that.
        pairs, pair = np.unique(places << 32 | self.group[rows], return_inverse=True)
        rank = np.arange(len(pairs)) - np.searchsorted(pairs, pairs >> 32 << 32)
        follows = (np.diff(rows, append=-1) == 0) & (np.diff(words, append=0) == STRIDE)
        three_in_a_row = follows & np.roll(follows, 1)  # as any whole passage gives
        telling = three_in_a_row | (short > 0) | (grams.needed[places] < PASSAGE_WORDS)
        return _distinct(rows[telling & ((rank[pair] <= MOST_SHARERS) | never_boilerplate[places])])


def _in_long_runs(keys: np.ndarray, stride: int) -> np.ndarray:
    """Which of the sorted places of words lie in a stretch too long to be boilerplate."""
    run = np.cumsum(np.diff(keys, prepend=-(2**40)) > stride + GRAM_WORDS + 2)
    return np.bincount(run)[run] * stride > LONGEST_BOILERPLATE


def _distinct(values: np.ndarray) -> np.ndarray:
    """As `np.unique`, whose hashing is many times slower than a sort on large integers."""
    values = np.sort(values)
    return values[np.diff(values, prepend=-1) != 0]


def _compared(documents: list[Document]) -> list[str]:
    return [trained_text(document, document.text.encode()).decode() for document in documents]


def stop_leaks(division: Division) -> dict[int, GramSet]:
    """Cut what is held out from the training texts. Returns each held-out split's grams."""
    held_out = list(division.held_out())
    grams = {
        split: held_out_grams([text for _, _, piece, text in held_out if piece[2] == split])
        for split in (VAL, TEST)
    }
    for row, document, overlap in division.training_overlaps(grams[VAL] | grams[TEST]):
        division.move(row, document, overlap, TRAIN, DROPPED, LEAK)
    boilerplate = np.concatenate([np.zeros(0, np.uint64), *division.boilerplate])
    return {split: own.without(boilerplate) for split, own in grams.items()}


def _boilerplate(division: Division, common: np.ndarray, stride: int) -> np.ndarray:
    """Those of the `common` grams that are part of no long stretch of them."""
    candidates = GramSet(common)
    is_short = np.ones(len(candidates), bool)
    for values, rows, words in division.units.grams() if len(common) else ():
        hits, places = candidates.find(values)
        in_step = words[hits] % stride == 0
        keys = (rows[hits] << 32 | words[hits])[in_step]
        is_short[places[in_step][_in_long_runs(keys, stride)]] = False
    return candidates.values[is_short]


def fingerprints_of(
    division: Division, held_out: dict[int, GramSet], hashes: np.ndarray, text_bytes: int
) -> Fingerprints:
    stride, training, kept = stride_for(text_bytes), division.training, []
    for values, rows, words in division.units.grams():
        chosen = training[rows] & (words % stride == 0)
        owners = division.group[rows[chosen]].astype(np.uint64) % np.uint64(2 ** (64 - GRAM_BITS))
        kept.append(values[chosen] << np.uint64(64 - GRAM_BITS) | owners)
    pairs = np.concatenate(kept)
    pairs.sort()
    values = pairs[np.diff(pairs, append=np.uint64(0)) != 0] >> np.uint64(64 - GRAM_BITS)
    common = _boilerplate(
        division, values[MOST_SHARERS:][values[MOST_SHARERS:] == values[:-MOST_SHARERS]], stride
    )
    trained = GramSet(values, stride=stride)
    trained = trained.without(np.concatenate([common, *(g.values for g in held_out.values())]))

    split_labels = division.split_labels.copy()
    split_labels[list(division.pieces)] = CARVED
    documents = {
        label: GramSet(document_ids(hashes[split_labels == label])) for label in SPLIT_LABELS
    }
    return Fingerprints({stride: trained}, held_out, documents)
