import json
from pathlib import Path

import pytest
import torch

from helpers import call, stories, train, write_documents
from slmkit import tokenizer
from slmkit.common.errors import UserError
from slmkit.evaluation.tokens import paint
from slmkit.runs.run import Run


@pytest.mark.parametrize("kind", ["word", "char", "unigram", "sp-bpe"])
def test_every_kind_goes_through_prepare_train_and_sample(kind, stories_file):
    call("vocab", "train", data=stories_file, tokenizer=kind, vocab_size=384, to="made")
    for number, given in enumerate((kind, "made")):
        run = train(stories_file, f"run{number}", tokenizer=given, max_iters=3)
        assert run.tokenizer.kind == kind
        assert call("sample", out_dir=run.folder, start="Ada", max_new_tokens=9).startswith("Ada")


def test_prepare_reports_the_rate_of_unknown_words(stories_file):
    flags = dict(data=stories_file, tokenizer="word", vocab_size=20)
    assert 0.2 < json.loads(call("prepare", "tiny", json=True, **flags))["unknown_rate"] < 0.6
    assert "unknown tokens: " in call("prepare", "tiny", **flags)


def test_show(trained, stories_file):
    call("vocab", "train", data=stories_file, tokenizer="char", to="chars")
    both = f"{trained.folder},chars"
    shown = call("vocab", "show", tokenizer=both, text="Ada hid\x1b", data=stories_file)
    assert "Ada| hid|\\x1b" in shown and "A|d|a| |h" in shown
    ours, chars = map(float, shown.split()[-2:])
    assert ours > 3 and chars == 1
    t = trained.tokenizer
    assert paint(t, t.encode("Ada hid"), colour=True).count("\033[0m") == 2


def test_nothing_is_overwritten(trained, stories_file):
    for verb, flags in {"train": {"data": stories_file}, "shrink": {"vocab_size": 300}}.items():
        with pytest.raises(UserError, match="would be overwritten"):
            call("vocab", verb, to=trained.folder, **flags)


@pytest.mark.parametrize("tied", [False, True])
def test_extending_a_run_uses_spare_rows_first_and_keeps_old_logits(tied, stories_file):
    old = train(stories_file, "old", vocab_size=330, tie_head=tied)
    call("vocab", "extend", out_dir="old", words="kiteboat", special="<de>,sep=[SEP]", to="few")
    call("vocab", "extend", out_dir="old", words=",".join(f"w{n}" for n in range(30)), to="many")
    before, few, many = (Run(name).load_model() for name in ("old", "few", "many"))
    assert [len(m.embedding.weight) for m in (before, few, many)] == [384, 384, 448]

    t, ids = Run("few").tokenizer, torch.tensor([old.tokenizer.encode_prompt("Ada hid the")])
    assert len(t) == 332 and t.sep_token_id < 10
    kept = [index for index in range(330) if t.tokens[index] == old.tokenizer.tokens[index]]
    for model in (few, many):
        torch.testing.assert_close(model(ids)[..., kept], before(ids)[..., kept])
    (new,), pieces = t.encode(" kiteboat"), old.tokenizer.encode(" kiteboat")
    for rows in (lambda m: m.embedding.weight, lambda m: m.head.logits.weight):
        torch.testing.assert_close(rows(few)[new], rows(before)[pieces].mean(dim=0))


def test_an_edited_run_can_be_scored_and_trained_further(trained):
    german = write_documents("de.txt", [f"Über {n} Brücken läuft 汉字" for n in range(50)])
    call("vocab", "extend", out_dir=trained.folder, merges=20, data=german)
    scores = [json.loads(call("evaluate", out_dir=r, json=True)) for r in (trained.folder, "out")]
    assert scores[0]["bytes"] == scores[1]["bytes"]
    call("train", "tiny", init_from="out/extended-001", data=german, max_iters=2, out_dir="more")
    assert len(Run("more").tokenizer) == len(trained.tokenizer) + 20


def test_shrinking_a_run_keeps_the_remaining_tokens_logits(trained):
    call("vocab", "shrink", out_dir=trained.folder, vocab_size=300, to="small")
    small, ids = Run("small").load_model(), torch.tensor([[0, 50, 299]])
    assert len(small.embedding.weight) == 320
    torch.testing.assert_close(small(ids), trained.load_model()(ids)[..., :300])


def test_glitches_finds_planted_tokens_with_and_without_counts(stories_file):
    from slmkit.evaluation.glitches import find_glitches

    planted = [" SolidGold", " rawdownload", " petertodd"]
    tokenizer.train([*stories(300), "".join(planted) * 99], 512).save("planted")
    run = train(stories_file, "run", tokenizer=Path("planted"), max_iters=100)
    found = {g["token"] for g in json.loads(call("vocab", "glitches", out_dir="run", json=True))}
    assert found >= set(planted) and found.isdisjoint([" the", " boat", " painted", "."])

    # Counts cannot show a token that is in the data and was all the same never learned.
    model, counts = run.load_model(), run.token_counts()
    (boat,) = run.tokenizer.encode(" boat")
    seen = counts > 0
    with torch.no_grad():
        for rows in (model.embedding.weight, model.head.logits.weight):
            rows[boat] = rows[: len(seen)][~seen].mean(dim=0)
    assert " boat" in {g.token for g in find_glitches(model, run.tokenizer, counts)}
