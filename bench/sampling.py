"""Sampling 240 tokens at 6 layers of width 384, against nanoGPT and transformers.

python -m bench.sampling --nanogpt=../nanoGPT [--out_dir=RUN]
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch

from slmkit.common.device import pick_device, place, sampling_dtype
from slmkit.common.flags import read_options
from slmkit.common.messages import table
from slmkit.data.workers import usable_cores
from slmkit.interop.gguf_export import export_gguf
from slmkit.model import GPT, GPTConfig, Sampling, generate
from slmkit.runs.run import Run
from slmkit.settings.request import Settings
from slmkit.tokenizer import BPETokenizer
from slmkit.tokenizer.bpe import name_of
from slmkit.tokenizer.reserved import RESERVED

from .common import ROOT, alone, hardware, run_benchmark, timed
from .peers import NanoGPT, Recipe

ALPHABET = name_of(bytes(range(256)))
PROMPT = list(range(1, 9))
SIZES = dict(n_layer=6, n_embd=384, block_size=256, vocab_size=8192)
CONFIG = GPTConfig(**SIZES, n_head=6)  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Sampling"""

    nanogpt: str | None = None
    """A checkout of nanoGPT."""
    device: str | None = None
    """By default the best one present."""
    tokens: int = 240
    """The length of a sample."""
    gguf: bool = False
    """Also time llama-bench, which must be on the path. It leaves out choosing the tokens."""
    out_dir: str | None = None
    """A run, with which to time sample.py up to its first token."""


def _slmkit(options: Options, rows: int) -> Callable[[], object]:
    sampling = Sampling(max_new_tokens=options.tokens)
    dtype = sampling_dtype(CONFIG, options.device)
    model = place(GPT(CONFIG).initialize().eval(), options.device, dtype)
    return lambda: list(generate(model, [PROMPT] * rows, sampling))


def _nanogpt(options: Options, rows: int) -> Callable[[], object]:
    prompts = torch.tensor([PROMPT] * rows, device=pick_device(options.device))
    recipe = Recipe(**SIZES, batch_size=1, compile=False, device=prompts.device.type)  # type: ignore[arg-type]
    model = NanoGPT(str(options.nanogpt), recipe).model.eval()
    return lambda: model.generate(prompts, options.tokens, 0.8, 200).tolist()


def _transformers(options: Options, rows: int) -> Callable[[], object]:
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = dict(num_attention_heads=6, num_key_value_heads=6, head_dim=64, num_hidden_layers=6)
    shape |= dict(hidden_size=384, intermediate_size=CONFIG.hidden_size, vocab_size=8192)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **shape)).eval()
    prompts = torch.tensor([PROMPT] * rows, device=pick_device(options.device))
    model = model.to(prompts.device, getattr(torch, sampling_dtype(CONFIG, options.device)))
    sampling = dict(do_sample=True, temperature=0.8, top_k=200, max_new_tokens=options.tokens)
    return lambda: model.generate(prompts, **sampling).tolist()


def _llama_cpp(precision: str, tokens: int) -> int:
    with TemporaryDirectory() as folder:
        run, path = Run(Path(folder, "run")), Path(folder, "a.gguf")
        words = [f"{a}{b}" for a, b in product(ALPHABET, repeat=2)][: 8192 - 266]
        tokenizer = BPETokenizer([*RESERVED, *ALPHABET, *words], RESERVED)
        settings = Settings(**vars(CONFIG))
        run.describe(settings, tokenizer, np.zeros(1), {"shards_digest": None, "prepared": None})
        export_gguf(run, GPT(CONFIG).initialize(), path, precision)
        line = f"llama-bench -p 0 -n {tokens} -r 3 -o json -t {usable_cores()} -m".split()
        printed = subprocess.run([*line, path], capture_output=True, check=True).stdout
        return round(json.loads(printed)[0]["avg_ts"])


def tokens_per_second(
    make: Callable[..., Callable[[], object]], options: Options, rows: int
) -> int:
    sample = make(options, rows)
    return round(rows * options.tokens / median(timed(sample)[0] for _ in range(3)))


def seconds_to_first_output(*line: object) -> float:
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, line)], stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.communicate()
    return seconds


def main(argv: list[str]) -> None:
    options = read_options(Options, argv, __doc__)
    rows: list[list[object]] = [["system", "samples", "tokens/s"]]
    for name, make in {"slmkit": _slmkit, "transformers": _transformers}.items():
        for samples in (1, 16):
            rows.append([name, samples, alone(tokens_per_second, make, options, samples)])
    if options.gguf:
        for precision in ("f32", "f16", "q8_0"):
            rows.append([f"llama.cpp, {precision}", 1, _llama_cpp(precision, options.tokens)])
    if options.nanogpt:
        rows.append(["nanoGPT", 1, alone(tokens_per_second, _nanogpt, options, 1)])
    on_gpu = pick_device(options.device).type == "cuda"
    print(torch.cuda.get_device_name() if on_gpu else hardware())
    print(f"slmkit and transformers in {sampling_dtype(CONFIG, options.device)}\n{table(rows)}")
    if options.out_dir:
        lines: dict[str, list[object]] = {
            "import torch": ["-u", "-c", "import torch; print()"],
            "first token": [
                ROOT / "sample.py",
                f"--out_dir={options.out_dir}",
                "--max_new_tokens=9",
            ],
        }
        for name, line in lines.items():
            print(f"{name}: {median(seconds_to_first_output(*line) for _ in range(3)):.2f} s")


if __name__ == "__main__":
    run_benchmark(main)
