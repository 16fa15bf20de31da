import json
import math
import os
import signal
import subprocess
from pathlib import Path
from statistics import mean, stdev

import numpy as np
import psutil
import pytest

import slmkit
from helpers import SMALL, call, command_line, same_weights, train, wait_for
from slmkit.common.errors import UserError
from slmkit.experiments import running, scaling_law
from slmkit.experiments.grid import read_grid
from slmkit.experiments.ranking import comparable_scores, noise_between, rank
from slmkit.experiments.scaling_law import Measured, fit, predict, shapes_near
from slmkit.model import GPTConfig
from slmkit.runs.run import Run

FAILING = """
import os, torch
def build(parameters, plan):
    if plan.learning_rate == 0.5:
        os._exit(9)
    return torch.optim.SGD(parameters.all, plan.learning_rate)
"""


def small(*without, **flags):
    return {name: value for name, value in (SMALL | flags).items() if name not in without}


def grid_of(*flags):
    return read_grid(["tiny", *flags], "")


def test_a_sweep_ranks_its_runs_and_outlives_those_that_fail(stories_file, capsys):
    Path("sgd.py").write_text(FAILING)
    flags = small(data=stories_file, optimizer="sgd.py", max_iters=30, out_dir="s", jobs=2)
    vary = "learning_rate=0.001,1e38,0.1 seed=1,2"
    summary = json.loads(call("sweep", "tiny", vary=vary, json=True, **flags))
    best, slow, diverged = summary["results"]
    assert [r["settings"]["learning_rate"] for r in summary["results"]] == [0.1, 0.001, 1e38]
    scores = [Run(run["folder"]).read_metrics()[-1]["val_bits_per_byte"] for run in best["runs"]]
    assert (best["val_bits_per_byte"], best["spread"]) == (mean(scores), stdev(scores))
    assert diverged["failed"] == 2 and "diverged" in diverged["runs"][0]["error"]
    assert summary["lead_within_noise"] is False
    page = Path("s/report.html").read_text()
    assert page.count("● learning_rate=") == 4 and "2 of 2 failed" in page and "sgd.py" in page
    del flags["jobs"], flags["out_dir"], flags["data"]
    alone = train(stories_file, "alone", learning_rate=0.1, seed=2, **flags)
    assert alone.read_metrics()[-1]["val_bits_per_byte"] == pytest.approx(scores[1], abs=1e-4)

    cards = json.loads(call("evaluate", out_dir="s/*seed=1", json=True))
    assert [card["label"] for card in cards] == ["learning_rate=0.001", "learning_rate=0.1"]
    assert "has no weights yet" in capsys.readouterr().err


@pytest.mark.slow
def test_a_process_that_dies_takes_no_other_run_with_it(stories_file):
    Path("sgd.py").write_text(FAILING)
    flags = small(data=stories_file, optimizer="sgd.py", jobs=1, json=True)
    good, dead = json.loads(call("sweep", "tiny", vary="learning_rate=0.5,0.1", **flags))["results"]
    assert good["val_bits_per_byte"] and "died" in dead["runs"][0]["error"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_sweep_resumes(number, stories_file):
    flags = small(
        data=stories_file, max_iters=400, checkpoint_interval=20, vary="seed=1,2,3", jobs=2
    )
    process = subprocess.Popen(command_line("sweep", "tiny", **flags))
    wait_for(lambda: [*Path().glob("out/*/seed=3/checkpoints/step-*")])
    workers = psutil.Process(process.pid).children()
    os.kill(process.pid, number)
    assert process.wait() in (130, -signal.SIGKILL)
    wait_for(lambda: not any(w.is_running() and w.status() != "zombie" for w in workers))
    (folder,) = Path("out").iterdir()
    assert not Run(folder / "seed=3").final.exists()
    call("sweep", "tiny", **flags)
    assert "resuming from step" in (folder / "logs/seed=3.log").read_text()
    call("sweep", "tiny", **flags, out_dir="straight")
    for name in ("seed=1", "seed=2", "seed=3"):
        assert same_weights(Run(folder / name), Run(f"straight/{name}"))


def test_a_grid_is_read_as_people_type_it():
    usual = grid_of("--vary=learning_rate=0.01,1e-1 seed=1,2")
    assert [str(point.folder.name) for point in usual.points][::3] == [
        "learning_rate=0.01_seed=1",
        "learning_rate=0.1_seed=2",
    ]
    assert grid_of("--vary", " seed = 1, 2;  learning-rate=0.01 ,0.1 ")[1:] == usual[1:]
    assert grid_of("--vary=seed=1,2", "--vary=learning_rate=0.01,0.1")[1:] == usual[1:]
    assert grid_of("--vary=learning_rate=0.01 seed=1", "--max_iters=9").folder != usual.folder
    mixes = grid_of("--vary=weights=1+1+2,1+2+1 data=a/x.txt,../x.txt,x.txt").points
    assert mixes[0].asked.weights == (1, 1, 2) and len({point.folder for point in mixes}) == 6
    assert len({point.folder.parent for point in mixes}) == 1
    close = grid_of("--vary=learning_rate=0.10000001,0.10000002").points
    assert close[0].folder != close[1].folder


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "say what to vary"),
        (["--vary=0.1,0.2"], "should read like"),
        (["--vary=lr=1,2"], "did you mean learning_rate"),
        (["--vary=seed=1,"], "empty value"),
        (["--vary=seed=1,1"], "seed=1 is listed twice"),
        (["--vary=seed=1,2", "--seed=3"], "seed is both varied"),
        (["--vary=seed=1,2", "n_layer=2,3"], "needs quotes"),
        (["--vary=n_embd=32,33"], "with n_embd=33: .*multiple"),
        (["--vary=out_dir=a,b"], "cannot be varied"),
        (["--sizes=64"], "layers x width"),
        (
            [f"--vary={n}=" + ",".join(map(str, range(1, 102))) for n in ("seed", "n_layer")],
            "10,201",
        ),
    ],
)
def test_mistakes_are_named_before_anything_is_trained(flags, message):
    with pytest.raises(UserError, match=message):
        call("sweep", "tiny", *flags)
    assert not os.listdir()


def test_a_folder_of_other_files_is_left_alone():
    Path("report.html").write_text("mine")
    with pytest.raises(UserError, match="not empty"):
        call("sweep", "tiny", vary="seed=1,2", out_dir=".")
    assert os.listdir() == ["report.html"]


def test_timed_runs_have_a_device_to_themselves(monkeypatch):
    monkeypatch.setattr(running, "usable_cores", lambda: 8)
    fixed, timed = (grid_of("--vary=seed=1,2,3,4,5", *more) for more in ([], ["--max_minutes=1"]))
    gpus = ["cuda:0", "cuda:1"]
    assert [running.count_jobs(grid, ["cpu"], 64e9) for grid in (fixed, timed)] == [5, 1]
    assert [running.count_jobs(grid, gpus, 0) for grid in (fixed, timed)] == [2, 2]
    assert running.count_jobs(fixed, ["cpu"], 5e9) == 2


def test_runs_with_other_tokens_are_scored_on_the_same_text(stories_file):
    runs = [
        train(stories_file, f"v{n}", vocab_size=n, eval_tokens=50, max_iters=3) for n in (280, 384)
    ]
    scores, basis = comparable_scores(runs)
    shards = runs[0].shards()
    texts = [runs[0].tokenizer.decode(e.ids[1:-1]) for e in shards.documents("s.txt", "val")]
    expected = [slmkit.load(run.folder).score(texts)["bits_per_byte"] for run in runs]
    assert scores == pytest.approx(expected) and "scored again" in basis


def test_equal_settings_seldom_pass_for_a_lead():
    rng, points = np.random.default_rng(0), grid_of("--vary=dropout=0,0.1 seed=1,2,3").points
    alarms = 0
    for _ in range(1000):
        first, second = rank(
            list(zip(points, rng.normal(1, 0.01, 6).tolist(), strict=True)), "val_bits_per_byte"
        )
        lead = second["val_bits_per_byte"] - first["val_bits_per_byte"]
        alarms += lead > noise_between(first, second)
    assert 30 < alarms < 70


def test_a_law_is_recovered_and_its_interval_holds(monkeypatch):
    def score(model, flops):
        return (
            0.7 + 9 / model.block_parameters**0.35 + 150 / (flops / model.flops_per_token) ** 0.45
        )

    monkeypatch.setattr(scaling_law, "DRIFT", 0)  # this law has exactly the form
    sizes = dict(vocab_size=1024, block_size=128, n_layer=2, n_head=1)
    models = [GPTConfig(n_embd=width, **sizes) for width in (32, 64, 96, 128)]
    shapes, rng, held = shapes_near(models), np.random.default_rng(0), 0
    for noise in [0] + [0.003] * 20:
        measured = [
            Measured(m, c / m.flops_per_token, score(m, c) * (1 + noise * rng.normal()))
            for m in models
            for c in (1e12, 2e12, 4e12)
        ]
        best = predict(fit(measured), shapes, 16e12)
        if not noise:
            assert best.model == min(shapes, key=lambda model: score(model, 16e12))
            assert math.isclose(best.score, score(best.model, 16e12), rel_tol=0.005)
        low, high = best.interval
        held += low < score(best.model, 16e12) * (1 + noise * rng.normal()) < high < 1.1 * low
    assert held >= 17
    monkeypatch.undo()
    near, far = (predict(fit(measured), shapes, flops).interval for flops in (4e12, 16e12))
    assert near[1] / near[0] < 1.05 and far[1] / far[0] > 1.2
    assert fit([m._replace(score=2 - 1 / m.tokens**0.1) for m in measured]) is None


@pytest.mark.slow
def test_sizes_and_budgets_give_a_law_and_a_command(stories_file):
    flags = small("n_layer", "n_embd", "max_iters", data=stories_file, out_dir="s", eval_tokens=99)
    printed = call("sweep", "tiny", sizes="1x8,1x16,1x32", budgets="3e8,6e8,12e8", **flags)
    summary = json.loads(Path("s/results.json").read_text())
    for result in summary["results"]:
        run = Run(result["runs"][0]["folder"])
        spent = run.progress().tokens * run.model_config.flops_per_token
        assert 0.8 < spent / result["settings"]["max_flops"] <= 1
    low, high = summary["scaling_law"]["prediction"]["interval"]
    assert low < high and low < summary["results"][0]["val_bits_per_byte"]
    assert (
        "--max_flops=4.8e+09" in printed and "predicted best" in Path("s/report.html").read_text()
    )
