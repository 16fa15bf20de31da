"""A GPU that does not work, a compiler that fails, and memory that runs out."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from helpers import ROOT, SMALL, arguments, call, same_weights, spawn, train
from slmkit.common import device, gpu
from slmkit.common.errors import UserError
from slmkit.model import GPT
from slmkit.runs.run import Run
from slmkit.training.optimizers import muon

NO_KERNELS = "CUDA error: no kernel image is available for execution on the device\nSearch for..."
needs_shell = pytest.mark.skipif(sys.platform == "win32", reason="its stand-in is a shell script")
needs_compiler = pytest.mark.skipif(not device.can_compile(torch.device("cpu")), reason="no C++")


def script(name, line):
    Path(name).write_text(f"#!/bin/sh\n{line}\n")
    Path(name).chmod(0o755)
    return str(Path(name).absolute())


@pytest.fixture
def machine(monkeypatch):
    """Gives this machine a card, which torch either fails on or was not built for."""

    def install(card, error=None):
        def fail(_):
            raise RuntimeError(error)

        script("nvidia-smi", f"echo '{card}'")
        monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: int(bool(error)))
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: bool(error))
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(gpu, "tiny_operation", fail)

    remembered = (device._best_device, gpu.why_unusable, gpu.why_unseen)
    for function in remembered:
        function.cache_clear()
    yield install
    for function in remembered:
        function.cache_clear()


@needs_shell
@pytest.mark.parametrize(
    ("card", "error", "advice"),
    [
        ("Tesla P100, 580.65.06, 6.0", NO_KERNELS, ["no kernel image", "backend=cu126"]),
        ("Tesla T4, 535.104.05, 7.5", "The driver is too old. Please", ["too old", "=cu126"]),
        ("Tesla T4, 470.1, 7.5", "The driver is too old", ["driver of 525", "=cu126"]),
        ("RTX 5090, 570.1, 12.0", "The driver is too old", ["driver to 580", "=cu130"]),
        ("RTX 4060, 581.15, 8.9", None, ["CPU build", "RTX 4060", "=cu130"]),
        ("Tesla K80, 470.1, 3.7", NO_KERNELS, ["No supported torch runs on a Tesla K80"]),
        ("it has failed", "Found no NVIDIA driver", ["no NVIDIA driver", "=cu126"]),
    ],
)
def test_an_unusable_gpu_is_explained_once_and_left_alone(
    card, error, advice, machine, stories_file, capsys
):
    machine(card, error)
    run = train(stories_file, "run", device=None, max_iters=2)
    assert call("sample", out_dir="run", start="Ada", max_new_tokens=2).startswith("Ada")
    said = capsys.readouterr().err
    assert said.startswith("The GPU cannot be used") and said.count("The GPU") == 1
    assert all(words in said for words in advice) and run.settings.device == "cpu"
    with pytest.raises(UserError, match=f"(?s)device=cuda cannot be used.*{advice[-1]}"):
        train(stories_file, "asked", device="cuda", cache_dir="unused")
    assert not Path("unused").exists()


@needs_shell
def test_a_full_gpu_gets_no_install_line(machine, capsys):
    machine("H100, 580.1, 9.0", "CUDA error: out of memory")
    assert device.pick_device(None).type == "cpu"
    said = capsys.readouterr().err
    assert "out of memory" in said and "install" not in said


def test_the_docs_have_the_install_line():
    page = (ROOT / "docs/gpus.md").read_text("utf-8")
    assert all(line.strip() in page for line in gpu.install_lines("cu126").splitlines())


@needs_shell
@needs_compiler
@pytest.mark.slow
def test_a_failing_compiler_costs_one_line(stories_file):
    env = os.environ | {"CXX": script("broken", "exit 1")}
    flags = SMALL | dict(data=stories_file, cache_dir="cache")
    asked = spawn("train", "tiny", **flags, out_dir="asked", compile=True, env=env)
    assert asked.returncode == 1 and "Traceback" not in asked.stderr
    assert "go on with --compile=False" in asked.stderr.splitlines()[-1]
    assert "finished" in call("train", "tiny", **flags, out_dir="asked", compile=False)

    eager_to_compile = "import train; from slmkit.training.planning import machine; "
    eager_to_compile += "machine.COMPILE_FROM_SECONDS = 0; "
    line = [sys.executable, "-c", eager_to_compile + "train.run_command(train.main)"]
    line += arguments(["tiny"], flags | dict(out_dir="chosen"))
    env["PYTHONPATH"] = str(ROOT)
    chosen = subprocess.run(line, env=env, capture_output=True, text=True)
    assert chosen.returncode == 0 and "Traceback" not in chosen.stderr
    assert chosen.stderr.count("going on uncompiled") == 1
    assert Run("chosen").settings.compile is False and same_weights(Run("chosen"), Run("asked"))


def with_room_for(monkeypatch, rows, from_call=0):
    real, calls = GPT.hidden_states, iter(range(10**9))

    def hidden_states(self, ids, *rest, **named):
        if self.training and next(calls) >= from_call and len(ids) > rows:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return real(self, ids, *rest, **named)

    monkeypatch.setattr(GPT, "hidden_states", hidden_states)


def test_out_of_memory_halves_our_micro_batch_with_the_same_result(
    stories_file, monkeypatch, capsys
):
    whole, small = train(stories_file, "whole"), train(stories_file, "small", micro_batch_size=2)
    with_room_for(monkeypatch, 3)
    run = train(stories_file, "run")
    said = capsys.readouterr().err
    assert "micro_batch_size=4" in said and "micro_batch_size=2" in said
    assert same_weights(run, small) and run.settings.micro_batch_size == 2
    losses = [[row["loss"] for row in each.read_metrics()] for each in (run, whole)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_out_of_memory_in_the_middle_of_an_update_leaves_no_trace(stories_file, monkeypatch):
    def update(*arguments):
        if next(calls) == 40:  # some of that step's matrices have already moved
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return real(*arguments)

    straight = train(stories_file, "straight")
    real, calls = muon.muon_update, iter(range(10**9))
    monkeypatch.setattr(muon, "muon_update", update)
    run = train(stories_file, "run", checkpoint_interval=5)
    losses = [[row["loss"] for row in each.read_metrics()] for each in (run, straight)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3) and run.settings.micro_batch_size == 4


def test_a_timed_run_recovers_while_it_is_timed(stories_file, monkeypatch):
    with_room_for(monkeypatch, 4)
    run = train(stories_file, "run", max_iters=None, max_minutes=0.005)
    assert run.final.exists() and run.settings.micro_batch_size == 4


@pytest.mark.parametrize(("room", "flags"), [(3, dict(micro_batch_size=4)), (0, {})])
def test_the_users_own_size_and_a_single_row_are_not_halved(room, flags, stories_file, monkeypatch):
    with_room_for(monkeypatch, room)
    with pytest.raises(torch.OutOfMemoryError):
        train(stories_file, "run", **flags)
