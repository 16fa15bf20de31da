"""Token tables folded into a wider model that has none, and gives the same logits.

Every table's columns are appended to the embedding, as channels that no block writes to. One more
channel fills each token's appended part up to the same squared length, K. Over all W channels, an
RMSNorm with the stock `eps` then divides by

    sqrt((C * variance + K) / W + eps)  =  sqrt(C / W) * sqrt(variance + residual_eps)

for K = C * residual_eps - W * eps. That is our norm, up to a factor that goes into its gains. A
block's `value` or `up` matrix reads its own table's channels through an identity matrix.

Shapes: V vocabulary, C our channels, W the wider model's.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from slmkit.common.errors import UserError
from slmkit.model import GPTConfig

BLOCK = 32  # llama.cpp quantizes this many channels together
READERS = {"value": ("attention_norm", "attention.value"), "mlp": ("mlp_norm", "mlp.up")}


def without_tables(config: GPTConfig) -> GPTConfig:
    """The shape of the model that is exported."""
    if not config.tables:
        return config
    used = config.n_embd + sum(config.tables.values())
    multiple = math.lcm(BLOCK, config.n_head)  # transformers wants whole heads
    width = -(-(used + 1) // multiple) * multiple
    return replace(config.resolved(), n_embd=width, value_tables=0, mlp_tables=0, tie_head=False)


def fold_tables(config: GPTConfig, weights: dict[str, Tensor]) -> None:
    """Changes `weights`, whose residual stream must already suit an RMSNorm."""
    ours, wide = config.n_embd, without_tables(config).n_embd
    length = ours * config.residual_eps - wide * config.norm_eps  # K
    if length < ours * config.residual_eps / 2:
        raise UserError(f"norm_eps={config.norm_eps} is in the way: token tables need a small one")
    tables = [weights.pop(f"tables.{name}.weight")[: config.vocab_size] for name in config.tables]
    rows = torch.cat(tables, dim=1).double()  # (V, all the tables' widths)
    shrunk = math.sqrt(length) / max(rows.norm(dim=1).max().item(), 1.0)  # the longest just fits
    filler = (length - (shrunk * rows).square().sum(dim=1)).clamp(min=0).sqrt()

    gain = math.sqrt(ours / wide)
    for name, weight in weights.items():
        module, _, kind = name.rpartition(".")
        if module.endswith(("attention_norm", "mlp_norm", "head.norm")):
            weights[name] = F.pad(gain * weight, (0, wide - ours))
        elif module.endswith("output"):  # it writes to the stream: a row for each channel
            weights[name] = F.pad(weight.transpose(0, -1), (0, wide - ours)).transpose(0, -1)
        elif kind == "weight" and weight.dim() == 2:
            weights[name] = F.pad(weight, (0, wide - ours))
    weights["embedding.weight"][:, ours : ours + rows.size(1)] = shrunk * rows
    weights["embedding.weight"][:, -1] = filler

    start = ours
    for name, width in config.tables.items():
        kind, layer = name.split("_")
        norm, reader = (weights[f"blocks.{layer}.{part}.weight"] for part in READERS[kind])
        norm[start : start + width] = gain / shrunk
        reader[:, start : start + width] = torch.eye(width)
        start += width
