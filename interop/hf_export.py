"""A run as a folder that stock transformers loads."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save

from slmkit.inference.completion import banned_ids, end_ids
from slmkit.model import GPT, Sampling
from slmkit.runs.run import Run
from slmkit.tokenizer import Tokenizer

from .architectures import to_stock
from .check import check_export
from .vocabulary import to_library


def write_tokenizer(tokenizer: Tokenizer, context: int, folder: Path) -> None:
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": token for role, token in tokenizer.roles.items()},
    }
    write_json(folder / "tokenizer_config.json", config)
    (folder / "tokenizer.json").write_bytes(to_library(tokenizer).to_str().encode())
    if tokenizer.chat_template:
        (folder / "chat_template.jinja").write_bytes(tokenizer.chat_template.encode())


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_bytes(json.dumps(content, indent=1).encode())


def generation_config(tokenizer: Tokenizer) -> dict[str, Any]:
    return {
        "do_sample": True,
        "temperature": Sampling.temperature,
        "top_k": Sampling.top_k,
        "bos_token_id": tokenizer.bos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        "eos_token_id": end_ids(tokenizer),
        "suppress_tokens": sorted(banned_ids(tokenizer)),
    }


def export_hf(run: Run, model: GPT, folder: Path) -> None:
    tokenizer, (config, tensors) = run.tokenizer, to_stock(model)
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "pad")}
    folder.mkdir()
    write_tokenizer(tokenizer, model.config.block_size, folder)
    write_json(folder / "config.json", config | ids | {"eos_token_id": end_ids(tokenizer)[0]})
    write_json(folder / "generation_config.json", generation_config(tokenizer))
    (folder / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
    check_export(model, tokenizer, folder)
