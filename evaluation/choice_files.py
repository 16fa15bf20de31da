"""The records of a choice file, also in the forms that only benchmarks come in."""

import csv
import io
import lzma
import zlib
from dataclasses import replace
from pathlib import Path
from string import ascii_uppercase as LETTERS
from xml.etree import ElementTree

from slmkit.common.errors import UserError
from slmkit.data import Source
from slmkit.data.formats.readers import read_records
from slmkit.data.formats.records import Malformed, Record
from slmkit.data.formats.unpacking import open_unpacked
from slmkit.data.sources import TABLES, File

from .choice_fields import USUAL_KEYS, Columns, Fields

_LABELS_ENDING = "-labels.lst"
_HUB_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_LAYOUT_KEYS = ("questions", "problems", "sentence", "context_options")


def is_labels_file(file: File) -> bool:
    return file.name.endswith(_LABELS_ENDING)


def may_hold_questions(source: Source, file: File) -> bool:
    """A benchmark's folder also has a README, a licence, scripts and the like."""
    if Path(file.name).name in _HUB_METADATA:
        return False
    if file.suffix == ".txt" and not source.file_format:
        return _is_json(file)
    return bool(source.file_format) or file.suffix in (*TABLES, ".xml")


def choice_records(source: Source, file: File, columns: Columns) -> list[Record]:
    try:
        return _with_labels(source, file, _records(source, file, columns))
    except UnicodeError:
        encoding = source.encoding.removesuffix("-sig").upper()
        raise UserError(
            f"{file.name} is not {encoding} text. Name its encoding, as in --encoding=cp1252"
        ) from None
    except (EOFError, zlib.error, lzma.LZMAError, ElementTree.ParseError) as error:
        raise UserError(f"{file.name} cannot be read: {error}") from None


def _records(source: Source, file: File, columns: Columns) -> list[Record]:
    file_format = source.file_format or TABLES.get(file.suffix)
    if not file_format and file.suffix == ".xml":
        return _copa_items(file)
    if not file_format and file.suffix == ".txt" and _is_json(file):  # as RACE's files are
        source = replace(source, file_format="json")
    if file_format in ("csv", "tsv") and (rows := _headerless_rows(_text(source, file))):
        return rows
    known = [*USUAL_KEYS.values(), *columns.values(), _LAYOUT_KEYS]
    names = tuple(key.partition(".")[0] for keys in known for key in keys)
    return list(read_records(source, file, names))


def _text(source: Source, file: File) -> str:
    with open_unpacked(file) as stream:
        return stream.read().decode(source.encoding)


def _is_json(file: File) -> bool:
    with open_unpacked(file) as stream:
        return stream.read(256).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")


def _copa_items(file: File) -> list[Record]:
    """From the authors' XML to the hub's layout, whose label counts from 0."""
    with open_unpacked(file) as stream:
        items = ElementTree.parse(stream).findall("item")
    return [
        (
            f"item {number}",
            {
                "premise": item.findtext("p"),
                "question": item.get("asks-for"),
                "choice1": item.findtext("a1"),
                "choice2": item.findtext("a2"),
                "label": {"1": 0, "2": 1}.get(item.get("most-plausible-alternative", "")),
            },
        )
        for number, item in enumerate(items, 1)
    ]


def _is_mmlu_row(cells: list[str]) -> bool:
    """A question, its choices and the right one's letter; not a header such as answer,text,A,B."""
    names_columns = set(map(str.casefold, cells)) & set(USUAL_KEYS["answer"])
    if names_columns and "".join(cells[-2:]).upper() in LETTERS:
        return False
    return cells[-1].upper() in list(LETTERS[: len(cells) - 2])


def _filled_rows(text: str, separator: str) -> list[tuple[int, list[str]]]:
    """Each with the number of its first line."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    rows, line = [], 1
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append((line, cells))
        line = reader.line_num + 1
    return rows


def _headerless_rows(text: str) -> list[Record]:
    """Empty, unless the table is laid out as MMLU's."""
    for separator in ",;\t|":
        try:
            rows = _filled_rows(text, separator)
        except csv.Error:
            continue
        while rows and len(rows[0][1]) == 1 and any(len(cells) > 3 for _, cells in rows[1:4]):
            del rows[0]  # a title
        if rows and (width := len(rows[0][1])) > 3 and _is_mmlu_row(rows[0][1]):
            header = ["question", *LETTERS[: width - 2], "answer"]
            uneven = Malformed(f"the row does not have the {width} fields of the first")
            return [
                (f"line {n}", dict(zip(header, row, strict=False)) if len(row) == width else uneven)
                for n, row in rows
            ]
    return []


def _with_labels(source: Source, file: File, records: list[Record]) -> list[Record]:
    """PIQA keeps the answers to valid.jsonl in valid-labels.lst, one to a line."""
    stem = file.name[: len(file.name) - len(file.suffix + file.compression)]
    labels_file = Path(stem + _LABELS_ENDING)
    if not labels_file.is_file():
        return records
    labels = labels_file.read_text(source.encoding).split()
    if len(labels) != len(records):
        raise UserError(f"{labels_file} has {len(labels):,} labels for {len(records):,} records")
    for (_, record), label in zip(records, labels, strict=True):
        if isinstance(record, dict) and Fields(record, {}).part("answer") in (None, -1):
            record["label"] = int(label) if label.isdecimal() else label
    return records
