import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import call, random_run, stories, train, write_documents
from slmkit.common.errors import UserError
from slmkit.inference.completion import StopStrings
from slmkit.inference.scores import windows


@given(length=st.integers(2, 90), context=st.integers(1, 20))
def test_windows_score_every_token_once(length, context):
    found = list(windows(np.arange(length), np.arange(length) > 0, context))
    assert [i for ids, scored in found for i in ids[scored]] == list(range(1, length))
    assert all(not scored[0] and len(ids) <= context + 1 for ids, scored in found)


def test_bits_per_byte_of_a_file_is_its_definition_and_nothing_is_curated(trained):
    texts = ["Ada hid the é.", "Ben", "Ben", "to ann@b.org"]
    t, model, nats = trained.tokenizer, trained.load_model(), 0.0
    for text in texts:
        ids = torch.tensor([t.bos_token_id, *t.encode(text), t.eos_token_id])
        nats -= model(ids[None, :-1])[0].log_softmax(1).gather(1, ids[1:, None]).sum().item()
    path = write_documents("other.txt", texts)
    score = json.loads(call("evaluate", out_dir=trained.folder, data=path, json=True))
    size = len("".join(texts).encode())
    assert score["bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-5)
    assert score["perplexity"] == pytest.approx(math.exp(nats / score["tokens"]), rel=1e-4)


def test_the_test_split_survives_losing_the_cache_but_not_a_change_of_data():
    path = write_documents("text.txt", stories(200))
    train(path, "run", cache_dir="cache", max_iters=2)
    first = call("evaluate", out_dir="run").partition("\n")[2]
    shutil.rmtree("cache")
    shutil.move("run", "moved")
    assert call("evaluate", out_dir="moved", cache_dir="cache").endswith(first)
    shutil.rmtree("cache")
    write_documents(path, stories(250))
    with pytest.raises(UserError, match="could hold text that it trained on"):
        call("evaluate", out_dir="moved")


LETTERS = st.text("ab", min_size=1, max_size=3)


@given(pieces=st.lists(LETTERS, max_size=6), stops=st.lists(LETTERS, max_size=3))
def test_the_earliest_stop_string_wins_and_is_not_printed(pieces, stops):
    text, matcher, shown = "".join(pieces), StopStrings(stops), ""
    for number, piece in enumerate([*pieces, ""]):
        shown += "" if matcher.found else matcher.feed(piece, last=number == len(pieces))
    assert shown == text[: min((text.find(s) for s in stops if s in text), default=None)]


def test_samples_begin_with_the_prompt_and_end_at_eos_or_a_stop(trained):
    flags = dict(out_dir=trained.folder, start="Ada", seed=1, num_samples=3, max_new_tokens=3000)
    samples = call("sample", **flags).split("\n---------------\n")
    assert len(set(samples)) == 3
    assert all(s.startswith("Ada ") and "<|" not in s and len(s) < 6000 for s in samples)
    stopped = call("sample", **flags, stop=" the").rstrip("\n").split("\n---------------\n")
    assert stopped == [sample.partition(" the")[0] for sample in samples]


def test_a_long_prompt_from_a_file_is_cropped_with_a_notice(trained, capsys):
    Path("prompt.txt").write_text("Ada hid the red boat. " * 60, "utf-8-sig")
    printed = call("sample", out_dir=trained.folder, start="FILE:prompt.txt", max_new_tokens=2)
    assert printed.startswith("Ada hid the red boat. " * 60)
    assert "cropped to the last 32" in capsys.readouterr().err


def test_scores_on_different_test_splits_share_no_row(stories_file):
    changes = {"a": {}, "b": {"vocab_size": 300}, "c": {"min_chars": 250}}
    for name, change in changes.items():
        train(stories_file, name, max_iters=1, **change)
    assert call("evaluate", out_dir="a,b").count("bits per byte") == 1
    assert call("evaluate", out_dir="a,c").count("bits per byte") == 2
    assert call("evaluate", out_dir="a,c", data=stories_file).count("bits per byte") == 1


def test_an_untrained_model_at_a_high_temperature_writes_no_special_token():
    random_run("run")
    flags = dict(temperature=50, top_k=0, num_samples=16, max_new_tokens=60, seed=0)
    written = call("sample", out_dir="run", **flags)
    assert len(written) > 800 and "<|" not in written
