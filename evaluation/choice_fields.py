"""Finding the parts of a question in a record, and knowing which text was left out."""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Any

from slmkit.common.errors import UserError
from slmkit.data.formats.columns import storable
from slmkit.data.formats.fields import lookup
from slmkit.data.formats.records import Malformed, parse_json

Columns = dict[str, list[str]]  # each part that --columns names, and its keys

USUAL_KEYS = {
    "question": ("question.stem", "question", "query", "goal", "prompt"),
    "passage": ("passage", "article", "context", "ctx", "paragraph", "story", "premise"),
    "choices": ("choices", "question.choices", "options", "endings", "ending_options"),
    "answer": ("answer", "answerkey", "label", "gold"),
    "answer_from_1": (),
    "continuation": ("continuation",),
    "good": ("sentence_good", "good"),
    "bad": ("sentence_bad", "bad"),
}
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMPY_SPELLING = re.compile(rf"""({_QUOTED})(\s*(?=['"]))?|array(?=\()|,\s*dtype=[^)]*""")


class NotAQuestion(Exception):
    """Its argument is the reason."""


def read_columns(pairs: Sequence[str]) -> Columns:
    """
    >>> read_columns(["question=stem", "choices=first+second", "passage="])
    {'question': ['stem'], 'choices': ['first', 'second'], 'passage': []}
    """
    columns = {}
    for pair in pairs:
        part, equals, keys = map(str.strip, pair.casefold().partition("="))
        if part not in USUAL_KEYS or not equals:
            raise UserError(
                "columns must read like question=stem,choices=opts,answer=key: each left side is "
                f"one of {', '.join(USUAL_KEYS)}"
            )
        columns[part] = [key.strip() for key in keys.split("+") if key]
    return columns


def unpacked(value: Any) -> Any:
    """A list or dict that a table holds as text, in JSON's, Python's or numpy's spelling.

    >>> unpacked("{'text': array(['a' 'b'], dtype=object)}"), unpacked("[not a list")
    ({'text': ['a', 'b']}, '[not a list')
    """
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    if not isinstance(parsed := parse_json(value), Malformed):
        return parsed

    def as_python(match: re.Match[str]) -> str:
        # numpy prints no commas, and Python would join such neighbours into one string.
        return (match[1] or "") + ("" if match[2] is None else ",")

    try:
        return ast.literal_eval(_NUMPY_SPELLING.sub(as_python, value.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def as_text(value: Any, what: str) -> str:
    """Several texts are joined with spaces."""
    pieces = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(piece) in (str, int, float, bool) for piece in pieces):
        raise NotAQuestion(f"{what} must be text")
    return storable(" ".join(map(str, pieces)))


class Fields:
    """A record that remembers which of its keys were read."""

    def __init__(self, record: dict[str, Any], columns: Columns) -> None:
        self.record, self.columns = record, columns
        self.used: set[str] = set()

    def has(self, *keys: str) -> bool:
        try:
            for key in keys:
                lookup(self.record, key)
        except KeyError:
            return False
        return True

    def take(self, key: str) -> Any:
        if not self.has(key):
            raise NotAQuestion(f"the record has no {key!r}")
        self.used.add(key.casefold())
        return lookup(self.record, key)

    def text(self, key: str) -> str:
        if not (text := as_text(self.take(key), key).strip()):
            raise NotAQuestion(f"{key} is empty")
        return text

    def part(self, part: str) -> Any:
        """From the keys that --columns gives it, or its first usual key with a value, or None."""
        if part in self.columns:
            values = [self.take(key) for key in self.columns[part]]
            return values if len(values) > 1 else next(iter(values), None)
        claimed = {key for keys in self.columns.values() for key in keys}
        present = (key for key in USUAL_KEYS[part] if key not in claimed and self.has(key))
        return next((value for value in map(self.take, present) if value not in (None, "")), None)

    def left_out(self) -> dict[str, str]:
        """The unread fields that hold text, each with its first text."""
        return dict(reversed(list(self._unread(self.record, "", depth=0))))

    def _unread(self, value: Any, path: str, depth: int) -> Iterator[tuple[str, str]]:
        if path.casefold() in self.used or depth > 8:
            return
        if isinstance(value, str) and any(map(str.isalpha, value)):
            yield path, value
        elif isinstance(value, list):
            for item in value:
                yield from self._unread(item, path, depth + 1)
        elif isinstance(value, dict):
            for key, item in value.items():
                inner = f"{path}.{key}" if path else key.strip()
                yield from self._unread(item, inner, depth + 1)
