"""Time a preset's compiled training step, and list the kernels that take the longest.

python -m bench.profile [--config=config/slm.py] [--batch_size=64]
"""

import time
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

from slmkit.common.device import pick_device, synchronize, tune
from slmkit.common.flags import read_options
from slmkit.common.messages import table
from slmkit.data import Batch
from slmkit.model import GPT
from slmkit.model.roles import freeze_prenorm_gains
from slmkit.training.step import Trainer

from .common import describe_device, plan_for, read_preset, run_benchmark

WARMUP_STEPS = 4  # the first compiles, and the third records any CUDA graph
# The first of these that occurs in a kernel's name gives its category.
CATEGORIES = {
    "triton": "compiled elementwise",
    "sdpa": "attention",
    "flash": "attention",
    "fmha": "attention",
    "nvjet": "matmul",
    "gemm": "matmul",
    "mm": "matmul",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The profile"""

    config: str = "config/slm.py"
    """The preset."""
    batch_size: int | None = None
    """By default the preset's."""
    device: str | None = None
    """By default the best one present."""
    compile: bool = True
    """Compile the step, as a long run does."""
    steps: int = 30
    """How many steps to time."""
    top: int = 12
    """How many kernels to list."""


def format_profile(profile: torch.profiler.profile, device: torch.device, top: int) -> str:
    kernels = Counter[str]()
    for event in profile.key_averages():
        if device.type == "cpu":
            kernels[event.key] += event.self_cpu_time_total
        elif event.device_type.name == "CUDA" and not event.is_user_annotation:
            kernels[event.key] += event.self_device_time_total
    categories = Counter[str]()
    for name, microseconds in kernels.items():
        matches = (category for part, category in CATEGORIES.items() if part in name)
        categories[next(matches, "other")] += microseconds
    rows = [["category, then kernel", "ms"]]
    for name, microseconds in [*categories.most_common(), *kernels.most_common(top)]:
        rows.append([name[:90], f"{microseconds / 1e3:.2f}"])
    return table(rows)


def main(argv: list[str]) -> None:
    options = read_options(Options, argv, __doc__)
    device = pick_device(options.device)
    tune(device)
    batch_size = options.batch_size or read_preset(options.config)[2]
    flags = {"batch_size": batch_size, "device": str(device), "compile": options.compile}
    settings, config, _ = read_preset(options.config, **flags)
    plan = plan_for(config, settings, {})
    model = GPT(config).initialize().to(device)
    if not plan.train_prenorm_gains:
        freeze_prenorm_gains(model)
    trainer = Trainer(model, plan)

    # Ids follow Zipf's law, as in text: frequent ones contend for the same rows of a gradient.
    frequencies = 1 / np.arange(3, config.vocab_size + 3)
    shape = (batch_size, config.block_size + 1)
    ids = np.random.default_rng(0).choice(
        config.vocab_size, shape, p=frequencies / frequencies.sum()
    )
    batch = Batch(ids[:, :-1], ids[:, 1:])

    def time_steps(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            trainer.step_on(batch, step=1, lr_multiplier=0.1)
        synchronize(device)
        return time.perf_counter() - start

    warmup_seconds = time_steps(WARMUP_STEPS)
    step_seconds = time_steps(options.steps) / options.steps
    with torch.profiler.profile() as profile:
        time_steps(1)
    tokens_per_second = batch.ids.size / step_seconds
    print(f"{describe_device(device)}, {plan.machine.dtype}, {options.config}")
    print(f"the first {WARMUP_STEPS} steps, with compiling, took {warmup_seconds:.0f} s")
    print(f"a step takes {1e3 * step_seconds:.1f} ms: {tokens_per_second:,.0f} tokens/s")
    if device.type == "cuda":
        print(f"peak memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
    print(format_profile(profile, device, options.top))


if __name__ == "__main__":
    run_benchmark(main)
