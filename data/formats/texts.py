"""Plain text to documents, and a long document to parts."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from ..document import Document, Kind

PART_CHARS = 2**20  # a longer text travels in parts, so memory does not depend on its length
_MARKER = r"<\|endoftext\|>"
ALONE = re.compile(rf"\n[ \t]*{_MARKER}[ \t]*(?=\n)", re.IGNORECASE)
# At a line's end, or with the next text right behind it. A sentence that speaks of the marker
# has a space or a quote there.
ALSO_BESIDE_TEXT = re.compile(
    rf"{_MARKER}(?:[ \t]*(?=\n)|(?=[^\s.,;:)`'\"]|['\"]\w))", re.IGNORECASE
)


def in_parts(text: str, kind: Kind, starts: bool, score: float | None = None) -> Iterator[Document]:
    """`text` to its end, cut after a line (or else a word) where it is over `PART_CHARS`."""
    start = 0
    while len(text) - start > 2 * PART_CHARS:
        window = (start + PART_CHARS // 2, start + PART_CHARS)
        end = text.rfind("\n", *window) + 1 or max(text.rfind(" ", *window), 0) or window[1]
        yield Document(text[start:end], kind, starts, False, score)
        start, starts = end, False
    yield Document(text[start:], kind, starts, True, score)


def _before_marker(text: str) -> str:
    """Without the line ends and the indent that lead up to it."""
    unindented = text.rstrip(" \t")
    return (unindented if unindented.endswith("\n") else text).rstrip("\n")


def text_documents(
    file: TextIO, kind: Kind, separator: re.Pattern[str] | None
) -> Iterator[Document]:
    """One document, or those between the matches of `separator`."""
    held, starts, after_separator = "", True, False
    while block := file.read(PART_CHARS) + file.readline(PART_CHARS):
        pieces = [block]
        if separator and "<|" in block:
            # The added line ends let a separator be the first or the last line of the block.
            before = "\n" if held[-1:] in ("", "\n") else " "
            pieces = separator.split(f"{before}{block}\n")
            pieces[0] = pieces[0][1:]
            pieces[-1] = pieces[-1][:-1]
        for number, piece in enumerate(pieces):
            if number:
                if held.strip() or after_separator or not starts:
                    yield from in_parts(_before_marker(held), kind, starts)
                held, starts, after_separator = "", True, True
            held = held + piece if held or not after_separator else piece.lstrip("\n")
        *finished, last = in_parts(held, kind, starts)
        yield from finished
        held, starts = last.text, last.starts
    if not after_separator:
        yield Document(held, kind, starts)
    elif held.strip() or not starts:
        yield Document(held.rstrip("\n"), kind, starts)


def notebook_cells(notebook: str) -> str | None:
    """What was typed into it. Its outputs are pictures and logs, and can hold private data."""
    try:
        return "\n\n".join("".join(cell["source"]) for cell in json.loads(notebook)["cells"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
