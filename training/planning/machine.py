"""Choosing the device, the precision, the micro-batch, and whether to compile."""

import math
from dataclasses import replace

from slmkit.common.device import can_compile, fastest_dtype, peak_flops, pick_device
from slmkit.common.errors import UserError
from slmkit.settings.post_training import reply_length
from slmkit.settings.request import Settings

from ..parallel.layout import Layout, check_divides, describe_layout, fit_micro_batch
from .memory import TRAINED_WEIGHT_BYTES, memory_beside_weights, memory_for_training, rows_that_fit
from .plan import Machine, Sizes

UTILISATION = {"cpu": 0.6, "cuda": 0.4, "mps": 0.3}  # of the device's peak, roughly
COMPILE_FROM_SECONDS = 55
# With a time limit, compiling nearly doubles what is learned, and it is not counted in that time.
COMPILE_FROM_TIMED_SECONDS = 15


def training_flops_per_second(asked: Settings) -> float:
    device = pick_device(asked.device)
    return UTILISATION[device.type] * peak_flops(device, asked.dtype or fastest_dtype(device))


def _repays_compiling(asked: Settings, sizes: Sizes, steps: int | None) -> bool:
    if sizes.rows.packing == "padded":  # every batch has its own shape
        return False
    if asked.qlora or (asked.lora_rank and asked.chat and pick_device(asked.device).type == "cpu"):
        return False  # which use a library's kernels, or leave the padding out
    seconds = 60 * (asked.max_minutes or math.inf)
    if steps:
        tokens = steps * sizes.rows_per_step * sizes.rows.length
        flops = tokens * sizes.model_on_rows.flops_per_token
        by_steps = max(flops / training_flops_per_second(asked), steps * 0.01)
        seconds = by_steps if asked.max_iters else min(seconds, by_steps)
    timed = asked.max_minutes and not asked.max_iters
    return seconds >= (COMPILE_FROM_TIMED_SECONDS if timed else COMPILE_FROM_SECONDS)


def _rows_at_once(asked: Settings, sizes: Sizes, dtype: str, longest_example: int | None) -> int:
    device, model = pick_device(asked.device), sizes.model_on_rows
    if longest_example:  # no row is padded beyond it, and replies share their prompt
        reply = reply_length(asked, model.block_size)
        length = reply + longest_example // 4 if reply else longest_example
        model = replace(model, block_size=min(model.block_size, length))
    # A frozen weight is only itself, and a reference model is one more copy.
    weight_bytes = 4 if asked.lora_rank else TRAINED_WEIGHT_BYTES + 4 * asked.keeps_base
    free = memory_for_training(device)
    if asked.keeps_base and device.type == "cpu":
        free = memory_beside_weights(weight_bytes * model.parameters)
    rows = sizes.batch_size * (asked.group_size or 1)
    copies = 2 if asked.preferences or asked.teacher else 1  # of a row, or of its logits
    return rows_that_fit(model, dtype, device.type, rows, free, weight_bytes, copies)


def choose_machine(
    asked: Settings,
    sizes: Sizes,
    steps: int | None,
    layout: Layout,
    longest_example: int | None = None,
) -> Machine:
    """`steps` is None where only timing them will tell."""
    device = pick_device(asked.device)
    dtype = asked.dtype or fastest_dtype(device)
    check_divides(layout, sizes, short_rows=asked.short_rows_until > 0)
    rows = asked.micro_batch_size or _rows_at_once(asked, sizes, dtype, longest_example)
    if asked.compile and not can_compile(device):
        raise UserError(f"compile=True, but no compiler for {device} was found; leave it out")
    compiles = asked.compile
    if compiles is None:
        compiles = _repays_compiling(asked, sizes, steps) and can_compile(device)
    return Machine(
        device=str(device),
        dtype=dtype,
        micro_batch_size=fit_micro_batch(
            layout, sizes.rows_per_step * (asked.group_size or 1), rows
        ),
        compile=compiles,
        recompute=asked.recompute,
        parallel=describe_layout(layout),
        cache=asked.cache,
    )
