"""What kind of GPT to build. Importing this does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

TABLE_EPS = 0.03  # see interop/token_tables.py


class ModelError(ValueError):
    """A mistake that the user can put right; the message names its cause."""


@dataclass(frozen=True, kw_only=True)
class Design:
    """Model design"""

    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    """The normalization that comes before each attention layer and each MLP."""
    activation: str = "swiglu"
    """The MLP's activation function: swiglu, geglu, gelu, relu, relu2, silu, or one that you add to
    model/gpt.py."""
    positions: Literal["rotary", "learned", "sinusoidal"] = "rotary"
    """The positional encoding, which tells the model where each token stands. rotary is RoPE."""
    qk_norm: bool = True
    """Use QK-norm: normalize each head's queries and keys, which keeps training stable."""
    n_kv_head: int | None = None
    """The number of key and value heads. Fewer than n_head (the default) gives grouped-query
    attention (GQA) and a smaller KV cache."""
    n_hidden: int | None = None
    """The MLP's width. By default 3 x n_embd if the activation is gated, else 4 x n_embd."""
    head_dim: int | None = None
    """The channels of one attention head. By default n_embd / n_head."""
    value_tables: int = 0
    """Give up to this many blocks a token table: a row for each token, added to the values."""
    mlp_tables: int = 0
    """Give up to this many blocks a token table that is added to the MLP's up projection. Tables
    are cheap, but enlarge an export."""
    bias: bool = False
    """Give linear layers and LayerNorms a bias."""
    qkv_bias: bool = False
    """Give the query, key and value layers a bias even without `bias`, as Qwen2 does."""
    tie_head: bool = False
    """Use weight tying: the embedding and the output head share one matrix."""
    rope_theta: float = 10_000.0
    """The base of the rotary positions' wavelengths."""
    rope_scaling: Literal["linear", "llama3", "yarn"] | None = None
    """The rule by which a pretrained model's rotary positions were stretched for a long context."""
    rope_factor: float = 1.0
    """With rope_scaling: how many times longer the slowest wavelengths become."""
    rope_original_context: int | None = None
    """With llama3 or yarn scaling: the context before it was stretched."""
    norm_eps: float = 1e-5
    """The small number that every normalization adds to the variance."""


@dataclass(frozen=True, kw_only=True)
class GPTConfig(Design):
    vocab_size: int
    block_size: int
    n_layer: int
    n_head: int
    n_embd: int
    dropout: float = 0.0

    def __post_init__(self) -> None:
        if self.n_embd % self.n_head and not self.head_dim:
            raise ModelError(f"n_embd={self.n_embd} must be a multiple of n_head={self.n_head}")
        if self.n_head % self.kv_heads:
            raise ModelError(
                f"n_head={self.n_head} must be a multiple of n_kv_head={self.kv_heads}"
            )
        if self.positions == "rotary" and self.head_size % 2:
            raise ModelError(f"rotary positions need n_embd / n_head even, not {self.head_size}")
        if self.positions == "sinusoidal" and self.n_embd % 2:
            raise ModelError(f"sinusoidal positions need n_embd even, not {self.n_embd}")
        if self.rope_scaling and (self.positions != "rotary" or self.rope_factor < 1):
            raise ModelError("rope_scaling needs rotary positions, and a rope_factor of 1 or more")
        if self.rope_scaling in ("llama3", "yarn") and not self.rope_original_context:
            raise ModelError(f"rope_scaling={self.rope_scaling} needs rope_original_context")
        if self.rope_factor != 1 and not self.rope_scaling:
            raise ModelError("rope_factor needs rope_scaling")

    def resolved(self) -> "GPTConfig":
        """The same model, with its defaults spelled out."""
        return replace(
            self, n_kv_head=self.kv_heads, n_hidden=self.hidden_size, head_dim=self.head_size
        )

    @property
    def head_size(self) -> int:
        return self.head_dim or self.n_embd // self.n_head

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def gated(self) -> bool:
        return self.activation.endswith("glu")

    @property
    def hidden_size(self) -> int:
        return self.n_hidden or (3 if self.gated else 4) * self.n_embd

    @property
    def tables(self) -> dict[str, int]:
        """Each token table's name and width. They are spread evenly, from the last block down."""
        kinds = {
            "value": (self.value_tables, self.kv_heads * self.head_size),
            "mlp": (self.mlp_tables, self.hidden_size),
        }
        widths = {}
        for kind, (wanted, width) in kinds.items():
            count = min(wanted, self.n_layer)
            for number in range(count):
                widths[f"{kind}_{self.n_layer - 1 - number * self.n_layer // count}"] = width
        return widths

    @property
    def residual_eps(self) -> float:
        """Of the norms that read the residual stream. An export keeps the tables in this margin."""
        return self.norm_eps + (TABLE_EPS if self.value_tables or self.mlp_tables else 0.0)

    @property
    def table_parameters(self) -> int:
        return self.padded_vocab_size * sum(self.tables.values())

    @property
    def parameters(self) -> int:
        return self.matrix_parameters + self.table_parameters

    @property
    def padded_vocab_size(self) -> int:
        return -(-self.vocab_size // 64) * 64  # matrix kernels are fastest on multiples of 64

    @property
    def block_parameters(self) -> int:
        attention = 2 * (self.n_head + self.kv_heads) * self.head_size
        mlp = (3 if self.gated else 2) * self.hidden_size
        return self.n_layer * (attention + mlp) * self.n_embd

    @property
    def multiplied_parameters(self) -> int:
        """The weights that every token is multiplied by: the blocks' matrices and the head."""
        return self.block_parameters + self.padded_vocab_size * self.n_embd

    @property
    def matrix_parameters(self) -> int:
        """Those of the blocks' matrices, the embedding and the head."""
        embedding = 0 if self.tie_head else self.padded_vocab_size * self.n_embd
        return self.multiplied_parameters + embedding

    @property
    def flops_per_token(self) -> int:
        """Forward and backward, with attention counted in full, as in the PaLM paper."""
        attended = self.n_layer * self.n_head * self.head_size * self.block_size
        return 6 * self.multiplied_parameters + 12 * attended


class LoRA(NamedTuple):
    """See lora.py."""

    rank: int
    alpha: float
    token_ids: Sequence[int] = ()  # whose rows of the embedding and the head are tuned
