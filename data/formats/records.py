"""Files of records (JSON, JSON lines, CSV, TSV, parquet, Arrow), streamed one record at a time."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, BinaryIO, NamedTuple, TextIO

MAX_RECORD_CHARS = 64 * 2**20
MAX_PACKING_RATIO, ANY_RATIO_BYTES = 500, 10**8  # text packs by 3 to 10, and logs by about 50
_BLOCK, _ROWS = 2**20, 256
_BLANK = re.compile(r"\s*")


class Malformed(NamedTuple):
    """Stands in for a record that could not be read."""

    reason: str


Record = tuple[str, Any]  # where it is ("line 3"), and its value
Wanted = Callable[[str], bool]  # is this the name of a column that the caller looks for?
TOO_LONG = Malformed(f"a record is over the limit of {MAX_RECORD_CHARS:,} characters")
TOO_DEEP = Malformed("the JSON is nested too deeply")
TOO_PACKED = Malformed(f"it unpacks to over {MAX_PACKING_RATIO} times its size, which is the limit")


def unpacks_too_far(packed_bytes: int, unpacked_bytes: int) -> bool:
    return unpacked_bytes > max(ANY_RATIO_BYTES, MAX_PACKING_RATIO * packed_bytes)


class _LineTooLong(Exception):
    """Its argument is the line's number."""


def _not_json(error: ValueError) -> Malformed:
    return Malformed(f"not valid JSON ({getattr(error, 'msg', 'a number is too long')})")


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        return _not_json(error)
    except RecursionError:
        return TOO_DEEP


def _lines(file: TextIO, first: int) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS), ""), first):
        if len(line) >= MAX_RECORD_CHARS:
            raise _LineTooLong(number)
        yield line


def _up_to_a_long_line(rows: Iterator[Record]) -> Iterator[Record]:
    try:
        yield from rows
    except _LineTooLong as error:
        yield f"line {error}", TOO_LONG


def json_lines(file: TextIO, first_line: int = 1) -> Iterator[Record]:
    # Joining files leaves a BOM in the middle.
    lines = enumerate(
        (line.lstrip("\ufeff").strip() for line in _lines(file, first_line)), first_line
    )
    return _up_to_a_long_line((f"line {n}", parse_json(line)) for n, line in lines if line)


def json_values(file: TextIO) -> Iterator[Record]:
    """An array's items, JSON lines under the name .json, or one object."""
    line = 1
    while (first := file.read(1)).isspace():
        line += first == "\n"
    if first == "[":
        yield from _array_items(file, line)
        return
    head = first + file.readline(MAX_RECORD_CHARS)
    if len(head) >= MAX_RECORD_CHARS:
        yield f"line {line}", TOO_LONG
    elif not isinstance(value := parse_json(head), Malformed):
        yield f"line {line}", value
        yield from json_lines(file, line + 1)
    elif head:
        text = head + file.read(MAX_RECORD_CHARS)
        try:
            yield f"line {line}", TOO_LONG if file.read(1) else json.loads(text)
        except (ValueError, RecursionError) as error:
            yield f"line {line + getattr(error, 'lineno', 1) - 1}", parse_json(text)


def _array_items(file: TextIO, line: int) -> Iterator[Record]:
    decode, buffer, position, ended = json.JSONDecoder().raw_decode, "", 0, False

    def skip_blanks(start: int) -> int:
        return _BLANK.match(buffer, start).end()  # type: ignore[union-attr]

    while True:
        start = skip_blanks(position)
        try:
            if buffer[start : start + 1] == "]":
                if (buffer[start + 1 :] + file.read(_BLOCK)).strip():
                    yield f"line {line}", Malformed("more text follows the JSON array")
                return
            value, end = decode(buffer, start)
            end = skip_blanks(end)
            if buffer[end : end + 1] not in (",", "]"):
                raise json.JSONDecodeError("Expecting ',' or ']'", buffer, end)
        except RecursionError:
            yield f"line {line}", TOO_DEEP
            return
        except ValueError as error:
            if ended or len(buffer) - position > MAX_RECORD_CHARS:
                line += buffer.count("\n", position, getattr(error, "pos", start))
                unfinished = not ended and str(error).startswith("Unterminated")
                yield f"line {line}", TOO_LONG if unfinished else _not_json(error)
                return
            more = file.read(max(_BLOCK, len(buffer) - position))  # the item may just be cut off
            buffer, position, ended = buffer[position:] + more, 0, not more
            continue
        line += buffer.count("\n", position, start)
        yield f"line {line}", value
        line += buffer.count("\n", start, end)
        position = end + (buffer[end] == ",")


def _find_header(head: list[str], usual: str, wanted: Wanted) -> tuple[str, int]:
    """The separator, and the number of lines above the header (a title, blank rows, `sep=;`)."""
    candidates = []
    for separator in dict.fromkeys(usual + ",;\t|"):
        for number, line in enumerate(head):
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator), [])]
            filled = sum(map(bool, cells))
            named = any(map(wanted, cells))
            candidates.append(
                ((named, filled > 1, -number if filled else -99, filled), separator, number)
            )
    _, separator, number = max(candidates, key=lambda candidate: candidate[0])
    return separator, number


def csv_rows(
    file: TextIO, usual_separator: str, wanted: Wanted, has_header: bool = True
) -> Iterator[Record]:
    return _up_to_a_long_line(_csv_rows(_lines(file, 1), usual_separator, wanted, has_header))


def _csv_rows(
    rest: Iterator[str], usual_separator: str, wanted: Wanted, has_header: bool
) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    head = list(islice(rest, 10))
    if not head:
        return
    separator, above = _find_header([line[:_BLOCK] for line in head], usual_separator, wanted)
    if not has_header and above:  # no line may be passed over as a title
        separator, above = usual_separator, 0
    lines = chain(head[above:], rest)
    spaced = f"{separator} " in head[above]  # as typed by hand; otherwise a space is the text's own
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=spaced)
    header: list[str] = []
    while True:
        place = f"line {above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            yield place, Malformed(f"not valid CSV ({error}); is a quote left open?")
            continue
        if cells is None:
            return
        if not "".join(cells).strip():
            continue
        if not header and not has_header:
            header = [str(number) for number in range(1, len(cells) + 1)]
        if not header:
            header = [cell.strip() for cell in cells]
            while not header[-1]:
                header.pop()
            if twice := [name for name in header if wanted(name) and header.count(name) > 1]:
                yield place, Malformed(f"two columns are named {twice[0]}")
        elif "".join(cells[len(header) :]).strip():
            reason = f"{len(cells)} fields under a header of {len(header)}"
            yield place, Malformed(f"{reason}; text that holds {separator!r} needs quotes")
        else:
            yield place, dict(zip(header, cells, strict=False))


def _useful_columns(schema: Any, wanted: Wanted) -> list[str]:
    """The columns worth reading. Images and embeddings are large, and hold no text."""
    kinds = {column.name: str(column.type) for column in schema}
    heavy = re.compile(r"binary|list<\w+: (half)?(float|double)")
    return [
        name
        for name, kind in kinds.items()
        if wanted(name) or not heavy.search(kind) or ("string" in kind and "binary" not in kind)
    ]


def _batch_rows(batches: Iterator[Any], file_bytes: int) -> Iterator[Record]:
    number = unpacked = 0
    for batch in batches:
        unpacked += batch.nbytes  # a value that many rows share is stored once
        if unpacks_too_far(file_bytes, unpacked):
            yield f"row {number + 1}", TOO_PACKED
            return
        for start in range(0, batch.num_rows, _ROWS):
            for row in batch.slice(start, _ROWS).to_pylist():
                number += 1
                yield f"row {number}", row


def parquet_rows(file: BinaryIO, wanted: Wanted) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=_BLOCK)
        columns, size = _useful_columns(table.schema_arrow, wanted), file.seek(0, io.SEEK_END)
        groups = range(table.num_row_groups)
        if any(unpacks_too_far(size, table.metadata.row_group(n).total_byte_size) for n in groups):
            yield "its layout", TOO_PACKED
            return
        each = (table.iter_batches(_ROWS, [n], columns, use_threads=False) for n in groups)
        yield from _batch_rows(chain.from_iterable(each), size)
    except pyarrow.ArrowException as error:
        yield "its layout", Malformed(f"not a valid parquet file ({error})")


def arrow_rows(file: BinaryIO, wanted: Wanted) -> Iterator[Record]:
    """Arrow's file format, or its stream format, which is what `datasets` saves."""
    import pyarrow

    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    try:
        batches = reader = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(file)
        if not is_stream:
            batches = map(reader.get_batch, range(reader.num_record_batches))
        columns = _useful_columns(reader.schema, wanted)
        yield from _batch_rows((batch.select(columns) for batch in batches), size)
    except pyarrow.ArrowException as error:
        yield "its layout", Malformed(f"not a valid Arrow file ({error})")
