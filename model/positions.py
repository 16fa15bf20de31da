"""The waves that tell a model where each token stands, for rotary or sinusoidal positions.

Shapes: T tokens, D channels. Each pair of channels turns at its own rate.
"""

import math

import torch
from torch import Tensor

from .config import GPTConfig

# Rope scaling slows the pairs that turn fewer times than the first number within the original
# context, leaves those that turn more often than the second, and blends the two in between.
LLAMA3_TURNS = (1, 4)
YARN_TURNS = (1, 32)


def _plain_rates(config: GPTConfig) -> Tensor:
    size = config.head_size if config.positions == "rotary" else config.n_embd
    return config.rope_theta ** (-torch.arange(0, size, 2, dtype=torch.float64) / size)


def rate_factors(config: GPTConfig) -> Tensor:
    """(D / 2,): what rope scaling multiplies each pair's rate by."""
    rates = _plain_rates(config)
    context = config.rope_original_context or 0
    if config.rope_scaling == "llama3":
        few, many = LLAMA3_TURNS
        slowed = (many - context * rates / math.tau) / (many - few)
    elif config.rope_scaling == "yarn":  # which blends by the pair's number, between whole ones
        few_at, many_at = (
            len(rates) * math.log(context / turns / math.tau, config.rope_theta)
            for turns in YARN_TURNS
        )
        first, last = max(math.floor(many_at), 0), min(math.ceil(few_at), 2 * len(rates) - 1)
        slowed = (torch.arange(len(rates), dtype=torch.float64) - first) / (last - first or 0.001)
    else:
        slowed = torch.full_like(rates, config.rope_scaling == "linear")
    return 1 + slowed.clamp(0, 1) * (1 / config.rope_factor - 1)


def position_angles(config: GPTConfig, length: int) -> Tensor:
    """(T, D / 2)"""
    rates = _plain_rates(config) * rate_factors(config)
    return torch.outer(torch.arange(length, dtype=torch.float64), rates)


def position_waves(config: GPTConfig) -> tuple[Tensor, Tensor]:
    """The cosines and sines, each (T, D / 2). YaRN enlarges them, to keep attention as sharp."""
    angles = position_angles(config, config.block_size)
    size = 1 + 0.1 * math.log(config.rope_factor) if config.rope_scaling == "yarn" else 1
    return (size * angles.cos()).float(), (size * angles.sin()).float()


def expand_rope_cache(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """From (..., D / 2), one factor for each channel of every head: (..., 1, D).

    A pair (a, b) becomes (a cos - b sin, b cos + a sin), which is Llama's direction.
    """
    cos = torch.cat([cos, cos], dim=-1)
    sin = torch.cat([-sin, sin], dim=-1)
    return cos.unsqueeze(-2), sin.unsqueeze(-2)
