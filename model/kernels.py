"""Attention and matrix products, each worked out in the way that suits the device.

Shapes: B rows, T tokens, C channels, H heads, D channels a head.
"""

from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

QUERY_BAND = 128
WORTH_SHARING = 100_000  # weights in a matrix, among threads
FEW_ROWS = 32
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Sequences(NamedTuple):
    """In place of a mask: the S sequences that one long row of N tokens stands for.

    They may share tokens. Only attention then works on them one by one, with their padding.
    """

    tokens: Tensor  # (S, T): where each sequence's tokens are in the row
    places: Tensor  # (N,): where each of the row's tokens is among the S * T


def _attend_in_sequences(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences) -> Tensor:
    def spread(x: Tensor) -> Tensor:  # from (1, H, N, D) to (S, H, T, D)
        taken = x.transpose(1, 2).squeeze(0).index_select(0, sequences.tokens.flatten())
        return taken.unflatten(0, sequences.tokens.shape).transpose(1, 2)

    y = _attend_fused(spread(q), spread(k), spread(v), None, 0.0)
    return y.transpose(1, 2).flatten(0, 1).index_select(0, sequences.places)[None].transpose(1, 2)


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | Sequences | None, dropout: float
) -> Tensor:
    """(B, H, T, D). `mask` (B, 1, T, keys) says what each query sees; None means its past."""
    if isinstance(mask, Sequences):
        return _attend_in_sequences(q, k, v, mask)
    if q.is_cpu and torch.compiler.is_compiling() and q.size(2) == k.size(2) <= 512:
        return _attend_in_bands(q, *_for_each_head(q, k, v), mask, dropout)
    return _attend_fused(q, k, v, mask, dropout)


def _for_each_head(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    if (group := q.size(1) // k.size(1)) == 1:
        return k, v
    return k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)


def _attend_fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    compiled = torch.compiler.is_compiling()
    if not q.is_cpu:
        # On most GPUs, shared keys would send this to the math kernel, which keeps every score.
        k, v = _for_each_head(q, k, v)
    causal = mask is None
    if q.size(2) == 1:  # a branch, since torch 2.11 compiles even bool(...) to a symbolic value
        causal = False
    # cuDNN plans for 55 ms or more at each new shape, and only compiled steps keep to one shape.
    with sdpa_kernel(WITHOUT_CUDNN) if not (q.is_cpu or compiled) else nullcontext():
        return F.scaled_dot_product_attention(
            q, k, v, mask, dropout, causal, enable_gqa=q.size(1) != k.size(1)
        )


def _attend_in_bands(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float
) -> Tensor:
    """On a CPU, compiled plain products beat the fused kernel on short rows, above all backward.

    Taking the queries in bands skips most of the keys that lie in their future.
    """
    bands = []
    for start in range(0, q.size(2), QUERY_BAND):
        end = min(start + QUERY_BAND, q.size(2))
        past = torch.arange(start, end)[:, None] >= torch.arange(end)
        seen = past if mask is None else mask[:, :, start:end, :end]
        scores = (q[:, :, start:end] @ k[:, :, :end].mT).float() * q.size(3) ** -0.5
        weights = F.dropout(scores.masked_fill(~seen, -torch.inf).softmax(dim=-1), dropout)
        bands.append(weights.to(v.dtype) @ v[:, :, :end])
    return torch.cat(bands, dim=2)


def product_dtype(x: Tensor) -> torch.dtype:
    """The precision in which `x` would be multiplied by a matrix."""
    if torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def in_compiled_step() -> bool:
    """There, the compiler fuses away extra copies."""
    return torch.compiler.is_compiling() and torch.is_grad_enabled()


def on_a_gpu(x: Tensor) -> bool:
    return not x.is_cpu


def as_residual(x: Tensor) -> Tensor:
    """Every layer reads and writes the residual stream, so bfloat16 halves much of the traffic.

    float16 has too little range for it.
    """
    halved = in_compiled_step() and on_a_gpu(x) and product_dtype(x) == torch.bfloat16
    return x.bfloat16() if halved else x


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Sampling one token on a CPU takes as long as reading the weights, if it is done well."""
    if x.shape[1:-1] != (1,) or bias is not None or not x.is_cpu:
        return F.linear(x, weight, bias)
    if len(x) > 1:
        if len(x) <= FEW_ROWS and weight.numel() > WORTH_SHARING and x.dtype == torch.float32:
            return (weight @ x[:, 0].T).T.contiguous()[
                :, None
            ]  # this way round, up to twice as fast
        return F.linear(x, weight)
    if x.dtype == weight.dtype == torch.bfloat16:  # the matrix-vector kernel is much the faster
        return torch.mv(weight, x.view(-1)).view(1, 1, -1)
    threads = torch.get_num_threads()
    if weight.numel() > WORTH_SHARING and len(weight) % threads == 0 and weight.is_contiguous():
        # On AMD's CPUs, one thread would read it all. Each now gets its own rows.
        shares = weight.view(threads, -1, weight.size(1))
        return torch.bmm(x.expand(threads, 1, -1), shares.mT).view(1, 1, -1)
    return F.linear(x, weight)
