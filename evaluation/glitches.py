"""Tokens that a model has hardly learned. In a prompt, they make it behave oddly."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from slmkit.model import GPT
from slmkit.tokenizer import Tokenizer

FEW = 5  # occurrences in the training split
NEAR = 0.5  # of the median token's distance from an untrained row


@dataclass(frozen=True)
class Glitch:
    token: str
    id: int
    count: int | None
    embedding: float
    head: float


def _relative_distance(rows: Tensor, origin: Tensor) -> np.ndarray:
    distance = (rows - origin).norm(dim=1)
    return (distance / distance.median()).numpy()


@torch.no_grad()
def find_glitches(model: GPT, tokenizer: Tokenizer, counts: np.ndarray) -> list[Glitch]:
    """The least trained first. `counts` are all zero where the training data is not known.

    An input row that never had a gradient stays near the centroid. Head rows of tokens that were
    never a target all get the same push, so they gather in one place.
    """
    size, known = len(tokenizer), counts.any()
    embedding, head = model.embedding.weight[:size], model.head.logits.weight[:size]
    untrained = head[torch.from_numpy(counts == 0)] if not counts.all() else head
    head_distance = _relative_distance(head, untrained.mean(dim=0))
    embedding_distance = head_distance
    if not model.config.tie_head:
        embedding_distance = _relative_distance(embedding, embedding.mean(dim=0))
    suspect = (head_distance < NEAR) & (embedding_distance < 1) | (counts < FEW) & known
    suspect[list(tokenizer.special_ids)] = False

    def describe(index: int) -> Glitch:
        text, count = tokenizer.decode([index]), int(counts[index]) if known else None
        token = tokenizer.tokens[index] if "\ufffd" in text else text
        distances = float(embedding_distance[index]), float(head_distance[index])
        return Glitch(token, index, count, *distances)

    # Every byte has a token whether the text needs it or not, so those are the least surprising.
    found = map(describe, np.flatnonzero(suspect).tolist())
    return sorted(found, key=lambda g: (len(g.token) == 1 or g.token[:3] == "<0x", g.head))
