"""Fingerprints of what a run, or a line of runs, trained on and held out. They hold no text."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from pathlib import Path

import numpy as np

from ..document import Document
from ..errors import DataError
from ..storage import read_arrays, write_arrays
from . import duplicates
from .passages import GRAM_BITS, GramSet, Overlap, overlaps, scored_text
from .splits import CARVED, TEST, TRAIN, VAL

FORMAT_VERSION = 1
FILE_NAME = "fingerprints.safetensors"
# A large text keeps fewer grams: up to this many bytes, one for every so many words.
STRIDES = {16e6: 8, 128e6: 16, 1e9: 32, float("inf"): 64}
SPLIT_LABELS = (
    TRAIN,
    VAL,
    TEST,
    CARVED,
)  # here, CARVED is any document that was only partly trained on
_NONE = np.zeros(0, np.uint64)


def stride_for(text_bytes: int) -> int:
    return next(stride for most, stride in STRIDES.items() if text_bytes <= most)


def document_ids(hashes: np.ndarray) -> np.ndarray:
    return hashes >> np.uint64(64 - GRAM_BITS)


def _packed(values: np.ndarray) -> np.ndarray:
    return values.astype("<u8").view(np.uint8).reshape(-1, 8)[:, : GRAM_BITS // 8].copy()


def _unpacked(packed: np.ndarray) -> np.ndarray:
    return np.pad(packed, ((0, 0), (0, 8 - packed.shape[1]))).view("<u8").ravel()


@dataclass
class Fingerprints:
    """Boilerplate, which many documents share, is in none of the sets of grams."""

    trained: dict[int, GramSet] = field(default_factory=dict)  # by stride
    held_out: dict[int, GramSet] = field(default_factory=dict)  # by split
    documents: dict[int, GramSet] = field(default_factory=dict)  # whole ones' ids, by label

    def _sets(self) -> Iterable[tuple[str, dict[int, GramSet], int]]:
        kinds = {"trained": STRIDES.values(), "held_out": (VAL, TEST), "documents": SPLIT_LABELS}
        return ((f"{n}.{key}", getattr(self, n), key) for n, keys in kinds.items() for key in keys)

    def _arrays(self) -> dict[str, np.ndarray]:
        arrays = {}
        for name, sets, key in self._sets():
            grams = sets.get(key) or GramSet(_NONE)
            arrays[name] = _packed(grams.values)
            arrays[f"{name}.needed"] = grams.needed[: len(grams) * (sets is self.held_out)]
        return arrays

    @property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for name, array in self._arrays().items():
            digest.update(name.encode() + array.tobytes())
        return digest.hexdigest()[:16]

    def save(self, path: Path) -> None:
        write_arrays(path, self._arrays() | {"format_version": np.array([FORMAT_VERSION])})

    @classmethod
    def load(cls, path: Path) -> "Fingerprints":
        if read_arrays(path, "format_version")[0][0] > FORMAT_VERSION:
            raise DataError(f"{path} is newer than this slmkit reads; upgrade slmkit")
        loaded = cls()
        for name, sets, key in loaded._sets():
            packed, needed = read_arrays(path, name, f"{name}.needed")
            if len(packed):
                stride = key if sets is loaded.trained else 1
                sets[key] = GramSet(_unpacked(packed), needed if len(needed) else None, stride)
        return loaded

    def __or__(self, other: "Fingerprints") -> "Fingerprints":
        both = Fingerprints()
        each = zip(both._sets(), self._sets(), other._sets(), strict=True)
        for (_, into, key), (_, ours, _), (_, theirs, _) in each:
            if parts := [sets[key] for sets in (ours, theirs) if key in sets]:
                into[key] = reduce(or_, parts)
        return both

    def had(self, hashes: np.ndarray, label: int) -> np.ndarray:
        """Which of the documents with these `hashes` met that label, just as they are."""
        found = np.zeros(len(hashes), bool)
        if known := self.documents.get(label):
            found[known.find(document_ids(hashes))[0]] = True
        return found

    def share_in(self, other: "Fingerprints") -> float:
        """The share of these training documents that are training documents of `other` too."""

        def trained_on(known: Fingerprints) -> np.ndarray:
            found = filter(None, map(known.documents.get, (TRAIN, CARVED)))
            return np.concatenate([_NONE, *(grams.values for grams in found)])

        own = trained_on(self)
        return np.isin(own, trained_on(other)).sum() / max(1, len(own))

    def trained_passages(self, texts: list[str]) -> dict[int, Overlap]:
        """By their numbers, the texts that have any."""
        found: dict[int, Overlap] = {}
        for grams in self.trained.values():
            for number, overlap in overlaps(texts, grams).items():
                both = overlap.spans + found.get(number, overlap).spans
                found[number] = Overlap.of(texts[number], both)
        return found

    def trained_bytes(self, documents: list[Document]) -> tuple[float, int]:
        """About how many of the documents' scored bytes were trained on, and how many there are."""
        texts = list(map(scored_text, documents))
        hashes = duplicates.hashes(document.text.encode().strip() for document in documents)
        shares = self.had(hashes, TRAIN).astype(float)
        for number, overlap in self.trained_passages(texts).items():
            shares[number] = max(shares[number], overlap.share)
        sizes = [len(text.encode()) for text in texts]
        return float(shares @ sizes), sum(sizes)
