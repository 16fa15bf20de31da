"""Other processes, closed pipes and terminals, and services that do not answer."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import (
    ROOT,
    SMALL,
    command_line,
    same_weights,
    spawn,
    stories,
    train,
    wait_for,
    write_documents,
)
from slmkit.runs.run import Run


def start(text, out_dir, **flags):
    line = command_line("train", "tiny", data=text, out_dir=out_dir, **SMALL | flags)
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8")


@pytest.mark.slow
def test_two_runs_fill_one_cache_at_once():
    text = write_documents("a.txt", stories(8000))
    processes = [start(text, name, cache_dir="a cache é") for name in "ab"]
    messages = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert messages.count("training a bpe tokenizer") == 1
    assert same_weights(Run("a"), Run("b"))


@pytest.mark.skipif(os.name == "nt", reason="needs SIGHUP")
@pytest.mark.slow
def test_a_second_process_is_kept_out_and_a_closed_terminal_saves_the_run(stories_file):
    with start(stories_file, "run", max_iters=10**6, compile=False) as first:
        try:
            wait_for(lambda: Run("run").read_metrics())
            with start(stories_file, "run", max_iters=10**6, compile=False) as second:
                assert "being trained by another process" in second.communicate(timeout=60)[1]
        finally:
            first.send_signal(signal.SIGHUP)
        assert first.wait(60) == 128 + signal.SIGHUP
    assert Run("run").latest.name == f"step-{len(Run('run').read_metrics()):07}"


@pytest.mark.slow
def test_training_goes_on_when_nobody_reads_its_output(stories_file):
    with start(stories_file, "run") as process:
        process.stdout.close()
        process.stderr.close()
    assert process.returncode == 0 and Run("run").final.exists()


def test_a_log_file_is_not_flooded(stories_file, capsys, monkeypatch):
    monkeypatch.setattr("slmkit.training.log.Log.due", lambda *_: True)  # as if steps were slow
    train(stories_file, "run", max_iters=150)
    written = capsys.readouterr().err
    assert written.count("tokens/s") == 10 and written.count("\n") < 40
    assert "\r" not in written and "\x1b" not in written


def test_workers_import_nothing_from_the_folder_that_they_read():
    for name in ("socket", "signal", "pickle", "numpy"):
        Path(f"{name}.py").write_text(f"open('ran', 'w')  # {name}\n")
    write_documents("a.txt", [f"Story {number}." for number in range(45_000)])  # three units
    env = {name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"}
    done = spawn("prepare", "tiny", data=".", workers=2, env=env)
    assert done.returncode == 0 and not Path("ran").exists(), done.stderr


def test_training_goes_on_when_wandb_cannot_be_reached(stories_file, monkeypatch, capsys):
    import wandb

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # and never listens
        address = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        variables = dict(BASE_URL=address, API_KEY="0" * 40, MODE="online", ERROR_REPORTING="false")
        variables |= {f"{name}_DIR": os.getcwd() for name in ("CACHE", "CONFIG", "DATA")}
        for name, value in variables.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setattr("slmkit.training.log.WANDB_SECONDS", 1)
        try:
            run = train(stories_file, "run", wandb_log=True)
        finally:
            wandb.teardown()
    assert "training goes on without Weights & Biases" in capsys.readouterr().err
    assert len(run.read_metrics()) == 20 and run.final.exists()


def test_the_objects_of_a_users_code_are_finalised_at_exit(tmp_path):
    own = tmp_path / "own.py"
    own.write_text("class Log:\n def __del__(self): print('closed')\nlog = Log()\nmain = len")
    code = "import runpy, sys; from slmkit.common.command import run_command; "
    code += "own = runpy.run_path(sys.argv[1]); own['log'].cycle = own; run_command(own['main'])"
    printed = subprocess.check_output([sys.executable, "-c", code, own], cwd=ROOT, text=True)
    assert printed == "closed\n"
