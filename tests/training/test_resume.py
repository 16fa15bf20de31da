import contextlib
import errno
import functools
import gc
import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from helpers import (
    SMALL,
    call,
    chats,
    command_line,
    same_weights,
    stories,
    train,
    tune,
    wait_for,
    write_documents,
    write_lines,
)
from slmkit.common import device
from slmkit.common.errors import Stopped, UserError
from slmkit.runs.lookup import find_run
from slmkit.runs.run import Run
from slmkit.training.step import Trainer
from slmkit.training.validation import Validation


def before_step(monkeypatch, number, action):
    """Call `action(trainer)` before the `number`th step that is taken from now on."""
    real, calls = Trainer.step, iter(range(1, 10**9))

    def step(self, *arguments):
        if next(calls) == number:
            action(self)
        return real(self, *arguments)

    monkeypatch.setattr(Trainer, "step", step)


def saved_step(run):
    return int(latest.name.removeprefix("step-")) if (latest := run.latest) else 0


def interrupt(_):
    signal.raise_signal(signal.SIGINT)


needs_compiler = pytest.mark.skipif(not device.can_compile(torch.device("cpu")), reason="no C++")


@pytest.mark.parametrize(
    "flags",
    [
        dict(
            dropout=0.2,
            gradient_accumulation_steps=2,
            short_rows_until=0.6,
            sampled_softmax_until=0.8,
        ),
        dict(dtype="float16", optimizer="adamw", tie_head=True),
        dict(dtype="bfloat16"),
        pytest.param(
            dict(compile=True, dropout=0.1, sampled_softmax_until=0.8),
            marks=[pytest.mark.slow, needs_compiler],
        ),
    ],
    ids=str,
)
def test_ten_and_ten_steps_equal_twenty(flags, stories_file, monkeypatch, capsys):
    straight = train(stories_file, "straight", **flags)
    before_step(monkeypatch, 10, interrupt)
    with pytest.raises(Stopped) as stop:
        train(stories_file, "resumed", **flags)
    assert stop.value.status == 130
    assert call("sample", out_dir="resumed", start="Ada", max_new_tokens=1).startswith("Ada")
    resumed = train(stories_file, "resumed", **flags, eval_interval=3)
    assert "resuming from step 10" in capsys.readouterr().err
    assert same_weights(straight, resumed)
    losses = [[(r["step"], r["loss"]) for r in run.read_metrics()] for run in (straight, resumed)]
    assert losses[0] == losses[1] and len(losses[0]) == 20


def test_chat_tuning_resumes_exactly(trained, monkeypatch):
    path = write_lines("a.jsonl", chats(99))
    straight = tune(trained, path, "straight", dropout=0.1)
    before_step(monkeypatch, 10, interrupt)
    with pytest.raises(Stopped):
        tune(trained, path, "resumed", dropout=0.1)
    assert same_weights(straight, tune(trained, path, "resumed", dropout=0.1))


def test_a_real_process_that_is_terminated_then_killed_ends_with_the_same_weights(stories_file):
    flags = dict(max_iters=300, checkpoint_interval=1, dropout=0.1)
    line, run = (
        command_line("train", "tiny", data=stories_file, **SMALL | flags),
        Run("out/tiny-001"),
    )
    step = 0
    for stop in ("terminate", "kill"):
        with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
            wait_for(lambda n=step: saved_step(run) > n + 5)
            with pytest.raises(UserError, match="being trained by another process"):
                call("train", *line[2:])
            getattr(process, stop)()
            said = process.communicate()[1]
        assert (f"resuming from step {step}" if step else "stopped at step") in said
        step = saved_step(run)
    call("train", *line[2:], checkpoint_interval=1000)
    assert same_weights(run, train(stories_file, "straight", max_iters=300, dropout=0.1))
    assert [row["step"] for row in run.read_metrics()] == list(range(1, 301))


def test_a_full_disk_during_a_save_keeps_the_checkpoint_before(stories_file, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_the_disk(_):
        wait_for(lambda: Run("run").latest)
        patch.setattr(os, "fsync", full)

    flags = dict(checkpoint_interval=5, eval_interval=100)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="no checkpoint.*No space"):
        before_step(patch, 8, fill_the_disk)
        train(stories_file, "run", **flags)
    assert os.listdir("run/checkpoints") == ["step-0000005"]
    assert saved_step(Run("run")) == 5
    assert same_weights(train(stories_file, "run", **flags), train(stories_file, "straight"))


def test_a_short_run_with_a_failing_validation_is_saved(stories_file, monkeypatch, capsys):
    monkeypatch.setattr(Validation, "_measure", lambda *_: 1 / 0)
    run = train(stories_file, "run", max_iters=7, checkpoint_interval=100)
    assert saved_step(run) == 7 and run.final.exists()
    assert "validation failed at step 7" in capsys.readouterr().err


def test_checkpoints_are_also_taken_by_the_clock(stories_file, monkeypatch):
    before_step(monkeypatch, 4, lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(stories_file, "run", checkpoint_minutes=1e-9)
    assert saved_step(Run("run")) == 3


def test_one_bad_step_is_counted_and_lasting_nan_stops_the_run(stories_file, monkeypatch):
    def spoil(trainer, times):
        factors = iter([torch.inf] * times)
        trainer.model.head.norm.weight.register_hook(lambda grad: grad * next(factors, 1))

    with monkeypatch.context() as patch:
        before_step(patch, 3, lambda trainer: spoil(trainer, 1))
        run = train(stories_file, "once")
    assert [row["step"] for row in run.read_metrics() if row["skipped"]] == [3]

    before_step(monkeypatch, 13, lambda trainer: spoil(trainer, 999))
    with pytest.raises(UserError, match="not been finite since step 13"):
        train(stories_file, "lasting", max_iters=200, checkpoint_interval=10)
    run = Run("lasting")
    assert saved_step(run) == 10 and not run.final.exists()
    assert all(p.isfinite().all() for p in run.load_model().parameters())


def test_a_finished_or_different_run_is_never_overwritten(stories_file):
    flags = dict(data=stories_file, **SMALL | dict(max_iters=2))
    for _ in "ab":
        call("train", "tiny", **flags)
    assert sorted(os.listdir("out")) == ["tiny-001", "tiny-002"]
    assert find_run(None).folder.name == "tiny-002"
    written = Run("out/tiny-001").final.stat().st_mtime_ns
    assert "already finished" in call("train", "tiny", **flags, out_dir="out/tiny-001")
    with pytest.raises(UserError, match=r"seed \(1337 there, 5 now\)"):
        call("train", "tiny", **flags, out_dir="out/tiny-001", seed=5)
    assert Run("out/tiny-001").final.stat().st_mtime_ns == written


def test_changed_data_is_not_resumed_on(monkeypatch):
    path = write_documents("a.txt", stories(99))
    before_step(monkeypatch, 2, interrupt)
    with pytest.raises(Stopped):
        train(path, "run")
    write_documents(path, stories(99, seed=1))
    with pytest.raises(UserError, match="the data has changed"):
        train(path, "run")


def test_a_timed_run_keeps_its_plan_when_resumed(stories_file, monkeypatch):
    flags = {name: value for name, value in SMALL.items() if name != "max_iters"}
    flags |= dict(data=stories_file, max_minutes=0.01, out_dir="run")
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr("slmkit.training.building.seconds_per_step", lambda *_: [(0, 0.02)])
        before_step(patch, 5, interrupt)
        call("train", "tiny", **flags)
    call("train", "tiny", **flags)
    assert Run("run").settings.max_iters == len(Run("run").read_metrics()) > 5
    assert Run("run").config["corrections"][0] == [0, 30]  # it was not planned anew


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-9] + b"altered!!"])
def test_damaged_weights_are_named(damage, stories_file):
    run = train(stories_file, "run", max_iters=1)
    run.final.write_bytes(damage(run.final.read_bytes()))
    with pytest.raises(UserError, match="model.safetensors is damaged"):
        run.load_model()


def test_wandb_gets_every_step_in_one_run_across_a_resume(stories_file, monkeypatch):
    import wandb
    from wandb.sdk.wandb_run import Run as WandbRun

    for name, value in dict(MODE="offline", ERROR_REPORTING="false", SILENT="true").items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path("wandb-home").absolute()))
    real, logged = WandbRun.log, []

    def log(self, row, step):
        logged.append((self.id, step))
        real(self, row, step=step)

    monkeypatch.setattr(WandbRun, "log", log)
    before_step(monkeypatch, 10, interrupt)
    with pytest.raises(Stopped):
        train(stories_file, "run", wandb_log=True)
    run = train(stories_file, "run", wandb_log=True)
    wandb.teardown()
    assert logged == [(run.config["id"], step) for step in range(1, 21)]
    files = list(Path("run/wandb").glob(f"offline-*/run-{run.config['id']}.wandb"))
    assert any(b"val_bits_per_byte" in path.read_bytes() for path in files)


def test_a_resumed_run_holds_no_more_tensors_than_a_new_one(stories_file, monkeypatch):
    held = []

    def weigh(_):
        gc.collect()
        tensors = (t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter))
        storages = (tensor.untyped_storage() for tensor in tensors)
        held.append(sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()))

    with monkeypatch.context() as patch, contextlib.suppress(Stopped):
        before_step(patch, 2, weigh)  # AdamW makes its state in the first step
        before_step(patch, 5, interrupt)
        train(stories_file, "run")
    before_step(monkeypatch, 1, weigh)
    train(stories_file, "run")
    assert 0 < held[1] <= held[0]


def test_validating_more_often_changes_neither_the_training_nor_the_score(stories_file):
    runs = [train(stories_file, f"every-{n}", eval_interval=n, dropout=0.1) for n in (3, 20)]
    often, once = (run.read_metrics()[-1] for run in runs)
    assert same_weights(*runs) and often["val"] == once["val"]
    measured = "step tokens lr loss grad_norm skipped tokens_per_second train_seconds mfu".split()
    assert list(runs[1].read_metrics()[0]) == measured


def test_a_loss_scale_that_has_come_down_is_resumed(stories_file, monkeypatch):
    too_high = functools.partial(torch.amp.GradScaler, init_scale=2.0**24)
    monkeypatch.setattr(torch.amp, "GradScaler", too_high)
    straight = train(stories_file, "straight", dtype="float16")
    assert 0 < sum(row["skipped"] for row in straight.read_metrics()) < 10
    before_step(monkeypatch, 10, interrupt)
    with pytest.raises(Stopped):
        train(stories_file, "resumed", dtype="float16")
    assert same_weights(straight, train(stories_file, "resumed", dtype="float16"))
