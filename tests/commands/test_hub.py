"""The presets, scaled down, with the real hub client against a server on loopback."""

import gzip
import json
import os
import random
import re
import shutil
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

from helpers import (
    SMALL,
    benchmark_files,
    call,
    chats,
    command_line,
    corpus_of,
    parquet,
    spawn,
    stories,
    texts_by_split,
    train,
    wait_for,
)
from slmkit import data
from slmkit.common.errors import UserError
from slmkit.runs.run import Run
from slmkit.settings.config_file import PRESETS, read_settings
from slmkit.training.planning import sizing

COMMIT = "c0ffee" + "0" * 34
STORIES = stories(600)


def program(number):
    rng = random.Random(number)
    lines = [f"def f{rng.randrange(999)}(x):\r\n    return x + {rng.random()}\r\n" for _ in "abcd"]
    return f"# by dev{number}@example.org\r\n" + "".join(lines) + "print 'old'" * (number == 7)


STACK = [{"text": program(n), "metadata": {"language": "Python"}} for n in range(80)]
STACK += [{"text": "int main;", "metadata": {"language": "C"}}]
MARKDOWN = [
    {
        "text": f"# Notes\n\nThis is what they did with it.\n{text}",
        "metadata": {"language": language},
    }
    for text, language in zip(stories(90, seed=1), ["Markdown", "Java"] * 45, strict=True)
]
FILES = {
    "tinystories_gpt4_clean.parquet": parquet([{"text": text} for text in STORIES]),
    "TinyStoriesV2-GPT4-train.txt": "\n<|endoftext|>\n".join(STORIES).encode(),
    "stack-edu-0073.json.gz": gzip.compress("\n".join(map(json.dumps, STACK)).encode()),
    "TinyStories-Instruct-valid.txt": "".join(
        f"Features: x\nStory: \n\n{text}\nWords: red, kite, hid\nSummary: Play.\n<|endoftext|>\n"
        for text in STORIES[:60]
    ).encode(),
    "data/train_sft-00000-of-00001.parquet": parquet(chats(60)),
    "stack-edu-0000.json.gz": gzip.compress("\n".join(map(json.dumps, MARKDOWN)).encode()),
}
FILES |= {name.split("/", 2)[2]: content for name, content in benchmark_files().items()}
ADDRESS = "hf://datasets/someone/stories/TinyStoriesV2-GPT4-train.txt"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = re.fullmatch(r"(?:/datasets)?/[^/]+/[^/]+/resolve/[^/]+/(.+)", self.path)
        content = FILES.get(name[1]) if name else None
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        faults = self.server.faults if wanted else self.server.first_faults
        fault = faults.pop(0) if faults else None
        if fault == "gated":
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()
            return b""
        if content is None or isinstance(fault, int):
            self.send_error(fault or 404)
            return b""
        if wanted:
            self.server.starts.append(int(wanted[1]))
            self.server.names.append(name[1])
            content = content[int(wanted[1]) : int(wanted[2]) + 1]
        self.send_response(206 if wanted else 200)
        for header in {"Content-Length": len(content), "X-Repo-Commit": COMMIT, "ETag": 1}.items():
            self.send_header(*header)
        self.end_headers()
        return content[:100] if fault == "cut" else content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.first_faults, server.starts, server.names = [], [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_the_large_config_from_download_to_weights(hub):
    env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
    done = spawn("train", "config/slm.py", **SMALL, cache_dir="cache", env=env)
    assert done.returncode == 0, done.stderr
    assert done.stderr.startswith("No GPU is in use") and "config/laptop.py" in done.stderr
    prepared = Run("out/slm-001").config["prepared"]
    assert prepared["mix"] == pytest.approx({"stories": 0.7, "python": 0.27, "markdown": 0.03})
    python, markdown = prepared["sources"]["python"], prepared["sources"]["markdown"]
    assert python["dropped"] == {"Python does not parse": 1}
    assert python["changed"] == {"email redacted": 79}
    assert markdown["documents_read"] == 45 and list(markdown["revisions"].values()) == [COMMIT]
    assert prepared["sources"]["stories"]["license"] == "CDLA-Sharing-1.0"


@pytest.mark.parametrize("config", ["classic", "laptop"])
def test_the_other_presets(hub, config):
    call("train", config, **SMALL, out_dir="run", cache_dir="cache")
    assert Run("run").config["prepared"]["sources"]["stories"]["documents_read"] == 600


def test_the_chat_preset(hub, trained):
    flags = dict(init_from=trained.folder, block_size=256, cache_dir="cache")
    call("train", "chat", **flags, max_iters=2, batch_size=2, out_dir="run")
    assert Run("run").config["prepared"]["documents_kept"] == 120
    assert "uses the words: red, kite, hid." in call("prepare", "chat", **flags, show=1)


def test_every_benchmark_is_fetched_once(hub, trained):
    flags = dict(
        out_dir=trained.folder, tasks="all", shots=1, limit=1, json=True, cache_dir="cache"
    )
    tasks = json.loads(call("evaluate", **flags))["tasks"]
    assert [task["questions"] for task in tasks.values()] == [1, 1, 1, 1, 1, 1, 67, 2]
    assert len(hub.names) == len(set(hub.names)) == len(benchmark_files())
    hub.faults = hub.first_faults = [500] * 99
    assert json.loads(call("evaluate", **flags))["tasks"] == tasks and len(hub.faults) == 99


def test_an_extended_run_reads_on_in_its_hub_file(hub, monkeypatch):
    monkeypatch.setattr(sizing, "choose_download_mb", lambda tokens: 5 * tokens / 1e6)
    flags = dict(cache_dir="cache", val_fraction=0.1)
    short = train(ADDRESS, "run", max_iters=20, **flags)
    before = {split: documents_of(short, split) for split in ("train", "val")}
    long = train(ADDRESS, "run", max_iters=60, **flags)
    assert before["train"] < documents_of(long, "train") and before["val"] <= documents_of(
        long, "val"
    )
    assert np.diff(long.seen_spans()["TinyStoriesV2-GPT4-train.txt"]).sum() == 20 * 8 * 32
    shutil.rmtree("cache")
    assert call("evaluate", out_dir="run,run/stages/1", cache_dir="cache")


def documents_of(run, split):
    shards = run.shards()
    return {e.ids.tobytes() for name in shards.tokens(split) for e in shards.documents(name, split)}


def test_only_the_prefix_that_is_needed_is_downloaded(hub, monkeypatch):
    monkeypatch.setattr(data.hub, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(data.formats.texts, "PART_CHARS", 4096)
    texts = texts_by_split(corpus_of(ADDRESS, shares=(0, 0), max_mb=0.01))["train"]
    assert 30 < len(texts) < 50 and texts == STORIES[: len(texts)]
    assert max(hub.starts) < 30_000 + 4096 * data.hub.BLOCKS_AHEAD


def test_an_interrupted_download_fetches_no_block_twice(hub, monkeypatch):
    monkeypatch.setattr(data.hub, "BLOCK_BYTES", 16_384)
    hub.faults = [None, None, *[403] * 99]
    with pytest.raises(data.DataError, match="Run again to continue"):
        corpus_of(ADDRESS, shares=(0, 0))
    wait_for(lambda: not any("_try_block" in thread.name for thread in threading.enumerate()))
    hub.faults = [429, None, 500]
    assert texts_by_split(corpus_of(ADDRESS, shares=(0, 0)))["train"] == STORIES
    assert len(hub.starts) == len(set(hub.starts)) > 5


def test_a_download_that_is_cut_short_is_not_kept(hub, monkeypatch):
    monkeypatch.setattr(data.hub, "BLOCK_BYTES", 65_536)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's own attempts
    hub.faults = [None, *["cut"] * 99]
    with pytest.raises(data.DataError, match="Run again to continue"):
        corpus_of(ADDRESS, shares=(0, 0))
    hub.faults = []
    assert texts_by_split(corpus_of(ADDRESS, shares=(0, 0)))["train"] == STORIES


@pytest.mark.parametrize("status", [429, 503])
def test_a_refusal_of_the_very_first_request_is_waited_out(hub, status, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    hub.first_faults = [status, status]
    assert texts_by_split(corpus_of(ADDRESS, shares=(0, 0)))["train"] == STORIES


def test_a_gated_set_or_model_says_how_to_log_in(hub):
    hub.first_faults = ["gated"]
    with pytest.raises(data.DataError, match="datasets/someone/stories, and log in with `hf auth"):
        corpus_of(ADDRESS)
    hub.first_faults = ["gated"]
    with pytest.raises(UserError, match="gated: accept.*someone/model, and log in with `hf auth"):
        call("sample", init_from="someone/model")


def test_later_blocks_arrive_while_the_reader_is_busy(hub, monkeypatch):
    monkeypatch.setattr(data.hub, "BLOCK_BYTES", 1000)
    with data.hub.Download(data.hub.HubFile.parse(ADDRESS), Path("cache")) as file:
        read = b"".join(file.read(1000) for _ in range(8))
        wait_for(lambda: len(list(Path("cache").rglob("*.block"))) == 8 + data.hub.BLOCKS_AHEAD)
        assert read + file.read() == FILES["TinyStoriesV2-GPT4-train.txt"]
    assert len(hub.starts) == len(set(hub.starts))


def test_every_source_is_asked_for_before_the_first_is_finished(hub, monkeypatch):
    monkeypatch.setattr(data.hub, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(data.formats.texts, "PART_CHARS", 4096)
    monkeypatch.setattr(data.corpus, "UNIT_CHARS", 8000)
    call("prepare", "laptop", **SMALL, workers=1, cache_dir="cache")
    assert hub.names.index("stack-edu-0073.json.gz") < len(hub.names) / 2


def test_every_hub_file_of_a_preset_is_pinned_and_has_a_licence():
    sources = [
        s for path in PRESETS.glob("*.py") for s in read_settings([path.stem], "")[1].sources
    ]
    on_hub = [(path, s) for s in sources for path in s["paths"] if path.startswith("hf:")]
    assert len(on_hub) >= 8
    for path, source in on_hub:
        assert re.fullmatch("[0-9a-f]{40}", data.hub.HubFile.parse(path).revision), path
        assert re.match("CDLA-Sharing-1.0|Apache-2.0|permissive", source["license"]), path


@pytest.mark.slow
def test_the_large_config_at_its_real_shape_is_stopped_resumed_and_sampled(hub):
    env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
    flags = dict(max_iters=6, batch_size=2, dtype="bfloat16", compile=True, eval_tokens=200)
    line = command_line("train", "config/slm.py", **flags, checkpoint_interval=1, cache_dir="cache")
    run = Run("out/slm-001")
    with subprocess.Popen(line, env=env, stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: run.latest or process.poll() is not None, seconds=280)
        process.terminate()
        assert "stopped at step" in process.communicate()[1]
    resumed = subprocess.run(line, env=env, capture_output=True, text=True)
    assert "resuming from step" in resumed.stderr and "bfloat16, compiled" in resumed.stderr
    assert (run.settings.n_layer, run.settings.n_embd, run.settings.block_size) == (7, 512, 512)
    losses = [row["loss"] for row in run.read_metrics()]
    assert len(losses) == 6 and losses[-1] < losses[0]
    assert spawn("sample", start="Ada", max_new_tokens=5).stdout.startswith("Ada")


def test_without_the_hub_the_file_and_the_way_to_a_local_copy_are_named(hub, monkeypatch):
    name = "tinystories_gpt4_clean.parquet"
    content = FILES[name]
    monkeypatch.delitem(FILES, name)
    with pytest.raises(data.DataError, match=f"(?s){name}.*--hub_dir=DIR") as error:
        call("prepare", "classic", cache_dir="cache")
    copy = Path(re.search(r"copy at (\S+)", str(error.value))[1])
    copy.parent.mkdir(parents=True)
    copy.write_bytes(content)
    assert "kept 600 of 600" in call("prepare", "classic", cache_dir="cache", hub_dir="DIR")
