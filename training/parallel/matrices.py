"""Whole matrices dealt out: one process keeps each one's state, and works out its update."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..optimizers import Sharing
from .shards import part_of, whole


class DealtOut(Sharing):
    def __init__(self, originals: Mapping[Tensor, Tensor], group: Any) -> None:
        """`originals` has the parameter that each matrix is this process's part of."""
        self.originals, self.group = originals, group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def shape(self, matrix: Tensor) -> torch.Size:
        return self.originals[matrix].shape

    def own(self, matrices: list[Tensor]) -> list[Tensor]:
        return matrices[self.rank :: self.size]

    def _whole_gradient(self, matrix: Any) -> Tensor:
        like = self.originals[matrix]
        if not isinstance(like, DTensor):
            return matrix.grad
        place = like.device_mesh, like.placements
        return whole(
            DTensor.from_local(matrix.grad, *place, shape=like.shape, stride=like.stride())
        )

    def updates(
        self, matrices: list[Tensor], from_gradients: Callable[[Tensor], Tensor]
    ) -> Iterator[Tensor]:
        gradients = (self._whole_gradient(matrix) for matrix in matrices)
        own = [g for number, g in enumerate(gradients) if number % self.size == self.rank]
        mine = list(from_gradients(torch.stack(own))) if own else []
        for turn, first in enumerate(range(0, len(matrices), self.size)):
            if turn < len(mine):
                sent = mine[turn].contiguous()
            else:
                sent = matrices[0].new_zeros(self.shape(matrices[0]))
            received = [torch.empty_like(sent) for _ in range(self.size)]
            dist.all_gather(received, sent, self.group)
            for matrix, update in zip(matrices[first:], received, strict=False):
                yield part_of(update, self.originals[matrix])
