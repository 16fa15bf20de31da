"""Fitting a run's weights to a changed vocabulary."""

import uuid
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from slmkit.model import GPT
from slmkit.settings.request import PostTraining, cache_folder
from slmkit.tokenizer import Tokenizer

from .lineage import lineage_of
from .lookup import ROOT, new_run
from .run import Run
from .stages import stages_of
from .weights import save_weights

TOKEN_ROWS = ("embedding.weight", "head.logits.weight")


def _old_pieces(old: Tokenizer, new: Tokenizer, index: int) -> list[int]:
    """The ids with which `old` spells the token that `new` has at `index`."""
    text = new.decode([index])
    if "\ufffd" in text and old.kind == "bpe":  # part of a character: its name spells its bytes
        return old.convert_tokens_to_ids(list(new.tokens[index]))
    return old.encode(text) or [old.eos_token_id]


def _unchanged(old: Tokenizer, new: Tokenizer, former_ids: list[int] | None) -> dict[int, int]:
    """The id now and the id then of each token that both have."""
    pairs = enumerate(former_ids or range(min(len(new), len(old))))
    return {now: then for now, then in pairs if new.tokens[now] == old.tokens[then]}


def weights_for(
    run: Run, tokenizer: Tokenizer, former_ids: list[int] | None = None
) -> dict[str, Tensor]:
    """The run's weights: tokens keep their rows, and a new one's are the mean of its old pieces'.

    `former_ids` says where each token stood, if any has moved.
    """
    old, size, weights = run.tokenizer, len(tokenizer), run.load_model().state_dict()
    if old.tokens == tokenizer.tokens:
        return weights
    kept = _unchanged(old, tokenizer, former_ids)
    added = {now: _old_pieces(old, tokenizer, now) for now in range(size) if now not in kept}
    config = replace(run.model_config, vocab_size=size)
    for key in (*TOKEN_ROWS, *(f"tables.{name}.weight" for name in config.tables)):
        if key == "head.logits.weight" and config.tie_head:
            weights[key] = weights["embedding.weight"]
            continue
        rows = torch.zeros(config.padded_vocab_size, weights[key].size(1))
        rows[list(kept)] = weights[key][list(kept.values())]
        for index, pieces in added.items():
            rows[index] = weights[key][pieces].mean(dim=0)
        weights[key] = rows
    return weights


def copy_with_tokenizer(
    run: Run, tokenizer: Tokenizer, former_ids: list[int] | None, name: str, to: str | None
) -> Run:
    plain = vars(PostTraining())  # the copy has its adapters merged, and keeps no base
    settings = replace(run.settings, vocab_size=len(tokenizer), **plain)
    model = GPT(replace(run.model_config, vocab_size=len(tokenizer)))
    kept = _unchanged(run.tokenizer, tokenizer, former_ids)
    model.load_state_dict(weights_for(run, tokenizer, former_ids))
    counts = np.zeros(len(tokenizer), np.int64)
    counts[list(kept)] = run.token_counts()[list(kept.values())]

    copy = new_run(ROOT / name, to)
    facts = {
        key: run.config.get(key) for key in ("threads", "corpus_digest", "prepared", "context_size")
    }
    facts |= {"id": uuid.uuid4().hex[:12], "shards_digest": None, "base": run.name}
    facts["stages"] = stages_of(run)
    if known := lineage_of(run, cache_folder()):
        known.save(copy.fingerprints)
    # The weights come first: a described run without them would be taken for one to resume.
    save_weights(copy.final, model, {})
    copy.describe(settings, tokenizer, counts, facts)
    copy.close()
    return copy
