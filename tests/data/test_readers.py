import bz2
import csv
import gzip
import io
import json
import lzma
import re
from collections import Counter
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import call
from slmkit import data
from slmkit.data import DataError
from slmkit.data.formats import records

TEXTS = ['One, "two";\tthree.\n\nNew paragraph.', "Ünï 汉字", "The last"]
ROWS = [{"id": number, "Text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
SEPARATED = "".join(f"{text}\n<|endoftext|>\n" for text in TEXTS)


def table(separator):
    out = io.StringIO()
    csv.writer(out, delimiter=separator).writerows([ROWS[0], *(row.values() for row in ROWS)])
    return out.getvalue()


def read(name, content=None, skipped=None, **options):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    source = data.Source(name="s", paths=(name,), **options)
    files, passed_over = data.list_files(source, data.Places(Path("cache")))
    skipped = Counter() if skipped is None else skipped
    skipped.update(passed_over)
    return [document.text for document in data.read_documents(source, files, skipped)]


FILES = {
    "a.txt": SEPARATED,
    "open_ended.txt": SEPARATED.removesuffix("<|endoftext|>\n"),
    "leading.TXT": "<|endoftext|>\n\n" + SEPARATED.replace(">\n", ">  \n\n"),
    "a.jsonl": LINES.replace("\n", "\n\n"),
    "lines.json": LINES,
    "a.json": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "a.csv": table(","),
    "semicolons.csv": "sep=;\n" + table(";") + ";\n",
    "titled.CSV": "My stories, 2026\n\n" + table(","),
    "spaced.csv": "id, text\n"
    + table(",").partition("\n")[2].replace("1,", "1, ").replace("0,", "0, "),
    "a.tsv": table("\t"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_documents_however_it_was_saved(name):
    clean = FILES[name].replace("\r\n", "\n")
    assert read(name, clean) == TEXTS
    assert read(name, "\ufeff" + clean.replace("\n", "\r\n")) == TEXTS
    assert read(name, clean.encode("utf-16"), encoding="utf-16") == TEXTS
    for ending, module in {".gz": gzip, ".bz2": bz2, ".xz": lzma}.items():
        assert read(name + ending, module.compress(clean.encode())) == TEXTS
    assert read(name + ".zst", pyarrow.compress(clean.encode(), "zstd", asbytes=True)) == TEXTS


def test_parquet_with_a_filter_on_a_nested_column():
    rows = [row | {"meta": {"language": "de" if row["id"] == 1 else "en"}} for row in ROWS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet", row_group_size=2)
    assert read("a.parquet") == TEXTS
    assert read("a.parquet", where={"meta.language": "en"}) == [TEXTS[0], TEXTS[2]]


@pytest.mark.parametrize("buffer", range(14, 60))
def test_a_separator_across_a_buffer_edge(buffer, monkeypatch):
    monkeypatch.setattr(data.formats.texts, "PART_CHARS", buffer)
    texts = ["a" * 9 + "\n\nbb", "c" * 27, "dd\nd", "say <|endoftext|> here", "e" * 15]
    assert read("a.txt", "".join(f"{text}\n<|endoftext|>\n" for text in texts)) == texts


def test_a_long_text_travels_in_parts_that_join_to_it(monkeypatch):
    monkeypatch.setattr(data.formats.texts, "PART_CHARS", 100)
    text = "".join(f"line {number}\n" for number in range(200)) + "x" * 900
    parts = read("book.txt", text)
    assert "".join(parts) == text and max(map(len, parts)) <= 200


def test_source_code_is_never_split_at_a_separator():
    code = 'SAMPLE = """\n<|endoftext|>\n"""\n'
    assert read("a.py", code) == [code]


JSON = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)


@given(items=st.lists(JSON, max_size=5), block=st.integers(1, 9), indent=st.sampled_from([None, 1]))
def test_a_streamed_array_equals_json_loads(items, block, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "_BLOCK", block)
        found = records.json_values(io.StringIO(json.dumps(items, indent=indent)))
        assert [value for _, value in found] == items


@given(
    content=st.text('[]{}",:;\n\\ \0text1', max_size=30),
    name=st.sampled_from(["a.json", "a.jsonl", "a.csv", "a.tsv", "a.parquet", "a.txt.gz"]),
)
def test_any_bytes_give_texts_or_an_error_that_names_the_file(content, name):
    try:
        assert all(isinstance(text, str) for text in read(name, content))
    except DataError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": oops}\n', "line 2: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"txet": "b"}\n', "line 2: the record has no 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text": [1]}\n', "line 2: text holds list"),
        ("a.jsonl", '{"text": "a"}\n' + "[" * 100_000, "line 2: the JSON is nested too deeply"),
        ("a.json", '[{"text": "a"},\n\n{"text": ]', "line 3: not valid JSON"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", "line 3: 3 fields under a header of 2"),
        ("a.csv", 'id,text\n1,a\n2,"b\n', "line 3: not valid CSV"),
    ],
    ids=range(7),
)
def test_a_malformed_record_is_named_with_its_line_and_can_be_skipped(name, content, message):
    with pytest.raises(DataError, match=f"{name}, {message}.*--skip_bad_records"):
        read(name, content)
    skipped = Counter()
    assert read(name, skipped=skipped, skip_bad_records=True) == ["a"]
    assert skipped == {"malformed records": 1}


def test_another_encoding_is_named_with_its_line():
    with pytest.raises(DataError, match="a.txt, line 2: not UTF-8.*--encoding"):
        read("a.txt", "fine\ncafé".encode("cp1252"))
    assert read("a.txt", encoding="cp1252") == ["fine\ncafé"]
    with pytest.raises(DataError, match="not UTF-8"):
        read("a.txt", "no mark".encode("utf-16-le"))


def test_an_unclear_text_column_lists_the_choices():
    with pytest.raises(DataError, match="'answer' .8 char.*'question'.*--text_column"):
        read("a.csv", "question,answer\nWhy?,Because.\n")
    assert read("a.csv", text_column="ANSWER") == ["Because."]
    assert read("b.csv", "n,review\n1,Good.\n") == ["Good."]


def test_a_lone_surrogate_becomes_a_replacement_character():
    assert read("a.jsonl", '{"text": "a\\ud83d"}') == ["a\ufffd"]


def test_a_cut_off_archive_is_named():
    with pytest.raises(DataError, match="a.txt.gz cannot be read"):
        read("a.txt.gz", gzip.compress(SEPARATED.encode())[:-12])


def test_folders_skip_and_count_what_is_not_a_persons_text():
    files = {"a.md": "a", "src/b.py": "b", ".env": "x", ".git/HEAD": "x", "logo.png": "\x89\0"}
    files |= {"env/pyvenv.cfg": "x", "package.json": '{"name": "c"}', "tests/t.py": "x"}
    for name, content in files.items():
        Path("tree", name).parent.mkdir(parents=True, exist_ok=True)
        Path("tree", name).write_bytes(content.encode())
    skipped = Counter()
    assert read("tree", skipped=skipped, exclude=("tests",)) == ["a", '{"name": "c"}', "b"]
    assert skipped == {"hidden": 2, "virtual environment": 1, "binary": 1, "excluded": 1}
    assert read("tree/**/b.*") == ["b"]
    with pytest.raises(DataError, match="tree/none: no such file"):
        read("tree/none")


def test_a_source_trees_settings_are_text_and_its_tables_of_numbers_are_counted():
    package = {"name": "app", "description": "A small app", "scripts": {"test": "jest"}}
    package |= {"files": ["dist/a.js", "dist/b.js"], "dependencies": {"left-pad": "^1.3.0"}}
    settings = {"package.json": json.dumps(package), "tsconfig.json": "{ // note\n}"}
    write_tree(settings | {"a.json": "[1, 2]", "b.json": '[{"port": 80}]', "d.csv": "x,y\n1,2\n"})
    for code in ([], ["pass"]):
        write_tree(dict.fromkeys(["z.py"][: len(code)], "pass"))
        skipped = Counter()
        assert read("tree", skipped=skipped) == [*settings.values(), *code]
        assert skipped == {"tables with no text field": 3}


def write_tree(files):
    for name, content in files.items():
        Path("tree", name).parent.mkdir(parents=True, exist_ok=True)
        Path("tree", name).write_text(content)


def test_credentials_lock_files_and_notebook_outputs_are_not_training_text():
    cells = [{"source": ["# Plot\n", "it"]}, {"source": "plot()", "outputs": ["iVBORw0"]}]
    write_tree(
        dict.fromkeys("prod.env Server.PEM id_rsa secrets.yaml uv.lock a.min.js".split(), "x")
    )
    write_tree({"package-lock.json": "{}", "n.ipynb": json.dumps({"cells": cells})})
    write_tree({"secrets.py": "code", "clock.md": "prose"})
    skipped = Counter()
    assert read("tree", skipped=skipped) == ["prose", "# Plot\nit\n\nplot()", "code"]
    assert skipped == {"credentials": 4, "lock file": 2, "minified": 1}
    assert read("tree/uv.lock") == read("tree", include=("*.lock",)) == ["x"]
    listed = call("prepare", "tiny", data="tree", include="*.py,*.md", list_files=True)
    assert re.search(r" 4  \S+secrets.py\n", listed) and re.search(r"not included  \S+rsa", listed)


def test_a_glob_passes_over_what_a_folder_does_unless_it_is_spelled_out():
    write_tree({"a/b.py": "own", "venv/lib/c.py": "theirs", "venv/pyvenv.cfg": "", "old/d.py": "d"})
    skipped = Counter()
    assert read("tree/**/*.py", skipped=skipped, exclude=("old",)) == ["own"]
    assert skipped == {"virtual environment": 1, "excluded": 1}
    assert read("tree/venv/*/*.py") == read("*/venv/lib/c.py") == ["theirs"]
