"""What a run takes from the one that it starts from."""

import math
from dataclasses import replace
from typing import Any

from slmkit.common.errors import UserError
from slmkit.interop.lookup import find_or_import
from slmkit.model import GPTConfig
from slmkit.model.growing import places_of_blocks
from slmkit.preparation.stages import Prepared
from slmkit.runs.run import Run
from slmkit.settings.request import SHAPE, Settings

INHERITED_CONTEXT = 1024  # at most, unless more is asked for: long rows are slow


def find_base(asked: Settings) -> Run | None:
    if not asked.init_from:
        return None
    tuned = asked.records != "chats"  # preferences and rewards follow fine-tuning
    base = find_or_import(asked.init_from, asked.cache, tuned if asked.chat else None)
    kind = base.tokenizer.kind
    if asked.tokenizer != kind and _is_given(asked, "tokenizer"):
        raise UserError(f"tokenizer cannot be set with init_from: {base.name} brings its own")
    return Run(base.folder.absolute(), asked.init_step)


def _is_given(asked: Settings, name: str) -> bool:
    return name in asked.given or getattr(asked, name) != getattr(Settings, name)


def _growable(shape: GPTConfig) -> list[str]:
    """A model's first token table would change its norms."""
    return ["n_layer", "value_tables", "mlp_tables"] if shape.tables else ["n_layer"]


def _deepened(asked: Settings, shape: GPTConfig) -> GPTConfig:
    larger: dict[str, Any] = {
        name: max(getattr(asked, name) or 0, getattr(shape, name)) for name in _growable(shape)
    }
    places_of_blocks(shape, deeper := replace(shape, **larger))  # which may refuse
    return deeper


def inherit_model(asked: Settings, base: Run) -> GPTConfig:
    """The base's shape, with the length of a training row as its `block_size`."""
    shape = base.model_config.resolved()
    row_length = asked.block_size or min(shape.block_size, INHERITED_CONTEXT)
    if shape.positions != "learned" or row_length < shape.block_size:
        shape = replace(shape, block_size=row_length)
    deeper = _deepened(asked, shape)
    if deeper != shape and asked.keeps_base:
        raise UserError("a model cannot grow in a run with lora_rank, preferences or group_size")
    shape = deeper
    if asked.mlp_ratio and math.ceil(asked.mlp_ratio * shape.n_embd) != shape.hidden_size:
        ratio = shape.hidden_size / shape.n_embd
        raise UserError(f"mlp_ratio must stay {ratio:g}, as in {base.name}, with init_from")
    for name in SHAPE:
        value = getattr(shape, name)
        if _is_given(asked, name) and getattr(asked, name) not in (None, value):
            rule = f"be at least {value}" if name in _growable(shape) else f"stay {value}"
            raise UserError(f"{name} must {rule}, as in {base.name}, with init_from")
    return replace(shape, dropout=asked.dropout)


def tokens_to_tune(asked: Settings, base: Run, prepared: Prepared) -> list[int]:
    """Those whose rows LoRA trains: the new ones, and markers that the base may not know.

    A pretrained model's counts are all zero, so that is every marker of its chat template.
    """
    old, new = base.tokenizer.tokens, prepared.tokenizer.tokens
    ids = {n for n, token in enumerate(new) if n >= len(old) or old[n] != token}
    if asked.chat and asked.records == "chats":
        before, now = base.token_counts(), prepared.shards.token_counts()
        ids |= {n for n in prepared.tokenizer.special_ids - ids if now[n] and not before[n]}
    return sorted(ids)
