"""Every command and library call on an input and on ten times as much, to show what grows too fast.

python -m bench.sweep --data=FOLDER
"""

import csv
import gzip
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from slmkit import data
from slmkit import tokenizer as tokenizers
from slmkit.common.flags import read_options
from slmkit.common.messages import say, table
from slmkit.runs.run import Run

from .common import command, hardware, run_benchmark, timed, watched
from .tokenizing import first_texts

Job = tuple[str, Callable[[], object]]
SHAPES = {1: dict(n_layer=3, n_embd=128, n_head=2), 10: dict(n_layer=6, n_embd=384, n_head=6)}
SHORT: dict[str, Any] = dict(max_new_tokens=32, seed=0)
REWARDS = """chat = True
group_size = 4
max_new_tokens = 16
def reward(prompt, reply, record):
    return len(reply) % 7
"""
FILTERS: dict[str, Any] = dict(
    language="en", fix_mojibake=True, drop_near_duplicates=True, drop_repeated="lines"
)
FILTERS |= dict(redact="email,key,phone,ip", max_repetition=0.5, max_compression=9)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The sweep"""

    data: str = ""
    """A file or folder with ten times `megabytes` of text."""
    megabytes: float = 2
    """The smaller input."""
    only: tuple[str, ...] = ("",)
    """Time only the jobs with one of these in their names."""


def write_lines(name: str, records: Any) -> None:
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_inputs(texts: list[str], scale: int) -> None:
    records = [{"text": text} for text in texts]
    pieces = [text[at : at + 400] for text in texts for at in range(0, len(text) - 400, 400)]
    Path("a.txt").write_text("\n<|endoftext|>\n".join(texts), "utf-8")
    Path("scored.txt").write_text("\n<|endoftext|>\n".join(pieces[: 200 * scale]), "utf-8")
    Path("a.json").write_text(json.dumps(records))
    write_lines("a.jsonl", records)
    Path("a.jsonl.gz").write_bytes(gzip.compress(Path("a.jsonl").read_bytes(), 1))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "a.parquet")
    with open("lines.csv", "w", newline="", encoding="utf-8") as file:
        lines = (line for text in texts for line in text.splitlines())
        csv.writer(file).writerows([["text"], *([line] for line in lines)])
    Path("files").mkdir()
    for number, piece in enumerate(pieces):
        Path(f"files/{number}.md").write_text(piece, "utf-8")
    write_lines("chats.jsonl", ({"prompt": p[:100], "completion": p[100:]} for p in pieces))
    pairs = ({"good": p[:60], "bad": p[60:120]} for p in pieces[: 500 * scale])
    write_lines("pairs.jsonl", pairs)
    write_lines("prompts.jsonl", (piece[:60] for piece in pieces[: 100 * scale]))
    sides = (
        {"prompt": f"{p[:60]}?", "chosen": f"Yes{p[60:200]}", "rejected": "No"} for p in pieces
    )
    write_lines("preferences.jsonl", sides)
    Path("rewards.py").write_text(REWARDS)


def commands(scale: int) -> Iterator[Job]:
    """Scoring keeps to the small model, so that only its input grows."""

    def job(name: str, script: str, *plain: str, **flags: object) -> Job:
        return name, lambda: command(script, *plain, **flags)

    prepare = ("prepare.py", "tiny", "--tokenizer=../1/bpe-0", "--val_fraction=0")
    for name in ("a.txt", "a.json", "a.jsonl", "a.jsonl.gz", "a.parquet", "lines.csv", "files"):
        yield job(f"prepare {name}", *prepare, data=name)
    yield job("prepare, seven filters", *prepare, data="a.txt", **FILTERS)
    yield job("prepare chats", "prepare.py", "chat", data="chats.jsonl", init_from="../1/run")
    for kind in tokenizers.TRAINABLE:
        yield job(f"vocab train {kind}", "vocab.py", "train", data="a.txt", tokenizer=kind, to=kind)
    yield job("vocab show", "vocab.py", "show", tokenizer="bpe-0", data="a.txt")
    extending: dict[str, Any] = dict(tokenizer="bpe-0", data="a.txt", merges=500, to="extended")
    yield job("vocab extend", "vocab.py", "extend", **extending)
    yield job("vocab shrink", "vocab.py", "shrink", out_dir="run", vocab_size=1000, to="shrunk")
    yield job("vocab glitches", "vocab.py", "glitches", out_dir="run")
    yield "train one step", partial(train_one_step, scale, "timed")
    yield job("sample", "sample.py", out_dir="run", seed=0)
    scoring = ("evaluate.py", "--out_dir=../1/run")
    yield job("evaluate text", *scoring, data="scored.txt")
    yield job("evaluate choices", *scoring, choices="pairs.jsonl")
    yield job("evaluate samples", *scoring, data="../1/scored.txt", samples=4 * scale)
    yield job("report", "evaluate.py", out_dir="long", report="report.html")
    yield job("export hf", "export.py", out_dir="run", to="hf")
    yield job("export gguf", "export.py", out_dir="run", to="a.gguf", precision="q8_0")
    yield job("sample prompts", "sample.py", out_dir="../1/run", prompts="prompts.jsonl", **SHORT)
    yield job("cache", "cache.py", cache_dir="set-up")

    # Ten times the records and ten times the steps, on the small model.
    steps: dict[str, Any] = dict(max_iters=5 * scale, batch_size=4, eval_tokens=1000)
    tuning = steps | dict(data="chats.jsonl", init_from="../1/run")
    yield job("train LoRA", "train.py", "chat", out_dir="lora", lora_rank=8, **tuning)
    yield job("export adapter", "export.py", out_dir="lora", to="adapter", format="peft")
    tuning |= dict(init_from="../1/lora")
    yield job("train GRPO", "train.py", "rewards.py", out_dir="grpo", **tuning)
    yield job(
        "train DPO", "train.py", "dpo", out_dir="dpo", **tuning | {"data": "preferences.jsonl"}
    )
    small = steps | dict(data="a.txt")
    yield job("train a student", "train.py", "tiny", out_dir="student", teacher="../1/run", **small)
    yield job("train with FIM", "train.py", "tiny", out_dir="fim", fim_rate=0.5, **small)
    longer = small | dict(max_iters=10 * scale)
    yield job("train longer", "train.py", "tiny", out_dir="fim", fim_rate=0.5, **longer)
    seeds = "seed=" + ",".join(map(str, range(2 * scale)))
    yield job("sweep", "sweep.py", "tiny", vary=seeds, out_dir="sweep", **small | {"max_iters": 5})


def train_one_step(scale: int, to: str) -> None:
    flags = dict(max_iters=1, batch_size=1, block_size=256, tokenizer="bpe-0", eval_tokens=1000)
    command("train.py", "tiny", data="a.txt", out_dir=to, **flags, **SHAPES[scale])


def library_calls(texts: list[str], scale: int) -> Iterator[Job]:
    run = Run("run")
    t, shards, text = run.tokenizer, run.shards(), "".join(texts)
    assert shards
    ids, mix = t.encode(text), run.config["prepared"]["mix"]
    yield "encode one text", partial(t.encode, text)
    yield "encode lines", partial(t.encode, text.splitlines(), True)
    yield "decode", partial(t.decode, ids)
    yield "stream", lambda: list(map(t.stream().step, ids[: 10_000 * scale]))
    yield (
        "add_words",
        partial(tokenizers.load("bpe-0").add_words, [f"w{n}" for n in range(999 * scale)]),
    )
    lengths = np.random.default_rng(0).integers(1, 2049, 100_000 * scale)
    yield "pack", partial(data.pack, lengths, 2048)
    yield "Loader.batch", partial(data.Loader(shards, mix, 256, 0).batch, 0, 1000 * scale)
    yield (
        "Loader.batch, isolated",
        partial(data.Loader(shards, mix, 256, 0, True).batch, 0, 1000 * scale),
    )


def measure(options: Options, scale: int) -> dict[str, list[object]]:
    texts = first_texts(options.data, options.megabytes * scale)
    os.environ["SLMKIT_CACHE"] = os.path.abspath("set-up")
    write_inputs(texts, scale)
    command("vocab.py", "train", data="a.txt", to="bpe-0", vocab_size=4096)
    train_one_step(scale, "run")
    command("vocab.py", "extend", out_dir="run", words="slmkit", to="long")
    row = {
        k: v for k, v in Run("run").read_metrics()[0].items() if k != "samples" and "val" not in k
    }
    write_lines(
        "long/metrics.jsonl", (row | {"step": n, "tokens": n} for n in range(10_000 * scale))
    )

    results = {}
    for number, (name, job) in enumerate(commands(scale)):
        if any(part in name for part in options.only):
            say(f"{name}, x{scale}")
            warm = name in ("train one step", "train longer")
            os.environ["SLMKIT_CACHE"] = os.path.abspath("set-up" if warm else f"cache-{number}")
            results[name] = watched(job)
    for name, job in library_calls(texts, scale):
        if any(part in name for part in options.only):
            results[name] = [f"{timed(job)[0]:.3f}", ""]
    return results


def main(argv: list[str]) -> None:
    options = read_options(Options, argv, __doc__)
    options, start = replace(options, data=os.path.abspath(options.data)), Path.cwd()
    with TemporaryDirectory() as work:
        results = []
        for scale in SHAPES:
            Path(work, str(scale)).mkdir()
            os.chdir(Path(work, str(scale)))
            results.append(measure(options, scale))
        os.chdir(start)
    rows = [[name, *small, *results[1][name]] for name, small in results[0].items()]
    print(f"{hardware()}\n{table([['', 's', 'MB', 's at 10x', 'MB at 10x'], *rows])}")


if __name__ == "__main__":
    run_benchmark(main)
