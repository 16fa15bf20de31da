"""A run's stored weights as a model."""

from pathlib import Path

from slmkit.common.chance import generator_put_back
from slmkit.common.errors import UserError
from slmkit.common.messages import say
from slmkit.model import GPT, GPTConfig
from slmkit.model.config import LoRA
from slmkit.model.lora import add_adapters, merge_adapters, model_holding

from .weights import REFERENCE_LOGITS, check_reference_logits, load_weights, stored_tensors


def _fill(model: GPT, path: Path, quiet: bool) -> GPT:
    if not path.is_dir():
        load_weights(path, model)
        return model.eval()
    from .checkpoint import load_checkpoint

    state = load_checkpoint(path, stored_tensors(model))
    check_reference_logits(path, model, state.get(REFERENCE_LOGITS))
    if not quiet:
        say(f"{path.parents[1]} is unfinished; using its checkpoint of step {state['step']}")
    return model.eval()


def load_plain(config: GPTConfig, path: Path, quiet: bool = False) -> GPT:
    """`path` is a file of weights, or a checkpoint's folder."""
    if not path.exists():
        raise UserError(f"{path} is missing, and the run cannot be used without it")
    if config.parameters > sum(file.stat().st_size for file in [path, *path.glob("*")]):
        raise UserError(f"{path} is damaged: it is too small for the model in config.json")
    return _fill(GPT(config), path, quiet)


def load_merged(config: GPTConfig, base: Path, lora: LoRA, adapters: Path, quiet: bool) -> GPT:
    size = sum(file.stat().st_size for file in [adapters, *adapters.glob("*")])
    known_ids = all(type(n) is int and 0 <= n < config.vocab_size for n in lora.token_ids)
    if lora.rank * config.n_embd * config.n_layer > size or not known_ids:
        raise UserError(f"{adapters} is damaged: it does not fit the adapters in config.json")
    with generator_put_back():
        weights = _fill(add_adapters(load_plain(config, base), lora), adapters, quiet).state_dict()
    merge_adapters(weights, lora)
    return model_holding(config, weights).eval()
