"""Decoding with the same shapes and addresses at every token, which a CUDA graph can replay.

Launched one by one, a small model's few hundred kernels leave a GPU idle most of the time.
Shapes: B rows, H heads, D channels a head, V vocabulary.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from .attention import KVCache
from .gpt import GPT


class StaticDecoder:
    """Goes on from a filled `cache`. It attends to all of it, and masks what is not yet there."""

    def __init__(self, model: GPT, cache: KVCache, rows: int) -> None:
        self.model, self.cache = model, cache
        device = model.embedding.weight.device
        self.columns = torch.arange(cache.capacity, device=device)
        self.ids = torch.zeros(rows, 1, dtype=torch.long, device=device)
        self.positions = torch.zeros_like(self.ids)
        self.column = torch.zeros(1, dtype=torch.long, device=device)  # of the cache, for these ids
        self.step = recorded(self._logits) if device.type == "cuda" else self._logits

    def extend(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """As the cache's, but where to write is a tensor, so a replay writes somewhere new."""
        keys, values = self.cache.layers[layer]  # (B, H, capacity, D)
        return keys.index_copy_(2, self.column, k), values.index_copy_(2, self.column, v)

    def _logits(self) -> Tensor:
        first = self.column - self.positions  # before it lies the row's padding
        mask = (self.columns >= first) & (self.columns <= self.column)  # (B, capacity)
        x = self.model.run_blocks(self.ids, self.positions, mask[:, None, None], cast(Any, self))
        return self.model.logits(x)

    def __call__(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Logits (B, 1, V) after `ids` (B, 1). The next call may overwrite them."""
        self.ids.copy_(ids)
        self.positions.copy_(positions)
        self.column.fill_(self.cache.length)
        self.cache.length += 1
        return self.step()


def recorded(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """`step` as a CUDA graph, by the recipe in PyTorch's CUDA notes. It is run once on the way."""
    graph, side_stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        step()  # libraries set themselves up at their first call, which cannot be recorded
    torch.cuda.current_stream().wait_stream(side_stream)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
