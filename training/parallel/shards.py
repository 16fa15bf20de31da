"""A tensor that may be sharded, as this process's part or as a whole."""

import math
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate


def local(tensor: Any) -> Tensor:
    return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def count_pieces(tensor: Any) -> int:
    placements = enumerate(tensor.placements) if isinstance(tensor, DTensor) else ()
    return math.prod(tensor.device_mesh.size(n) for n, way in placements if not way.is_replicate())


def part_of(full: Tensor, like: Tensor) -> Tensor:
    """The part of `full` that this process holds of `like`."""
    if not isinstance(like, DTensor):
        return full
    everywhere = DTensor.from_local(full, like.device_mesh, [Replicate()] * like.device_mesh.ndim)
    return everywhere.redistribute(placements=like.placements).to_local()
