"""Scoring many continuations, while the model reads a beginning that they share only once.

Sorted sequences are laid into a row as a tree: each adds only the ids in which it differs from the
one before. A mask lets an id see just its own sequence, and it keeps its position there.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from slmkit.model import GPT

from .scores import batch_tokens

SHORTEST_ROW = 128  # below this, attention costs next to nothing
MOST_PADDING = 0.05  # of a row


class Continuation(NamedTuple):
    ids: list[int]  # with what comes before it; at most one more than the model's context
    scored: int  # how many of them, at the end


@dataclass
class _Tree:
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)  # each sequence's places, by number


def _shared_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(first), len(second)))


def _trees(continuations: Sequence[Continuation], width: int, share: bool) -> list[_Tree]:
    trees: list[_Tree] = []
    before: list[int] = []
    path: list[int] = []
    for number in sorted(range(len(continuations)), key=continuations.__getitem__):
        ids = continuations[number].ids[:-1]
        shared = _shared_length(before, ids)
        # Past this length, attending to the whole row costs more than reading the beginning again.
        longest = max(SHORTEST_ROW, shared + math.sqrt(6 * width * shared))
        if not (trees and share) or len(trees[-1].ids) > longest and shared < len(ids):
            trees.append(_Tree())
            shared = 0
        tree = trees[-1]
        path = [*path[:shared], *range(len(tree.ids), len(tree.ids) + len(ids) - shared)]
        tree.ids += ids[shared:]
        tree.positions += range(shared, len(ids))
        tree.paths[number], before = path, ids
    return trees


def _batches(trees: list[_Tree], max_tokens: int) -> Iterator[list[_Tree]]:
    waiting = sorted(trees, key=lambda tree: len(tree.ids))
    while waiting:
        longest = len(waiting[-1].ids)
        alike = sum(len(tree.ids) >= (1 - MOST_PADDING) * longest for tree in waiting)
        yield [waiting.pop() for _ in range(min(alike, max(1, max_tokens // longest)))]


def _hidden_states(model: GPT, trees: list[_Tree]) -> Tensor:
    """(B, T, C). The first tree is the largest."""
    shape, device = (len(trees), len(trees[0].ids)), model.embedding.weight.device
    ids, positions = np.zeros((2, *shape), np.int64)
    last_below = np.tile(np.arange(shape[1]), (shape[0], 1))  # the last place that follows from it
    for row, tree in enumerate(trees):
        ids[row, : len(tree.ids)], positions[row, : len(tree.ids)] = tree.ids, tree.positions
        for path in tree.paths.values():
            last_below[row, path] = np.maximum(last_below[row, path], path[-1])
    inputs, places, ends = (torch.from_numpy(a).to(device) for a in (ids, positions, last_below))
    keys = torch.arange(shape[1], device=device)
    mask = (keys <= keys[:, None]) & (keys[:, None] <= ends[:, None, None])  # (B, 1, T, T)
    return model.run_blocks(inputs, places, mask, None)


def _predict(model: GPT, hidden: Tensor, places: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's log-probability after the state at its place, and if it is the likeliest."""
    distinct, rows = places.unique(return_inverse=True)
    logprobs, greedy = torch.empty_like(places, dtype=torch.float32), torch.empty_like(places)
    step = batch_tokens(model)
    for start in range(0, len(distinct), step):
        logits = model.logits(hidden[distinct[start : start + step]]).float()
        own = (start <= rows) & (rows < start + step)
        highest, likeliest = logits.max(dim=1)
        wanted = logits[rows[own] - start, targets[own]] - highest[rows[own] - start]
        total = logits.sub_(highest[:, None]).exp_().sum(dim=1)
        logprobs[own] = wanted - total.log()[rows[own] - start]
        greedy[own] = (likeliest[rows[own] - start] == targets[own]).long()
    return logprobs, greedy


@torch.inference_mode()
def score_continuations(
    model: GPT, continuations: Sequence[Continuation], share: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Each one's natural log-likelihood, and whether greedy decoding would write it."""
    totals, hits = np.zeros((2, len(continuations)))
    max_tokens = 2048 if model.embedding.weight.is_cpu else 16384
    for trees in _batches(_trees(continuations, model.config.n_embd, share), max_tokens):
        hidden = _hidden_states(model, trees)
        owners, places, targets = [], [], []
        for row, tree in enumerate(trees):
            for number, path in tree.paths.items():
                ids, scored = continuations[number]
                owners += [number] * scored
                places += [row * hidden.size(1) + place for place in path[len(path) - scored :]]
                targets += ids[len(ids) - scored :]
        wanted = torch.tensor([places, targets], dtype=torch.int64, device=hidden.device)
        logprobs, greedy = _predict(model, hidden.flatten(0, 1), *wanted)
        np.add.at(totals, owners, logprobs.cpu().numpy())
        np.add.at(hits, owners, greedy.cpu().numpy())
    return totals, hits == [scored for _, scored in continuations]


def can_share_rows(model: GPT) -> bool:
    """Not if an edit lets tokens meet outside of attention, as a convolution does."""
    tried = [Continuation([0, n, 2, n + 1][: model.config.block_size + 1], 1) for n in (1, 2, 3)]
    together, alone = (score_continuations(model, tried, share)[0] for share in (True, False))
    precise = model.embedding.weight.dtype == torch.float32
    return np.allclose(together, alone, rtol=0, atol=1e-3 if precise else 0.3)
