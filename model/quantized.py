"""QLoRA: a block's frozen matrices in bitsandbytes' 4-bit NormalFloat (NF4)."""

from typing import Any

import torch
from torch import Tensor, nn

from .gpt import GPT
from .kernels import product_dtype
from .lora import block_matrices


class Linear4bit(nn.Module):
    """It stays on the device that it was made for."""

    def __init__(self, layer: nn.Linear, device: torch.device) -> None:
        import bitsandbytes

        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.bias, self.multiply = layer.bias, bitsandbytes.matmul_4bit
        self.state: Any  # a scale for every 64 weights
        self.packed, self.state = bitsandbytes.functional.quantize_4bit(
            layer.weight.detach().to(device), blocksize=64, quant_type="nf4"
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(product_dtype(x))
        bias: Any = None if self.bias is None else self.bias.to(x.dtype)
        return self.multiply(x, self.packed, self.state, bias=bias)


def quantize_blocks(model: GPT, device: torch.device) -> None:
    for name in list(block_matrices(model)):  # one at a time, so that each is freed at once
        layer: Any = model.get_submodule(name)
        model.set_submodule(name, Linear4bit(layer, device))


@torch.no_grad()
def round_to_4_bits(model: GPT) -> None:
    """In place: the float32 values that the 4-bit matrices stand for."""
    from bitsandbytes.functional import dequantize_4bit

    for layer in block_matrices(model).values():
        small = Linear4bit(layer, layer.weight.device)
        layer.weight.copy_(dequantize_4bit(small.packed, small.state))
