"""People's files are left alone, and settings do what they say."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from helpers import SMALL, call, chats, stories, train, tune, write_documents, write_lines
from slmkit import data
from slmkit.common.errors import Stopped, UserError
from slmkit.runs.run import STARTING, Run
from slmkit.training.step import Trainer


def contents(folder):
    return {str(path): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def stopped(monkeypatch, path, out_dir, **flags):
    real = Trainer.step
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Trainer, "step", lambda *a: signal.raise_signal(signal.SIGINT) or real(*a))
        train(path, out_dir, **flags)
    return Run(out_dir)


@pytest.mark.parametrize("name", ["report.html", ".drafts.tmp/a.txt", "tokenizer/a.txt", "a.txt"])
def test_a_folder_with_anything_of_the_users_is_not_written_into(name, stories_file):
    Path("mine", name).parent.mkdir(parents=True)
    Path("mine", name).write_text("mine")
    before = contents("mine")
    with pytest.raises(UserError, match="mine is not empty"):
        train(stories_file, "mine", cache_dir="cache")
    assert contents("mine") == before and not Path("cache").exists()


def test_a_start_of_ours_that_was_killed_is_taken_over(stories_file):
    Path("run/tokenizer").mkdir(parents=True)
    for name in (STARTING, ".lock", ".config.json.0a1b2c3d.tmp"):
        Path("run", name).touch()
    assert train(stories_file, "run", max_iters=1).final.exists()
    assert not list(Path("run").glob(".*[gp]"))


def test_resuming_deletes_only_our_own_leftovers(stories_file, monkeypatch):
    stopped(monkeypatch, stories_file, "run")
    for name in (".notes.tmp", "checkpoints/.step-7.tmp"):
        Path("run", name).mkdir()
    train(stories_file, "run")
    assert [path.name for path in Path("run").rglob(".*.tmp")] == [".notes.tmp"]


def test_only_a_report_is_overwritten_by_a_report(trained):
    for _ in "ab":
        call("evaluate", out_dir=trained.folder, report="ours.html")
    Path("theirs.html").write_text("<p>mine")
    with pytest.raises(UserError, match="theirs.html exists"):
        call("evaluate", out_dir=trained.folder, report="theirs.html")


def test_text_beside_a_tokenizer_is_read(trained):
    trained.tokenizer.save("notes/project/tokenizer")
    write_documents("notes/project/a.txt", stories(9))
    report = json.loads(call("prepare", "tiny", data="notes", json=True))
    assert (report["documents_read"], report["skipped"]) == (9, {"tokenizer": 1})


def test_an_address_never_becomes_a_folder(trained, stories_file):
    for verb, plain, flags in [
        ("export", [], dict(out_dir=trained.folder, to="s3://me/model")),
        ("vocab", ["train"], dict(data=stories_file, to="hf://me/model")),
        ("train", ["tiny"], dict(out_dir="hf://me/model")),
    ]:
        with pytest.raises(UserError, match="is an address"):
            call(verb, *plain, **flags)
    assert not os.listdir()


def test_resume_is_no_reason_to_forget_the_base(stories_file, capsys):
    call("train", "tiny", data=stories_file, **SMALL)
    assert "base      none" in capsys.readouterr().err
    flags = dict(data=write_lines("a.jsonl", chats(30)), max_iters=1, block_size=128)
    call("train", "chat", init_from="resume", **flags)
    assert "base      tiny-001" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flag", [dict(activation="swiglu"), dict(bias=False), dict(tokenizer="bpe")]
)
def test_a_setting_that_equals_its_default_is_not_replaced_by_the_bases(flag, stories_file):
    design = dict(activation="gelu", bias=True, tokenizer="char")
    base = train(stories_file, "base", max_iters=1, **design)
    with pytest.raises(UserError, match=f"^{min(flag)} "):
        call("prepare", "tiny", data=stories_file, init_from=base.folder, **flag)
    assert call("prepare", "tiny", data=stories_file, init_from=base.folder, **design)


@pytest.mark.parametrize("positions", ["rotary", "learned"])
def test_tuning_on_short_rows_keeps_the_context(positions, stories_file):
    classic = dict(activation="gelu", qk_norm=False, bias=True) if positions == "learned" else {}
    base = train(stories_file, "base", max_iters=1, block_size=256, positions=positions, **classic)
    run = tune(base, write_lines("a.jsonl", chats(30)), "run", max_iters=2, block_size=96)
    call("export", out_dir="run", to="hf")
    config = json.loads(Path("hf/config.json").read_text())
    assert config.get("max_position_embeddings", config.get("n_positions")) == 256
    assert run.read_metrics()[0]["tokens"] <= 4 * 97


def test_a_finished_run_notices_changed_data_but_not_a_touch():
    path = write_documents("a.txt", stories(60))
    flags = dict(data=path, out_dir="run", cache_dir="cache", **SMALL | dict(max_iters=1))
    call("train", "tiny", **flags)
    before = sorted(contents("cache"))
    write_documents(path, stories(60))
    assert "already finished" in call("train", "tiny", **flags)
    call("prepare", "tiny", **flags)
    assert sorted(contents("cache")) == before
    write_documents(path, stories(61))
    with pytest.raises(UserError, match="the data has changed"):
        call("train", "tiny", **flags)


def test_a_run_keeps_its_shards_whatever_curation_now_does(stories_file, monkeypatch):
    run = stopped(monkeypatch, stories_file, "run", cache_dir="cache")
    config = {k: v for k, v in run.config.items() if k not in ("inputs_digest", "data_code")}
    run.config_path.write_text(json.dumps(config))
    monkeypatch.setattr(data, "build_corpus", None)
    assert train(stories_file, "run", cache_dir="cache").final.exists()
    card = json.loads(call("evaluate", out_dir="run", json=True))
    assert card["test_split"] == config["corpus_digest"]


def test_trimming_keeps_what_a_run_needs_and_what_is_not_ours(stories_file, monkeypatch):
    run = stopped(monkeypatch, stories_file, "elsewhere", cache_dir="cache")
    call("prepare", "tiny", data=write_documents("a.txt", stories(30, 1)), cache_dir="cache")
    for name in ("downloads/holiday.jpg", "compiled/mine.o"):
        Path("cache", name).parent.mkdir(exist_ok=True)
        Path("cache", name).write_text("mine")
    assert "corpus" in call("cache", cache_dir="cache")
    assert "corpus" not in call("cache", cache_dir="cache", trim=True)
    assert [p.parent for p in Path("cache").glob("shards/*/manifest.json")] == [
        run.shards().folder.relative_to(Path.cwd())
    ]
    assert train(stories_file, "elsewhere", cache_dir="cache").final.exists()
    shutil.rmtree("elsewhere")
    call("cache", cache_dir="cache", trim=True)
    assert not list(Path("cache").glob("shards/*/"))
    assert Path("cache/downloads/holiday.jpg").exists() and Path("cache/compiled/mine.o").exists()


@pytest.mark.parametrize("config", ["tiny", "laptop"])
def test_every_training_character_has_an_id(config):
    characters = [chr(0x4E00 + n) for n in range(1500)]
    write_documents("a.txt", ["".join(characters[n : n + 30]) for n in range(0, 1500, 10)])
    flags = dict(data="a.txt", json=True)
    assert json.loads(call("prepare", config, tokenizer="char", **flags))["unknown_rate"] == 0


def test_the_automatic_vocabulary_has_room_for_a_large_script():
    characters = [chr(0x4E00 + n) for n in range(1500)] * 9
    write_documents("a.txt", ["".join(characters[n : n + 31]) for n in range(0, 13_000, 17)])
    report = json.loads(call("prepare", "laptop", data="a.txt", json=True))
    train_split = report["sources"]["a.txt"]["splits"]["train"]
    assert train_split["tokens"] < 1.1 * train_split["bytes"] / 3
