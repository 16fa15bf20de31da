"""One optimizer step. Nothing in it waits for a CUDA device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from slmkit.data import Batch
from slmkit.model import GPT
from slmkit.model.roles import parameter_roles
from slmkit.runs.weights import stored_tensors

from .curriculum import apply_curriculum
from .objectives import Objective
from .optimizers import Sharing
from .optimizers._average import WeightAverage
from .planning.plan import Plan
from .speed import look_up_sparsely, speed_up
from .updates import Updates


def to_micro_batches(batch: Batch, size: int, device: torch.device) -> list[Batch]:
    """On the device, with `size` rows in each."""

    def move(array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array).contiguous()
        if device.type == "cuda":  # the copy then runs while the GPU finishes the step before
            return tensor.pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    moved = batch.map(move)
    return [moved.rows(start, start + size) for start in range(0, len(batch.ids), size)]


class Trainer:
    """training/parallel/ overrides the methods that start with an underscore."""

    def __init__(self, model: GPT, plan: Plan) -> None:
        self.model, self.plan = model, plan
        self.device = model.embedding.weight.device
        self.dtype = getattr(torch, plan.machine.dtype)
        # float16 gradients underflow unless the loss is scaled up.
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self._prepare_objective()
        self.updates = self._build_updates()
        self.average = WeightAverage(self.updates.weights, plan)
        look_up_sparsely(model, self.updates, plan)

    def _prepare_objective(self) -> None:
        self.objective = Objective(self.model, self.plan.objective)
        speed_up(self.objective, self.plan)
        self.summed_loss: Callable[[Batch], Tensor] = self.objective

    def _build_updates(self) -> Updates:
        roles = parameter_roles(self.model)
        weights = {name: self.model.get_parameter(name) for name in roles}
        return Updates(weights, roles, self.plan, Sharing())

    def _count(self, batches: Sequence[Batch]) -> Tensor:
        return torch.stack([self.objective.count(batch) for batch in batches]).sum()

    def _micro_batch(self, last: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def _gradient_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm(self.updates.gradients())

    def plain_model(self) -> GPT | None:
        """The whole model in the main process, and None in any other."""
        return self.model

    def autocast(self) -> torch.autocast:
        """Mixed precision."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def accumulate(self, batches: Sequence[Batch]) -> Tensor:
        """Fill the gradients with those of the mean loss over all micro-batches. Returns it."""
        count = self._count(batches)
        count = torch.where(count > 0, count, 1)
        total = torch.zeros((), device=self.device)
        for batch in batches:
            with self._micro_batch(last=batch is batches[-1]):
                with self.autocast():
                    loss = self.summed_loss(batch) / count
                self.scaler.scale(loss).backward()
            total += loss.detach()
        return total

    def step_on(self, batch: Batch, step: int, lr_multiplier: float) -> Tensor:
        """Take step number `step` of the run on the loader's `batch`."""
        self.average.before_step(step, self.plan)
        adapted = apply_curriculum(batch, step, self.plan)
        # If there are more rows now, a micro-batch is still the same share of them.
        size = self.plan.machine.micro_batch_size * len(adapted.ids) // len(batch.ids)
        result = self.step(to_micro_batches(adapted, max(1, size), self.device), lr_multiplier)
        self.average.after_step(step + 1, self.plan)
        return result

    def step(self, batches: Sequence[Batch], lr_multiplier: float) -> Tensor:
        """Returns the loss and the gradient norm. If the norm is not finite, nothing changed."""
        loss = self.accumulate(batches)
        self.updates.settle_gradients()
        for optimizer in self.updates.optimizers:
            self.scaler.unscale_(optimizer)
        norm = self._gradient_norm()
        if self.plan.grad_clip:
            scale = (self.plan.grad_clip / (norm + 1e-6)).clamp(max=1)
            torch._foreach_mul_(self.updates.gradients(), scale)
        self.updates.step(lr_multiplier, skipped=(~norm.isfinite()).float())
        self.scaler.update()
        self.model.zero_grad()
        return torch.stack([loss, norm])

    def tensors(self) -> dict[str, Tensor]:
        """The live weights and optimizer state, by the names they have in a checkpoint."""
        return stored_tensors(self.model) | self.updates.tensors() | self.average.tensors
