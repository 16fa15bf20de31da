"""Removing base64 from prose: pictures in `data:` URIs, and blocks of it on lines of their own."""

import re
from collections.abc import Iterator

from ..document import Document

Spans = Iterator[tuple[int, int]]

_DIGITS = "A-Za-z0-9+/"
_LINE_BREAK = r"[ \t]*+\r?\n[ \t>]*+"  # with the next line's indent or quotation marks

# In a URI, base64 may be in its URL-safe alphabet, escaped for a URL, HTML or JSON, and wrapped.
_URI_DIGITS = rf"(?:[{_DIGITS}_-]++|%[0-9A-Fa-f]{{2}}|&\#\w{{2,3}};|\\[/n])++"
_PAYLOAD = (
    rf"{_URI_DIGITS}(?:{_LINE_BREAK}(?=[{_DIGITS}]{{40}}){_URI_DIGITS})*+"
    rf"""(?:{_LINE_BREAK}[{_DIGITS}]*+(?==*[)"']|={{1,2}}\s*$))?={{0,2}}"""
)
_URI_PAYLOAD = re.compile(rf";base64,(?:{_LINE_BREAK})?({_PAYLOAD})", re.MULTILINE)
_URI_START = re.compile(r"data:[\w.+/;=-]*\Z", re.IGNORECASE)
# An image or a reference link, on a line where no quote has opened a string.
_MARKDOWN_LINK = re.compile(r"""^(?:(?:[^"'`]|\b'\b)*!\[[^\[\]]*\]\(| {0,3}\[[^\]]+\]: *<?)\Z""")
_SHORTEST_PAYLOAD = 32  # a shorter one is an example in a text about such URIs

_FULL_LINE = rf"[{_DIGITS}]{{60,}}+={{0,2}}(?=[ \t\r]*+$)"
_BLOCK = re.compile(rf"\n[ \t>]*+({_FULL_LINE}(?:{_LINE_BREAK}{_FULL_LINE})*+)", re.MULTILINE)
_LAST_LINE = re.compile(rf"{_LINE_BREAK}([{_DIGITS}]++={{0,2}})(?=[ \t\r]*+$)", re.MULTILINE)
_SHORTEST_BLOCK = 240  # four lines; hashes and tokens are shorter

_REST_OF_A_BLOB = re.compile(rf"[ \t>]*+({_PAYLOAD})", re.MULTILINE)


def _looks_encoded(text: str) -> bool:
    """Unlike words, paths, hexadecimal numbers and genes, it mixes both cases with digits."""
    sample = text[:: len(text) // 4000 * 2 + 1]
    capitals = sum(map(str.isupper, sample))
    return capitals > len(sample) / 5 and all(re.search(c, text) for c in ("[a-z]", "[0-9+/=]"))


def _data_uris(text: str) -> Spans:
    for payload in _URI_PAYLOAD.finditer(text) if ";" in text else ():
        uri = _URI_START.search(text, max(0, payload.start() - 200), payload.start())
        if uri and len(payload[1]) >= _SHORTEST_PAYLOAD:
            yield uri.start(), payload.end()


def _in_markdown(text: str, start: int) -> bool:
    return bool(_MARKDOWN_LINK.search(text[max(0, start - 500) : start].rpartition("\n")[2]))


def _end_of_block(text: str, end: int) -> int:
    """Its last line is shorter than the others, and must be told from a word that follows."""
    line = _LAST_LINE.match(text, end)
    if not line or text[end - 1] == "=" or len(line[1]) % 4:
        return end
    is_word = line[1].isalpha() and (line[1].istitle() or line[1].islower())
    return end if is_word else line.end()


def _blocks(document: Document) -> Spans:
    text = "\n" + document.text  # a pattern that starts with a literal is found quickly
    for block in _BLOCK.finditer(text):
        start, end = block.span(1)
        goes_on = not document.ends and end >= len(text) - 2
        is_long = end - start >= _SHORTEST_BLOCK or goes_on
        # Redaction replaces a private key whole, with the lines around it.
        is_key = "PRIVATE KEY" in text[max(0, start - 200) : start] and end - start < 9000
        if is_long and not is_key and _looks_encoded(block[1]):
            yield start - 1, _end_of_block(text, end) - 1


def _rest_of_a_blob(text: str) -> int:
    """Where a blob ends that began in the part before `text`, or 0.

    Parts are curated apart from each other, so only its looks can tell.
    """
    rest = _REST_OF_A_BLOB.match(text)
    if not rest:
        return 0
    is_closed = rest[1].endswith("=") or text.startswith((")", '"', "'"), rest.end())
    if len(rest[1]) < (8 if is_closed else 60):
        return 0
    is_zeros = not rest[1].strip("A=")
    return _end_of_block(text, rest.end()) if is_zeros or _looks_encoded(rest[1]) else 0


def remove_blobs(document: Document) -> tuple[str, int]:
    """The text without them, and how many began in it.

    >>> remove_blobs(Document(f"See ![a map](data:image/png;base64,{'iVBO' * 20}) here."))
    ('See ![a map]() here.', 1)
    """
    text, pieces, position = document.text, [], 0
    if document.kind == "prose":
        spans = sorted([*_data_uris(text), *_blocks(document)])
        position = 0 if document.starts else _rest_of_a_blob(text)
    elif document.kind == "code":  # a notebook is, with its Markdown cells
        spans = [span for span in _data_uris(text) if _in_markdown(text, span[0])]
    else:
        spans = []
    for start, end in spans:
        if start >= position:
            pieces.append(text[position:start])
        position = max(position, end)
    return "".join([*pieces, text[position:]]), len(pieces)
