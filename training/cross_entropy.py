"""From hidden states to the summed cross-entropy, in whichever way is cheapest.

Shapes: B rows, T tokens, N tokens in all, C channels, V vocabulary, K tokens that LoRA tunes.
"""

from dataclasses import fields, replace
from functools import cache
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from slmkit.common.chance import generator_put_back
from slmkit.common.errors import UserError
from slmkit.data import IGNORE_INDEX
from slmkit.model import GPT, GPTConfig
from slmkit.model.gpt import Head
from slmkit.model.kernels import product_dtype
from slmkit.model.lora import TunedLogits

from .curriculum.sampled_softmax import SampledVocab

LOGITS_AT_ONCE = 2**27  # 268 MB in bfloat16: still a product large enough to fill a GPU
LOGITS_ON_A_CPU = 2**25  # smaller chunks were slower
CONFIG_FIELDS = tuple(field.name for field in fields(GPTConfig))


def has_plain_head(model: GPT) -> bool:
    # Dynamo in torch 2.11 passes only Python constants to a function with a constant result.
    return _is_plain_for_fields(tuple(getattr(model.config, name) for name in CONFIG_FIELDS))


@torch.compiler.assume_constant_result
def _is_plain_for_fields(values: tuple[Any, ...]) -> bool:
    return _probe_head(GPTConfig(**dict(zip(CONFIG_FIELDS, values, strict=True))))


@cache
def _probe_head(config: GPTConfig) -> bool:
    """The shortcuts here take the head for a norm and a matrix, which an edit to it can change."""
    with generator_put_back(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        head = Head(replace(config, vocab_size=64))
        for parameter in head.parameters():
            parameter.normal_(std=3)
        hidden = torch.randn(1, 4, config.n_embd)
        return torch.equal(head(hidden), F.linear(head.norm(hidden), head.logits.weight))


class HeadInputs(NamedTuple):
    """The logits are `x @ weight.T + offsets`, with `shifts` added to the given `columns`."""

    x: Tensor  # (N, C)
    weight: Tensor  # (V, C)
    offsets: Tensor | None  # (V,)
    shifts: Tensor | None  # (N, K), from the few rows that LoRA tunes
    columns: Tensor | None  # (K,)


def _head_inputs(model: GPT, hidden: Tensor, sampled: SampledVocab | None) -> HeadInputs:
    layer, offsets = model.head.logits, None
    x, weight = model.head.norm(hidden[None]).squeeze(0), cast(Tensor, layer.weight)
    if sampled is not None:
        weight, offsets = weight.index_select(0, sampled.ids), sampled.log_weights
    elif len(weight) > model.config.vocab_size:
        is_padding = torch.arange(len(weight), device=weight.device) >= model.config.vocab_size
        offsets = torch.where(is_padding, -torch.inf, 0)
    if isinstance(layer, TunedLogits):
        return HeadInputs(x, weight, offsets, F.linear(x, layer.token_updates), layer.token_ids)
    return HeadInputs(x, weight, offsets, None, None)


def _plain_losses(model: GPT, hidden: Tensor, targets: Tensor, reduction: str) -> Tensor:
    logits = model.logits(hidden[None])[0]
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits, targets, ignore_index=IGNORE_INDEX, reduction=reduction)


def cross_entropy(
    model: GPT, hidden: Tensor, targets: Tensor, sampled: SampledVocab | None = None
) -> Tensor:
    """Of `model.logits(hidden)`, summed over the `targets` (B, T) that are scored."""
    hidden, targets, weight = hidden.flatten(0, 1), targets.flatten(), model.head.logits.weight
    worth_it = hidden.is_cpu or sampled or len(targets) * len(weight) > LOGITS_AT_ONCE
    if not (worth_it and has_plain_head(model)):
        return _plain_losses(model, hidden, targets, "sum")
    if sampled is not None:
        targets = sampled.renumber(targets)
    scored = targets != IGNORE_INDEX
    if hidden.is_cpu and not is_compiling() and not scored.all():
        hidden, targets = hidden[scored], targets[scored]  # a GPU would have to wait for the count
    return ChunkedCrossEntropy.apply(*_head_inputs(model, hidden, sampled), targets)


def token_losses(model: GPT, hidden: Tensor, targets: Tensor) -> Tensor:
    """(N,), from `hidden` (N, C), for a loss that weighs each token in its own way."""
    if not (hidden.is_cpu and has_plain_head(model)):
        return _plain_losses(model, hidden, targets, "none")
    return TokenLosses.apply(*_head_inputs(model, hidden, None), targets)


def _logits(
    x: Tensor, matrix: Tensor, offsets: Tensor | None, shifts: Tensor | None, columns: Any
) -> Tensor:
    logits = x @ matrix.T
    if offsets is not None:
        logits = logits.add_(offsets.to(logits.dtype))
    if shifts is not None:
        logits = logits.index_add_(1, columns, shifts.to(logits.dtype))
    return logits


def _losses_and_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss (N,), and its gradient (N, V): the probabilities, less 1 at the target."""
    if is_compiling():  # this form is fused into one kernel
        log_probs = logits.float().log_softmax(dim=1)
        is_target = torch.arange(logits.size(1), device=logits.device) == targets[:, None]
        losses = -torch.where(is_target, log_probs, 0).sum(dim=1)
        return losses, (log_probs.exp() - is_target.float()).to(logits.dtype)
    # This one stays in the logits' memory. A target's own probability may round to 0, so its loss
    # is taken from how far it lies under the likeliest token.
    exact, column = torch.promote_types(logits.dtype, torch.float32), targets[:, None]
    gaps = logits.amax(dim=1).to(exact) - logits.gather(1, column)[:, 0]
    probabilities = torch.softmax(logits, 1, out=logits)
    losses = gaps - probabilities.amax(dim=1).to(exact).log()
    return losses, probabilities.scatter_add_(1, column, logits.new_full(column.shape, -1))


class ChunkedCrossEntropy(torch.autograd.Function):
    """The summed loss of the logits of `HeadInputs`, which never exist all at once.

    Each chunk's gradient is worked out while its logits are at hand, so none is computed twice.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        offsets: Tensor | None,
        shifts: Tensor | None,
        columns: Tensor | None,
        targets: Tensor,
    ) -> Tensor:
        dtype, exact = product_dtype(x), torch.promote_types(x.dtype, torch.float32)
        matrix = weight.to(dtype)  # (V, C)
        at_once = min(LOGITS_AT_ONCE, LOGITS_ON_A_CPU) if x.is_cpu else LOGITS_AT_ONCE
        chunk = max(1, at_once // len(weight))
        # A sum over the chunk could overflow float16, and the loss scale has no say in here.
        headroom = 64 if dtype == torch.float16 else 1
        loss = x.new_zeros((), dtype=exact)
        x_grads, shift_grads, weight_grad = [], [], None
        chunks = zip(x.to(dtype).split(chunk), targets.split(chunk), strict=True)
        for number, (rows, wanted) in enumerate(chunks):
            own_shifts = None if shifts is None else shifts[number * chunk :][:chunk]
            logits = _logits(rows, matrix, offsets, own_shifts, columns)  # (chunk, V)
            losses, logits_grad = _losses_and_gradient(logits, wanted.clamp(min=0))
            scored = wanted != IGNORE_INDEX
            loss = loss + torch.where(scored, losses, 0).sum()
            x_grads.append(logits_grad @ matrix * scored[:, None])
            if columns is not None:
                shift_grads.append(logits_grad[:, columns] * scored[:, None])
            if ctx.needs_input_grad[1]:
                part = (logits_grad.T @ (rows * scored[:, None] / headroom)).to(exact)
                weight_grad = part if weight_grad is None else weight_grad.add_(part)
        shifts_grad = torch.cat(shift_grads).to(exact) if shift_grads else None
        ctx.save_for_backward(torch.cat(x_grads), weight_grad, shifts_grad)
        ctx.headroom = headroom
        return loss

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        x_grad, weight_grad, shifts_grad = ctx.saved_tensors
        if weight_grad is not None:
            weight_grad = weight_grad * (loss_grad * ctx.headroom)
        if shifts_grad is not None:
            shifts_grad = shifts_grad * loss_grad
        return x_grad.to(loss_grad.dtype) * loss_grad, weight_grad, None, shifts_grad, None, None


class TokenLosses(torch.autograd.Function):
    """Each token's loss. It fills one matrix of logits, where torch's own would fill four."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        offsets: Tensor | None,
        shifts: Tensor | None,
        columns: Tensor | None,
        targets: Tensor,
    ) -> Tensor:
        dtype = product_dtype(x)
        rows, matrix = x.to(dtype), weight.to(dtype)
        logits = _logits(rows, matrix, offsets, shifts, columns)
        losses, logits_grad = _losses_and_gradient(logits, targets)
        ctx.save_for_backward(rows, matrix, logits_grad, columns)
        return losses

    @staticmethod
    def backward(ctx: Any, losses_grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        rows, matrix, logits_grad, columns = ctx.saved_tensors
        scales = losses_grad[:, None]  # (N, 1)
        weight_grad = shifts_grad = None
        if ctx.needs_input_grad[1]:
            weight_grad = logits_grad.T @ (rows * scales).to(rows.dtype)
        if columns is not None:
            shifts_grad = logits_grad[:, columns] * scales
        return logits_grad @ matrix * scales, weight_grad, None, shifts_grad, None, None


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise UserError("cross_entropy has no second derivative; use torch's on model.logits")
