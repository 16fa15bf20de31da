"""What training minimises. Each file here is a value of the setting `objective`, and defines:

    loss(model, batch)   the loss of a micro-batch, summed and not averaged
    count(batch)         optional: how many terms that sum has; by default its scored tokens

The step divides the sum of the losses by the sum of the counts, over all micro-batches and all
processes. So the result does not depend on how the batch was divided.
"""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn

from slmkit.common.errors import UserError
from slmkit.data import IGNORE_INDEX, Batch
from slmkit.model import GPT

from ..plugins import load_plugin


def count_scored(batch: Batch) -> Tensor:
    return (batch.targets != IGNORE_INDEX).sum()


class Objective(nn.Module):
    """A model with its loss, as one module: that is what DDP, FSDP and the compiler wrap."""

    def __init__(self, model: GPT, name: str) -> None:
        super().__init__()
        self.model, self.name = model, name
        defined = load_plugin("objective", name)
        self.loss: Callable[[GPT, Batch], Tensor] = defined["loss"]
        has_count = inspect.isfunction(defined.get("count"))
        self._count: Callable[[Batch], Tensor | int] = (
            defined["count"] if has_count else count_scored
        )

    def count(self, batch: Batch) -> Tensor:
        return torch.as_tensor(self._count(batch), device=batch.ids.device)

    def forward(self, batch: Batch) -> Tensor:
        loss = self.loss(self.model, batch)
        if not isinstance(loss, Tensor) or loss.dim() != 0:
            raise UserError(f"the loss of the objective {self.name} must be a tensor of one number")
        return loss

    def check(self, row: Batch) -> None:
        """On one of the loader's rows. torch's losses give a mean unless told otherwise."""
        once = row.map(lambda array: torch.from_numpy(array).to(self.model.embedding.weight.device))
        twice = once.map(lambda tensor: torch.cat([tensor, tensor]))
        self.model.eval()
        losses = self(once), self(twice)
        self.model.train()
        if not losses[0].requires_grad:
            raise UserError(f"the loss of the objective {self.name} has no gradient")
        counts_grow = self.count(twice) > self.count(once)
        if counts_grow and losses[0] != 0 and torch.isclose(*losses, rtol=1e-3):
            raise UserError(
                f'the objective {self.name} returns a mean; return the sum (reduction="sum")'
            )
