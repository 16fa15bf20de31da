"""Tokens a second and peak memory in training, beside the peers at the same shape and batch.

python -m bench.throughput --nanogpt=../nanoGPT --nanochat=../nanochat
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from slmkit.common.device import fastest_dtype, matmul_flops, pick_device, synchronize, tune
from slmkit.common.flags import read_options
from slmkit.common.messages import table
from slmkit.data import Batch
from slmkit.model import GPT
from slmkit.settings.request import Settings
from slmkit.training.step import Trainer, to_micro_batches

from .common import alone, describe_device, peak_megabytes, plan_for, run_benchmark
from .peers import PEERS, Recipe

SHAPES = {  # layers, width, context, rows, vocabulary
    "1M": (3, 128, 256, 16, 2048),
    "10M": (4, 384, 256, 16, 4096),
    "30M": (7, 512, 512, 16, 8192),
    "tiny": (2, 64, 128, 16, 1024),
    "slm": (7, 512, 512, 256, 8192),
    "124M": (12, 768, 1024, 32, 50304),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Throughput"""

    nanogpt: str | None = None
    """A checkout of nanoGPT."""
    nanochat: str | None = None
    """A checkout of nanochat."""
    shapes: tuple[str, ...] = ()
    """By default 1M,10M,30M on a CPU and tiny,slm,124M on a GPU."""
    device: str | None = None
    """By default the best one present."""
    dtype: str | None = None
    """By default the fastest here."""
    seconds: float = 5.0
    """How long to time each one, after it has compiled."""


def _slmkit(recipe: Recipe) -> Callable[[Batch], object]:
    shared = {
        name: value for name, value in vars(recipe).items() if name not in ("rate", "head_size")
    }
    settings = Settings(**shared, n_head=recipe.n_head)
    plan = plan_for(settings.model_config(), settings, {})
    device, rows = torch.device(recipe.device), plan.machine.micro_batch_size
    tune(device)
    trainer = Trainer(GPT(plan.model).initialize().to(device), plan)
    return lambda tokens: trainer.step(to_micro_batches(tokens, rows, device), 0.1)


def _peer(recipe: Recipe, name: str, checkout: str) -> Callable[[Batch], object]:
    torch.set_float32_matmul_precision("high" if recipe.device != "cpu" else "highest")
    peer, device = PEERS[name](checkout, recipe), torch.device(recipe.device)
    rows = recipe.batch_size
    return lambda tokens: peer.step(*to_micro_batches(tokens, rows, device)[0][:2], 100, 0.5)


def measure(recipe: Recipe, peer: str | None, options: Options) -> tuple[float, float, float]:
    """Tokens a second, peak megabytes, and the seconds until the first step was done."""
    start, device = time.perf_counter(), torch.device(recipe.device)
    step = _peer(recipe, peer, getattr(options, peer)) if peer else _slmkit(recipe)
    shape = (recipe.batch_size, recipe.block_size + 1)
    ids = np.random.default_rng(0).integers(recipe.vocab_size, size=shape)
    tokens = Batch(ids[:, :-1], ids[:, 1:])
    for _ in range(1 if device.type == "cpu" else 4):  # CUDA graphs are recorded in the third
        step(tokens)
    synchronize(device)
    ready, steps = time.perf_counter(), 0
    while steps < 2 or time.perf_counter() - ready < options.seconds:
        step(tokens)
        steps += 1
    synchronize(device)
    speed = steps * recipe.batch_size * recipe.block_size / (time.perf_counter() - ready)
    memory = torch.cuda.max_memory_allocated() / 1e6 if device.type == "cuda" else peak_megabytes()
    return speed, memory, ready - start


def main(argv: list[str]) -> None:
    options = read_options(Options, argv, __doc__)
    device = pick_device(options.device)
    dtype, on_gpu = options.dtype or fastest_dtype(device), device.type == "cuda"
    peak = matmul_flops(device, dtype)
    rows: list[list[object]] = [["shape, system", "tokens/s", "of peak", "peak MB", "start-up s"]]
    for name in options.shapes or list(SHAPES)[3 * on_gpu :][:3]:
        sizes = ("n_layer", "n_embd", "block_size", "batch_size", "vocab_size")
        shape = dict(zip(sizes, SHAPES[name], strict=True))
        best = Recipe(**shape, dtype=dtype, device=device.type)  # type: ignore[arg-type]
        contestants: dict[str, tuple[Recipe, str | None]] = {"slmkit": (best, None)}
        if options.nanogpt:
            contestants["nanoGPT, compiled"] = best, "nanogpt"
        if options.nanochat:
            contestants["nanochat"] = best, "nanochat"
        if options.nanogpt and not on_gpu:
            contestants["nanoGPT, stock"] = replace(best, dtype="float32", compile=False), "nanogpt"
        flops = Settings().model_config(
            **{k: shape[k] for k in sizes if k != "batch_size"}, n_head=1
        )
        for system, (recipe, peer) in contestants.items():
            speed, memory, start_up = alone(measure, recipe, peer, options)
            share = "" if peer else f"{speed * flops.flops_per_token / peak:.0%}"
            rows.append([f"{name}, {system}", round(speed), share, round(memory), round(start_up)])
    where = describe_device(device)
    print(f"{where}, {dtype}; a large matrix product reaches {peak / 1e9:,.0f} GFLOP/s")
    print(table(rows))


if __name__ == "__main__":
    run_benchmark(main)
