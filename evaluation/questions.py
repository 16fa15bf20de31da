"""Multiple-choice and minimal-pair files as questions, with an account of what was not used."""

import codecs
import dataclasses
import re
from collections import Counter
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from slmkit import data
from slmkit.common.errors import UserError
from slmkit.common.messages import say
from slmkit.data.formats.records import Malformed
from slmkit.data.sources import File

from .choice_fields import Columns, Fields, NotAQuestion, read_columns
from .choice_files import choice_records, is_labels_file, may_hold_questions
from .choice_layouts import Posed, one_for_each_question, pose, pose_pair

_HINT = "Name the keys with --columns, as in --columns=question=stem,choices=opts,answer=key"
_USUAL_WAYS = (
    "its text, letter, or number from 0. If the numbers start at 1, add --columns=answer_from_1=KEY"
)


class Question(NamedTuple):
    context: str
    choices: list[str]
    answer: int
    continuation: str = ""  # if there is one, it is scored after each choice, and no choice is


class _Entry(NamedTuple):
    place: str
    posed: Posed
    answer: Any  # as it is written
    meanings: dict[str, int]  # for each way to read the answer, the choice that it then names


def _meanings(answer: Any, posed: Posed, from_1: bool) -> dict[str, int]:
    written = re.sub(r"^(-?\d+)\.0$", r"\1", str(answer).strip())  # a table's numbers
    labels = [label.upper() for label in posed.labels]
    if written.upper() in labels and not from_1:
        return {"label": labels.index(written.upper())}
    names = {
        "text": [choice.strip() for choice in posed.choices],
        "letter": list(LETTERS[: len(posed.choices)]),
        "number": [str(number + from_1) for number in range(len(posed.choices))],
    }
    spelled = {"text": str(answer).strip(), "letter": written.upper(), "number": written}
    if type(answer) is int or from_1:
        del names["text"]
    if "".join(posed.labels).isdecimal() and not from_1:  # the labels say how the file counts
        del names["number"]
    return {way: each.index(spelled[way]) for way, each in names.items() if spelled[way] in each}


def _entry(place: str, fields: Fields) -> _Entry:
    posed, from_1 = pose_pair(fields), "answer_from_1" in fields.columns
    if posed:
        answer, from_1 = 0, False
    else:
        posed, answer = pose(fields), fields.part("answer_from_1" if from_1 else "answer")
    if not all(choice.strip() for choice in posed.choices):
        raise NotAQuestion("a choice is empty")
    return _Entry(place, posed, answer, _meanings(answer, posed, from_1))


def _is_unlabelled(entry: _Entry) -> bool:
    if entry.answer is None:
        return True
    return not entry.meanings and str(entry.answer).strip() in ("", "-1", "-1.0", "nan")


def _answered(file: File, entries: list[_Entry]) -> list[Question]:
    """An answer such as "1" may be a text or a number: the file's other answers then decide."""
    fits = Counter(way for entry in entries for way in entry.meanings)
    questions = []
    for place, posed, answer, meanings in entries:
        named = set(meanings.values())
        if len(named) > 1:
            named = {choice for way, choice in meanings.items() if fits[way] == len(entries)}
        if len(named) != 1:
            ways = f"one of {', '.join(posed.labels)}" if posed.labels else _USUAL_WAYS
            raise UserError(
                f"{file.name}, {place}: the answer {answer!r:.60} must name one choice: {ways}"
            )
        questions.append(Question(posed.context, posed.choices, named.pop(), posed.continuation))
    return questions


def _keys_found(record: Any) -> str:
    keys = list(record) if isinstance(record, dict) else []
    return f"Its keys: {', '.join(repr(key[:40]) for key in keys[:30]) or 'none'}. {_HINT}"


class _Reader:
    def __init__(self, source: data.Source, columns: Columns) -> None:
        self.source, self.columns = source, columns
        self.left_out: Counter[str] = Counter()  # by field
        self.unlabelled: Counter[str] = Counter()  # by file
        self.unlabelled_record: Any = None
        self.malformed: list[str] = []

    def questions(self, file: File) -> list[Question]:
        entries = []
        for place, record in choice_records(self.source, file, self.columns):
            if isinstance(record, Malformed):
                self._refuse(f"{file.name}, {place}: {record.reason}")
                continue
            try:
                entries += self._labelled_entries(file, place, record)
            except NotAQuestion as reason:
                self._refuse(f"{file.name}, {place}: {reason}. {_keys_found(record)}")
        return _answered(file, entries)

    def _labelled_entries(self, file: File, place: str, record: Any) -> list[_Entry]:
        entries = []
        for single in one_for_each_question(record):
            fields = Fields(single, self.columns)
            if _is_unlabelled(entry := _entry(place, fields)):
                self.unlabelled[file.name] += 1
                self.unlabelled_record = record
            else:
                self.left_out.update(fields.left_out().keys())
                entries.append(entry)
        return entries

    def _refuse(self, problem: str) -> None:
        if not self.source.skip_bad_records:
            raise UserError(problem)
        self.malformed.append(problem)

    def why_none(self) -> str:
        if self.unlabelled:
            return (
                "has no answers. A test split often has none, and PIQA's are in NAME-labels.lst "
                f"beside NAME.jsonl. {_keys_found(self.unlabelled_record)}"
            )
        return ": ".join(["holds no questions", *self.malformed[:1]])

    def notices(self) -> list[str]:
        notices = []
        if self.left_out:
            fields = [f"{name} ({count:,})" for name, count in sorted(self.left_out.items())]
            notices.append(
                f"left out the text of {', '.join(fields)}; --columns=passage=KEY reads a passage"
            )
        if self.unlabelled:
            count = self.unlabelled.total()
            notices.append(f"questions with no answer: {count:,}, in {_some([*self.unlabelled])}")
        if self.malformed:
            notices.append(f"bad records: {len(self.malformed):,}, as at {self.malformed[0]}")
        return notices


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if names[5:] else "")


def _source(path: str, reading: data.Reading) -> data.Source:
    try:
        codecs.lookup(reading.encoding)
    except LookupError:
        raise UserError(f"encoding={reading.encoding} is not an encoding Python knows") from None
    how = {field.name: getattr(reading, field.name) for field in dataclasses.fields(data.Reading)}
    return data.Source(name=path, paths=(path,), chat=True, **how)  # a chat is read whole


def _repeats(by_file: dict[str, list[Question]]) -> int:
    """ARC ships each question twice, and WinoGrande's training files contain one another."""
    distinct = [set(map(repr, questions)) for questions in by_file.values()]
    return sum(map(len, distinct)) - len(set().union(*distinct))


def read_questions(
    path: str, places: data.Places, columns: Sequence[str] = (), reading: data.Reading | None = None
) -> list[Question]:
    """Of a file, folder or glob. Says what it did not use."""
    source = _source(path, reading or data.Reading())
    reader = _Reader(source, read_columns(columns))
    by_file, passed_over = {}, []
    for file in data.list_files(source, places)[0]:
        if file.in_folder and is_labels_file(file):
            continue
        if file.in_folder and not may_hold_questions(source, file):
            passed_over.append(file.name)
        elif questions := reader.questions(file):
            by_file[file.name] = questions
    if not by_file:
        raise UserError(f"{path} {reader.why_none()}")
    notices = reader.notices()
    if len(by_file) > 1:
        notices.append(f"one score for {_some([*by_file])}")
    if repeats := _repeats(by_file):
        notices.append(f"questions that repeat another file's: {repeats:,}; --include picks files")
    if passed_over:
        notices.append(f"passed over {_some(passed_over)}")
    for notice in notices:
        say(f"{path}: {notice}")
    return [question for questions in by_file.values() for question in questions]
