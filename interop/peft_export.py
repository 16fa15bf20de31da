"""A LoRA run's adapter, as a folder that PEFT loads on top of the base model.

An export rearranges weights: it stacks GPT-2's three projections, centres what LayerNorm would, and
widens a model that has token tables. None of that raises the rank of an update. So the adapter is
found by exporting the model with and without it, and factoring the difference.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from slmkit.common.errors import UserError
from slmkit.common.messages import say
from slmkit.model import GPT
from slmkit.runs.run import Run

from .architectures import is_transposed, to_stock
from .hf_export import generation_config, write_json, write_tokenizer

TOKEN_MATRICES = ("embed_tokens", "wte", "lm_head")
ROUNDING = 1e-5  # of a weight's largest value: all that float32 may leave unexplained


def _factors(update: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """B (outputs, rank) and A (rank, inputs), whose product is the `update`."""
    probe = torch.randn(update.size(1), rank + 8, generator=torch.Generator().manual_seed(0))
    basis = torch.linalg.qr(update @ probe).Q  # it spans the update's columns
    left, values, right = torch.linalg.svd(basis.T @ update, full_matrices=False)
    roots, spare = values[:rank].sqrt(), max(0, rank - len(values))
    up, down = basis @ left[:, :rank] * roots, roots[:, None] * right[:rank]
    return torch.nn.functional.pad(up, (0, spare)), torch.nn.functional.pad(down, (0, 0, 0, spare))


def _adapter(run: Run, model: GPT) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """PEFT's config and tensors."""
    rank, token_ids = run.settings.lora_rank, run.config["lora_token_ids"]
    alpha = run.settings.lora_alpha or 0
    (stock, tuned), base = to_stock(model), to_stock(run.load_base())[1]
    tensors, targets, token_targets = {}, set(), {}
    for name, weight in tuned.items():
        module = name.rpartition(".")[0]
        kind, rest = module.rpartition(".")[2], weight - base[name]
        if kind in TOKEN_MATRICES and token_ids:
            tensors[f"{module}.token_adapter.trainable_tokens_delta"] = weight[token_ids]
            token_targets[kind], rest[token_ids] = token_ids, 0
        elif weight.dim() == 2 and kind not in (*TOKEN_MATRICES, "wpe"):
            rest = rest.T if is_transposed(name) else rest
            up, down = _factors(rest, 3 * rank if kind == "c_attn" else rank)
            tensors[f"{module}.lora_A.weight"] = down
            tensors[f"{module}.lora_B.weight"] = up * rank / alpha
            targets.add(kind)
            rest = rest - up @ down
        if not rest.abs().max() <= ROUNDING * weight.abs().max():
            raise UserError(
                f"{name} differs from the base by more than an adapter; export it as hf"
            )
    stacked = "c_attn" in targets
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": run.config.get("base"),
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted(targets),
        "rank_pattern": {"c_attn": 3 * rank} if stacked else {},
        "alpha_pattern": {"c_attn": 3 * alpha} if stacked else {},
        "fan_in_fan_out": stock["model_type"] == "gpt2",
        "trainable_token_indices": token_targets or None,
        "inference_mode": True,
    }
    return config, {f"base_model.model.{n}": tensor.contiguous() for n, tensor in tensors.items()}


def export_adapter(run: Run, model: GPT, folder: Path) -> None:
    if not run.settings.lora_rank:
        raise UserError(f"{run.name} has no adapter: it was trained without lora_rank")
    config, tensors = _adapter(run, model)
    folder.mkdir()
    write_tokenizer(run.tokenizer, model.config.block_size, folder)
    write_json(folder / "adapter_config.json", config)
    write_json(folder / "generation_config.json", generation_config(run.tokenizer))
    (folder / "adapter_model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
    in_4_bits = ", loaded in bitsandbytes' 4-bit nf4" if run.settings.qlora else ""
    say(f"this adapter goes on top of {config['base_model_name_or_path']}{in_4_bits}")
