"""Tensor parallelism: each process has some of every block's heads and hidden channels."""

from functools import partial

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from slmkit.model import GPT


def split_blocks(model: GPT, mesh: DeviceMesh) -> None:
    widening = ["attention.query", "attention.key", "attention.value", "mlp.up"]
    widening += ["mlp.gate"] * model.config.gated
    for block in model.blocks:
        plan: dict[str, ParallelStyle] = {name: ColwiseParallel() for name in widening}
        plan |= {name: RowwiseParallel() for name in ("attention.output", "mlp.output")}
        parallelize_module(block, mesh, plan)
        block.get_submodule("table_scale").register_forward_hook(partial(_sum_gradients, mesh))
    for table in model.tables.values():  # their columns go with the channels that they are added to
        parallelize_module(table, mesh, ColwiseParallel())


def _sum_gradients(mesh: DeviceMesh, _: nn.Module, inputs: object, scale: Tensor) -> Tensor:
    """Each process multiplies only its own channels by the scale."""
    return DTensor.from_local(scale, mesh, [Replicate()]).to_local(grad_placements=[Partial()])


def is_head_gain(name: str) -> bool:
    """All heads share these, so each process finds only a part of their gradient."""
    return name.endswith(("query_norm.weight", "key_norm.weight"))
