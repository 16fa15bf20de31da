"""The GPT: embed the tokens, refine them through pre-norm blocks, give next-token logits.

Shapes: B rows, T tokens, C channels, V vocabulary.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import kernels
from .attention import Attention, KVCache, attention_mask
from .config import GPTConfig, ModelError
from .initialization import initialize, start_looking_back
from .layers import Embedding, Linear, make_norm, project
from .positions import expand_rope_cache, position_waves
from .roles import declare
from .tables import TableScale, TokenTables, add_rows

# A name that ends in "glu" gates a second projection with its function.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": F.silu,
    "geglu": lambda x: F.gelu(x, approximate="tanh"),
    "gelu": lambda x: F.gelu(x, approximate="tanh"),  # GPT-2's form, and llama.cpp's
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "silu": F.silu,
}


def find_activation(name: str) -> Callable[[Tensor], Tensor]:
    if name not in ACTIVATIONS:
        raise ModelError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {name!r}")
    return ACTIVATIONS[name]


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.activation = find_activation(config.activation)
        self.gate = Linear(config.n_embd, config.hidden_size, config.bias) if config.gated else None
        self.up = Linear(config.n_embd, config.hidden_size, config.bias)
        self.output = Linear(config.hidden_size, config.n_embd, config.bias)

    def forward(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        if self.gate is None:
            return self.output(self.activation(add_rows(self.up(x), rows)))
        gate, up = project(x, self.gate, self.up)
        return self.output(self.activation(gate) * add_rows(up, rows))


class Block(nn.Module):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.attention_norm = make_norm(config)
        self.attention = Attention(config, layer)
        self.mlp_norm = make_norm(config)
        self.mlp = MLP(config)
        self.table_scale = TableScale(config)
        self.dropout = config.dropout

    def forward(
        self,
        x: Tensor,
        rotation: tuple[Tensor, Tensor] | None,
        mask: Tensor | None,
        cache: KVCache | None,
        value_rows: Tensor | None = None,
        mlp_rows: Tensor | None = None,
    ) -> Tensor:
        """The rows are the tokens' own, from this block's tables, if it has any."""
        if value_rows is not None:
            value_rows = value_rows * self.table_scale(x)
        attended = self.attention(self.attention_norm(x), rotation, mask, cache, value_rows)
        x = x + F.dropout(attended, self.dropout, self.training)
        if mlp_rows is not None:
            mlp_rows = mlp_rows * self.table_scale(x)
        return x + F.dropout(self.mlp(self.mlp_norm(x), mlp_rows), self.dropout, self.training)


class Head(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.vocab_size = config.vocab_size
        self.norm = make_norm(config)
        self.logits = Linear(config.n_embd, config.padded_vocab_size, bias=False)
        declare(self.logits, weight="head")

    def forward(self, x: Tensor) -> Tensor:
        return self.logits(self.norm(x))[..., : self.vocab_size]  # padding rows are no tokens


class GPT(nn.Module):
    """Its matrices start empty: call `initialize()`, or load weights."""

    cos: Tensor
    sin: Tensor

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = Embedding(config.padded_vocab_size, config.n_embd)
        if config.positions == "learned":
            self.position_embedding = Embedding(config.block_size, config.n_embd)
        else:
            cos, sin = position_waves(config)
            self.register_buffer("cos", cos, persistent=False)
            self.register_buffer("sin", sin, persistent=False)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.head = Head(config)
        self.tables = TokenTables(config)
        if config.tie_head:
            self.head.logits.weight = self.embedding.weight

    def initialize(self, look_back: bool = True) -> "GPT":
        initialize(self, self.config)
        if look_back:
            start_looking_back(
                self.embedding, self.get_submodule("blocks.0.attention"), self.config
            )
        return self

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        x = self.embedding(ids)
        if self.config.positions == "learned":
            x = x + self.position_embedding(positions)
        elif self.config.positions == "sinusoidal":
            # The waves have size 1, which would drown the small rows of a tied embedding.
            x = x * self.config.n_embd**0.5 if self.config.tie_head else x
            x = x + torch.stack([self.sin[positions], self.cos[positions]], dim=-1).flatten(-2)
        return kernels.as_residual(F.dropout(x, self.config.dropout, self.training))

    def run_blocks(
        self, ids: Tensor, positions: Tensor, mask: Tensor | None, cache: KVCache | None
    ) -> Tensor:
        x = self.embed(ids, positions)
        rotation = None
        if self.config.positions == "rotary":
            rotation = expand_rope_cache(self.cos[positions], self.sin[positions])
        for layer, block in enumerate(self.blocks):
            x = block(x, rotation, mask, cache, *self.tables.rows(ids, layer))
        return x

    def hidden_states(
        self,
        ids: Tensor,
        *,
        positions: Tensor | None = None,
        segments: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """From `ids` (B, T), the last block's output (B, T, C).

        A token sees the earlier ones that have its number in `segments`. With a KV `cache`, the
        ids follow those in it, and `segments` covers both.
        """
        start = cache.length if cache is not None else 0
        end = start + ids.size(1)
        if end > self.config.block_size:
            raise ModelError(f"{end} tokens do not fit block_size={self.config.block_size}")
        mask = attention_mask(start, end, segments, ids.device)
        if positions is None:
            positions = torch.arange(start, end, device=ids.device)
        hidden = self.run_blocks(ids, positions, mask, cache)
        if cache is not None:
            cache.length = end
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """From hidden states (..., C), the next token's logits (..., V)."""
        return self.head(hidden)

    def forward(
        self, ids: Tensor, *, positions: Tensor | None = None, segments: Tensor | None = None
    ) -> Tensor:
        """From `ids` (B, T), logits (B, T, V)."""
        return self.logits(self.hidden_states(ids, positions=positions, segments=segments))
