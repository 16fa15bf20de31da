"""A pretrained GPT-2, Llama or Qwen model as a run in the cache. None of its code is run."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file

from slmkit import tokenizer as tokenizers
from slmkit.common.errors import UserError
from slmkit.common.messages import say
from slmkit.data.hub import login_advice
from slmkit.data.storage import building, code_fingerprint, fingerprint
from slmkit.runs.run import Run
from slmkit.runs.weights import save_weights
from slmkit.settings.request import Settings
from slmkit.tokenizer.reserved import check_size

from .architectures import design_of, from_stock

ALIASES = {"distilgpt2": "distilbert/distilgpt2"}
ALIASES |= {
    f"gpt2{size}": f"openai-community/gpt2{size}" for size in ("", "-medium", "-large", "-xl")
}
TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


def _download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    def optional(name: str) -> str | None:
        try:
            return hf_hub_download(repository, name)
        except EntryNotFoundError:
            return None

    try:
        config = Path(hf_hub_download(repository, "config.json"))
        _settings(config.parent)  # refuse what cannot be loaded before fetching its weights
        for name in ("tokenizer.json", *TOKENIZER_FILES):
            optional(name)
        if not optional("model.safetensors") and (
            index := optional("model.safetensors.index.json")
        ):
            for name in set(json.loads(Path(index).read_bytes())["weight_map"].values()):
                hf_hub_download(repository, name)
    except (UserError, tokenizers.TokenizerError):
        raise
    except Exception as error:  # which errors its HTTP client raises varies by version
        problem = f"it is no folder here, and the hub did not serve it ({type(error).__name__})"
        advice = login_advice(error, repository)
        raise UserError(f"{problem}. {advice}" if advice else problem) from None
    return config.parent


def _settings(folder: Path) -> Settings:
    config = json.loads((folder / "config.json").read_bytes())
    check_size(config["vocab_size"])
    # Rates for going on with it: those for training from scratch would wipe out what it knows.
    return Settings(
        **design_of(config), vocab_size=config["vocab_size"], optimizer="adamw", learning_rate=3e-4
    )


def _convert(source: Path, name: str, run: Run) -> None:
    if not (files := sorted(source.glob("model*.safetensors"))):
        raise UserError("it has no safetensors weights; other formats can run code when loaded")
    tokenizer = tokenizers.load(source)
    settings = replace(_settings(source), vocab_size=len(tokenizer))
    tensors = {key: tensor for file in files for key, tensor in load_file(file).items()}
    model = from_stock(settings.model_config(), tensors)
    tensors.clear()
    save_weights(run.final, model, {}, compact=True)
    facts = {"imported_from": name, "shards_digest": None, "prepared": None}
    run.describe(settings, tokenizer, np.zeros(len(tokenizer), np.int64), facts)


def import_model(name: str, cache: Path) -> Run:
    """`name` is a folder, or a model on the hub."""
    try:
        local = Path(name).expanduser()
        source = local if local.is_dir() else _download(ALIASES.get(name, name))
        files = [
            (str(p.absolute()), p.stat().st_size, p.stat().st_mtime_ns)
            for p in sorted(source.iterdir())
        ]
        code = [code_fingerprint(Path(file).parent) for file in (__file__, tokenizers.__file__)]
        folder = cache / "imported" / fingerprint(files, code)
        with building(folder) as work:
            if work is not None:
                say(f"converting {name}")
                _convert(source, local.absolute().name if local.is_dir() else name, Run(work))
    except (ValueError, KeyError, SafetensorError) as error:
        raise UserError(f"{name} cannot be loaded: {error}") from None
    return Run(folder)
