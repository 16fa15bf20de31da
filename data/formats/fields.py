"""Where a record's text is: measuring its fields, choosing one, and accounting for the rest.

A field's path joins its keys with dots, and passes through lists: `data.paragraphs.context`.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

USUAL_NAMES = ("text", "content", "code", "body", "story", "document", "article")
# The share of a file's text that a field needs, to be read without being asked for.
ENOUGH_IF_USUAL, ENOUGH_OTHERWISE = 1 / 3, 3 / 4
ENOUGH_IN_THE_END = 2 / 3  # in place of the latter, once the whole file is read
MAX_PATHS = 1000  # keys can be data, such as ids, and would never end
OTHER_FIELDS = "(other fields)"
_LETTER = re.compile(r"[^\x00-@\[-`{-\x7f]")  # or anything beyond ASCII


def _is_words(value: str) -> bool:
    return " " in value or value.rstrip(".!?").isalpha() or not value.isascii()


@lru_cache(MAX_PATHS)
def _path(outer: str, key: str) -> str:
    return (outer and f"{outer}.") + key.strip().casefold()


@dataclass
class Sizes:
    """Of each path's words, in characters. Ids, numbers, dates and addresses are no words."""

    characters: Counter[str] = field(default_factory=Counter)
    values: Counter[str] = field(default_factory=Counter)

    def add(self, record: Any, everything: bool = False) -> None:
        """With `everything`, any string with a letter counts."""
        pending = [("", record)]
        for path, value in pending:  # which grows as it goes
            if type(value) is dict:
                pending += [(_path(path, key), item) for key, item in value.items()]
            elif type(value) is list:
                pending += [(path, item) for item in value if type(item) not in (int, float)]
            elif type(value) is str and _LETTER.search(value) and (everything or _is_words(value)):
                if len(self.values) > MAX_PATHS and path not in self.values:
                    path = OTHER_FIELDS
                self.characters[path] += len(value)
                self.values[path] += 1

    def share(self, path: str) -> float:
        return self.characters[path] / max(1, self.characters.total())

    def listing(self) -> str:
        largest = self.characters.most_common(12)
        return ", ".join(f"{path[:60]!r} ({size:,} characters)" for path, size in largest)


def measure(records: Iterable[Any], everything: bool = False) -> Sizes:
    sizes = Sizes()
    for record in records:
        sizes.add(record, everything)
    return sizes


def is_usual(path: str) -> bool:
    return path.rpartition(".")[2] in USUAL_NAMES


def plain_choice(records: list[Any], beside: Any = None) -> str | None:
    """The path that plainly holds the text, if one does. `beside` is the rest of the file.

    >>> plain_choice([{"title": "Rain", "lines": ["It falls all day.", "It falls all night."]}])
    'lines'
    >>> plain_choice([{"question": "Why is that?", "answer": "Just because."}])
    """
    words, strings = measure([*records, beside]), measure(records, everything=True)
    if not words.characters.total():
        words = strings if len(strings.values) == 1 else words  # such as DNA, or formulas

    def share(path: str) -> float:
        others = words.characters.total() - words.characters[path]
        return strings.characters[path] / max(1, strings.characters[path] + others)

    if strings.characters["text"]:
        return "text" if share("text") >= ENOUGH_IF_USUAL else None
    if not words.characters.total():  # blank so far, or sums and other figures
        keys = (key.strip().casefold() for r in records if isinstance(r, dict) for key in r)
        return "text" if "text" in keys else None
    usual = [path for path in words.characters if is_usual(path) and share(path) >= ENOUGH_IF_USUAL]
    if len(usual) == 1:
        return usual[0]
    for path, _ in words.characters.most_common(1):
        if words.share(path) >= ENOUGH_OTHERWISE and path != OTHER_FIELDS:
            return path
    return None


def lookup(record: Any, name: str) -> Any:
    """`record[name]` in any letter case; `a.b` reaches inside, and through lists. Raises KeyError.

    >>> lookup({"A": [{"b": 1}, {"c": 2}, {"b": 3}]}, "a.b")
    [1, 3]
    """
    if isinstance(record, dict):
        if name in record:
            return record[name]
        by_name = {key.strip().casefold(): value for key, value in record.items()}
        if name.casefold() in by_name:
            return by_name[name.casefold()]
        outer, _, inner = name.casefold().partition(".")
        if inner and outer in by_name:
            return None if by_name[outer] is None else lookup(by_name[outer], inner)
    elif isinstance(record, list):
        found = []
        for item in record:
            try:
                found.append(lookup(item, name))
            except KeyError:
                continue
        if found or not record:
            return found
    raise KeyError(name)


def joined(value: Any) -> str:
    """A list's texts as lines, or as paragraphs if they have lines. Raises TypeError for no text.

    >>> joined([["a", "b"], ["c"]])
    'a\\nb\\n\\nc'
    """
    if isinstance(value, str | None):
        return value or ""
    if not isinstance(value, list):
        raise TypeError
    texts = [joined(item) for item in value]
    if all(text.endswith("\n") for text in texts[:-1]):
        return "".join(texts)
    return ("\n\n" if any("\n" in text for text in texts) else "\n").join(texts)


@dataclass
class FieldReport:
    """What became of the fields of a source's files."""

    read: Counter[str] = field(default_factory=Counter)  # characters, by path
    offered: Counter[str] = field(default_factory=Counter)  # of all fields, in those same files
    left_out: Counter[str] = field(default_factory=Counter)  # values with text, by path
    read_whole: list[str] = field(default_factory=list)  # JSON files that hold settings

    def add(self, path: str, characters: int, sizes: Sizes) -> float:
        """One file, of which `characters` were read at `path`. Returns their share of its text."""
        offered = characters + sizes.characters.total() - sizes.characters[path]
        self.read[path] += characters
        self.offered[path] += offered
        self.left_out.update({name: n for name, n in sizes.values.items() if name != path})
        return characters / offered if offered else 1.0

    def as_dict(self) -> dict[str, Any]:
        shares = {path: size / self.offered[path] for path, size in self.read.items() if size}
        left_out = dict(self.left_out.most_common(100))
        return {"read": shares, "left_out": left_out, "read_whole": len(self.read_whole)}


def describe_fields(report: dict[str, Any]) -> list[str]:
    """From `FieldReport.as_dict`."""
    lines = [
        f"read the field {path[:60]!r}, which has {share:.0%} of its files' text"
        for path, share in report["read"].items()
        if path
    ]
    if left_out := [f"{path[:60]!r} ({count:,})" for path, count in report["left_out"].items()]:
        more = f" and {len(left_out) - 12} more" if left_out[12:] else ""
        lines.append(f"left out the fields {', '.join(left_out[:12])}{more}")
    if report["read_whole"]:
        lines.append(f"read {report['read_whole']:,} JSON files of settings as they are")
    return lines
