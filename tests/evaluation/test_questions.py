"""Reading choice files. Every record here is made up, in the layout of the benchmark it names."""

import csv
import gzip
import json
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from helpers import ROOT, write_lines
from slmkit import data
from slmkit.common.errors import UserError
from slmkit.evaluation.questions import Question, read_questions

ASKED, TEXTS = "Ada hid the", ["kite", "boat"]
PLAIN = Question(ASKED, TEXTS, 1)
RECORD = {"question": ASKED, "choices": TEXTS, "answer": 1}
STORY = "Ben has a drum."
WITH_PASSAGE = Question(f"{STORY}\n{ASKED}", TEXTS, 1)
CONTEXTS = ["Ada met Ben and Ada", "Ada met Ben and Ben"]
WINOGRANDE = {"sentence": "Ada met Ben and _ waved.", "option1": "Ada", "option2": "Ben"}
COPA = {"premise": "Ada hid.", "choice1": "It rained.", "choice2": "Ben came."}
PIQA = {"goal": ASKED, "sol1": "kite", "sol2": "boat"}
HELLASWAG = {
    "activity_label": "Sailing",
    "ctx_a": "[header] How to sail [title] Find a boat.",
    "ctx_b": "then you",
    "ctx": "[header] How to sail [title] Find a boat. then you",
    "endings": ["row. [step] Rest.", "sink."],
}


def arc(labels, key):
    choices = [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=True)]
    return {"question": {"stem": ASKED, "choices": choices}, "answerKey": key}


def arc_on_hub(labels, key):
    return {"question": ASKED, "choices": {"text": TEXTS, "label": [*labels]}, "answerKey": key}


LAYOUTS = {
    "plain": (RECORD, PLAIN),
    "llm-foundry": ({"query": ASKED, "choices": TEXTS, "gold": 1}, PLAIN),
    "arc": (arc("AB", "B"), PLAIN),
    "arc from 1": (arc("12", "1"), PLAIN._replace(answer=0)),
    "arc on the hub": (arc_on_hub("AB", "B"), PLAIN),
    "arc on the hub from 1": (arc_on_hub("12", "2"), PLAIN),
    "arc's table": ({"AnswerKey": "B", "question": f"{ASKED} (A) kite (B) boat"}, PLAIN),
    "arc's table from 1": ({"AnswerKey": "2", "question": f"{ASKED} (1) kite (2) boat"}, PLAIN),
    "letters": ({"question": ASKED, "A": "kite", "B": "boat", "C": "", "answer": "B"}, PLAIN),
    "letters as texts": (
        {"question": ASKED, "A": "B", "B": "A", "answer": "B"},
        Question(ASKED, ["B", "A"], 1),
    ),
    "piqa": (PIQA | {"label": 1}, PLAIN),
    "a context alone": ({"context": ASKED, "choices": TEXTS, "label": 1}, PLAIN),
    "context and question": (RECORD | {"context": STORY}, WITH_PASSAGE),
    "race on the hub": (
        {"article": STORY, "question": ASKED, "options": TEXTS, "answer": "B"},
        WITH_PASSAGE,
    ),
    "race in lm_eval": (
        {"article": STORY, "problems": str([{"question": ASKED, "answer": "B", "options": TEXTS}])},
        WITH_PASSAGE,
    ),
    "two contexts": (
        {"context_options": CONTEXTS, "continuation": "waved.", "gold": 1},
        Question("", CONTEXTS, 1, "waved."),
    ),
    "winogrande": (WINOGRANDE | {"answer": "1"}, Question("", CONTEXTS, 0, "waved.")),
    "winogrande's last word": (
        WINOGRANDE | {"sentence": "It was _", "answer": 2},
        Question("It was", ["Ada", "Ben"], 1),
    ),
    "copa": (
        COPA | {"question": "cause", "label": 1},
        Question("Ada hid because", ["it rained.", "ben came."], 1),
    ),
    "hellaswag": (
        HELLASWAG | {"label": "1"},
        Question("Sailing: How to sail. Find a boat. Then you", ["row. Rest.", "sink."], 1),
    ),
    "a pair": ({"sentence_good": "kite", "sentence_bad": "boat"}, Question("", TEXTS, 0)),
}


def read(path, columns="", **reading):
    pairs = columns.split(",") if columns else ()
    return read_questions(str(path), data.Places(Path("cache")), pairs, data.Reading(**reading))


def write_table(path, records):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    return path


@pytest.mark.parametrize(("record", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_is_read_whole_from_each_kind_of_file(record, expected, capsys):
    Path("a.json").write_text(json.dumps(record, indent=1))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), "a.parquet")
    for path in (write_lines("a.jsonl", [record]), "a.json", "a.parquet"):
        assert read(path) == [expected]
    if not isinstance(record.get("question"), dict):
        assert read(write_table("a.csv", [record])) == [expected]
    assert capsys.readouterr().err == ""


def test_lists_as_numpy_prints_them():
    choices = "{'text': array(['kite', \"Ben's\"],\n dtype=object), 'label': array(['1', '2'])}"
    records = [RECORD | {"choices": choices}, RECORD | {"choices": "['a b' 'c'\n 'd']"}]
    assert read(write_table("a.csv", records)) == [
        Question(ASKED, ["kite", "Ben's"], 0),
        Question(ASKED, ["a b", "c", "d"], 1),
    ]


@pytest.mark.parametrize("above", ["", "\ufeff", "My questions\n\n"])
@pytest.mark.parametrize("separator", ",;")
def test_mmlu_has_no_header_and_keeps_its_first_row(above, separator):
    rows = '"Which\nmetal?",gold,None,A,tin,a\r\nWhich type?,B,A,AB,O,B\r\n'
    Path("a.csv").write_bytes((above + rows.replace(",", separator)).encode())
    assert read("a.csv") == [
        Question("Which\nmetal?", ["gold", "None", "A", "tin"], 0),
        Question("Which type?", ["B", "A", "AB", "O"], 1),
    ]


def test_a_header_that_ends_in_a_letter_is_a_header():
    Path("a.csv").write_text(f"answer,question,A,B\nB,{ASKED},kite,boat\n")
    assert read("a.csv") == [PLAIN]


def test_an_uneven_row_of_mmlu_is_named():
    Path("a.csv").write_text("One?,a,b,c,d,A\nTwo, or three?,a,b,c,d,B\n")
    with pytest.raises(UserError, match="line 2: the row does not have the 6 fields"):
        read("a.csv")


def test_copa_in_its_authors_xml():
    item = "<p>Ada hid.</p><a1>It rained.</a1><a2>Ben came.</a2>"
    start = '<item id="1" asks-for="effect" most-plausible-alternative="1">'
    Path("a.xml").write_text(f"<copa-corpus>{start}{item}</item></copa-corpus>")
    assert read("a.xml") == [Question("Ada hid therefore", ["it rained.", "ben came."], 0)]


def test_race_is_a_folder_of_articles_with_several_questions(capsys):
    Path("race/high").mkdir(parents=True)
    Path("race/README.txt").write_text("About these files")
    options = [TEXTS, ["B", "A"]]
    record = {"article": STORY, "questions": [ASKED, "Who?"], "options": options}
    write_lines("race/high/1.txt", [record | {"answers": ["B", "A"], "id": "high1.txt"}])
    assert read("race") == [WITH_PASSAGE, Question(f"{STORY}\nWho?", ["B", "A"], 0)]
    assert "passed over race/README.txt" in capsys.readouterr().err


def test_labels_come_from_the_file_beside(capsys):
    Path("piqa").mkdir()
    lines = write_lines("piqa/tests.jsonl", [PIQA, PIQA]).read_bytes()
    Path("piqa/valid.jsonl.gz").write_bytes(gzip.compress(lines))
    Path("piqa/valid-labels.lst").write_text("1\n0\n")
    assert read("piqa") == [PLAIN, PLAIN._replace(answer=0)]
    assert capsys.readouterr().err == "piqa: questions with no answer: 2, in piqa/tests.jsonl\n"
    Path("piqa/valid-labels.lst").write_text("1\n")
    with pytest.raises(UserError, match="has 1 labels for 2 records"):
        read("piqa")


def test_questions_that_two_files_share_are_counted(capsys):
    Path("arc").mkdir()
    write_lines("arc/dev.jsonl", [arc("AB", "B")])
    write_table("arc/dev.csv", [LAYOUTS["arc's table"][0]])
    assert len(read("arc")) == 2
    assert "repeat another file's: 1" in capsys.readouterr().err
    assert read("arc", include=("*.jsonl",)) == [PLAIN]


@pytest.mark.parametrize(
    "record",
    [
        PIQA,
        PIQA | {"label": -1},
        PIQA | {"label": float("nan")},
        HELLASWAG | {"label": ""},
        WINOGRANDE | {"answer": ""},
    ],
)
def test_a_test_split_without_answers_is_refused(record):
    with pytest.raises(UserError, match="has no answers.*--columns"):
        read(write_lines("a.jsonl", [record]))


@pytest.mark.parametrize(
    "asking",
    [
        {"questions": ASKED},
        {"question": " "},
        {"article": STORY},
        {"context": STORY, "qestion": ASKED},
        {"context": STORY, "question": ""},
    ],
)
def test_nothing_is_scored_without_its_question(asking):
    path = write_lines("a.jsonl", [RECORD, asking | {"choices": TEXTS, "answer": 0}])
    keys = ", ".join(map(repr, asking))
    with pytest.raises(UserError, match=f"line 2: found no question. Its keys: {keys}.*--columns"):
        read(path)


@pytest.mark.parametrize(
    ("record", "columns", "expected"),
    [
        ({"stem": ASKED, "opts": TEXTS, "key": 1}, "question=stem,choices=opts,answer=key", PLAIN),
        (
            {"q": {"text": ASKED}, "x": "kite", "y": "boat", "n": 2, "notes": STORY},
            "question=q.text,choices=x+y,answer_from_1=n,passage=notes",
            WITH_PASSAGE,
        ),
        ({"context": ASKED, "choices": TEXTS, "answer": 1}, "question=context", PLAIN),
        ({"choices": TEXTS, "answer": 1}, "question=", PLAIN._replace(context="")),
        ({"x": "kite", "y": "boat"}, "good=x,bad=y", Question("", TEXTS, 0)),
        (WINOGRANDE | {"key": 2}, "answer=key", Question("", CONTEXTS, 1, "waved.")),
        (
            {"starts": CONTEXTS, "end": "waved.", "gold": 0},
            "choices=starts,continuation=end",
            Question("", CONTEXTS, 0, "waved."),
        ),
    ],
)
def test_columns_map_other_layouts(record, columns, expected):
    assert read(write_lines("a.jsonl", [record]), columns) == [expected]


@pytest.mark.parametrize(
    ("columns", "message"), [("passage=notes", "has no 'notes'"), ("stem=question", "left side")]
)
def test_a_wrong_column_is_refused(columns, message):
    with pytest.raises(UserError, match=message):
        read(write_lines("a.jsonl", [RECORD]), columns)


@pytest.mark.parametrize("record", [RECORD | {"answer": 2}, arc("12", "0")])
def test_an_answer_outside_the_choices_is_never_skipped(record):
    with pytest.raises(UserError, match="line 2: the answer .* must name one choice"):
        read(write_lines("a.jsonl", [RECORD, record]), skip_bad_records=True)


def test_the_other_answers_settle_whether_one_is_a_text_or_a_number():
    doubtful = {"question": "1 + 0?", "choices": ["1", "0"], "answer": "0"}
    assert read(write_table("a.csv", [doubtful, RECORD]))[0].answer == 0
    assert read(write_table("a.csv", [doubtful, RECORD | {"answer": "boat"}]))[0].answer == 1


def test_bad_records_are_skipped_on_request_and_counted(capsys):
    path = write_lines("a.jsonl", [RECORD, RECORD | {"choices": ["kite", ""]}])
    with pytest.raises(UserError, match="line 2: a choice is empty"):
        read(path)
    assert read(path, skip_bad_records=True) == [PLAIN]
    assert "bad records: 1" in capsys.readouterr().err


def test_reading_needs_no_torch():
    code = "import sys, evaluation.questions; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
