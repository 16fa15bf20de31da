"""Knowledge distillation (Hinton et al., 2015): learn the teacher's whole distribution over each
next token, as well as the one token that really follows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slmkit.data import IGNORE_INDEX, Batch
from slmkit.model import GPT


def _logits(model: GPT, batch: Batch) -> Tensor:
    """(N, V)"""
    hidden = model.hidden_states(**batch.inputs).flatten(0, 1)
    return model.logits(hidden[None])[0].float()


def loss(model: GPT, batch: Batch) -> Tensor:
    teacher, share, temperature = batch.extras["teacher"]
    targets = batch.targets.flatten()
    with torch.no_grad():
        wanted = F.log_softmax(_logits(teacher, batch) / temperature, dim=1)
    logits = _logits(model, batch)
    logprobs = F.log_softmax(logits, dim=1)
    softened = logprobs if temperature == 1 else F.log_softmax(logits / temperature, dim=1)
    kl = (wanted.exp() * (wanted - softened)).sum(dim=1) * (targets != IGNORE_INDEX)
    usual = F.nll_loss(logprobs, targets, ignore_index=IGNORE_INDEX, reduction="sum")
    # Softening shrinks the gradient by the square of the temperature, so that is made up for.
    return (1 - share) * usual + share * temperature**2 * kl.sum()
