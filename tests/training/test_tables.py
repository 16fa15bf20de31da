"""Token tables, their optimizer, and the average of the weights."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import slmkit
from bench.common import read_preset
from helpers import call, chats, random_model, same_weights, train, tune, write_lines
from slmkit.interop.token_tables import without_tables
from slmkit.runs.run import Run
from slmkit.training import loop
from slmkit.training.optimizers._rows import RowRMSprop
from slmkit.training.step import Trainer

TABLES = dict(n_layer=2, value_tables=2, mlp_tables=1)


@pytest.fixture(scope="module")
def tabled(stories_file, tmp_path_factory):
    return train(stories_file, tmp_path_factory.mktemp("run"), max_iters=60, **TABLES)


def test_tables_are_spread_from_the_last_block_and_counted():
    model = random_model(n_layer=7, value_tables=3, mlp_tables=1)
    assert list(model.tables) == ["value_6", "value_4", "value_2", "mlp_6"]
    assert sum(p.numel() for p in model.parameters() if p.dim() == 2) == model.config.parameters
    assert len(random_model(value_tables=9).tables) == 2


def test_the_stated_size_of_an_export_is_its_size(tabled):
    call("export", out_dir=tabled.folder, to="hf")
    size = sum(weight.numel() for weight in load_file("hf/model.safetensors").values())
    assert without_tables(tabled.model_config).parameters == pytest.approx(size, rel=0.05)


def test_the_main_presets_export_is_at_most_five_times_its_size():
    _, config, _ = read_preset("slm")
    assert without_tables(config).parameters <= 5 * config.parameters


def test_sparse_and_dense_gradients_give_the_same_and_unused_rows_only_decay():
    torch.manual_seed(0)
    start = torch.randn(50, 8)
    tables = [start.clone().requires_grad_() for _ in range(2)]
    optimizers = [RowRMSprop([table], 0.1, 0.2) for table in tables]
    for _ in range(32):
        ids, wanted = torch.randint(40, (9,)), torch.randn(9, 8)
        for sparse, table, optimizer in zip((True, False), tables, optimizers, strict=True):
            F.mse_loss(F.embedding(ids, table, sparse=sparse), wanted).backward()
            table.grad = table.grad.coalesce() if sparse else table.grad
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(*tables)
    torch.testing.assert_close(tables[0][40:].detach(), start[40:] * 0.98**32)


def test_the_compiled_update_equals_the_eager_one_also_in_a_skipped_step(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    torch.manual_seed(0)
    start = torch.randn(50, 8)
    tables = [start.clone().requires_grad_() for _ in range(2)]
    optimizers = RowRMSprop(tables[:1], 0.1, 0.2), RowRMSprop(tables[1:], 0.1, 0.2, compiled=True)
    for step in range(20):
        is_skipped = step == 5
        gradient = torch.full_like(start, torch.nan) if is_skipped else torch.randn_like(start)
        for table, optimizer in zip(tables, optimizers, strict=True):
            table.grad = gradient.clone()
            optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
            optimizer.found_inf = torch.tensor(float(is_skipped))
            optimizer.step()
    torch.testing.assert_close(*tables)
    assert not torch.allclose(tables[0], start)


def test_with_a_steady_gradient_it_moves_as_torchs_adam_does():
    ours, theirs = (torch.zeros(3, 4, requires_grad=True) for _ in range(2))
    optimizers = RowRMSprop([ours], 0.1, 0.0), torch.optim.Adam([theirs], 0.1)
    for _ in range(5):
        for table, optimizer in zip((ours, theirs), optimizers, strict=True):
            table.grad = torch.arange(-6.0, 6).view(3, 4)
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_micro_batches_and_other_optimizers_train_the_tables(stories_file, tabled):
    split = train(stories_file, "split", max_iters=60, micro_batch_size=3, **TABLES)
    # Differences of rounding about double at each step, so the first steps are the sharper test.
    losses = ([row["loss"] for row in run.read_metrics()[:8]] for run in (split, tabled))
    assert next(losses) == pytest.approx(next(losses), rel=1e-4)
    for flags in (dict(optimizer="adamw"), dict(dtype="float16")):
        rows = train(stories_file, min(flags), **TABLES | flags).read_metrics()
        assert rows[-1]["loss"] < rows[0]["loss"] - 0.5


def test_a_changed_vocabulary_keeps_every_tokens_rows(tabled):
    call("vocab", "extend", out_dir=tabled.folder, words="zyzzyva", to="more")
    before, after = (slmkit.load(run) for run in (tabled.folder, "more"))
    torch.testing.assert_close(*(lm.hidden_states("Ada hid the boat") for lm in (before, after)))
    assert after.hidden_states(" zyzzyva").isfinite().all()
    tuned = tune(Run("more"), write_lines("chats.jsonl", chats(40)), "tuned")
    assert tuned.model_config.tables == tabled.model_config.tables


def test_a_run_ends_on_the_average_of_its_weights(stories_file, monkeypatch):
    def step(trainer, *arguments):
        result = real(trainer, *arguments)
        seen.append(trainer.model.head.norm.weight.detach().clone())
        return result

    seen, real = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", step)
    run = train(stories_file, "run", average_over=0.25, min_lr_share=0.5, learning_rate=0.04)
    shares = 0.8 ** torch.arange(19.0, -1, -1)  # a horizon of five steps
    expected = shares @ torch.stack(seen) / shares.sum()
    torch.testing.assert_close(load_file(run.final)["head.norm.weight"], expected)
    assert run.read_metrics()[-1]["lr"] == pytest.approx(0.02, rel=0.02)


def test_it_resumes_exactly_while_averaging(stories_file, monkeypatch):
    flags, real = TABLES | dict(average_over=0.2, max_iters=36), loop.lr_multiplier
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "lr_multiplier", lambda step, plan: real(step, plan) / (step != 27))
        train(stories_file, "cut", checkpoint_interval=5, **flags)
    assert same_weights(train(stories_file, "cut", **flags), train(stories_file, "whole", **flags))
