"""The log-probabilities of replies. Padding is left out, and a shared prompt is read once.

Shapes: S sequences, T tokens, N tokens that are read, C channels.
"""

from typing import Any

import torch
from torch import Tensor

from slmkit.data import IGNORE_INDEX, Batch
from slmkit.model import GPT
from slmkit.model.kernels import Sequences

from ..cross_entropy import token_losses


def token_logprobs(model: GPT, batch: Batch) -> Tensor:
    """Of each target, and 0 where it is not scored. Each row is one text, padded on the right."""
    ids, targets = batch.ids.flatten(0, -2), batch.targets.flatten(0, -2)  # (S, T)
    scored = targets != IGNORE_INDEX
    needed = scored.flip(1).cumsum(dim=1).flip(1) > 0  # up to a row's last scored target
    read = needed.clone()
    # As long as a row equals the one above it, its hidden states are the same too.
    read[1:] &= ~(((ids[1:] != ids[:-1]).cumsum(dim=1) == 0) & needed[:-1])
    places = read.flatten().nonzero()[:, 0]  # (N,)
    numbers = read.flatten().cumsum(dim=0).view_as(read) - 1
    tokens = torch.where(read, numbers, 0).cummax(dim=0).values  # its own, or one from above

    sequences: Any = Sequences(tokens, places)
    positions = places % ids.size(1)
    hidden = model.run_blocks(ids[read][None], positions[None], sequences, None).squeeze(
        0
    )  # (N, C)
    losses = token_losses(model, hidden.index_select(0, tokens[scored]), targets[scored])
    return losses.new_zeros(targets.shape).masked_scatter(scored, -losses).view(batch.targets.shape)


def loss_of_examples(model: GPT, batch: Batch) -> Tensor:
    """The next-token loss of packed or padded rows, with a common system prompt read once."""
    real = batch.segments > 0
    positions = batch.positions[real]
    examples = (positions == 0).cumsum(dim=0) - 1
    ids = batch.ids.new_zeros(int(examples[-1]) + 1, int(positions.max()) + 1)
    targets = torch.full_like(ids, IGNORE_INDEX)
    ids[examples, positions], targets[examples, positions] = batch.ids[real], batch.targets[real]
    return -token_logprobs(model, Batch(ids, targets)).sum()


@torch.no_grad()
def frozen_logprobs(model: GPT, batch: Batch, rows_at_once: int, dtype: str) -> Tensor:
    """The same without a gradient, from the loader's arrays and on the CPU."""
    device, parts = model.embedding.weight.device, []
    moved = batch.map(lambda array: torch.from_numpy(array).to(device))
    with torch.autocast(device.type, getattr(torch, dtype), enabled=dtype != "float32"):
        for start in range(0, len(batch.ids), rows_at_once):
            parts.append(token_logprobs(model, moved.rows(start, start + rows_at_once)))
    return torch.cat(parts).cpu()
