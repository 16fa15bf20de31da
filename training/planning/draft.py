"""The first half of planning: the model's size and its data, each of which needs the other."""

import math
import operator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

from slmkit import data
from slmkit.common.errors import UserError
from slmkit.data.splitting.lineage import FILE_NAME as FINGERPRINTS
from slmkit.model import GPTConfig
from slmkit.preparation.recorded import recorded_data, shards_of
from slmkit.preparation.sources import inputs_of
from slmkit.preparation.stages import (
    Prepared,
    count_wide_characters,
    make_corpus,
    make_shards,
    make_tokenizer,
    rows_of,
)
from slmkit.preparation.unseen import seen_by
from slmkit.runs.lineage import lineage_of
from slmkit.runs.run import Progress, Run
from slmkit.settings.post_training import reply_length
from slmkit.settings.request import Settings
from slmkit.tokenizer import Tokenizer, set_chat_template
from slmkit.tokenizer.reserved import FIM_TOKENS

from . import sizing
from .base_model import find_base, inherit_model, tokens_to_tune
from .plan import Sizes
from .teacher import as_student, check_same_markers, find_teacher

# The facts that one stage of a run hands on to the next.
CARRIED = "tokenizer download_mb inputs_digest teacher longest_example lora_token_ids".split()


@dataclass(frozen=True)
class Draft:
    sizes: Sizes
    prepared: Prepared
    base: Run | None  # whose weights to start from
    facts: dict[str, Any]  # for config.json: how the data was prepared, and the steps timed
    same_data: bool = False  # most of what the base trained on is trained on again
    start: Progress = Progress()  # which is the base's end, if this is its next stage

    @property
    def tokens_per_step(self) -> int:
        loader = self.prepared.loader(self.sizes.rows)
        return round(self.sizes.rows_per_step * loader.tokens_per_row)


def _flop_budget(asked: Settings) -> float:
    if asked.max_flops:
        return asked.max_flops
    if not (sizing.shape_is_open(asked) or asked.max_minutes):
        return 0.0
    from .machine import training_flops_per_second  # which imports torch

    return training_flops_per_second(asked) * 60 * (asked.max_minutes or sizing.DEFAULT_MINUTES)


def _lineage(asked: Settings, base: Run) -> data.Fingerprints | None:
    return lineage_of(base, asked.cache, partial(shards_of, cache_dir=asked.cache_dir))


def _download_mb(asked: Settings, model: GPTConfig, flops: float) -> float | None:
    """What the model could use if there were no end of text."""
    if asked.download_mb or not inputs_of(asked).on_hub:
        return asked.download_mb
    return sizing.choose_download_mb(sizing.planned_tokens(asked, model, flops))


def _sizes(asked: Settings, model: GPTConfig, prepared: Prepared, flops: float) -> Sizes:
    tokens_in_data = math.inf if asked.max_flops else asked.max_passes / prepared.mean_epochs(1)
    tokens = min(sizing.planned_tokens(asked, model, flops), tokens_in_data)
    return Sizes(
        model=model,
        rows=rows_of(asked, model.block_size),
        batch_size=sizing.choose_batch_size(asked, model.block_size, tokens),
        gradient_accumulation_steps=asked.gradient_accumulation_steps,
    )


def _after(base: Run, draft: Draft, asked: Settings, shares_data: bool) -> Draft:
    """With the base's context; and with the rows that it has not seen first, then new ones."""
    sizes, prepared = draft.sizes, draft.prepared
    context = max(sizes.model.block_size, base.model_config.block_size)
    sizes = replace(sizes, model=replace(sizes.model, block_size=context))
    if shares_data:
        seed = hash((asked.seed, base.config.get("data_seed", 0), base.step)) % 2**32
        sizes = replace(sizes, rows=replace(sizes.rows, seed=seed))
        prepared = replace(prepared, seen=seen_by(base, prepared, asked.cache_dir))
    return replace(draft, sizes=sizes, prepared=prepared)


def _add_markers(asked: Settings, tokenizer: Tokenizer, base: Run | None) -> None:
    if asked.chat:
        set_chat_template(tokenizer, asked.chat_template, asked.response_marker)
    elif asked.teacher and not (base and base.tokenizer.chat_template):
        tokenizer.chat_template = None  # the student learns no conversations
    if inputs_of(asked).fim_rates:
        tokenizer.add_special([token for token in FIM_TOKENS if token not in tokenizer.ids])


def draft_run(asked: Settings) -> Draft:
    base = find_base(asked)
    if teacher := find_teacher(asked, base):
        asked = replace(asked, vocab_size=None if base else len(teacher.tokenizer))
    flops = _flop_budget(asked)

    def model_for(text: sizing.Text) -> GPTConfig:
        model = inherit_model(asked, base) if base else sizing.choose_model(asked, flops, text)
        return as_student(asked, model, teacher) if teacher else model

    download_mb = _download_mb(asked, model_for(sizing.Text()), flops)
    reply_length(asked, model_for(sizing.Text()).block_size)  # which may refuse
    inputs = inputs_of(replace(asked, download_mb=download_mb))
    earlier = _lineage(asked, base) if base else None
    inherited = None
    if asked.keep_splits:  # also a teacher's, or its training text would reach held-out scores
        known = [earlier, _lineage(asked, teacher) if teacher else None]
        inherited = reduce(operator.or_, filter(None, known)) if any(known) else None
    lender = teacher or base  # of the tokenizer
    kind = str(lender.folder.absolute() / "tokenizer") if lender else asked.tokenizer
    with data.start_workers(asked.workers, asked.scheduler) as workers:
        corpus = make_corpus(inputs, workers, inherited)
        model = model_for(sizing.Text(corpus.train_bytes, corpus.mean_document_bytes))
        if sizing.vocabulary_is_open(asked) and not lender:
            model = sizing.with_room_for_characters(model, kind, count_wide_characters(corpus))
        tokenizer = make_tokenizer(kind, model.vocab_size, corpus, asked.cache)
        _add_markers(asked, tokenizer, base)
        if teacher:
            check_same_markers(asked, tokenizer, teacher)
        prepared = make_shards(asked, corpus, tokenizer, model.block_size, workers)

    sizes = _sizes(asked, replace(model, vocab_size=len(tokenizer)).resolved(), prepared, flops)
    facts: dict[str, Any] = {"tokenizer": kind, "download_mb": download_mb}
    facts |= {"inputs_digest": inputs.digest(), "teacher": teacher and str(teacher.folder)}
    if asked.keeps_base and sizes.rows.packing == "padded":
        facts["longest_example"] = prepared.shards.longest
    if base and asked.lora_rank:
        facts["lora_token_ids"] = tokens_to_tune(asked, base, prepared)
    draft = Draft(sizes, replace(prepared, inherited=inherited), base, facts)
    if not base:
        return draft
    share, then = 0.0, base.settings
    if earlier and (asked.chat, asked.records) == (then.chat, then.records):
        share = earlier.share_in(data.Fingerprints.load(corpus.folder / FINGERPRINTS))
    goes_on = share > 0.5 and not (asked.keeps_base or then.keeps_base)
    return _after(base, replace(draft, same_data=goes_on), asked, shares_data=share > 0)


def draft_next_stage(run: Run, asked: Settings) -> Draft:
    """Of a run that is extended. It reads on in its hub files, if it now needs more of them."""
    if not (prepared := recorded_data(run, asked)):
        raise UserError(
            f"the data has changed since {run.folder} was trained. To go on with the new data, "
            f"give --init_from={run.folder} and another --out_dir"
        )
    model = replace(run.model_config.resolved(), block_size=run.row_length)
    flops, batch_size = _flop_budget(asked), run.config["batch_size"]
    facts = {name: run.config.get(name) for name in CARRIED}
    download_mb = _download_mb(replace(asked, batch_size=batch_size), model, flops)
    if (download_mb or 0) > (facts["download_mb"] or 0):
        inputs, inherited = inputs_of(replace(asked, download_mb=download_mb)), _lineage(asked, run)
        with data.start_workers(asked.workers, asked.scheduler) as workers:
            corpus = make_corpus(inputs, workers, inherited)
            more = make_shards(asked, corpus, run.tokenizer, run.row_length, workers)
        if more.shards.digest != prepared.shards.digest:  # or else the files were read to the end
            prepared = replace(more, inherited=inherited)
            facts |= {"download_mb": download_mb, "inputs_digest": inputs.digest()}
    sizes = _sizes(asked, model, prepared, flops)
    sizes = replace(sizes, batch_size=max(sizes.batch_size, batch_size))
    draft = Draft(sizes, prepared, run, facts, same_data=True, start=run.progress())
    return _after(run, draft, asked, shares_data=True)
