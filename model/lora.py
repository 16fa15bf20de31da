"""LoRA: the weights are frozen, and each matrix of a block gains a trained update of low rank.

The embedding and the head stay frozen too, but for the rows of a few tokens. Without those, a model
could never learn to write a marker that is new to it, such as the one that ends a reply.

Shapes: N tokens in all, C channels, R the rank, K tuned tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import GPTConfig, LoRA
from .gpt import GPT
from .layers import Embedding, Linear
from .roles import declare

ADAPTER_WEIGHTS = ("lora_a", "lora_b", "token_updates")


class LoRALinear(nn.Module):
    def __init__(self, frozen: nn.Module, inputs: int, outputs: int, lora: LoRA) -> None:
        super().__init__()
        self.frozen, self.scale = frozen, lora.alpha / lora.rank
        bound = inputs**-0.5  # as in PEFT
        self.lora_a = nn.Parameter(torch.empty(lora.rank, inputs).uniform_(-bound, bound))
        self.lora_b = nn.Parameter(torch.zeros(outputs, lora.rank))  # so it starts as the base

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)  # (N, inputs)
        y = self.frozen(rows)
        narrow = F.linear(rows, self.lora_a).to(y.dtype)  # (N, R)
        return y.addmm_(narrow, self.lora_b.T.to(y.dtype), alpha=self.scale).view(*x.shape[:-1], -1)


class TunedEmbedding(Embedding):
    slots: Tensor

    def __init__(self, frozen: Embedding, ids: Tensor, updates: nn.Parameter) -> None:
        super().__init__(frozen.num_embeddings, frozen.embedding_dim, device="meta")
        self.weight, self.token_updates = frozen.weight, updates  # (K, C)
        slots = torch.full((len(self.weight),), len(ids))  # the last slot is a row of zeros
        slots[ids] = torch.arange(len(ids))
        self.register_buffer("slots", slots, persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        updates = F.pad(self.token_updates, (0, 0, 0, 1))
        return super().forward(ids) + F.embedding(self.slots[ids], updates)


class TunedLogits(Linear):
    token_ids: Tensor

    def __init__(self, frozen: Linear, ids: Tensor, updates: nn.Parameter) -> None:
        super().__init__(frozen.in_features, frozen.out_features, bias=False, device="meta")
        self.weight, self.token_updates = frozen.weight, updates
        self.register_buffer("token_ids", ids, persistent=False)
        declare(self, token_updates="head")

    def forward(self, x: Tensor) -> Tensor:
        logits = super().forward(x)
        shifts = F.linear(x, self.token_updates).to(logits.dtype)  # (..., K)
        return logits.index_add_(-1, self.token_ids, shifts)


def block_matrices(model: GPT) -> dict[str, nn.Linear]:
    """The layers that get an adapter, or are held in 4 bits, by name."""
    layers = model.blocks.named_modules(prefix="blocks")
    return {name: layer for name, layer in layers if hasattr(layer, "in_features")}


def add_adapters(model: GPT, lora: LoRA) -> GPT:
    """In place. It draws random numbers, and leaves the logits as they are."""
    model.requires_grad_(False)
    for name, layer in block_matrices(model).items():
        model.set_submodule(name, LoRALinear(layer, layer.in_features, layer.out_features, lora))
    if lora.token_ids:
        ids = torch.tensor(lora.token_ids)
        updates = nn.Parameter(torch.zeros(len(ids), model.config.n_embd))
        model.embedding = TunedEmbedding(model.embedding, ids, updates)
        if not model.config.tie_head:
            updates = nn.Parameter(torch.zeros_like(updates))
        model.head.logits = TunedLogits(model.head.logits, ids, updates)
    return model


def adapter_weights(model: nn.Module) -> dict[str, Tensor]:
    """Empty for a model that has none."""
    return {n: weight for n, weight in model.named_parameters() if n.endswith(ADAPTER_WEIGHTS)}


@torch.no_grad()
def merge_adapters(weights: dict[str, Tensor], lora: LoRA) -> None:
    """Turn the state dict of a model with adapters into that of a plain one. No tensor changes."""
    for name in list(weights):
        layer, _, kind = name.rpartition(".")
        if kind == "lora_a":
            down, up = weights.pop(name), weights.pop(f"{layer}.lora_b")
            frozen = weights.pop(f"{layer}.frozen.weight")
            weights[f"{layer}.weight"] = torch.addmm(frozen, up, down, alpha=lora.alpha / lora.rank)
            if f"{layer}.frozen.bias" in weights:
                weights[f"{layer}.bias"] = weights.pop(f"{layer}.frozen.bias")
        elif kind == "token_updates":
            updates = weights.pop(name)
            ids = torch.tensor(lora.token_ids, device=updates.device)
            weights[f"{layer}.weight"] = weights[f"{layer}.weight"].index_add(0, ids, updates)


def model_holding(config: GPTConfig, weights: dict[str, Tensor]) -> GPT:
    """A plain model that uses these very tensors, so that none is in memory twice."""
    model = GPT(config)
    model.load_state_dict(weights, assign=True)
    if config.tie_head:
        model.head.logits.weight = model.embedding.weight
    return model.to(model.embedding.weight.device)
