"""Direct preference optimisation (DPO; Rafailov et al., 2023): make the chosen reply gain more
probability than the rejected one, both measured against the model as it was at the start."""

import torch.nn.functional as F
from torch import Tensor

from slmkit.data import Batch
from slmkit.model import GPT
from slmkit.training.methods.logprobs import token_logprobs


def loss(model: GPT, batch: Batch) -> Tensor:
    gains = token_logprobs(model, batch).sum(dim=2) - batch.reference  # (pairs, 2)
    margins = batch.extras["beta"] * (gains[:, 0] - gains[:, 1])
    batch.extras["tally"].add(preference_accuracy=margins > 0, margin=margins)
    return -F.logsigmoid(margins).sum()


def count(batch: Batch) -> int:
    return len(batch.ids)
