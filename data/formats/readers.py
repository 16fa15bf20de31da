"""Files to documents."""

import codecs
import io
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple, TextIO

from .. import builtin
from ..document import Document
from ..errors import DataError
from ..sources import CODE, PROSE, TABLES, File, Source
from . import chats, pairs, records
from .columns import NoText, chat_columns, document_of, holds_settings, storable, text_column
from .fields import (
    ENOUGH_IF_USUAL,
    ENOUGH_IN_THE_END,
    USUAL_NAMES,
    FieldReport,
    Sizes,
    is_usual,
    measure,
)
from .layouts import unwrap
from .records import Malformed, Record
from .texts import ALONE, ALSO_BESIDE_TEXT, in_parts, notebook_cells, text_documents
from .unpacking import open_unpacked

_SKIP_HINT = "--skip_bad_records=True skips it"
HEAD_RECORDS = 100  # by which the text's field is chosen
_JSON_WITH_COMMENTS = re.compile(r"(?s)\s*(/[/*]|\{.*(\s/[/*]|,\s*[]}]))")  # as in tsconfig.json


class _Binary(Exception):
    pass


class _Settings(Exception):
    pass


def read_documents(
    source: Source, files: list[File], skipped: Counter[str], fields: FieldReport | None = None
) -> Iterator[Document]:
    """The documents of `files` as they are, but for line ends. Counts what it skips."""
    try:
        codecs.lookup(source.encoding)
    except LookupError:
        raise DataError(f"encoding={source.encoding} is not an encoding Python knows") from None
    room = float("inf") if source.max_mb is None else source.max_mb * 1e6
    for file in files:
        with closing(_read_file(source, file, skipped, fields or FieldReport())) as documents:
            for document in documents:
                yield Document(*document[:-1], file.name)  # twice as fast as _replace
                room -= len(document.text)
                if room <= 0:
                    return


def _read_file(
    source: Source, file: File, skipped: Counter[str], fields: FieldReport
) -> Generator[Document, None, None]:

    def as_asked(documents: Iterable[Document]) -> Iterable[Document]:
        """For chat, each text is a record."""
        if not source.chat:
            return documents
        rows = ((f"record {n}", found.text) for n, found in enumerate(documents, 1))
        return _record_documents(source, file, rows, "", skipped, fields.left_out)

    if file.name.startswith(builtin.PREFIX):
        yield from as_asked(builtin.documents(file.name))
        return
    file_format, kind = source.format_of(file), source.kind or file.kind
    try:
        if file_format not in (None, "text"):
            try:
                yield from _table_documents(source, file, skipped, fields)
                return
            except _Settings:
                fields.read_whole.append(file.name)
                kind = "code"
        with _open_text(source, file) as text:
            if file.suffix == ".ipynb" and not file_format:
                if (cells := notebook_cells(text.read(records.MAX_RECORD_CHARS))) is None:
                    raise _Binary
                text = io.StringIO(storable(cells))
            yield from as_asked(text_documents(text, kind, _separator(source, file, kind)))
        return
    except _Binary:
        if not file.in_folder:
            raise DataError(f"{file.name} is not text; unpack it or convert it first") from None
        skipped["binary"] += 1
        return
    except UnicodeError:
        encoding = source.encoding.removesuffix("-sig").upper()
        problem = (
            f"{file.name}, line {_undecodable_line(source, file)}: not {encoding} text, or a NUL. "
            "Name its encoding, as in --encoding=cp1252 or --encoding=utf-16"
        )
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "filename", None) not in (None, file.name):
            raise  # the cache's disk, not this file
        problem = f"{file.name} cannot be read: {error}"
    if not source.skip_bad_records:
        raise DataError(f"{problem}; {_SKIP_HINT}")
    skipped["unreadable"] += 1


def _separator(source: Source, file: File, kind: str) -> re.Pattern[str] | None:
    """Code may spell the marker anywhere; Markdown and formatted chats, within a line."""
    if file.suffix in CODE:
        return None
    spelled = source.chat or kind != "prose" or file.suffix in (".md", ".markdown", ".rst")
    return ALONE if spelled else ALSO_BESIDE_TEXT


@contextmanager
def _open_text(source: Source, file: File, errors: str = "strict") -> Iterator[TextIO]:
    with open_unpacked(file) as stream:
        head = stream.peek(4096)[:4096]  # type: ignore[attr-defined]
        has_nul = b"\0" in head and not re.match(r"utf.?(16|32)", source.encoding.lower())
        named_as_text = file.suffix in PROSE | CODE | TABLES.keys()
        if head.startswith(b"%PDF-") or (has_nul and not named_as_text):
            raise _Binary
        if has_nul and errors == "strict":
            raise UnicodeError  # UTF-16 without a BOM is valid UTF-8, and nonsense
        yield io.TextIOWrapper(stream, source.encoding, errors)


def _undecodable_line(source: Source, file: File) -> int:
    with _open_text(source, file, errors="replace") as text:
        bad = (number for number, line in enumerate(text, 1) if "\ufffd" in line or "\0" in line)
        try:
            return next(bad, 1)
        except UnicodeError:
            return 1


def _wanted_names(source: Source) -> tuple[str, ...]:
    if source.chat:
        more = () if source.records == "chats" else pairs.KEYS
        return *chats.KEYS, *more, *chat_columns(source).values()
    return (source.text_column.casefold(),) if source.text_column else USUAL_NAMES


def _values(source: Source, file: File, names: tuple[str, ...]) -> Iterator[Record]:
    if not (file_format := source.format_of(file)):
        raise DataError(f"{file.name} must be JSON, JSON lines, CSV, TSV, parquet or Arrow")

    def wanted(name: str) -> bool:
        return name.casefold() in names

    if file_format in ("parquet", "arrow"):
        rows = records.parquet_rows if file_format == "parquet" else records.arrow_rows
        with open_unpacked(file, seekable=True) as stream:
            any_column = source.format_record or source.records == "prompts"  # a config's code may
            yield from rows(stream, (lambda _: True) if any_column else wanted)
        return
    with _open_text(source, file) as text:
        if file_format == "jsonl":
            yield from records.json_lines(text)
        elif file_format == "json":
            yield from records.json_values(text)
        else:
            separator = "\t" if file_format == "tsv" else ","
            yield from records.csv_rows(text, separator, wanted, source.csv_header)


class _Table(NamedTuple):
    rows: Iterator[Record]
    only: Any = None  # the value of a JSON file that is one object
    wrapper: str = ""  # where in that the rows are
    beside: Any = None  # and the rest of it


def _is_one_object(source: Source, file: File) -> bool:
    if source.format_of(file) != "json":
        return False
    with _open_text(source, file) as text:
        return not text.read(2**16).lstrip().startswith("[")


def _open_table(source: Source, file: File, names: tuple[str, ...]) -> _Table:
    """A JSON file of one object is a record, or wraps a list of them, as in {"data": [...]}."""
    values = _values(source, file, names)
    head = list(islice(values, 2))
    only = head[0][1] if len(head) == 1 and _is_one_object(source, file) else None
    if found := unwrap(only, names, by_column=not source.chat):
        rows = ((f"record {number}", item) for number, item in enumerate(found.records, 1))
        return _Table(rows, only, found.path, found.beside)
    return _Table(chain(head, values), only)


def read_records(source: Source, file: File, names: tuple[str, ...]) -> Iterator[Record]:
    """`names` are those of the columns looked for, by which a header is recognised."""
    return _open_table(source, file, names).rows


def _is_settings_file(source: Source, file: File, only: Any) -> bool:
    """Such as a source tree's package.json."""
    if not file.in_folder or source.chat or source.file_format:
        return False
    if not isinstance(only, dict | Malformed):
        return False
    if isinstance(only, Malformed):
        with _open_text(source, file) as text:
            return bool(_JSON_WITH_COMMENTS.match(text.read(2**16)))
    asked = (source.text_column or "").casefold()
    has_asked = asked and any(path.endswith(asked) for path in measure([only], True).values)
    return not has_asked and holds_settings(only)


def _table_documents(
    source: Source, file: File, skipped: Counter[str], fields: FieldReport
) -> Iterator[Document]:
    rows, only, wrapper, beside = _open_table(source, file, _wanted_names(source))
    if _is_settings_file(source, file, only):
        raise _Settings
    sizes, read = measure([beside]), 0
    if source.chat:
        fields.left_out.update(sizes.values)
        yield from _record_documents(source, file, rows, "", skipped, fields.left_out)
        return
    head = list(islice(rows, HEAD_RECORDS))
    examples = [record for _, record in head if not isinstance(record, Malformed)]
    if not head and source.csv_header and source.format_of(file) in ("csv", "tsv"):
        skipped["tables with only a header"] += 1
    try:
        column = text_column(source, file, examples, wrapper, beside)
    except DataError as error:
        is_object = file.in_folder and isinstance(only, dict) and not source.text_column
        if is_object and not wrapper and holds_settings(only, most_prose=2 / 3):
            raise _Settings from None
        if not (file.in_folder and isinstance(error, NoText)):
            raise
        skipped["tables with no text field"] += 1
        return
    try:
        rows = chain(head, rows)
        for document in _record_documents(source, file, rows, column, skipped, Counter(), sizes):
            read += len(document.text)
            yield document
    finally:  # also when the reader has had enough
        share = fields.add(column, read, sizes)
    if (
        share < (ENOUGH_IF_USUAL if is_usual(column) else ENOUGH_IN_THE_END)
        and not source.text_column
    ):
        raise DataError(
            f"{file.name}: the field {column!r} has only {share:.0%} of the text. Its fields: "
            f"{sizes.listing()}. Name one with --text_column=NAME"
        )


def _record_documents(
    source: Source,
    file: File,
    rows: Iterator[Record],
    column: str,
    skipped: Counter[str],
    unused: Counter[str],
    sizes: Sizes | None = None,
) -> Iterator[Document]:
    renamed = chat_columns(source)
    kind = source.kind or ("code" if column.rpartition(".")[2] == "code" else "prose")
    for place, record in rows:
        found: Document | Malformed | str = record
        if not isinstance(record, Malformed):
            found = document_of(source, record, column, renamed, unused)
        if isinstance(found, Document):
            if sizes and type(record) is not str:
                sizes.add(record)
            yield from [found] if source.chat else in_parts(found.text, kind, True, found.score)
        elif isinstance(found, str):
            skipped[found] += 1
        elif source.skip_bad_records:
            skipped["malformed records"] += 1
        else:
            raise DataError(f"{file.name}, {place}: {found.reason}; {_SKIP_HINT}")
