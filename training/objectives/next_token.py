"""Predict each next token: the objective of pretraining and of supervised fine-tuning (SFT)."""

from torch import Tensor

from slmkit.data import Batch
from slmkit.model import GPT
from slmkit.training.cross_entropy import cross_entropy


def loss(model: GPT, batch: Batch) -> Tensor:
    hidden = model.hidden_states(**batch.inputs)
    return cross_entropy(model, hidden, batch.targets, batch.extras.get("sampled_vocab"))
