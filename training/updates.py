"""Any optimizer, with what a run needs of it: a schedule, skipped steps and exact resuming."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from slmkit.common.errors import UserError
from slmkit.model.roles import Role

from .optimizers import Parameters, Sharing
from .planning.plan import Plan
from .plugins import load_plugin

# Before torch 2.13, fused AdamW there would write NaN in a skipped step, so the host must look.
IGNORES_FOUND_INF = ("mps",)


class Updates:
    def __init__(
        self, weights: Mapping[str, Tensor], roles: Mapping[str, Role], plan: Plan, sharing: Sharing
    ) -> None:
        """`weights` are the trained ones, or this process's part of each."""

        def having(role: Role) -> list[Tensor]:
            return [weight for name, weight in weights.items() if roles[name] == role]

        self.weights, self.name = weights, plan.optimizer
        parameters = Parameters(
            having("matrix"),
            having("lookup"),
            having("table"),
            having("head"),
            having("vector"),
            sharing,
        )
        built = load_plugin("optimizer", plan.optimizer)["build"](parameters, plan)
        self.optimizers: list[Optimizer] = (
            list(built) if isinstance(built, list | tuple) else [built]
        )
        if not all(isinstance(optimizer, Optimizer) for optimizer in self.optimizers):
            raise UserError(f"`build` in {self.name} must return an optimizer, or a list of them")
        self.groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self.as_built = [dict(group) for group in self.groups]
        held = [id(weight) for group in self.groups for weight in group["params"]]
        for name, weight in weights.items():
            if held.count(id(weight)) != 1:
                raise UserError(f"the optimizer {self.name} must hold {name} exactly once")

    def takes_sparse_gradient(self, weight: Tensor) -> bool:
        takers = (o for o in self.optimizers if getattr(o, "takes_sparse_gradients", False))
        return any(weight in optimizer.state for optimizer in takers)

    def settle_gradients(self) -> None:
        """An unused weight's is zero, as it is on several GPUs. A sparse one has each row once."""
        for weight in self.weights.values():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            elif weight.grad.is_sparse:
                weight.grad = weight.grad.coalesce()

    def gradients(self) -> list[Tensor]:
        """Of a sparse one, the rows that it has."""
        found = (weight.grad for weight in self.weights.values() if weight.grad is not None)
        return [gradient.values() if gradient.is_sparse else gradient for gradient in found]

    def step(self, lr_multiplier: float, skipped: Tensor) -> None:
        """Nothing changes if `skipped` is 1."""
        for group, built in zip(self.groups, self.as_built, strict=True):
            group["lr"] = built["lr"] * lr_multiplier
        for optimizer in self.optimizers:
            skips_by_itself = getattr(optimizer, "_step_supports_amp_scaling", False)
            if skips_by_itself and skipped.device.type not in IGNORES_FOUND_INF:
                optimizer.found_inf = skipped  # type: ignore[attr-defined]
                optimizer.step()
            elif not skipped:  # which waits for the device
                optimizer.step()
            optimizer.zero_grad()

    # Checkpoints

    def states(self) -> Iterator[tuple[str, Optimizer, dict[str, Any]]]:
        """Each weight's name, with its optimizer and its state there."""
        for optimizer in self.optimizers:
            for name, weight in self.weights.items():
                if state := optimizer.state.get(weight):
                    yield name, optimizer, state

    def tensors(self) -> dict[str, Tensor]:
        """The live state, by its names in a checkpoint. A plain number is copied into a tensor."""
        tensors = {}
        for name, _, state in self.states():
            for key, value in state.items():
                if isinstance(value, int | float):
                    value = torch.tensor(value, dtype=torch.float64)
                if not isinstance(value, Tensor):
                    raise UserError(
                        f"the optimizer {self.name} cannot be saved: its state {key} is neither "
                        "a tensor nor a number"
                    )
                tensors[f"optimizer.{name}.{key}"] = value
        return tensors

    def group_numbers(self) -> list[dict[str, float]]:
        """Those that the optimizer has changed in its groups, such as a count of steps."""
        return [
            {
                key: value
                for key, value in group.items()
                if key != "lr" and isinstance(value, int | float) and value != built.get(key)
            }
            for group, built in zip(self.groups, self.as_built, strict=True)
        ]

    def make_state(self) -> None:
        """Optimizers make their state in their first step. A checkpoint then overwrites it."""
        self.settle_gradients()
        self.step(1.0, torch.zeros((), device=next(iter(self.weights.values())).device))

    def restore_numbers(
        self, tensors: Mapping[str, Tensor], groups: list[dict[str, float]]
    ) -> None:
        for name, _, state in self.states():
            for key, value in state.items():
                if isinstance(value, int | float):
                    state[key] = type(value)(tensors[f"optimizer.{name}.{key}"].item())
        for group, numbers in zip(self.groups, groups, strict=False):
            group.update(numbers)
