"""Finding what is wanted in a record: its text, or its conversation."""

import re
from collections import Counter
from typing import Any

from ..document import Document
from ..errors import DataError
from ..sources import File, Source
from . import chats, pairs
from .chat_text import with_fields
from .fields import is_usual, joined, lookup, measure, plain_choice
from .records import TOO_DEEP, Malformed

SENTENCE_CHARS = 40  # a field of this length on average is somebody's writing
_READERS = {"chats": chats.read_chat, "pairs": pairs.read_pair, "prompts": pairs.read_prompt}
_SPEAKER = re.compile("(?i)system|user|human|assistant|gpt|model|bot")
_HEADER_WORDS = re.compile(
    r"(\w+[ _-])?(name|word|title|line|sentence|review|comment|tweet|post|quote|message|value)s?"
)


class NoText(DataError):
    """A table of numbers or labels, with no field that is plainly its text."""


def _is_turn(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    speakers = (v for key, v in value.items() if key.strip().casefold() in ("role", "from"))
    return any(isinstance(name, str) and _SPEAKER.fullmatch(name) for name in speakers)


def is_conversation(record: Any) -> bool:
    values = list(record.values()) if isinstance(record, dict) else []
    lists = [value for value in (record, *values) if isinstance(value, list) and value]
    keys = {key.strip().casefold() for key in record} if isinstance(record, dict) else set()
    asked, answered = {"prompt", "instruction"}, {"completion", "response", "output", "chosen"}
    turns = any(map(_is_turn, (record, *(value[0] for value in lists))))
    return turns or bool(keys & asked and keys & answered)


def holds_settings(value: dict[str, Any], most_prose: float = 1 / 4) -> bool:
    """As package.json does: mostly keys and short values, none of them named as text."""
    sizes = measure([value])
    if is_conversation(value) or any(is_usual(p) and sizes.share(p) > 1 / 3 for p in sizes.values):
        return False
    phrases = (size for p, size in sizes.characters.items() if size >= 12 * sizes.values[p])
    return sum(phrases) < most_prose * len(str(value))


def _header_may_be_data(rows: list[dict[str, Any]], column: str) -> bool:
    """A CSV may have no header at all, and its first text must not be lost as a name."""
    if is_usual(column):
        return False
    header = [name for name in rows[0] if name]
    if not re.fullmatch(r"[\w-]+( [\w-]+)?", column):
        return True
    if len(header) > 1:
        like_its_values = (any(row.get(name) == name for row in rows) for name in header)
        return any(like_its_values) or any(re.fullmatch(r"[-\d.:/ ]+", name) for name in header)
    sizes = measure(rows, everything=True)
    sentences = sizes.characters[column] >= SENTENCE_CHARS * sizes.values[column]
    return not (sentences or _HEADER_WORDS.fullmatch(column))


def _asked_column(asked: str, records: list[Any], wrapper: str) -> str | None:
    """The records of a file such as {"data": [...]} answer to `data.text` as well as to `text`."""
    for path in (asked, asked.removeprefix(f"{wrapper}.")):
        for record in records:
            try:
                lookup(record, path)
            except KeyError:
                continue
            return path
    return None


def text_column(
    source: Source, file: File, records: list[Any], wrapper: str = "", beside: Any = None
) -> str:
    """The path of the text, from a file's first `records`. It is "" where they are bare texts."""
    structured = [record for record in records if measure([record], True).values.keys() - {""}]
    if not structured and not any(isinstance(record, dict) and record for record in records):
        if any(records) and not any(
            isinstance(r, str) or measure([r], True).values for r in records
        ):
            raise NoText(f"{file.name} holds only numbers; --file_format=text reads it as it is")
        if any(isinstance(record, list) and record for record in records):
            raise NoText(
                f"{file.name} has lists as its records, whose items may be lines or columns. Save "
                "them as texts or with named fields, or read it as it is with --file_format=text"
            )
        return ""
    sizes = measure([*records, beside])
    listing = sizes.listing() or measure(records, everything=True).listing() or "none has text"
    fields = f"Its fields, in the first {len(records):,} records: {listing}."
    advice = "Name one with --text_column=NAME, or read the file as it is with --file_format=text"
    if source.text_column:
        if path := _asked_column(source.text_column.strip().casefold(), records, wrapper):
            return path
        raise DataError(f"{file.name} has no column {source.text_column}. {fields} {advice}")

    column = plain_choice(structured or records, beside)
    if column != "text" and any(map(is_conversation, records)):
        raise DataError(
            f"{file.name} holds conversations: tune a trained model on them with config/chat.py. "
            f"To train on one field as plain text, name it with --text_column=NAME. {fields}"
        )
    has_header = source.csv_header and source.format_of(file) in ("csv", "tsv")
    if column and has_header and _header_may_be_data(records, column):
        raise DataError(
            f"{file.name} may have no header: its first line has {column[:40]!r}. If that is the "
            "column's name, give it as --text_column=NAME; if it is text, add --csv_header=False"
        )
    if column:
        return column
    written = any(size >= SENTENCE_CHARS * sizes.values[p] for p, size in sizes.characters.items())
    problem = f"{file.name} has no field that is plainly the text. {fields} {advice}"
    raise (DataError if written else NoText)(problem)


def storable(text: str) -> str:
    if not text.isascii():  # JSON can spell lone surrogates, which UTF-8 cannot hold
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.replace("\r\n", "\n")


def chat_columns(source: Source) -> dict[str, str]:
    """Our name for a field, and the records' own."""
    entries = [entry.casefold().partition("=") for entry in source.columns]
    for ours, _, theirs in entries:
        if ours.strip() not in chats.KEYS or not theirs:
            raise DataError(
                "columns must read like prompt=question,completion=answer: each left side is one "
                f"of {', '.join(chats.KEYS)}"
            )
    return {ours.strip(): theirs.strip() for ours, _, theirs in entries}


def document_of(
    source: Source, record: Any, column: str, renamed: dict[str, str], unused: Counter[str]
) -> Document | Malformed | str:
    """A string is the reason why the record is passed over."""
    try:
        if any(str(lookup(record, name)) != value for name, value in source.where.items()):
            return "records outside `where`"
        bare = source.chat or not column or isinstance(record, str | None)
        text = record if bare else lookup(record, column)
        score = None if source.min_score is None else float(lookup(record, source.score_column))
    except KeyError as error:
        return Malformed(f"the record has no {error}") if record else Document("")
    except RecursionError:
        return TOO_DEEP
    except (TypeError, ValueError, OverflowError):
        return Malformed(f"{source.score_column} is not a number")
    if source.chat and record:
        return _chat_of(source, record, renamed, score, unused)
    try:
        return Document(storable("" if text == {} else joined(text)), score=score)
    except (TypeError, RecursionError):
        return Malformed(f"{column or 'the record'} holds {type(text).__name__}, not text")


def _chat_of(
    source: Source, record: Any, renamed: dict[str, str], score: float | None, unused: Counter[str]
) -> Document | Malformed | str:
    given = record if isinstance(record, dict) else {"text": record}
    if source.format_record:
        try:
            record = source.format_record(given)
        except Exception as error:  # the config's code
            return Malformed(f"format_record raised {error!r}")
        if record is None:
            return "records that format_record left out"
    try:
        document = chats.chat_document(record, renamed, unused, _READERS[source.records])
    except chats.NotAChat as error:
        return Malformed(str(error))
    if source.records == "prompts":
        document = with_fields(document, given | record if isinstance(record, dict) else given)
    return document._replace(text=storable(document.text), score=score)
