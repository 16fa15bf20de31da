"""What a word and a sentence are, also in the scripts that put no spaces between words.

No dictionary is used: a word in such a script is a stretch of the usual length. That is enough to
count words and to find repeats, so one threshold serves every language.
"""

import re
from collections.abc import Iterable

# Each of these is the inside of a character class.
_CHINESE_AND_JAPANESE = (
    "\u3005-\u3007\u3041-\u30fa\u30fc-\u312f\u31f0-\u31ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U0003ffff"
)
_THAI_AND_LAO = "\u0e01-\u0eff"
_BURMESE_AND_KHMER = "\u1000-\u1049\u104c-\u109f\u1780-\u17d3"
_KOREAN = "\u1100-\u11ff\u3131-\u318e\uac00-\ud7a3"
_UNSPACED = _CHINESE_AND_JAPANESE + _THAI_AND_LAO + _BURMESE_AND_KHMER
# Letters that touch the next word. Korean has spaces, but its particles follow without one.
TOUCHING = _UNSPACED + _KOREAN

_ASCII_BYTES = bytes(range(128))
_TOUCHING_LETTER = re.compile(f"[{TOUCHING}]")
_SPACED_LETTER = rf"[^\W{TOUCHING}]"
_WORD = re.compile(
    rf"[^\s{_UNSPACED}]+"
    rf"|(?:[{_CHINESE_AND_JAPANESE}]{{1,2}}|[{_THAI_AND_LAO}{_BURMESE_AND_KHMER}]{{1,4}})"
    rf"[^\w\s{_UNSPACED}]*"  # punctuation belongs to the word before it, as in English
)

_FULL_STOPS = "。｡！？။។।؟"
_LAST_MARKS = f".!?\"'”’»」』．…{_FULL_STOPS}"
_SENTENCE_END = re.compile(
    rf"[.!?．]+(?!{_SPACED_LETTER})|[{_FULL_STOPS}]+"
    rf"|\s(?<=[{_THAI_AND_LAO}]\s)\s*+(?=[{_THAI_AND_LAO}])"  # their full stop is a space
)
_THAI_OR_LAO_LETTER = re.compile(f"[{_THAI_AND_LAO}]")
_SHORTEST_SENTENCE = 5  # words; a heading or a menu entry has fewer


def has_touching_letters(text: str) -> bool:
    if text.isascii():
        return False
    # Several times as fast as searching all of an English text that has one curly quote.
    rest = text.encode(errors="ignore").translate(None, _ASCII_BYTES).decode()
    return bool(_TOUCHING_LETTER.search(rest))


def words(text: str) -> list[str]:
    """
    >>> words("It rains. 今天下雨了。用Python写")
    ['It', 'rains.', '今天', '下雨', '了。', '用', 'Python', '写']
    """
    return _WORD.findall(text) if has_touching_letters(text) else text.split()


def count_sentences(text: str) -> int:
    return len(_SENTENCE_END.findall(text))


def ends_like_a_sentence(line: str) -> bool:
    if _THAI_OR_LAO_LETTER.match(line[-1]):  # no mark tells, so the length must
        return len(words(line)) >= _SHORTEST_SENTENCE
    return line[-1] in _LAST_MARKS


def _spelling(word: str) -> str:
    """Where words are not spaced, a wrapped line may break inside one."""
    wrap = r"(?:\n[ \t]*+)?"
    letters = [re.escape(c) + (wrap if _TOUCHING_LETTER.match(c) else "") for c in word[:-1]]
    return "".join(letters) + re.escape(word[-1:])


def any_word(wanted: Iterable[str], ending: str = "") -> re.Pattern[str]:
    """Finds one of `wanted` in any letter case, but not inside a longer word of a spaced script.

    >>> any_word(["cat", "猫"]).findall("a catfish, 一只CAT, 小猫们")
    ['CAT', '猫']
    """
    start = rf"(?<!{_SPACED_LETTER}(?![{TOUCHING}]))"
    end = rf"(?!(?<![{TOUCHING}]){_SPACED_LETTER})"
    return re.compile(rf"{start}(?i:(?:{'|'.join(map(_spelling, wanted))}){ending}){end}")
