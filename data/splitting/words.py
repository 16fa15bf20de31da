"""Texts as hashed words, without their letter case, spacing or punctuation.

Runs store hashes that are made from these, so a change here needs a new format version.
"""

from typing import NamedTuple

import numpy as np

MIX = np.uint64(0x9E3779B97F4A7C15)
GAP_BYTES = 8  # between two texts
_GAP = bytes(GAP_BYTES)
_FOLD = bytes(  # lower case, and all ASCII but letters and digits to a blank
    ord(chr(byte).lower()) if chr(byte).isalnum() else 0 for byte in range(128)
) + bytes(range(128, 256))
_FIRST_BYTES = np.array([256**count - 1 for count in range(9)], dtype=np.uint64)


def scramble(values: np.ndarray) -> np.ndarray:
    values = values * MIX
    return values ^ (values >> np.uint64(29))


class Words(NamedTuple):
    """Those of several texts, end to end."""

    hashes: np.ndarray
    offsets: np.ndarray  # where each text's words start, and then their number
    starts: np.ndarray  # in bytes, from the start of the first text
    ends: np.ndarray

    def shifted(self, values: np.ndarray, distance: int) -> np.ndarray:
        """For each word, the value `distance` words later, or 0 past the end of its text."""
        following = np.zeros_like(values)
        following[:-distance] = values[distance:]
        for back in range(1, distance + 1):
            following[self.offsets[self.offsets >= back] - back] = 0
        return following

    def five_grams(self) -> np.ndarray:
        """A hash of the run of five words from every word on."""
        grams = self.hashes
        for distance in range(1, 5):
            grams = grams * MIX + self.shifted(self.hashes, distance)
        return scramble(grams)


def _beyond_ascii(letters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places of punctuation's bytes, and of the characters that are words by themselves."""
    leads = np.flatnonzero(letters >= 0xC2)
    first, second, third = (letters[leads + n].astype(np.int32) for n in range(3))
    code = (first & 15) << 12 | (second & 63) << 6 | third & 63  # of a three-byte character
    code[(first < 0xE0) | (first >= 0xF0)] = 0

    def within(*ranges: tuple[int, int]) -> np.ndarray:
        return np.any([(low <= code) & (code <= high) for low, high in ranges], axis=0)

    wide = within((0x2000, 0x206F), (0x3000, 0x3004), (0x3008, 0x301F), (0xFF01, 0xFF0F))
    wide |= within((0xFF1A, 0xFF1F))
    narrow = first == 0xC2  # guillemets, the no-break space and other signs
    blanks = [leads[wide] + n for n in range(3)] + [leads[narrow] + n for n in range(2)]
    # Thai and Lao, Burmese, Khmer, and everything from Chinese on, have no spaces to go by.
    alone = within((0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF)) | (first >= 0xE3)
    return np.concatenate(blanks), leads[alone & ~wide]


def find_words(texts: list[bytes]) -> Words:
    """
    >>> a, b = (find_words([text.encode()]) for text in ("“It's 字!”", "it s\\n字"))
    >>> a.hashes.tolist() == b.hashes.tolist(), b.starts.tolist(), b.ends.tolist()
    (True, [0, 3, 5], [2, 4, 8])
    """
    folded = bytearray(_GAP + _GAP.join(texts) + _GAP + _GAP).translate(_FOLD)
    letters, alone = np.frombuffer(folded, np.uint8), np.zeros(0, np.int64)
    if not folded.isascii():
        blanks, alone = _beyond_ascii(letters)
        letters[blanks] = 0
    in_word = letters != 0
    begins, finishes = in_word[1:] > in_word[:-1], in_word[1:] < in_word[:-1]
    cuts = alone[in_word[alone - 1]] - 1
    begins[cuts] = finishes[cuts] = True
    starts, ends = np.flatnonzero(begins) + 1, np.flatnonzero(finishes) + 1
    # A word is known by its length and its first and last eight bytes, read as integers.
    eight = np.ndarray(len(letters) - 7, "<u8", folded, strides=(1,))
    hashes = eight[starts] & _FIRST_BYTES[np.minimum(ends - starts, 8)]
    long = np.flatnonzero(ends - starts > 8)
    hashes[long] += scramble(eight[ends[long] - 8] + (ends - starts)[long].astype(np.uint64))

    text_ends = np.cumsum([len(text) + len(_GAP) for text in texts], dtype=np.int64)
    offsets = np.concatenate([[0], np.searchsorted(starts, text_ends)])
    return Words(scramble(hashes), offsets, starts - len(_GAP), ends - len(_GAP))
