"""Input past each stated limit, given to a real process that has little memory."""

import bz2
import gzip
import lzma
import os
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from helpers import SMALL, command_line

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
MEGABYTE = b"a" * 10**6


def refusal(megabytes, verb, **flags):
    capped = ["sh", "-c", f'ulimit -d {megabytes * 1000} && exec "$@"', "sh"]
    line = capped + command_line(verb, "tiny", workers=1, cache_dir="cache", **flags)
    env = os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system"}  # the others reserve a gigabyte
    done = subprocess.run(line, capture_output=True, text=True, timeout=120, env=env)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("ending", "pack"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda content: pyarrow.compress(content, "zstd", asbytes=True)),
    ],
)
def test_ten_gigabytes_in_a_small_archive(ending, pack):
    Path(f"a.txt.{ending}").write_bytes(pack(MEGABYTE) * 10_000)
    assert "over 500 times its size" in refusal(800, "prepare", data=f"a.txt.{ending}")


@pytest.mark.parametrize("shared", [False, True])
def test_ten_gigabytes_in_a_small_parquet_file(shared):
    values, rows = [MEGABYTE.decode()], 10_000 if shared else 150
    column = pyarrow.DictionaryArray.from_arrays([0] * rows, values) if shared else values * rows
    options = dict(compression="zstd", use_dictionary=shared, store_schema=False)
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), "a.parquet", **options)
    assert "over 500 times its size" in refusal(1200, "prepare", data="a.parquet")


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("a.jsonl", b'{"text": "'),
        ("a.csv", b"text\n"),
        pytest.param("a.json", b'[{"text": "', marks=pytest.mark.slow),
        pytest.param("a.tsv", b"", marks=pytest.mark.slow),
    ],
)
def test_a_record_without_end(name, opening):
    with open(name, "wb") as file:
        file.write(opening + MEGABYTE * 140)
        file.truncate(2 * 10**9)  # more than its memory, and takes no room on the disk
    assert "over the limit of 67,108,864 characters" in refusal(800, "prepare", data=name)
    os.remove(name)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_json_nested_a_million_deep(name):
    Path(name).write_text('[{"a":' * 10**6)
    assert "nested too deeply" in refusal(800, "prepare", data=name)


@pytest.mark.slow
def test_a_model_that_does_not_fit_in_memory(stories_file):
    flags = SMALL | dict(data=stories_file, n_embd=16_384, compile=False)
    assert "out of memory" in refusal(2000, "train", **flags)
