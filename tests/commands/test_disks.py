"""A disk that is full, read-only or has changed what it holds."""

import contextlib
import io
import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from helpers import (
    MISTAKES,
    SMALL,
    call,
    chats,
    command_line,
    same_weights,
    stories,
    train,
    tune,
    write_documents,
    write_lines,
)
from slmkit.runs.run import Run

resource = pytest.importorskip("resource", reason="needs Unix")


@contextlib.contextmanager
def no_file_beyond(size):
    """The kernel then cuts a write short and fails it, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with contextlib.redirect_stderr(io.StringIO()):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_disk_that_fills_at_any_stage_is_named_and_loses_nothing():
    text = write_documents("text.txt", stories(20))

    def job(folder):
        run = train(text, f"{folder}/run", cache_dir=f"{folder}/cache", checkpoint_interval=10)
        call("export", out_dir=run.folder, to=f"{folder}/a.gguf")
        return run

    straight, size, failures = job("roomy"), 64, set()
    while not Path("tight/a.gguf").exists():
        try:
            with no_file_beyond(size := size * 2):
                job("tight")
        except MISTAKES as error:
            assert "tight" in str(error) and "File too large" in str(error)
            failures.add(str(error))
    assert len(failures) >= 3
    assert same_weights(straight, Run("tight/run"))
    assert not [*Path("tight").rglob("*.tmp")]


@pytest.mark.parametrize("to", ["hf", "a.gguf"])
def test_an_export_to_a_full_disk_leaves_nothing(trained, to):
    with pytest.raises(OSError, match=to), no_file_beyond(50_000):
        call("export", out_dir=trained.folder, to=to)
    assert not os.listdir()


def as_ordinary_user(verb, *plain, **flags):
    """Without root's right to write anywhere."""
    line = command_line(verb, *plain, **flags)
    if os.geteuid() == 0:
        drop = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
        if not shutil.which(drop[0]) or subprocess.run([*drop, "true"]).returncode:
            pytest.skip("root can write to a read-only folder")
        line = drop + line
    return subprocess.run(line, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_a_read_only_run_and_cache_can_be_used_but_not_written_to(stories_file):
    train(stories_file, "kept/run", cache_dir="kept/cache", max_iters=1)
    subprocess.run(["chmod", "-R", "a-w", "kept"], check=True)
    flags = SMALL | dict(data=stories_file, max_iters=1, cache_dir="kept/cache")
    try:
        assert as_ordinary_user("train", "tiny", **flags).returncode == 0
        assert "bits per byte" in as_ordinary_user("evaluate", out_dir="kept/run").stdout
        for change in (dict(out_dir="kept/new"), dict(min_chars=1)):
            done = as_ordinary_user("train", "tiny", **flags | change)
            assert done.returncode == 1 and done.stderr.count("\n") == 1
            assert "kept" in done.stderr and "Permission denied" in done.stderr
    finally:
        subprocess.run(["chmod", "-R", "u+w", "kept"], check=True)


def damaged_in_turn(folder, rng):
    """Each file is cut short, then has one bit changed, and is put back."""
    for path in sorted(path for path in Path(folder).rglob("*") if path.is_file()):
        whole, times = path.read_bytes(), path.stat()
        if not whole:
            continue
        altered = bytearray(whole)
        digits = [at for at, byte in enumerate(whole) if chr(byte).isdigit()]
        altered[rng.choice(digits) if path.suffix == ".json" else -2] ^= 1
        for content in (whole[: len(whole) // 2], altered, whole):
            path.write_bytes(content)
            os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))  # as when a disk does it
            if content != whole:
                yield path


def test_no_damaged_file_of_the_cache_changes_a_result(trained):
    records = write_lines("chats.jsonl", chats(40))
    flags = dict(max_iters=1, cache_dir="cache")
    straight, refused = tune(trained, records, "straight", **flags), set()
    for folder in ("packing", "shards", "corpus"):
        for path in damaged_in_turn(f"cache/{folder}", random.Random(0)):
            # Otherwise the curated text would not be read again.
            shutil.rmtree("cache/shards" if folder == "corpus" else "run", ignore_errors=True)
            shutil.rmtree("run", ignore_errors=True)
            try:
                assert same_weights(straight, tune(trained, records, "run", **flags)), path
            except MISTAKES as error:
                assert path.name in str(error)
                refused.add(path.suffix)
    assert refused == {".bin", ".idx", ".len", ".mask", ".json", ".safetensors"}


def test_no_damaged_file_of_a_run_changes_a_result(trained):
    def use(folder):
        scores = json.loads(call("evaluate", out_dir=folder, json=True))["sources"]
        call("evaluate", out_dir=folder, report="report.html")
        return scores

    shutil.copytree(trained.folder, "run")
    for finished in (True, False):
        expected, refused = use("run"), set()
        for path in damaged_in_turn("run" if finished else Run("run").latest, random.Random(0)):
            try:
                assert use("run") == expected, path
            except MISTAKES as error:
                assert "run" in str(error)
                refused.add(path.name)
        wanted = {"model.safetensors", "vocabulary.json"} if finished else {"state.json"}
        assert refused > wanted
        Run("run").final.unlink(missing_ok=True)
