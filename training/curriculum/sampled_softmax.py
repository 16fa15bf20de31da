"""Sampled softmax. In a small model the head is half of the work, and most of that goes into
ruling out tokens that occur nowhere in the batch. A random few can stand in for the rest."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from slmkit.data import IGNORE_INDEX, Batch

from ..planning.plan import Plan

STANDS_FOR = 5  # absent tokens, for each one that is scored
SIZE_STEP = 64  # products are fastest on such sizes, and bfloat16 builds a kernel for each new one


class SampledVocab(NamedTuple):
    """Some of the vocabulary, standing for all of it. It holds every target of its batch."""

    ids: Tensor
    log_weights: Tensor  # of how many tokens each stands for
    places: Tensor  # for each id of the vocabulary, where it is in `ids`

    def renumber(self, targets: Tensor) -> Tensor:
        return torch.where(targets == IGNORE_INDEX, targets, self.places[targets.clamp(min=0)])


def sampled_softmax(batch: Batch, step: int, plan: Plan) -> Batch:
    """The rows stay as they are, so an objective that does not look for the sample is unchanged."""
    if step >= plan.sampled_softmax_until * plan.max_iters:
        return batch
    sampled = sample_vocab(batch.targets, plan.model.vocab_size)
    return batch._replace(extras={**batch.extras, "sampled_vocab": sampled})


def sample_vocab(targets: np.ndarray, vocab_size: int) -> SampledVocab:
    present = np.zeros(vocab_size, bool)
    present[targets[targets != IGNORE_INDEX]] = True
    absent = np.flatnonzero(~present)
    count = len(absent) // STANDS_FOR + 1
    count = min(len(absent), count + -(count + present.sum()) % SIZE_STEP)
    listed = present.copy()
    listed[absent[torch.randperm(len(absent))[:count].numpy()]] = True
    # With these weights, the sum under the softmax is right on average.
    stands_for = len(absent) / count if count else 1
    log_weights = np.where(present, 0, np.log(stands_for)).astype(np.float32)[listed]
    arrays = np.flatnonzero(listed), log_weights, np.cumsum(listed) - 1
    return SampledVocab(*map(torch.from_numpy, arrays))
