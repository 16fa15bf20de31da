"""AdamW at one learning rate, as in nanoGPT. Gains and biases have no weight decay."""

from torch.optim import AdamW

from slmkit.training.optimizers import Parameters
from slmkit.training.planning.plan import Plan


def build(parameters: Parameters, plan: Plan) -> AdamW:
    decaying = [*parameters.matrices, *parameters.lookups, *parameters.tables, *parameters.head]
    groups = [
        {"params": decaying, "weight_decay": plan.weight_decay},
        {"params": parameters.vectors, "weight_decay": 0.0},
    ]
    return AdamW(groups, plan.learning_rate, betas=(0.9, 0.95), eps=1e-10, fused=True)
