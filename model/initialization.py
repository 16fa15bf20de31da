"""The weights that training starts from."""

import torch
from torch import nn

from .config import GPTConfig
from .layers import Embedding, Linear
from .positions import position_angles
from .tables import TokenTable

FAST_PAIRS = 6  # of rotary channels: enough to tell neighbouring positions apart


@torch.no_grad()
def initialize(model: nn.Module, config: GPTConfig) -> None:
    """Output projections start at zero, so each block starts as the identity."""
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if not isinstance(owner, Linear | Embedding | nn.LayerNorm | nn.RMSNorm):
            continue  # one that you added keeps the value that you gave it
        if name.endswith(("bias", "output.weight")):
            parameter.zero_()
        elif name.endswith(("query_norm.weight", "key_norm.weight")):
            parameter.fill_(1.4)  # attention can be sharp from the start
        elif isinstance(owner, nn.LayerNorm | nn.RMSNorm):
            parameter.fill_(1.0)
        elif isinstance(owner, TokenTable):
            parameter.normal_(std=0.4)
        elif isinstance(owner, Embedding):
            parameter.normal_(std=0.02 if config.tie_head else 0.3)
        elif name == "head.logits.weight":
            parameter.normal_(std=0.001)
        else:
            parameter.normal_(std=0.5 * parameter.size(-1) ** -0.5)


def can_look_back(config: GPTConfig) -> bool:
    return config.positions == "rotary" and config.qk_norm and not config.tie_head


@torch.no_grad()
def start_looking_back(embedding: Embedding, attention: nn.Module, config: GPTConfig) -> None:
    """The first block's heads start out looking one and two tokens back, which takes long to learn.

    All embeddings get a common direction, which gives each head a constant query and key. The
    query is the key turned back by a few positions, so rotation lines them up at that distance.
    """
    if not can_look_back(config):
        return
    query = attention.get_parameter("query.weight")
    key = attention.get_parameter("key.weight")
    common = torch.randn(config.n_embd)
    common = (common - common.mean()) / common.std()
    embedding.weight += 0.8 * common
    angles = position_angles(config, 3).float()
    fast = torch.arange(config.head_size // 2) < FAST_PAIRS
    turned = torch.cat([fast * angles.cos(), -angles.sin() * fast], dim=1)  # (distance, D)
    reads_common = common * 11 / config.n_embd  # well above what a token's own content gives
    query.add_(torch.outer(turned[1 + torch.arange(config.n_head) % 2].flatten(), reads_common))
    key.add_(torch.outer(turned[0].repeat(config.kv_heads), reads_common))
