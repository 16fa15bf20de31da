"""A time limit, on a made-up clock that only the steps advance."""

import shutil
from types import SimpleNamespace

import pytest

from helpers import SMALL, call, same_weights
from slmkit.runs.run import Run
from slmkit.training import building, log
from slmkit.training.step import Trainer

SECONDS = 6
FLAGS = {name: value for name, value in SMALL.items() if name != "max_iters"}
FLAGS |= dict(max_minutes=SECONDS / 60, short_rows_until=0.5, average_over=0.05, compile=False)


@pytest.fixture
def machine(monkeypatch):
    """A step takes 40 ms, or 60 on long rows; times `slowdown` once 4 s have passed."""
    machine, real = SimpleNamespace(now=0.0, slowdown=1.0, after_step=lambda: None), Trainer.step

    def step(trainer, batches, multiplier):
        usual = 0.06 if batches[0].ids.size(1) == 32 else 0.04
        machine.now += usual * (machine.slowdown if machine.now > 4 else 1)
        machine.after_step()
        return real(trainer, batches, multiplier)

    monkeypatch.setattr(Trainer, "step", step)
    for module in (building, log):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: machine.now))
    return machine


def timed(text, out_dir, **flags):
    call("train", "tiny", data=text, out_dir=out_dir, **FLAGS | flags)
    return Run(out_dir)


@pytest.mark.parametrize("slowdown", [0.4, 1, 3])
def test_the_time_is_kept_and_the_schedule_ends(stories_file, machine, slowdown):
    machine.slowdown = slowdown
    run = timed(stories_file, "run", min_lr_share=0)
    rows = run.read_metrics()
    assert rows[-1]["train_seconds"] == pytest.approx(SECONDS, rel=0.04)
    assert rows[-1]["step"] == run.settings.max_iters and "val_loss" in rows[-1]
    assert rows[-1]["lr"] < 0.01 * run.settings.learning_rate
    assert (len({steps for _, steps in run.config["corrections"]}) == 1) == (slowdown == 1)


def test_max_passes_still_ends_a_run_that_gets_faster(stories_file, machine):
    machine.slowdown = 0.01
    run = timed(stories_file, "run", max_passes=2.5, eval_interval=20)
    tokens = run.config["prepared"]["tokens"]["train"]
    assert run.read_metrics()[-1]["tokens"] / tokens == pytest.approx(2.5, abs=0.03)


def test_a_resumed_run_repeats_the_corrections_at_any_speed(stories_file, machine):
    def keep_an_early_checkpoint():
        if (latest := Run("run").latest) and not Run("early").folder.exists():
            shutil.copytree(latest, f"early/{latest.name}")

    machine.slowdown, machine.after_step = 3, keep_an_early_checkpoint
    whole = timed(stories_file, "run", checkpoint_interval=30)
    shutil.copytree("run", "again", ignore=shutil.ignore_patterns("model.*", "checkpoints"))
    shutil.copytree("early", "again/checkpoints")
    machine.slowdown = 0.5
    assert int(Run("again").latest.name[5:]) < whole.config["corrections"][1][0]
    assert same_weights(timed(stories_file, "again"), whole)
