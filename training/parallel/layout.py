"""How many processes each kind of parallelism gets, and what that must divide."""

import math
import re

from slmkit.common.errors import UserError
from slmkit.settings.post_training import METHODS
from slmkit.settings.request import Settings

from ..planning.plan import Sizes

Layout = dict[str, int]  # empty for one process
WAYS = ("ddp", "fsdp", "tensor", "pipeline", "context")


def read_layout(parallel: str | None, world_size: int) -> Layout:
    """The processes that each way gets. One without a number gets the rest.

    >>> read_layout("fsdp,tensor:2", 8)
    {'fsdp': 4, 'tensor': 2}
    """
    parts = [part.strip().partition(":") for part in (parallel or "ddp").lower().split(",")]
    if not all(
        way in WAYS and (not colon or re.fullmatch(r"[1-9]\d{0,5}", n)) for way, colon, n in parts
    ):
        raise UserError(f"parallel must read like fsdp:2,tensor:2, from {', '.join(WAYS)}")
    data_ways = sum(way in WAYS[:2] for way, _, _ in parts)
    if data_ways > 1 or len(parts) - data_ways > 1:
        raise UserError(
            f"parallel={parallel} is no layout: give ddp or fsdp, or one of tensor, pipeline and "
            "context, or one of each"
        )
    layout = {way: int(number or 1) for way, _, number in parts}
    for way in [way for way, _, number in parts if not number][:1]:
        layout[way] = max(1, world_size // math.prod(layout.values()))
    if math.prod(layout.values()) != world_size:
        raise UserError(
            f"parallel={parallel} does not fit {world_size} process(es); start it with "
            "torchrun --nproc_per_node=N, where N is the product of its numbers"
        )
    return {way: size for way, size in layout.items() if size > 1}


def describe_layout(layout: Layout) -> str:
    """As `read_layout` takes it."""
    if len(layout) == 1:
        return min(layout)
    return ",".join(f"{way}:{size}" for way, size in layout.items())


def data_processes(layout: Layout) -> int:
    """Those that take different rows."""
    return layout.get("ddp") or layout.get("fsdp", 1)


def check_divides(layout: Layout, sizes: Sizes, short_rows: bool) -> None:
    model, rows = sizes.model, sizes.rows
    tensor, stages, context = (layout.get(way, 1) for way in ("tensor", "pipeline", "context"))
    row_parts = data_processes(layout) * stages
    divided = {
        "batch_size x gradient_accumulation_steps": (sizes.rows_per_step, row_parts),
        "n_head": (model.n_head, tensor),
        "n_kv_head": (model.kv_heads, tensor),
        "n_hidden": (model.hidden_size, tensor),
        "n_layer": (model.n_layer, stages),
        "block_size, or a short row": (rows.length // (4 if short_rows else 1), context),
    }
    if rows.packing == "padded":
        divided["pack_multiple"] = rows.pack_multiple, context
    parallel = describe_layout(layout)
    for name, (size, parts) in divided.items():
        if size % parts:
            raise UserError(f"parallel={parallel} needs {name} ({size}) to divide by {parts}")
    if stages > 1 and (model.tie_head or rows.packing == "padded"):
        raise UserError(f"parallel={parallel} works neither with tie_head nor packing=padded")


def check_suits_method(layout: Layout, asked: Settings) -> None:
    """Post-training works on whole rows and whole blocks."""
    for name in ("lora_rank", *METHODS):
        for way in layout.keys() - WAYS[:2] if getattr(asked, name) else ():
            raise UserError(f"{name} cannot be used with parallel={way}; use ddp or fsdp")
    if asked.qlora and "fsdp" in layout:
        raise UserError("qlora cannot be used with parallel=fsdp; use ddp")


def largest_divisor(number: int, at_most: float) -> int:
    """
    >>> largest_divisor(12, 5), largest_divisor(12, 0)
    (4, 1)
    """
    return max(n for n in range(1, number + 1) if number % n == 0 and n <= max(at_most, 1))


def fit_micro_batch(layout: Layout, rows_per_step: int, at_most: int) -> int:
    """Several processes need equal micro-batches, and a pipeline at least one for each stage."""
    if not layout:
        return at_most
    rows = rows_per_step // data_processes(layout)
    return largest_divisor(rows, min(at_most, rows // layout.get("pipeline", 1)))
