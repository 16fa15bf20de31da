"""Two one-core ranks against one, memory at 124M parameters, and the cost of a checkpoint.

python -m bench.scaling --nanogpt=../nanoGPT
"""

import os
import socket
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from slmkit.common.device import fastest_dtype, tune
from slmkit.common.flags import read_options
from slmkit.common.messages import table
from slmkit.data import Batch
from slmkit.model import GPT
from slmkit.runs.checkpoint import Checkpoints
from slmkit.settings.request import Settings
from slmkit.training.job import join_ranks
from slmkit.training.parallel.trainer import ParallelTrainer
from slmkit.training.step import Trainer

from .common import hardware, peak_megabytes, plan_for, run_benchmark, timed
from .peers import NanoGPT, Recipe

SMALL: dict[str, Any] = dict(n_layer=4, n_embd=192, block_size=256, vocab_size=4096, batch_size=16)
LARGE: dict[str, Any] = dict(n_embd=768, block_size=1024, vocab_size=50304, batch_size=2)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Scaling"""

    nanogpt: str | None = None
    """A checkout of nanoGPT."""
    layers: int = 12
    """Of the large model, which has 124M parameters at 12."""
    parts: tuple[str, ...] = ("speed", "memory")
    """What to measure."""


def _rank(rank: int, size: int, port: int, job: dict[str, Any], folder: str) -> dict[str, float]:
    place = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, MASTER_PORT=port)
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    checkout, steps, cpu = job.pop("checkout", None), job.pop("steps"), torch.device("cpu")
    job |= dict(n_head=job["n_embd"] // 64, dtype=fastest_dtype(cpu), device="cpu", compile=False)
    asked = Settings(**job)
    ranks = join_ranks(asked)
    plan = plan_for(asked.model_config(), asked, ranks.layout)
    ids = np.random.default_rng(rank).integers(
        job["vocab_size"], size=(job["batch_size"] // size, job["block_size"])
    )
    if checkout:
        peer = NanoGPT(checkout, Recipe(**SMALL, dtype=fastest_dtype(cpu), compile=False))
        peer.forward = DistributedDataParallel(peer.model) if size > 1 else peer.model
        times = [timed(peer.step, *[torch.from_numpy(ids)] * 2, 100, 0.5)[0] for _ in range(steps)]
        result = {}
    else:
        tune(cpu)
        model = GPT(plan.model).initialize()
        trainer = ParallelTrainer(model, plan, ranks) if size > 1 else Trainer(model, plan)
        times = [timed(trainer.step_on, Batch(ids, ids), 0, 0.1)[0] for _ in range(steps)]
        result = {"megabytes": peak_megabytes()}
        with closing(Checkpoints(Path(folder), ranks.host_group, ranks.is_main)) as checkpoints:
            start = time.perf_counter()
            checkpoints.save(1, trainer.tensors(), {})
            result["stall"] = time.perf_counter() - start
    ranks.leave()
    return result | {"speed": size * ids.size / float(np.median(times))}


def measure(size: int, **job: Any) -> dict[str, float]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with TemporaryDirectory() as folder, ProcessPoolExecutor(size, get_context("spawn")) as pool:
        started = [pool.submit(_rank, rank, size, port, job, folder) for rank in range(size)]
        return [rank.result() for rank in started][0]


def main(argv: list[str]) -> None:
    options = read_options(Options, argv, __doc__)
    print(hardware())
    if "speed" in options.parts:
        systems: dict[str, dict[str, Any]] = {"slmkit": {"micro_batch_size": 8}}
        systems |= {"nanoGPT": {"checkout": options.nanogpt}} if options.nanogpt else {}
        rows: list[list[object]] = [["ddp, tokens/s", "one rank", "two ranks", "ratio"]]
        for name, job in systems.items():
            one, two = (measure(size, **SMALL, **job, steps=9)["speed"] for size in (1, 2))
            rows.append([name, round(one), round(two), f"{two / one:.2f}"])
        print(table(rows))
    if "memory" in options.parts:
        rows = [
            [
                f"{options.layers} x 768, two ranks",
                "peak MB a rank",
                "checkpoint stall s",
                "of the interval",
            ]
        ]
        for parallel, recompute in (("ddp", False), ("fsdp", False), ("fsdp", True)):
            flags = dict(parallel=parallel, recompute=recompute, n_hidden=2048, tie_head=True)
            found = measure(2, n_layer=options.layers, **LARGE, **flags, steps=1)
            share = found["stall"] / (60 * Settings.checkpoint_minutes)
            name = parallel + ", recompute" * recompute
            rows.append([name, round(found["megabytes"]), f"{found['stall']:.2f}", f"{share:.1%}"])
        print(table(rows))


if __name__ == "__main__":
    run_benchmark(main)
