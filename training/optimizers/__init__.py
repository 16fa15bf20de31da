"""Each file here is a value of the setting `optimizer`, and defines:

    build(parameters, plan)   a torch optimizer, or a list of them, at the peak learning rate

The schedule, skipped steps and checkpoints are dealt with in training/updates.py.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor


class Sharing:
    """For an optimizer that needs whole matrices: who works on which. Here, one process on all.

    training/parallel/matrices.py deals them out among several.
    """

    def shape(self, matrix: Tensor) -> torch.Size:
        return matrix.shape

    def own(self, matrices: list[Tensor]) -> list[Tensor]:
        """Of `matrices` of one shape, those whose state this process keeps."""
        return matrices

    def updates(
        self, matrices: list[Tensor], from_gradients: Callable[[Tensor], Tensor]
    ) -> Iterable[Tensor]:
        """Each one's update. `from_gradients` maps a stack of our own gradients to theirs."""
        return from_gradients(torch.stack([m.grad for m in matrices if m.grad is not None]))


@dataclass(frozen=True)
class Parameters:
    """Those that are not frozen, by their roles; see model/roles.py."""

    matrices: list[Tensor]
    lookups: list[Tensor]
    tables: list[Tensor]
    head: list[Tensor]
    vectors: list[Tensor]
    sharing: Sharing

    @property
    def all(self) -> list[Tensor]:
        return [*self.matrices, *self.lookups, *self.tables, *self.head, *self.vectors]
