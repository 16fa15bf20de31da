"""torch's layers, left empty: `GPT.initialize` or a checkpoint fills them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import kernels
from .config import GPTConfig


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        pass

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self.weight, self.bias)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        pass


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))  # float32, under mixed precision too


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))


def make_norm(config: GPTConfig) -> nn.Module:
    if config.norm == "rmsnorm":
        return RMSNorm(config.n_embd, config.residual_eps)
    return LayerNorm(config.n_embd, config.residual_eps, bias=config.bias)


def project(x: Tensor, *layers: Linear) -> Sequence[Tensor]:
    """Return each layer's output for `x`.

    On a CPU, one wide matmul is faster than several. On a GPU, concatenating the outputs'
    gradients for it costs more memory traffic than it saves.
    """
    plain = all(type(layer) is Linear and type(layer.weight) is nn.Parameter for layer in layers)
    worth_fusing = kernels.in_compiled_step() and not kernels.on_a_gpu(x)
    if not (plain and worth_fusing):  # a sharded or wrapped layer must be called
        return [layer(x) for layer in layers]
    weight = torch.cat([layer.weight for layer in layers])
    biased = layers[0].bias is not None
    bias = torch.cat([layer.bias for layer in layers]) if biased else None
    return F.linear(x, weight, bias).split([layer.out_features for layer in layers], dim=-1)
