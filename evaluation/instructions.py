"""An instruction that a rule can check: write a story that uses these words."""

import random
import re
from collections import Counter
from collections.abc import Sequence

from slmkit.data.curation.scripts import any_word

_OPENING = "Write a story that uses the words: "
_REQUEST = re.compile(rf"{_OPENING}([^.。\n]+)[.。]")
_COMMON = set(
    "about after again all and are around asked back because big but came can could day did down "
    "felt for found friend friends from fun had happy has have help her him his into its just "
    "like liked little lived loved make many mom named not now once one other out play played "
    "said saw says she some that the their them then there they this time together too upon very "
    "want wanted was went were what when will with would you your".split()
)


def telling_words(text: str) -> Counter[str]:
    """Those of an English text, without names and without the words that every story has."""
    return Counter(word for word in re.findall(r"\b[a-z]{3,}\b", text) if word not in _COMMON)


def key_words(story: str) -> list[str]:
    """The three words that a story is most about, shuffled; none if it has too few."""
    words = [word for word, _ in telling_words(story).most_common(3)]
    return random.Random(story).sample(words, 3) if len(words) == 3 else []


def ask_for_story(words: Sequence[str]) -> str:
    return f"{_OPENING}{', '.join(words)}."


def words_asked(prompt: str) -> list[str]:
    """Those of the last such request in `prompt`, if it has one."""
    requests = _REQUEST.findall(prompt)
    return re.split(", |[，、] ?", requests[-1]) if requests else []


def words_used(words: Sequence[str], reply: str) -> list[bool]:
    """In any letter case, and with the usual endings.

    >>> words_used(["jump", "cat", "Tree"], "She jumped to catch the tree.")
    [True, False, True]
    """
    return [bool(any_word([word], ending="(s|es|d|ed|ing)?").search(reply)) for word in words]
