"""nanoGPT's and nanochat's own models, optimizers and schedules, from the user's checkouts."""

import importlib.util
import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Recipe:
    n_layer: int
    n_embd: int
    block_size: int
    batch_size: int
    vocab_size: int
    rate: float = 1.0  # times the peer's own default rates
    dtype: str = "float32"
    compile: bool = True
    device: str = "cpu"
    head_size: int = 64

    @property
    def n_head(self) -> int:
        return max(1, round(self.n_embd / self.head_size))


class NanoGPT:
    def __init__(self, checkout: str, recipe: Recipe) -> None:
        # Its file is called model.py, which is the name of our package.
        spec = importlib.util.spec_from_file_location("nanogpt", Path(checkout, "model.py"))
        assert spec and spec.loader
        module = sys.modules["nanogpt"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        r = self.recipe = recipe
        config = module.GPTConfig(
            r.block_size, r.vocab_size, r.n_layer, r.n_head, r.n_embd, bias=False
        )
        self.model = module.GPT(config).to(r.device)
        self.optimizer = self.model.configure_optimizers(0.1, 6e-4, (0.9, 0.95), r.device)
        self.forward = torch.compile(self.model) if r.compile else self.model

    def _autocast(self) -> torch.autocast:
        half = self.recipe.dtype != "float32"
        return torch.autocast(self.recipe.device, torch.bfloat16, enabled=half)

    def step(self, ids: Tensor, targets: Tensor, step: int, progress: float) -> None:
        decay = 0.1 + 0.45 * (1 + math.cos(math.pi * progress))
        for group in self.optimizer.param_groups:
            group["lr"] = 6e-4 * self.recipe.rate * min((step + 1) / 100, decay)
        with self._autocast():
            loss = self.forward(ids, targets)[1]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def logits(self, ids: Tensor) -> Tensor:
        with self._autocast():
            return self.model(ids, ids)[0]  # without targets it gives only the last position's

    def get_flops_per_token(self) -> int:
        r = self.recipe
        return 6 * self.model.get_num_params() + 12 * r.n_layer * r.n_embd * r.block_size


class NanoChat:
    weight_decay = 0.28  # its default, before its training script scales it to the run

    def __init__(self, checkout: str, recipe: Recipe) -> None:
        os.environ["NANOCHAT_DTYPE"] = recipe.dtype
        sys.path.append(checkout)
        from nanochat.gpt import GPT, GPTConfig

        r, heads = recipe, recipe.n_head
        config = GPTConfig(r.block_size, r.vocab_size, r.n_layer, heads, heads, r.n_embd, "L")
        self.model = GPT(config).to(r.device)
        self.model.init_weights()
        self.optimizer = self.model.setup_optimizer(
            0.008 * r.rate, 0.3 * r.rate, 0.02 * r.rate, scalar_lr=0.5 * r.rate
        )
        self.forward = torch.compile(self.model, dynamic=False) if r.compile else self.model

    def step(self, ids: Tensor, targets: Tensor, step: int, progress: float) -> None:
        cooled = max(0.0, progress - 0.35) / 0.65
        for group in self.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * min((step + 1) / 40, 1 - 0.95 * cooled)
            if group["kind"] == "muon":
                group["momentum"] = min(0.85 + 0.12 * step / 400, 0.97 - 0.07 * cooled)
                group["weight_decay"] = self.weight_decay * (1 + math.cos(math.pi * progress)) / 2
        self.forward(ids, targets).backward()
        self.optimizer.step()
        self.model.zero_grad()

    def logits(self, ids: Tensor) -> Tensor:
        return self.model(ids)

    def get_flops_per_token(self) -> int:
        return self.model.estimate_flops()


PEERS: dict[str, Any] = {"nanogpt": NanoGPT, "nanochat": NanoChat}
