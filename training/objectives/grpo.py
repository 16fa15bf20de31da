"""Group relative policy optimisation (GRPO; Shao et al., 2024): make the replies likelier that got
a higher reward than the others to their prompt, while staying near the starting model.

Each group is trained on once, by the model that wrote it. So PPO's ratio is 1, and never clipped.
"""

import torch
from torch import Tensor

from slmkit.data import IGNORE_INDEX, Batch
from slmkit.model import GPT
from slmkit.training.methods.logprobs import token_logprobs


def loss(model: GPT, batch: Batch) -> Tensor:
    logprobs, scored = token_logprobs(model, batch), batch.targets != IGNORE_INDEX  # (rows, T)
    ratio = torch.exp(logprobs - logprobs.detach())  # 1, with the gradient of the log-probability
    drift = batch.reference - logprobs
    kl = drift.exp() - drift - 1  # never negative, and on average the KL divergence
    batch.extras["tally"].add(kl=kl[scored])
    return (ratio * (batch.extras["beta"] * kl - batch.advantages))[scored].sum()
