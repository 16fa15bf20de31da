"""Does a model that was tuned on preferences side with the chosen reply?"""

from collections.abc import Sequence

import numpy as np
import torch

from slmkit.data import Example, Shards
from slmkit.inference.scores import batch_tokens, padded_batches, token_losses
from slmkit.model import GPT

Pair = tuple[Example, Example]  # chosen and rejected


def held_out_pairs(shards: Shards, split: str, max_tokens: int | None = None) -> list[Pair]:
    pairs: list[Pair] = []
    for name in shards.tokens(split):
        rejected = shards.documents(name, split, max_tokens, rejected=True)
        pairs += zip(shards.documents(name, split, max_tokens), rejected, strict=True)
    return pairs


@torch.inference_mode()
def reply_logprobs(model: GPT, pairs: Sequence[Pair]) -> np.ndarray:
    """(pairs, 2): the log-probability of each whole reply."""
    sides = [(ids, np.asarray(mask)) for pair in pairs for ids, _, mask in pair]
    sums = np.zeros(len(sides))
    for ids, targets, numbers in padded_batches(sides, batch_tokens(model)):
        sums[numbers] = -token_losses(model, ids, targets).sum(dim=1).cpu().numpy()
    return sums.reshape(-1, 2)


def preference_scores(gains: np.ndarray, beta: float) -> dict[str, float]:
    """`gains` (pairs, 2) is how much each reply's log-probability has risen in training.

    >>> preference_scores(np.array([[-1.0, -3.0], [1.0, 2.0]]), 0.1)["accuracy"]
    0.5
    """
    margins = beta * (gains[:, 0] - gains[:, 1])
    return {
        "pairs": len(margins),
        "accuracy": float(np.mean(margins > 0)),
        "margin": float(margins.mean()),
        "loss": float(np.logaddexp(0, -margins).mean()),
    }
