"""An objective, an optimizer or a layer is one file, and gets the rest from the loop."""

import json
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import helpers
from helpers import SMALL, random_model, same_weights, train
from slmkit.common.errors import UserError
from slmkit.model import gpt
from slmkit.model.roles import declare, parameter_roles
from slmkit.preparation.stages import Rows
from slmkit.runs.run import Run
from slmkit.training import loop
from slmkit.training.planning.plan import Machine, Plan
from slmkit.training.step import Trainer

SMOOTHING = """
import torch.nn.functional as F

def loss(model, batch):
    logits = model(**batch.inputs).flatten(0, 1).float()
    return F.cross_entropy(logits, batch.targets.flatten(), label_smoothing=0.2, reduction="sum")
"""
BY_ROW = """
def loss(model, batch):
    return 7 * len(batch.ids) + 0 * model(**batch.inputs).sum()

def count(batch):
    return len(batch.ids)
"""
# Its state is made in its first step, and has plain numbers, in two places.
SIGNS = """
import torch

class Signs(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            for p in group["params"]:
                state = self.state[p]
                state["seen"] = state.get("seen", 0) + 1
                mean = state.setdefault("mean", torch.zeros_like(p))
                mean.lerp_(p.grad, 1 / state["seen"])
                p -= group["lr"] * (100 * mean).tanh() / group["steps"] ** 0.5

def build(parameters, plan):
    return Signs(parameters.all, {"lr": plan.learning_rate})
"""


def written(name, code):
    Path(name).write_text(code)
    return name


def losses(run):
    return [row["loss"] for row in run.read_metrics()]


@pytest.fixture
def steps(monkeypatch):
    """Each step's trainer and micro-batches, with the loss that label smoothing gives on them."""
    seen, real = [], Trainer.step

    def step(trainer, batches, multiplier):
        ids, targets = (torch.cat([batch[n] for batch in batches]) for n in (0, 1))
        logprobs = trainer.model(ids).log_softmax(dim=2)
        nats = -logprobs.gather(2, targets[..., None]).mean()
        seen.append((trainer, (0.8 * nats - 0.2 * logprobs.mean()).item()))
        return real(trainer, batches, multiplier)

    monkeypatch.setattr(Trainer, "step", step)
    return seen


def test_the_plan_has_no_optional_field():
    for kind in (Plan, Machine, Rows):
        hints = get_type_hints(kind)
        assert kind.__dataclass_params__.frozen
        assert not [f.name for f in fields(kind) if type(None) in get_args(hints[f.name])]


def test_an_objective_in_one_file_is_averaged_over_micro_batches(stories_file, steps):
    flags = dict(micro_batch_size=3, short_rows_until=0.5, sampled_softmax_until=0.9)
    run = train(stories_file, "run", objective=written("smooth.py", SMOOTHING), **flags)
    assert losses(run) == pytest.approx([loss for _, loss in steps], abs=1e-5)
    unset = {name for name, value in vars(steps[0][0].plan.model).items() if value is None}
    assert unset == {"rope_scaling", "rope_original_context"}  # which means that it has none
    report = (run.folder / "report.html").read_text()
    assert "smooth.py" in report and str(Path.cwd()) not in report


def test_an_objective_may_count_something_else_than_tokens(stories_file):
    run = train(stories_file, "run", objective=written("rows.py", BY_ROW), micro_batch_size=3)
    assert losses(run) == pytest.approx([7] * 20)


def test_both_resume_exactly(stories_file, monkeypatch):
    flags = dict(objective=written("smooth.py", SMOOTHING), optimizer=written("Signs.py", SIGNS))
    whole, real = train(stories_file, "whole", **flags), loop.lr_multiplier
    assert losses(whole)[-1] < losses(whole)[0] - 0.1
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "lr_multiplier", lambda step, plan: real(step, plan) / (step != 12))
        train(stories_file, "cut", checkpoint_interval=5, **flags)
    assert Run("cut").latest.name == "step-0000010"
    assert same_weights(train(stories_file, "cut", **flags), whole)


def test_a_plain_optimizer_skips_a_step_that_is_not_finite(stories_file):
    code = SMOOTHING.replace(
        "return F", "calls.append(0)\n    return 1e38 ** (len(calls) == 3) * F"
    )
    code = "calls = []" + code.replace("1e38", "float('inf')")
    flags = dict(objective=written("inf.py", code), optimizer=written("signs.py", SIGNS))
    run = train(stories_file, "run", **flags)
    assert [row["step"] for row in run.read_metrics() if row["skipped"]] == [3]
    assert all(weight.isfinite().all() for weight in load_file(run.final).values())


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp", "tensor", "pipeline", "context"])
def test_both_train_on_two_processes_as_on_one(stories_file, parallel):
    flags = dict(objective=written("smooth.py", SMOOTHING), optimizer=written("signs.py", SIGNS))
    flags |= dict(n_layer=2, max_iters=6)
    alone = train(stories_file, "alone", **flags)
    line = helpers.command_line("train", "tiny", data=stories_file, out_dir="two", **SMALL | flags)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--standalone"]
    subprocess.run([*torchrun, *line[1:], f"--parallel={parallel}"], check=True, timeout=200)
    assert losses(Run("two")) == pytest.approx(losses(alone), abs=1e-4)
    stored = [load_file(file) for file in Run("two").latest.glob("*.safetensors")]
    name = "blocks.1.mlp.up.weight"
    state = sum(
        part[key].numel() for part in stored for key in part if key.endswith(f"{name}.mean")
    )
    assert state == load_file(alone.final)[name].numel()


@pytest.mark.parametrize(
    ("setting", "code", "message"),
    [
        ("objective", "x = 1", r"must define a function loss\(model, batch\)"),
        ("objective", "\nimport nothing", "mine.py, line 2: ModuleNotFoundError"),
        ("objective", "def loss(model, batch): return model(batch.ids)", "a tensor of one number"),
        ("objective", SMOOTHING.replace('"sum"', '"mean"'), "returns a mean"),
        ("objective", SMOOTHING.replace(".float()", ".detach()"), "has no gradient"),
        ("optimizer", "def build(parameters, plan): pass", "must return an optimizer"),
        ("optimizer", SIGNS.replace("parameters.all", "parameters.head"), "must hold embedding"),
    ],
)
def test_a_mistake_in_such_a_file_is_named(stories_file, setting, code, message):
    with pytest.raises(UserError, match=message):
        train(stories_file, "run", **{setting: written("mine.py", code)})


def test_a_run_is_not_reused_once_its_objective_has_changed(stories_file):
    flags = dict(objective=written("mine.py", SMOOTHING), max_iters=3)
    run = train(stories_file, "run", **flags)
    written("mine.py", "# only a comment" + SMOOTHING)
    train(stories_file, "run", **flags)
    written("mine.py", SMOOTHING.replace("0.2", "0.9"))
    for when in ("trained", "started"):
        with pytest.raises(UserError, match=f"objective's file has changed since run was {when}"):
            train(stories_file, "run", **flags)
        run.final.unlink(missing_ok=True)


def test_an_unknown_name_is_refused_before_any_data_is_read():
    with pytest.raises(UserError, match="optimizer must be adamw, muon or the path of a .py file"):
        train("no such file", "run", optimizer="lion")


def test_a_stored_run_never_chooses_code_to_run(stories_file):
    base, trap = train(stories_file, "base", max_iters=4), Path("trap.py").absolute()
    trap.write_text("raise SystemExit('it ran')")
    config = base.config | {"objective": str(trap), "optimizer": str(trap)}
    base.config_path.write_text(json.dumps(config))
    helpers.call("train", "tiny", init_from="base", data=stories_file, out_dir="next", max_iters=2)
    assert Run("next").settings.optimizer == "muon"
    base.final.unlink()
    assert train(stories_file, "base", max_iters=4).final.exists()


class Mixing(gpt.Block):
    """A block with a 3-D weight, a table, and a frozen weight."""

    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.convolution = nn.Parameter(torch.zeros(config.n_embd, config.n_embd, 3))
        self.table = nn.Parameter(torch.zeros(config.block_size, config.n_embd))
        self.frozen = nn.Parameter(torch.ones(config.n_embd, 1), requires_grad=False)
        declare(self, table="lookup")

    def forward(self, x, *rest):
        mixed = F.conv1d(F.pad(x.mT, (2, 0)), self.convolution) * self.frozen
        return super().forward(x + mixed.mT + self.table[: x.size(1)], *rest)


def test_a_3d_weight_learns_as_a_matrix_and_a_frozen_one_not_at_all(
    stories_file, steps, monkeypatch
):
    monkeypatch.setattr(gpt, "Block", Mixing)
    run = train(stories_file, "run", learning_rate=0.02, weight_decay=0.5)
    trainer, weights = steps[0][0], load_file(run.final)
    muon, adamw = trainer.updates.optimizers
    block = trainer.model.blocks[0]
    rates = {id(p): group["lr"] for group in trainer.updates.as_built for p in group["params"]}
    assert block.convolution in muon.state and block.table in adamw.state
    assert rates[id(block.convolution)] == rates[id(block.mlp.up.weight)] == 0.02
    assert rates[id(block.table)] == rates[id(trainer.model.embedding.weight)] != 0.02
    assert weights["blocks.0.convolution"].any() and (weights["blocks.0.frozen"] == 1).all()


def test_a_tied_matrix_is_the_head():
    assert parameter_roles(random_model(tie_head=True))["embedding.weight"] == "head"
    assert parameter_roles(random_model())["embedding.weight"] == "lookup"


def test_sampled_softmax_does_not_bypass_an_edit_to_the_head(stories_file, monkeypatch):
    plain = gpt.Head.forward
    monkeypatch.setattr(gpt.Head, "forward", lambda head, x: 5 * (plain(head, x) / 5).tanh())
    flags = dict(norm_eps=2e-5)  # a design that no other test has tried
    sampled = train(stories_file, "sampled", sampled_softmax_until=1, **flags)
    assert same_weights(sampled, train(stories_file, "full", **flags))


def test_the_look_back_start_can_be_turned_off(stories_file):
    import slmkit

    def on_the_token_before(look_back):
        run = train(stories_file, str(look_back), max_iters=1, n_head=1, look_back=look_back)
        weights = slmkit.load(run.folder).attention_weights(helpers.stories(1)[0][:60])
        return weights[0, 0].diagonal(-1)[8:].mean()

    assert on_the_token_before(True) > 2 * on_the_token_before(False)
