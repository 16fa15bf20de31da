"""What a step measures beside its loss, averaged over its micro-batches and processes."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..parallel.ranks import Ranks


class Tally:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.tokens = 0  # of the step, where the loader cannot know them
        self._sums: defaultdict[str, list[tuple[Tensor, int]]] = defaultdict(list)

    def add(self, **values: Any) -> None:
        """Each is a tensor or a list, with a number for every token or row."""
        for name, numbers in values.items():
            tensor = torch.as_tensor(numbers).detach()
            self._sums[name].append((tensor.float().sum(), tensor.numel()))

    def results(self) -> tuple[dict[str, float | None], int]:
        """The means, and the tokens. All processes call this together."""
        own = {name: [(t.item(), n) for t, n in sums] for name, sums in self._sums.items()}
        parts, tokens = zip(*self.ranks.gather((own, self.tokens)), strict=True)
        means: dict[str, float | None] = {}
        for name in own:
            total, count = torch.tensor([s for part in parts for s in part.get(name, [])]).sum(
                dim=0
            )
            means[name] = (total / count).item() if (total / count).isfinite() else None
        return means, sum(tokens)
