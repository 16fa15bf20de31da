"""Causal self-attention, with rotary positions and a KV cache.

Shapes: B rows, T tokens, C channels, H heads, D channels a head.
"""

import torch
from torch import Tensor, nn

from .config import GPTConfig
from .kernels import attend
from .layers import Linear, RMSNorm, project
from .tables import add_rows


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate channels i and i + D/2 as one pair. `cos` and `sin` are from `expand_rope_cache`."""
    # A roll, unlike a split and a concatenation, compiles into the same kernel as QK-norm.
    return x * cos + x.roll(x.size(-1) // 2, dims=-1) * sin


class KVCache:
    """The keys and values of the tokens so far, in memory that is allocated once."""

    def __init__(self, config: GPTConfig, rows: int, capacity: int, like: Tensor) -> None:
        shape = (rows, config.kv_heads, capacity, config.head_size)
        # Zeros, because a masked NaN would still spoil the sum.
        self.layers = [
            (like.new_zeros(shape), like.new_zeros(shape)) for _ in range(config.n_layer)
        ]
        self.capacity, self.length = capacity, 0

    def extend(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.layers[layer]
        end = self.length + k.size(2)
        keys[:, :, self.length : end], values[:, :, self.length : end] = k, v
        return keys[:, :, :end], values[:, :, :end]


def attention_mask(
    start: int, end: int, segments: Tensor | None, device: torch.device
) -> Tensor | None:
    """(B, 1, queries, keys) for the queries from `start` on; None where being causal is enough."""
    if segments is None and (start == 0 or end - start == 1):
        return None
    keys = torch.arange(end, device=device)
    past = (keys[start:, None] >= keys)[None, None]
    if segments is None:
        return past
    return past & (segments[:, None, start:end, None] == segments[:, None, None, :end])


class Attention(nn.Module):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        width, kv_width = config.n_head * config.head_size, config.kv_heads * config.head_size
        self.query = Linear(config.n_embd, width, config.bias or config.qkv_bias)
        self.key = Linear(config.n_embd, kv_width, config.bias or config.qkv_bias)
        self.value = Linear(config.n_embd, kv_width, config.bias or config.qkv_bias)
        self.output = Linear(width, config.n_embd, config.bias)
        if config.qk_norm:
            self.query_norm = RMSNorm(config.head_size, config.norm_eps)
            self.key_norm = RMSNorm(config.head_size, config.norm_eps)

    def heads(
        self, x: Tensor, rotation: tuple[Tensor, Tensor] | None, value_rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each (B, H, T, D). With GQA, the last two have fewer heads."""
        shape = (*x.shape[:2], -1, self.config.head_size)  # (B, T, H, D)
        q, k, v = project(x, self.query, self.key, self.value)
        q, k, v = (part.view(shape) for part in (q, k, add_rows(v, value_rows)))
        if self.config.qk_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        if rotation is not None:
            q, k = apply_rope(q, *rotation), apply_rope(k, *rotation)
        q, k, v = (part.to(v.dtype).transpose(1, 2) for part in (q, k, v))
        return q, k, v

    def forward(
        self,
        x: Tensor,
        rotation: tuple[Tensor, Tensor] | None,
        mask: Tensor | None,
        cache: KVCache | None,
        value_rows: Tensor | None = None,
    ) -> Tensor:
        q, k, v = self.heads(x, rotation, value_rows)
        if cache is not None:
            k, v = cache.extend(self.layer, k, v)
        y = attend(q, k, v, mask, self.config.dropout if self.training else 0.0)
        return self.output(y.transpose(1, 2).flatten(2))
