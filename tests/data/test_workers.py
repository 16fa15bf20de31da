"""Real processes: however the work is shared out or interrupted, the shards are the same."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ROOT, call, command_line, spawn, stories, wait_for, write_documents


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Flags for 13 MB of text, which is several units, and the files that one process makes."""
    folder = tmp_path_factory.mktemp("large")
    texts = [f"{text} é" for text in stories(2500, sentences=(150, 200))]
    call("vocab", "train", data=write_documents(folder / "few.txt", texts[:9]), to=folder / "bpe")
    flags = dict(data=write_documents(folder / "a.txt", texts), tokenizer=folder / "bpe", json=True)
    return flags, shard_files(call("prepare", "tiny", **flags, workers=1, cache_dir=folder))


def shard_files(printed):
    return {
        path.name: path.read_bytes() for path in Path(json.loads(printed)["shards"]).glob("?-*")
    }


def units_written():
    return {p.name: p.stat().st_mtime_ns for p in Path("cache").glob("corpus/*/0-*.safetensors")}


def test_a_windows_file_in_a_c_locale_with_three_workers_and_gigatoken(job):
    flags, expected = job
    Path("a.txt").write_bytes(b"\xef\xbb\xbf" + flags["data"].read_bytes().replace(b"\n", b"\r\n"))
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = spawn("prepare", "tiny", **flags | {"data": "a.txt"}, workers=3, gigatoken=True, env=env)
    assert shard_files(done.stdout) == expected


def test_a_killed_preparation_goes_on_where_it_stopped(job):
    flags, expected = job
    with subprocess.Popen(command_line("prepare", "tiny", **flags, cache_dir="cache")) as process:
        wait_for(units_written)
        process.kill()
    before = units_written()
    assert not Path("cache/shards").exists()
    assert shard_files(call("prepare", "tiny", **flags, cache_dir="cache", workers=1)) == expected
    assert before.items() <= units_written().items()


@pytest.mark.slow
def test_a_dask_cluster_that_loses_a_worker(job):
    flags, expected = job
    started = []

    def start(*line):
        env = os.environ | {"PYTHONPATH": str(ROOT)}
        started.append(subprocess.Popen(line, env=env, stdout=subprocess.PIPE, text=True))
        return started[-1]

    dask = [sys.executable, "-m", "dask"]
    local = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    try:
        start(*dask, "scheduler", *local, "--port=0", "--scheduler-file=address")
        wait_for(lambda: Path("address").exists() and Path("address").read_text().endswith("}"))
        address = json.loads(Path("address").read_text())["address"]
        workers = [
            start(*dask, "worker", address, *local, "--nthreads=1", "--no-nanny") for _ in "ab"
        ]

        from distributed import Client

        with Client(address) as client:
            client.wait_for_workers(2, timeout=60)
        prepare = start(
            *command_line("prepare", "tiny", **flags, scheduler=address, cache_dir="cache")
        )
        wait_for(units_written)
        workers[0].kill()
        assert prepare.poll() is None
        assert shard_files(prepare.communicate(timeout=120)[0]) == expected
    finally:
        for process in started:
            process.kill()
            process.communicate()
