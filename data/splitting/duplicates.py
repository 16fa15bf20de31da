"""Finding identical documents, near copies (MinHash), and repeated lines or paragraphs."""

import hashlib
from collections.abc import Iterable

import numpy as np

from .words import find_words, scramble

SIGNATURE_BYTES = 128  # one byte of each of this many MinHash values
BAND = np.uint32  # documents are compared if any four-byte band of their signatures is equal
SIMILARITY = 0.7  # near copies share at least this much of their five-word runs (Jaccard)
MIN_REPEAT_CHARS = 40  # shorter lines, such as "The end.", repeat by nature


def hashes(texts: Iterable[bytes]) -> np.ndarray:
    """A 64-bit hash of each text."""
    return np.frombuffer(b"".join([hashlib.sha1(text).digest()[:8] for text in texts]), "<u8")


def signatures(texts: list[bytes]) -> np.ndarray:
    """(texts, SIGNATURE_BYTES). Two rows agree in about the share of runs that their texts do."""
    words = find_words(texts)
    return sign(texts, words.five_grams(), words.offsets)


def sign(texts: list[bytes], shingles: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """`signatures`, given the hashes of the texts' five-word runs, and where each text's start."""
    from rensa import RMinHash

    if not texts:
        return np.zeros((0, SIGNATURE_BYTES), np.uint8)
    matrix = RMinHash.digest_matrix_from_flat_token_hashes(
        shingles, offsets.astype(np.uint64), SIGNATURE_BYTES, 0
    )
    result = (scramble(np.array(matrix.to_rows(), dtype=np.uint64)) >> np.uint64(56)).astype(
        np.uint8
    )
    for row in np.flatnonzero(np.diff(offsets) == 0):  # no words: like nothing but itself
        result[row] = np.frombuffer(hashlib.shake_128(texts[row]).digest(SIGNATURE_BYTES), np.uint8)
    return result


def first_equal(keys: np.ndarray) -> np.ndarray:
    """For each key, the position where it first occurs.

    >>> first_equal(np.array([7, 3, 7, 7, 3])).tolist()
    [0, 1, 0, 0, 1]
    """
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first[inverse]


def near_copies(signature: np.ndarray) -> np.ndarray:
    """Pairs of rows, (2, pairs), that link every set of near copies together."""
    rows = np.arange(len(signature))
    label = rows  # the first row of the set that each is in so far
    for band in signature.view(BAND).T:
        keys = np.sort(band.astype(np.uint64) << np.uint64(32) | rows.astype(np.uint64))
        order, values = keys.astype(np.uint32), keys >> np.uint64(32)
        same = np.flatnonzero(values[1:] == values[:-1])
        # Each row is compared with the one before it and with the first that has its band.
        later, before = order[same + 1], order[same]
        opens = np.diff(same, prepend=-2) > 1
        first = before[opens][np.cumsum(opens) - 1]
        candidates = np.hstack([[later, before], [later[~opens], first[~opens]]])
        candidates = candidates[:, label[candidates[0]] != label[candidates[1]]]
        links = []
        for block in np.array_split(candidates, candidates.shape[1] // 2**12 + 1, axis=1):
            equal = signature.take(block[0], axis=0) == signature.take(block[1], axis=0)
            agreeing = equal.view(np.uint8).sum(axis=1, dtype=np.uint8)
            links.append(label[block[:, agreeing >= SIMILARITY * SIGNATURE_BYTES]])
        label = groups(len(rows), np.hstack(links))[label]
    return np.stack([rows, label])[:, label != rows]


def groups(count: int, pairs: np.ndarray) -> np.ndarray:
    """For each of `count` items, the first item that a chain of `pairs` links it to.

    >>> groups(5, np.array([[4, 4], [3, 1]])).tolist()
    [0, 1, 2, 1, 1]
    """
    label = np.arange(count)
    while (label[pairs[0]] != label[pairs[1]]).any():
        ends = label[pairs]
        np.minimum.at(label, ends.max(axis=0), ends.min(axis=0))
        while (label[label] != label).any():
            label = label[label]
    return label


def passages(text: str, grain: str) -> tuple[str, list[str], list[int]]:
    """The separator, the lines or paragraphs, and which of them are long enough to compare."""
    separator = "\n" if grain == "lines" else "\n\n"
    pieces = text.split(separator)
    return (
        separator,
        pieces,
        [n for n, p in enumerate(pieces) if len(p.strip()) >= MIN_REPEAT_CHARS],
    )
