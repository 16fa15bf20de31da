import gzip
import json
import multiprocessing
import os
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import helpers
from helpers import ROOT, call, corpus_of, same_weights, stories, train, write_documents
from slmkit import data, tokenizer
from slmkit.common.errors import UserError
from slmkit.data.loading.record_loaders import PromptFile
from slmkit.runs.lookup import find_run
from slmkit.runs.run import Run

STORED = ROOT / "tests/stored/1"


def test_a_stored_tokenizer_shard_set_and_run_of_format_1_open():
    t = tokenizer.load(STORED / "run/tokenizer")
    shards = data.Shards(STORED / "shards", t)
    first = next(shards.documents("text", "train"))
    assert t.decode(first.ids) == (STORED / "first.txt").read_text("utf-8")
    shutil.copytree(STORED / "run", "run")
    expected, ids = load_file(STORED / "logits.safetensors"), torch.tensor([[0, 50, 270]])
    torch.testing.assert_close(Run("run").load_model()(ids), expected["final"], atol=1e-4, rtol=0)
    Run("run").final.unlink()  # which leaves the checkpoint
    torch.testing.assert_close(Run("run").load_model()(ids), expected["final"], atol=1e-4, rtol=0)
    call("evaluate", out_dir="run", report="report.html")


def test_a_stored_lora_run_and_shards_of_format_2_open():
    stored = ROOT / "tests/stored/2"
    run = Run(shutil.copytree(stored / "run", "run"))
    expected, ids = load_file(stored / "logits.safetensors"), torch.tensor([[0, 5, 270]])
    for _ in ("final weights", "checkpoint"):
        torch.testing.assert_close(run.load_model()(ids), expected["final"], atol=1e-4, rtol=0)
        run.final.unlink(missing_ok=True)
    t, first = run.tokenizer, json.loads((stored / "first.json").read_bytes())
    pairs, prompts = (data.Shards(stored / name, t) for name in ("pairs", "prompts"))
    rejected = next(pairs.documents("text", "train", rejected=True))
    assert t.decode(rejected.ids[rejected.mask]) == first["rejected"]
    assert PromptFile(prompts, "text", "train")[0].record == first["record"]
    large = SimpleNamespace(digest=first["large tokenizer"])
    assert (
        next(data.Shards(stored / "uint32", large).documents("text", "train")).ids.tolist()
        == first["ids"]
    )
    assert max(first["ids"]) >= 2**16


def test_a_damaged_checkpoint_is_named(stories_file):
    run = train(stories_file, "run", max_iters=1)
    run.final.unlink()
    (path,) = run.latest.glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    with pytest.raises(UserError, match="safetensors is damaged"):
        train(stories_file, "run", max_iters=1)


def test_a_run_inside_the_data_folder_is_not_read_as_data():
    for number, text in enumerate(stories(40)):
        Path(f"{number}.txt").write_text(text)
    runs = [train(".", f"out/{name}", max_iters=1, cache_dir="cache") for name in "ab"]
    assert runs[0].config["shards_digest"] == runs[1].config["shards_digest"]


def test_a_parquet_file_that_unpacks_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(data.formats.unpacking, "MAX_HELD_BYTES", 1000)
    Path("a.parquet.gz").write_bytes(gzip.compress(bytes(10**6)))
    with pytest.raises(data.DataError, match="unpacks to over"):
        corpus_of("a.parquet.gz")


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs a fork server")
def test_a_hundred_kills_at_random_moments_lose_nothing(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "tests")]))
    context, rng = multiprocessing.get_context("forkserver"), random.Random(0)
    preloaded = "helpers slmkit.training.loop slmkit.training.start slmkit.interop.gguf_export"
    preloaded += " torch._dynamo tiktoken transformers.models.qwen3.modeling_qwen3"
    context.set_forkserver_preload(preloaded.split())
    text = write_documents("text.txt", stories(3000))

    def attempt(folder, seconds):
        """Whether it finished."""
        Path(folder).mkdir(exist_ok=True)
        started = context.Event()
        process = context.Process(
            target=helpers.whole_job, args=(Path(folder).absolute(), text, started)
        )
        process.start()
        assert started.wait(120)
        process.join(seconds)
        process.kill()
        process.join()
        assert process.exitcode in (0, -9)
        return process.exitcode == 0

    assert attempt("straight", 120)
    kills = 0
    while kills < 100:
        folder, patience = f"after-{kills}", 0.3
        while not attempt(folder, rng.uniform(0, patience)):
            kills, patience = kills + 1, patience * 1.1
        assert same_weights(Run(f"{folder}/a run é"), Run("straight/a run é"))
        assert Path(folder, "a.gguf").read_bytes() == Path("straight/a.gguf").read_bytes()
        assert [row["step"] for row in Run(f"{folder}/a run é").read_metrics()] == [*range(1, 13)]


def test_an_export_under_out_is_not_taken_for_the_newest_run(stories_file):
    train(stories_file, "out/run", max_iters=1)
    call("export", to="out/hf")
    assert find_run(None).name == "run"


def test_a_text_shorter_than_the_context_is_prepared_but_not_trained_on():
    path = write_documents("a.txt", ["One.", "Two.", "Three.", "Four."])
    assert "kept 4 of 4" in call("prepare", "tiny", data=path)
    with pytest.raises(data.DataError, match="needs at least 161"):
        call("train", "tiny", data=path)
    assert not Path("out").exists()


FAILING = "def loss(model, batch):\n    {}\n    raise ZeroDivisionError\n"


@pytest.mark.parametrize("out_dir", [None, "new/folders/run", "empty"])
def test_a_run_that_fails_at_its_start_leaves_no_folder(stories_file, out_dir):
    Path("empty").mkdir()
    Path("failing.py").write_text(FAILING.format("pass"))
    flags = helpers.SMALL | dict(data=stories_file, objective="failing.py", out_dir=out_dir)
    with pytest.raises(ZeroDivisionError):
        call("train", "tiny", **flags)
    assert sorted(path.name for path in Path().rglob("*")) == ["empty", "failing.py"]


def test_but_a_file_that_was_put_there_meanwhile_stays(stories_file):
    Path("failing.py").write_text(FAILING.format("open('run/notes.txt', 'w').close()"))
    with pytest.raises(ZeroDivisionError):
        train(stories_file, "run", objective="failing.py")
    assert os.listdir("run") == ["notes.txt"]
