"""Estimate a preset's step time and peak memory on a GPU, with no GPU present.

    python -m bench.roofline --nanochat=../nanochat
    python -m bench.roofline --card=T4 --gigabytes=8 --assemble

The step is compiled for the card, and each kernel is charged the longer of two times: its bytes at
the card's memory bandwidth, and its FLOPs at the card's arithmetic rate. This is an estimate and
not a measurement. It needs a CUDA build of torch.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from slmkit.common.errors import UserError
from slmkit.common.flags import read_options
from slmkit.common.messages import table
from slmkit.data import Batch
from slmkit.model import GPT
from slmkit.model.roles import freeze_prenorm_gains
from slmkit.training.cross_entropy import has_plain_head
from slmkit.training.objectives import Objective
from slmkit.training.planning.memory import TRAINED_WEIGHT_BYTES, rows_that_fit
from slmkit.training.speed import get_fusion_options

from .common import alone, read_preset, run_benchmark
from .offline_compiler import CARDS, Card, Kernel, assemble_kernel, compile_step, install_card
from .peers import NanoChat, Recipe

# The optimizer is not compiled here. It makes about ten passes over tensors of the weights' size.
OPTIMIZER_PASSES = 10
CUDA_CONTEXT_BYTES = 0.6e9  # of a card's memory, which the driver and the libraries take
KINDS = ("matmul", "attention", "elementwise", "optimizer")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The estimate"""

    config: str = "config/slm.py"
    """The preset."""
    nanochat: str | None = None
    """A checkout of nanochat, to estimate it at the same depth and width, with its heads of 128."""
    card: str = "H100"
    """H100, in bfloat16, or T4, in float16."""
    gigabytes: float = 80
    """The card's memory, from which slmkit chooses its micro-batch."""
    assemble: bool = False
    """Also compile every Triton kernel of slmkit's step to the card's machine code."""
    top: int = 0
    """Also list this many groups of elementwise kernels, by their memory traffic."""


class Estimate(NamedTuple):
    kernels: list[Kernel]  # of one optimizer step
    peak_bytes: float
    assembled_count: int


def estimate_kernel_seconds(kernel: Kernel, card: Card) -> float:
    rate = card.matmul_flops_per_second
    if kernel.kind == "attention":
        rate = card.attention_flops_per_second
    return max(kernel.byte_count / card.bytes_per_second, kernel.flops / rate)


def estimate_step(system: str, options: Options, micro_batch_size: int) -> Estimate:
    """This patches torch, so call it in a process of its own."""
    card = CARDS[options.card]
    settings, config, batch_size = read_preset(options.config)
    install_card(card)

    def create_ids() -> torch.Tensor:
        return torch.empty(micro_batch_size, config.block_size, dtype=torch.long)

    if system == "slmkit":
        model = GPT(config)
        if not settings.train_prenorm_gains:
            freeze_prenorm_gains(model)
        has_plain_head(model)  # its cached probe needs real tensors
        objective = Objective(model, "next_token")
        dtype = getattr(torch, card.dtype)
        with torch._inductor.config.patch(get_fusion_options(settings.train_prenorm_gains)):
            graphs = compile_step(objective, lambda: (Batch(create_ids(), create_ids()),), dtype)
    else:
        sizes = ("n_layer", "n_embd", "block_size", "vocab_size")
        shape = {name: getattr(config, name) for name in sizes}
        recipe = Recipe(**shape, batch_size=batch_size, dtype=card.dtype, head_size=128)
        model = NanoChat(str(options.nanochat), replace(recipe, compile=False)).model
        graphs = compile_step(model, lambda: (create_ids(), create_ids()), None)

    sources = []
    if options.assemble and system == "slmkit":
        sources = [source for graph in graphs for source in graph.triton_sources]
    for source in sources:
        assemble_kernel(source)

    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    kernels = [kernel for graph in graphs for kernel in graph.kernels]
    kernels *= batch_size // micro_batch_size
    kernels.append(Kernel("optimizer", "", OPTIMIZER_PASSES * weight_bytes, 0))
    state_bytes = TRAINED_WEIGHT_BYTES * weight_bytes / torch.float32.itemsize
    peak_bytes = CUDA_CONTEXT_BYTES + state_bytes + max(graph.peak_bytes for graph in graphs)
    return Estimate(kernels, peak_bytes, len(sources))


def format_traffic(kernels: list[Kernel], count: int) -> str:
    traffic = Counter[str]()
    for kernel in kernels:
        if kernel.kind == "elementwise":
            traffic[kernel.operators] += kernel.byte_count
    return "\n".join(f"{size / 1e9:6.2f} GB  {name}" for name, size in traffic.most_common(count))


def main(argv: list[str]) -> None:
    options = read_options(Options, argv, __doc__)
    if options.card not in CARDS:
        raise UserError(f"card must be {' or '.join(CARDS)}, not {options.card}")
    card = CARDS[options.card]
    _, config, batch_size = read_preset(options.config)
    free_bytes = options.gigabytes * 1e9 - CUDA_CONTEXT_BYTES
    micro_batch_size = rows_that_fit(config, card.dtype, "cuda", batch_size, free_bytes)
    print(
        f"Estimates, not measurements: {options.card}, {card.dtype}, torch {torch.__version__}, "
        f"{batch_size} sequences of {config.block_size} tokens, {micro_batch_size} at a time"
    )
    rows = [["system", *(f"{kind} ms" for kind in KINDS), "step ms", "elementwise GB", "peak GB"]]
    systems = ["slmkit", "nanochat"] if options.nanochat else ["slmkit"]
    step_seconds = {}
    for system in systems:
        estimate = alone(estimate_step, system, options, micro_batch_size)
        seconds = dict.fromkeys(KINDS, 0.0)
        for kernel in estimate.kernels:
            seconds[kernel.kind] += estimate_kernel_seconds(kernel, card)
        step_seconds[system] = sum(seconds.values())
        times = [f"{1e3 * value:.1f}" for value in (*seconds.values(), step_seconds[system])]
        traffic = sum(k.byte_count for k in estimate.kernels if k.kind == "elementwise")
        rows.append([system, *times, f"{traffic / 1e9:.1f}", f"{estimate.peak_bytes / 1e9:.1f}"])
        if options.top:
            print(system, format_traffic(estimate.kernels, options.top), sep="\n")
        if estimate.assembled_count:
            print(f"All {estimate.assembled_count} Triton kernels compile to machine code.")
    print(table(rows))
    if options.nanochat:
        ratio = step_seconds["slmkit"] / step_seconds["nanochat"]
        print(f"slmkit's estimated step takes {ratio:.2f} of nanochat's time.")


if __name__ == "__main__":
    run_benchmark(main)
