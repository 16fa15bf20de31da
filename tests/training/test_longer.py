"""Extending a run, going on from one, growing it, and keeping weights on the way."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import slmkit
from helpers import (
    ROOT,
    SMALL,
    call,
    chats,
    random_model,
    same_weights,
    stories,
    train,
    tune,
    write_documents,
    write_lines,
)
from slmkit import data
from slmkit.common.errors import UserError
from slmkit.data import storage
from slmkit.data.loading import spans
from slmkit.model import GPT, ModelError
from slmkit.model.growing import grown
from slmkit.runs.checkpoint import load_checkpoint
from slmkit.runs.run import Run
from slmkit.training.step import Trainer

AVERAGED = dict(average_over=0.2, min_lr_share=0.1, value_tables=1, eval_interval=99)


@pytest.fixture
def rows(monkeypatch):
    """Every row that is trained on, as its ids."""
    seen, real = [], Trainer.step_on

    def recording(trainer, batch, *rest):
        seen.extend(batch.ids.tolist())
        return real(trainer, batch, *rest)

    monkeypatch.setattr(Trainer, "step_on", recording)
    return seen


def numbered(first, count):
    """Text in which no ten tokens come twice."""
    return [
        " ".join(str(n * 7919 % 100003) for n in range(d * 20, d * 20 + 20))
        for d in range(first, first + count)
    ]


def repeated_share(rows):
    grams = [tuple(row[n : n + 14]) for row in rows for n in range(len(row) - 13)]
    return 1 - len(set(grams)) / len(grams)


def go_on(base, text, out_dir, **flags):
    usual = dict(batch_size=8, max_iters=20, device="cpu", dtype="float32", eval_tokens=99)
    call("train", "tiny", init_from=base.folder, data=text, out_dir=out_dir, **usual | flags)
    return Run(Path(out_dir).absolute())


def test_stages_count_on_and_never_repeat_a_row_within_an_epoch(rows):
    text = write_documents("n.txt", numbered(0, 120))
    ends = {}
    for steps in (15, 30, 45):
        run = train(text, "run", max_iters=steps, **AVERAGED)
        ends[steps] = run.final.read_bytes()
    assert 0.6 < len(rows) * 32 / run.config["prepared"]["tokens"]["train"] < 1
    assert len(rows) == 45 * 8 and repeated_share(rows) == 0
    metrics = run.read_metrics()
    assert [(r["step"], r["tokens"]) for r in metrics] == [(n, 256 * n) for n in range(1, 46)]
    assert metrics[-1]["val_loss"] < metrics[29]["val_loss"] < metrics[14]["val_loss"]
    assert {step: path.read_bytes() for step, path in run.kept_weights().items()} == ends
    assert Run("run/stages/1").load_model().config == run.load_model().config
    again = SMALL | AVERAGED | dict(data=text, out_dir="run", max_iters=45)
    assert "already finished" in call("train", "tiny", **again)


def test_the_optimizer_state_goes_on(stories_file):
    train(stories_file, "run", max_iters=6)
    run = train(stories_file, "run", max_iters=10)
    counter = {"optimizer.embedding.weight.step": torch.zeros(())}
    load_checkpoint(run.latest, counter, whole=False)
    assert [*counter.values()] == [10]


@pytest.mark.parametrize("change", ["same", "added file", "longer folder", "seed", "block_size"])
def test_init_from_goes_on_with_unseen_rows(change, rows):
    Path("texts").mkdir()
    write_documents("texts/m.txt", numbered(0, 220))
    base = train("texts", "base", max_iters=25)
    flags = {"seed": dict(seed=5), "block_size": dict(block_size=16)}.get(change, {})
    if change in ("added file", "longer folder"):
        write_documents("a.txt" if change == "added file" else "texts/a.txt", numbered(500, 40))
    run = go_on(base, "a.txt,texts" if change == "added file" else "texts", "next", **flags)
    assert len(rows) == 45 * 8 and repeated_share(rows) == 0
    assert [stage["tokens"] for stage in run.config["stages"]] == [25 * 256]


def test_after_the_unseen_rows_a_new_epoch_covers_all(rows):
    text = write_documents("n.txt", numbered(0, 40))
    epoch = (
        train(text, "run", max_iters=40, batch_size=1).config["prepared"]["tokens"]["train"] // 32
    )
    train(text, "run", max_iters=epoch + 20, batch_size=1)
    train(text, "run", max_iters=2 * epoch - 3, batch_size=1)
    assert repeated_share(rows[: epoch - 1]) == repeated_share(rows[epoch:]) == 0


@pytest.mark.parametrize("packing", ["packed", "padded"])
def test_a_tuned_run_goes_on_with_unseen_chats(packing, trained, rows):
    records = write_lines("c.jsonl", chats(120))
    first = tune(trained, records, "run", max_iters=5, packing=packing).settings.learning_rate
    run = tune(trained, records, "run", max_iters=10, packing=packing)
    bos = run.tokenizer.bos_token_id
    examples = [
        part for row in rows for part in np.split(row, np.flatnonzero(np.equal(row, bos))[1:])
    ]
    texts = [run.tokenizer.decode(part, skip_special_tokens=True).strip() for part in examples]
    assert len(set(texts)) == len(texts) >= 40
    assert (run.settings.learning_rate, run.settings.weight_decay) == (first, 0)
    assert run.config["init_from"] == str(trained.folder) and run.config["base"] == trained.name


def test_a_presets_beginners_phases_are_not_gone_through_again(trained, stories_file):
    Path("early.py").write_text("short_rows_until = 0.5\ncopy_drills_until = 0.5\nmax_iters = 2\n")
    call("train", "early.py", data=stories_file, init_from=trained.folder, out_dir="on")
    assert Run("on").settings.short_rows_until == 0
    assert go_on(
        trained, stories_file, "a", short_rows_until=0.5, max_iters=2
    ).settings.short_rows_until
    train(stories_file, "run", max_iters=2, short_rows_until=0.9)
    assert (
        train(stories_file, "run", max_iters=4, short_rows_until=0.9).settings.short_rows_until == 0
    )


def test_a_kill_at_any_write_of_an_extension_loses_nothing(stories_file, monkeypatch):
    flags = AVERAGED | dict(checkpoint_interval=3, keep_checkpoints=True, eval_tokens=30)
    first = train(stories_file, "first", max_iters=3, **flags)
    whole = train(stories_file, shutil.copytree("first", "whole"), max_iters=8, **flags)
    real, killed = storage.os.replace, 0
    while True:
        left = [killed]

        def dying(source, target, left=left):
            if "run" in Path(target).parts and not Path(target).name.startswith("state"):
                left[0] -= 1
                if left[0] < 0:
                    raise KeyboardInterrupt
            real(source, target)

        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("first", "run")
        with monkeypatch.context() as patch:
            patch.setattr(storage.os, "replace", dying)
            try:
                train(stories_file, "run", max_iters=8, **flags)
                break
            except KeyboardInterrupt:
                killed += 1 + 2 * (killed < 3)  # the first few are all copies into stages/
        kept, wanted = Run("run", 3).load_model(quiet=True), first.load_model()
        assert all(map(torch.equal, kept.parameters(), wanted.parameters()))
        if killed % 2 and "stage" not in Run("run").config:  # the old command still holds
            assert same_weights(train(stories_file, "run", max_iters=3, **flags), first)
        run = train(stories_file, "run", max_iters=8, **flags)
        assert same_weights(run, whole) and same_weights(run.earlier_stages()[0], first)
        assert run.config["stages"][0]["steps"] == 3 and len(run.read_metrics()) == 8
    assert killed > 12


def test_an_unfinished_run_is_extended_from_its_checkpoint(stories_file, monkeypatch):
    real, calls = Trainer.step, []
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "step", lambda *a: calls.append(1 / (7 - len(calls))) or real(*a))
        train(stories_file, "run", max_iters=10, checkpoint_interval=5, eval_interval=3)
    run = train(stories_file, "run", max_iters=12)
    assert run.start[:2] == (5, 5 * 256)
    assert [row["step"] for row in run.read_metrics()] == [*range(1, 13)]


def test_max_minutes_counts_all_stages(stories_file):
    flags = dict(max_iters="none", compile=False)
    before = train(stories_file, "run", max_iters=10).progress()
    with pytest.raises(UserError, match="counts all of its stages"):
        train(stories_file, "run", max_minutes=before.seconds / 61, **flags)
    run = train(stories_file, "run", max_minutes=(before.seconds + 0.3) / 60, **flags)
    assert run.config["timing"]["seconds"] == pytest.approx(before.seconds + 0.3)
    assert run.start == before and run.step == len(run.read_metrics()) > 10


def test_what_cannot_be_extended_is_refused_and_left_whole():
    text = write_documents("s.txt", stories(60))
    before = train(text, "run", max_iters=4).final.read_bytes()
    for flags in (dict(max_iters=3), dict(max_iters=9, seed=1)):
        with pytest.raises(UserError, match="other settings"):
            train(text, "run", **flags)
    with pytest.raises(UserError, match="allow no more"):
        train(text, "run", max_iters="none", max_flops=1e6)
    shutil.move(Run("run").latest, "away")
    with pytest.raises(UserError, match="no optimizer state.*--init_from"):
        train(text, "run", max_iters=9)
    shutil.move("away", "run/checkpoints/step-0000004")
    write_documents(text, stories(70))
    with pytest.raises(UserError, match="data has changed.*--init_from"):
        train(text, "run", max_iters=9)
    assert Run("run").final.read_bytes() == before and not Path("run/stages").exists()


def test_the_report_and_the_model_card_count_every_stage_and_name_its_data(trained):
    notes = write_documents("<b>notes.txt", numbered(0, 30))
    go_on(trained, notes, "run", max_iters=2)
    run = go_on(trained, notes, "run", max_iters=5)
    call("export", out_dir="run", to="hf")
    card, page = Path("hf/README.md").read_text(), (run.folder / "report.html").read_text()
    assert f"trained on {125 * 256:,} tokens" in card and "<b>0.03M</b>tokens" in page
    for text in (card, page):
        assert "s.txt (100%" in text and text.count("&lt;b&gt;notes.txt (100%") == 2
        assert str(trained.folder.parent) not in text
    call("export", out_dir="run", to="early", step=2)
    assert f"trained on {122 * 256:,} tokens" in Path("early/README.md").read_text()


def test_kept_weights_can_be_chosen_by_every_command(stories_file):
    run = train(stories_file, "run", keep_checkpoints=True, eval_interval=10, checkpoint_interval=8)
    assert list(run.kept_weights()) == [8, 10, 16, 20]
    at_ten = run.read_metrics()[9]
    lm = slmkit.load("run", step=10)
    assert lm.generate(at_ten["samples"][0]["prompt"], max_new_tokens=3, temperature=0)
    cards = [json.loads(call("evaluate", out_dir="run", json=True, step=n)) for n in (8, 10, 20)]
    assert [card["trained"]["step"] for card in cards] == [8, 10, 20]
    assert cards[0]["loss"] > cards[1]["loss"] > cards[2]["loss"]
    assert cards[1]["loss"] == pytest.approx(at_ten["val_loss"], abs=0.1)
    assert call("sample", out_dir="run", step=8, seed=1) != call("sample", out_dir="run", seed=1)
    branch = go_on(run, stories_file, "branch", init_step=10, max_iters=1, learning_rate=1e-9)
    assert torch.allclose(branch.load_model().embedding.weight, lm.model.embedding.weight)
    with pytest.raises(UserError, match="no weights of step 9, only of 8, 10, 16, 20"):
        call("sample", out_dir="run", step=9)


@given(
    layers=st.integers(1, 4),
    more=st.integers(1, 5),
    tables=st.tuples(st.integers(0, 3), st.integers(0, 3)),
    bias=st.booleans(),
)
def test_a_grown_model_gives_the_same_logits(layers, more, tables, bias):
    small = random_model(n_layer=layers, value_tables=tables[0], mlp_tables=tables[1], bias=bias)
    config, ids = replace(small.config, n_layer=layers + more), torch.arange(20)[None]

    def grow(config):
        model = GPT(config).initialize().eval()
        model.load_state_dict(grown(small.state_dict(), small.config, model.state_dict(), config))
        return model

    try:
        large = grow(config)
    except ModelError as error:  # whose advice must work
        advice = dict(flag[2:].split("=") for flag in str(error).partition("Add ")[2].split())
        large = grow(replace(config, **{name: int(count) for name, count in advice.items()}))
    assert torch.equal(large(ids), small(ids))


def test_init_from_with_more_layers_starts_where_the_base_ended(stories_file):
    flags = dict(n_layer=2, value_tables=3, mlp_tables=3, induction_heads=True)
    base, ids = train(stories_file, "base", **flags), torch.arange(20)[None]
    still = go_on(base, stories_file, "still", n_layer=5, max_iters=1, learning_rate=1e-9)
    assert len(still.load_model().blocks) == 5
    assert torch.allclose(still.load_model()(ids), base.load_model()(ids), atol=1e-4)
    deeper = go_on(base, stories_file, "deeper", n_layer=3, max_iters=3).load_model()
    assert all(block.mlp.output.weight.any() for block in deeper.blocks)
    first, second = json.loads(call("evaluate", out_dir="base,deeper", json=True))
    assert first["test_split"] == second["test_split"] and second["settings"]["n_layer"] == 3
    assert not {"value_tables", "n_embd"} & second["settings"].keys()
    with pytest.raises(UserError, match="n_layer must be at least 2"):
        go_on(base, stories_file, "less", n_layer=1)


def test_a_released_run_can_be_gone_on_from(stories_file):
    base = Run(shutil.copytree(ROOT / "tests/stored/1/run", "old"))
    run = go_on(base, stories_file, "new", max_iters=2)
    assert run.config["stages"][0]["steps"] == base.step > 0


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 9))), st.integers(1, 6))
def test_rows_between_spans_against_sets(pairs, length):
    merged = spans.merged(np.array([(a, a + n) for a, n in pairs], np.int64).reshape(-1, 2))
    taken = {place for start, count in pairs for place in range(start, start + count)}
    assert set(np.flatnonzero(spans.covers(merged, np.arange(60)))) == taken
    places = [p for s in spans.rows_between(merged, 60, length) for p in range(s, s + length)]
    assert len(places) == len(set(places) - taken)
    free = "".join(" " if p in taken or p in places else "x" for p in range(60))
    assert "x" * length not in free


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(0, 60))
def test_the_current_epoch_is_the_last_rows_drawn(weights, count):
    order = data.loading.loader.Order(weights, [7] * len(weights), 3, [4] * len(weights))
    drawn = {source: rows.tolist() for source, _, rows, _ in order.draw(0, count)}
    for source, (rows, _, inherited) in enumerate(order.epochs_so_far(count)):
        own = drawn.get(source, [])
        assert inherited == (len(own) <= 4) and sorted(own[:4]) == sorted({*own} - {*range(7)})
        assert rows.tolist() == (own if inherited else own[4:][(len(own) - 5) // 7 * 7 :])


def test_a_later_stage_warms_up_to_its_share_and_starts_from_the_unaveraged_weights(
    stories_file, monkeypatch
):
    real, starts, ends = Trainer.step, [], []

    def noting(trainer, *rest):
        starts.append(trainer.model.embedding.weight.detach().clone())
        result = real(trainer, *rest)
        ends.append(trainer.model.embedding.weight.detach().clone())
        return result

    monkeypatch.setattr(Trainer, "step", noting)
    flags = AVERAGED | dict(learning_rate=0.04, warmup_iters=2)
    averaged = train(stories_file, "run", max_iters=6, **flags).load_model().embedding.weight
    run = train(stories_file, "run", max_iters=12, **flags)
    assert torch.equal(starts[6], ends[5]) and not torch.equal(starts[6], averaged)
    rates = [row["lr"] for row in run.read_metrics()[6:]]
    assert rates == pytest.approx([0.01, 0.02, 0.02, 0.016, 0.012, 0.008])
