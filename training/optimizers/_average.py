"""Ending a run on a moving average (EMA) of its last weights.

That takes out the noise of the last steps, so the learning rate need not fall to zero.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..planning.plan import Plan

HORIZONS = 4  # before the end, averaging starts; what is earlier would count for 2%
SAMPLES = 8  # of the weights in a horizon: neighbouring steps' are much alike


class WeightAverage:
    def __init__(self, weights: Mapping[str, Tensor], plan: Plan) -> None:
        self.weights = list(weights.values()) if plan.average_over else []
        self.averages = [torch.zeros_like(weight) for weight in self.weights]
        # The share that is filled, on the host. It is negative while they have changed places.
        self.total = torch.zeros((), dtype=torch.float64)
        names = (f"optimizer.{name}.average" for name in weights)
        self.tensors = dict(zip(names, self.averages, strict=False))
        if self.weights:
            self.tensors["optimizer.average_total"] = self.total

    @torch.no_grad()
    def _change_places(self) -> None:
        for weight, average in zip(self.weights, self.averages, strict=True):
            last = weight.clone()
            weight.copy_(average)
            average.copy_(last)
        self.total.neg_()

    def before_step(self, step: int, plan: Plan) -> None:
        """A later stage goes on from the last weights, since their average lags behind them."""
        if step == plan.start.step:
            if self.total < 0:
                self._change_places()
            self.total.zero_()

    @torch.no_grad()
    def after_step(self, steps: int, plan: Plan) -> None:
        """After the last, the weights and their average change places."""
        horizon, left = plan.average_over * plan.max_iters, plan.max_iters - steps
        stride = max(1, int(horizon / SAMPLES))
        if not self.weights or left > HORIZONS * horizon or left % stride:
            return
        share = min(1.0, stride / horizon)
        self.total += share * (1 - self.total)
        torch._foreach_lerp_(self.averages, self.weights, share / self.total.item())
        if left == 0:
            self._change_places()
