"""Looking inside the model: hidden states and attention weights.

Shapes: L layers, T tokens, C channels, H heads, D channels a head.
"""

import threading
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, cast

import torch
from torch import Tensor, nn

from slmkit.model import GPT
from slmkit.model.attention import Attention


def _inputs_of(
    modules: Iterable[nn.Module], model: GPT, ids: list[int]
) -> tuple[list[tuple[Any, ...]], Tensor]:
    """What each of the `modules` is called with in a real forward pass, and that pass's result."""
    calls, thread = [], threading.get_ident()

    def note(_: nn.Module, arguments: tuple[Any, ...]) -> None:
        if threading.get_ident() == thread:  # another may be using the model too
            calls.append(arguments)

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(note))
        return calls, model.hidden_states(torch.tensor([ids], device=model.embedding.weight.device))


@torch.no_grad()
def hidden_states(model: GPT, ids: list[int]) -> Tensor:
    """(L + 1, T, C): the embeddings, then each block's output."""
    calls, last = _inputs_of(model.blocks, model, ids)
    return torch.cat([*(arguments[0] for arguments in calls), last])


@torch.no_grad()
def attention_weights(model: GPT, ids: list[int]) -> Tensor:
    """(L, H, T, T): how much each token attends to each. Fused kernels never show these."""
    layers = [cast(Attention, block.attention) for block in model.blocks]
    calls, _ = _inputs_of(layers, model, ids)
    device, length = model.embedding.weight.device, len(ids)
    weights = torch.empty(len(layers), model.config.n_head, length, length, device=device)
    future = torch.full((length, length), -torch.inf, device=device).triu(1)
    for layer, (x, rotation, *_), scores in zip(layers, calls, weights, strict=True):
        q, k, _ = (part[0].float() for part in layer.heads(x, rotation))  # (H, T, D)
        k = k.repeat_interleave(len(q) // len(k), dim=0)
        # Written in place, since fresh memory of this size costs more than the arithmetic.
        torch.baddbmm(future, q, k.mT, alpha=q.size(2) ** -0.5, out=scores)
        torch.softmax(scores, dim=2, out=scores)
    return weights
