"""Every benchmark at a toy size. Nothing here judges a speed.

Peers take part if they are installed, or if NANOGPT and NANOCHAT name their checkouts.
"""

import os
import random
import shutil
import subprocess
import sys

import pytest
import torch

from helpers import ROOT, chats, copy_benchmarks, stories, write_documents, write_lines

NANOGPT, NANOCHAT = (
    f" --{name}={os.environ[name.upper()]}" if name.upper() in os.environ else ""
    for name in ("nanogpt", "nanochat")
)
GGUF = " --gguf" if shutil.which("llama-bench") else ""
BENCHMARKS = {  # the flags, and something that the result must say
    "chatting": (
        "--data={chats} --out_dir={run} --chats=99 --peer_chats=99 --lengths=999 --steps=5",
        "slmkit, padded",
    ),
    "demo": ("--dictionary={text}", "real words"),
    "endurance": ("--data={text} --minutes=0.2 --compile=False", "resident MB"),
    "experiments": ("--data={text} --steps=8 --only=stages,grid", "sweep.py"),
    "gpu_check": ("--toy --only=run,float16,laptop,profile", "every stage passed"),
    "interface": ("--data={text} --model={tuned} --large=2", "attention_weights"),
    "ladder": (
        "--train={text} --val={val} --shapes=1x32 --vocab_size=512 --block_size=32"
        " --tokens_per_parameter=0.5 --to={to}" + NANOCHAT,
        "fraction",
    ),
    "post_training": (
        "--data={chats} --model={tuned} --records=8 --batch_size=4 --block_size=96"
        " --max_new_tokens=4",
        "grpo: slmkit",
    ),
    "preparing": (
        "--data={text} --megabytes=1 --curation_megabytes=1 --loader_megabytes=2",
        "memory grew",
    ),
    "profile": ("--config=config/tiny.py --compile=False --steps=2", "tokens/s"),
    "race": (
        "--train={text} --val={val} --seconds=1 --peer_seconds=1 --seeds=1 --to={to}"
        + NANOGPT
        + NANOCHAT,
        "bits per byte",
    ),
    "roofline": ("--config=config/tiny.py --card=T4 --assemble", "compile to machine code"),
    "sampling": ("--tokens=4 --out_dir={run}" + GGUF + NANOGPT, "first token"),
    "scaling": ("--layers=1" + NANOGPT, "fsdp, recompute"),
    "sweep": ("--data={text} --megabytes=0.02", "export gguf"),
    "tasks": ("--tasks=piqa --limit=4 --batch_sizes=4 --hub_dir={to}", "piqa"),
    "throughput": ("--shapes=tiny --seconds=0.1" + NANOGPT + NANOCHAT, "tiny, slmkit"),
    "tokenizing": ("--data={text} --megabytes=1", "unigram"),
}


def test_no_benchmark_is_left_out():
    programs = {p.stem for p in ROOT.glob("bench/*.py") if "__main__" in p.read_text("utf-8")}
    assert programs == BENCHMARKS.keys()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="they read /proc")
@pytest.mark.parametrize("name", BENCHMARKS)
def test_it_runs(name, trained, tuned, tmp_path):
    if name == "tasks":
        pytest.importorskip("lm_eval")
        copy_benchmarks(tmp_path)
    if name == "ladder" and not NANOCHAT:
        pytest.skip("NANOCHAT does not name a checkout")
    if name == "roofline" and not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build of torch, but no GPU")
    rng, (flags, expected) = random.Random(0), BENCHMARKS[name]

    def with_rare_words(text):
        return " ".join(word + "".join(rng.choices("aeinst", k=3)) for word in text.split(" "))

    flags = flags.format(
        text=write_documents("a.txt", map(with_rare_words, stories(99, sentences=(60, 90)))),
        val=write_documents("b.txt", stories(9, seed=1)),
        chats=write_lines("chats.jsonl", chats(99)),
        run=trained.folder,
        tuned=tuned.folder,
        to=tmp_path,
    )
    line = [sys.executable, "-m", f"bench.{name}", *flags.split()]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and expected in done.stdout, done.stderr[-3000:]
