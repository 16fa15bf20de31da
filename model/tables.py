"""Token tables: a block adds a learned row for each token to its values, or inside its MLP.

Looking a row up costs almost nothing, so a small model gains many parameters for the same time.
"""

import torch
from torch import Tensor, nn

from . import kernels
from .config import GPTConfig
from .layers import Embedding
from .roles import declare


class TokenTable(Embedding):
    def __init__(self, config: GPTConfig, width: int) -> None:
        super().__init__(config.padded_vocab_size, width)
        declare(self, weight="table")

    def forward(self, ids: Tensor) -> Tensor:
        if kernels.in_compiled_step() and kernels.on_a_gpu(ids):
            # The compiler repeats an indexing in the backward pass, where the table is in the L2
            # cache. It would store an embedding's (B, T, width) float32 output instead.
            return self.weight[ids]
        return super().forward(ids)


class TokenTables(nn.ModuleDict):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__({name: TokenTable(config, size) for name, size in config.tables.items()})

    def rows(self, ids: Tensor, layer: int) -> list[Tensor | None]:
        """For that block's values and for its MLP, each (B, T, width), or None without a table."""
        names = f"value_{layer}", f"mlp_{layer}"
        return [self[name](ids) if name in self else None for name in names]


class TableScale(nn.Module):
    """What the block's norm multiplies `x` by. Rows that are scaled alike export exactly."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.centred, self.eps = config.norm == "layernorm", config.residual_eps

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.centred:
            x = x - x.mean(dim=-1, keepdim=True)
        return (x.square().mean(dim=-1, keepdim=True) + self.eps).rsqrt()


def add_rows(x: Tensor, rows: Tensor | None) -> Tensor:
    return x if rows is None else x + rows.to(x.dtype)
