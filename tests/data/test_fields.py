"""Which field is the text, and what is said of the others."""

import json
from collections import Counter
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import call, chats, write_lines
from slmkit import data
from slmkit.data import DataError

LINES = [f"At {n} the keeper climbed the stairs and lit the lamp above the bay." for n in range(8)]
POEMS = [{"title": f"Light {n}", "verses": [line, line[::-1]]} for n, line in enumerate(LINES)]
WHOLE_POEMS = ["\n".join(poem["verses"]) for poem in POEMS]


def read(name, content=None, skipped=None, **options):
    if content is not None:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    source = data.Source(name="s", paths=(name,), **options)
    files, passed_over = data.list_files(source, data.Places(Path("cache")))
    skipped = Counter() if skipped is None else skipped
    skipped.update(passed_over)
    return [document.text for document in data.read_documents(source, files, skipped)]


def write_arrow(path, rows, open_writer=pyarrow.ipc.new_stream):
    table = pyarrow.Table.from_pylist(rows)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open_writer(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=3)


def test_a_list_of_lines_is_the_text_and_its_title_is_named():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(POEMS), "a.parquet")
    write_arrow("a.arrow", POEMS)
    write_arrow("a.feather", POEMS, pyarrow.ipc.new_file)
    assert read("a.json", POEMS) == read("a.json", text_column="Verses") == WHOLE_POEMS
    assert read("a.parquet") == read("a.arrow") == read("a.feather") == WHOLE_POEMS
    assert read("one.json", POEMS[0]) == WHOLE_POEMS[:1]
    for _ in ("prepared", "cached"):
        said = call("prepare", "tiny", data="a.json")
        assert "read the field 'verses', which has 95% of its files' text" in said
        assert "left out the fields 'title' (8)" in said


def test_text_is_found_two_levels_down():
    articles = [
        {"title": f"T_{n}", "parts": [{"context": line, "asks": [{"q": "Who was it?"}]}] * 2}
        for n, line in enumerate(LINES)
    ]
    expected = [f"{line}\n{line}" for line in LINES]
    assert read("a.json", {"version": "1", "data": articles}) == expected
    assert read("b.json", {"response": {"status": "ok", "items": articles}}) == expected
    for path in ("parts.context", "data.parts.context"):
        assert read("a.json", text_column=path) == expected


@given(st.permutations(["alpha", "content", "name", "z"]), st.integers(0, 2))
def test_the_field_with_the_text_wins_whatever_its_name_and_depth(names, depth):
    def record(line):
        value = line
        for _ in range(depth):
            value = [{"inner": value}]
        return {names[0]: "Ann", names[1]: value, names[2]: "id_93", names[3]: 7}

    assert read("a.json", list(map(record, LINES))) == LINES


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (
            [{"text": "A title", "rest": line} for line in LINES],
            r"'rest' \(5\d\d char.*'text' \(56",
        ),
        ([{"de": line, "en": line} for line in LINES], "no field that is plainly the text"),
        ([{"text": "Fine."}] * 100 + [{"text": "", "more": LINES}] * 9, "has only 10% of the text"),
        ([{"id": "c_1", **chat} for chat in chats(3)], "conversations.*config/chat.py"),
        ([{"id": "a", "conversations": [{"from": "human", "value": LINES[0]}]}], "config/chat.py"),
        ([{"instruction": "Go.", "output": LINES[0]}], "config/chat.py"),
    ],
)
def test_a_doubtful_choice_is_refused_alone_and_in_any_folder(records, message):
    with pytest.raises(DataError, match=message):
        read("tree/a.json", records)
    Path("tree/main.py").write_text("pass")
    with pytest.raises(DataError, match=message):
        read("tree")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("posts.csv", "id,post\n" + "".join(f"{n},{line}\n" for n, line in enumerate(LINES))),
        ("poems.json", [{"id": 0, "poem": line} for line in LINES]),
    ],
)
def test_a_file_is_read_the_same_whatever_lies_beside_it(name, content):
    assert read(f"tree/{name}", content) == read("tree") == LINES
    Path("tree/README.md").write_text("# Mine")
    Path("tree/z.py").write_text("pass")
    assert read("tree") == ["# Mine", *LINES, "pass"]


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("otter\nstoat\nvole\n", ["otter", "stoat", "vole"]),
        ("1,otter\n2,stoat\n", ["otter", "stoat"]),
        ("good,Hi there\nbad," + LINES[0] + "\ngood,Bye\n", ["Hi there", LINES[0], "Bye"]),
        ("\n".join(LINES), LINES),
    ],
)
def test_a_first_line_that_may_be_text_is_not_lost_as_a_header(content, texts):
    with pytest.raises(DataError, match="may have no header.*--csv_header=False"):
        read("a.csv", content)
    assert read("a.csv", csv_header=False) == texts


def test_a_plain_header_is_a_header():
    assert read("a.csv", "name\notter\nvole\n") == ["otter", "vole"]
    assert read("b.csv", "\n".join(["musing", *LINES])) == LINES


@pytest.mark.parametrize("between", ["<|endoftext|>\n", " <|endoftext|>\n\n", "<|endoftext|>"])
def test_a_marker_beside_the_text_separates_documents_but_not_in_code(between):
    content = between.join([*LINES, ""])
    assert [text.strip() for text in read("a.txt", content)] == LINES
    assert read("a.py", content) == [content]


def test_a_saved_data_set_gives_its_training_split_once():
    for split in ("train", "test"):
        write_arrow(f"set/{split}/data-00000-of-00001.arrow", [{"text": f"{split} text"}])
        write_arrow(f"set/{split}/cache-0a1b.arrow", [{"text": "a mapped copy"}])
        for name in ("state.json", "dataset_info.json"):
            Path(f"set/{split}/{name}").write_text('{"description": "Of the set, at some length"}')
    Path("set/dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    skipped = Counter()
    assert read("set", skipped=skipped) == ["train text"] and read("set/test") == ["test text"]
    assert skipped["held-out split of a data set"] == 1


def test_a_damaged_arrow_file_is_named():
    with pytest.raises(DataError, match="a.arrow"):
        read("a.arrow", "not arrow")


def test_any_large_loss_is_warned_of(trained, capsys):
    long = [{"prompt": f"{n} ? " * 99, "completion": "No."} for n in range(19)]
    flags = dict(init_from=trained.folder, block_size=128, val_fraction=0, test_fraction=0)
    call(
        "prepare",
        "chat",
        data=write_lines("a.jsonl", long + [{"prompt": "Hi", "completion": "No."}]),
        **flags,
    )
    assert "WARNING: 19 of the 20 documents" in capsys.readouterr().err
    records = [{"text": LINES[0]}] * 4 + [{"text": "short"}] * 3 + [{"text": 5}] * 3
    path = write_lines("b.jsonl", records + [{"text": line} for line in LINES[1:4]])
    call("prepare", "tiny", data=path, min_chars=9, skip_bad_records=True)
    assert "WARNING: 9 of the 13 documents" in capsys.readouterr().err


MANY = [f"{line} Again {n}." for n in range(3) for line in LINES]


@pytest.mark.parametrize(
    "content",
    [
        {"id": list(range(24)), "text": MANY},
        {"title": dict.fromkeys(map(str, range(24)), "A"), "text": dict(enumerate(MANY))},
        {"columns": ["title", "text"], "index": [], "data": [["A", text] for text in MANY]},
        {f"id{n}": {"title": "A", "text": text} for n, text in enumerate(MANY)},
        {f"id{n}": text for n, text in enumerate(MANY)},
        {"test": [{"text": "Held out. " * 9}] * 24, "train": [{"text": text} for text in MANY]},
    ],
)
def test_records_are_found_however_one_object_holds_them(content):
    assert read("tree/a.json", content) == read("tree") == MANY


def test_rows_without_names_and_a_text_that_comes_late_are_refused():
    with pytest.raises(DataError, match="lists as its records"):
        read("a.json", [[line, line] for line in LINES])
    late = [{"title": "A long title", "more": None}] * 101 + [{"title": "B", "more": LINES}] * 3
    with pytest.raises(DataError, match="'title' has only 4.% of the text"):
        read("b.json", late)
