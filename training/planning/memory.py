"""How many rows fit in a device's memory."""

import torch

from slmkit.model import GPTConfig

from ..parallel.layout import largest_divisor

USABLE = 0.8  # of the free memory
TRAINED_WEIGHT_BYTES = 24  # with its gradient, optimizer state and working copies


def keeps_attention_scores(config: GPTConfig, device_type: str) -> bool:
    """Where no fused kernel applies, torch's math kernel keeps a number for each pair of tokens."""
    if device_type == "cuda":
        return config.head_size % 8 != 0
    return device_type == "mps" or config.dropout > 0


def activation_bytes_per_row(config: GPTConfig, dtype: str, device_type: str) -> int:
    """An upper bound on what a row keeps alive for the backward pass, without compiling."""
    half = 4 if dtype == "float32" else 2
    block = (24 + 10 * half) * max(config.n_embd, config.n_head * config.head_size)
    block += 4 * half * config.hidden_size
    block += half * config.block_size  # a packed row's mask, of which each layer keeps a copy
    if keeps_attention_scores(config, device_type):
        block += 12 * config.n_head * config.block_size  # in float32, before and after dropout
    tables = 12 * sum(config.tables.values())  # the rows, scaled, and their gradient
    logits = (12 + half) * config.padded_vocab_size
    return config.block_size * (config.n_layer * block + tables + logits)


def rows_that_fit(
    config: GPTConfig,
    dtype: str,
    device_type: str,
    batch_size: int,
    free_bytes: float,
    weight_bytes: int = TRAINED_WEIGHT_BYTES,
    row_copies: int = 1,
) -> int:
    """The largest micro-batch that divides the batch and fits in `free_bytes`."""
    row_bytes = row_copies * activation_bytes_per_row(config, dtype, device_type)
    fitting = (USABLE * free_bytes - weight_bytes * config.parameters) // row_bytes
    return largest_divisor(batch_size, fitting)


def memory_for_training(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return 3e9  # shared with everything else that runs; larger passes are no faster


def memory_beside_weights(state_bytes: float) -> float:
    """For post-training on a CPU, where the model may be large. Every pass reads and writes all
    of its state, so a pass may take memory in proportion."""
    return (state_bytes + max(0.8e9, 0.6 * state_bytes)) / USABLE
