"""The data of a run that has started: its own shards, whatever curation would now make of it."""

import os
from dataclasses import replace
from pathlib import Path

from slmkit import data
from slmkit.common.errors import UserError
from slmkit.common.messages import say
from slmkit.runs.lineage import inherited_by
from slmkit.runs.run import Run
from slmkit.settings.request import FUNCTIONS, HOUSEKEEPING, Housekeeping, Settings

from .sources import Inputs, inputs_of
from .stages import Prepared, Rows, data_code, make_corpus, make_shards, rows_of


def as_it_ran(run: Run, asked: Settings) -> Settings:
    """With today's housekeeping. What is code comes from `asked`, and never from a stored run."""
    today = (*HOUSEKEEPING, *FUNCTIONS, "sources", "objective")
    return replace(run.settings, **{name: getattr(asked, name) for name in today})


def recorded_rows(run: Run) -> Rows:
    return rows_of(run.settings, run.row_length, run.config.get("data_seed"))


def as_recorded(run: Run, shards: data.Shards) -> Prepared:
    """`shards` hold the run's tokens."""
    recorded = run.config["prepared"]
    corpus = Path(recorded["drop_examples"]).parent, run.config["corpus_digest"]
    seen, rates = run.seen_spans(), recorded.get("fim_rates", {})
    return Prepared(run.tokenizer, shards, recorded["mix"], *corpus, seen=seen, fim_rates=rates)


def _prepare(run: Run, settings: Settings) -> Prepared:
    with data.start_workers(settings.workers, settings.scheduler) as workers:
        corpus = make_corpus(inputs_of(settings), workers, inherited_by(run))
        return make_shards(settings, corpus, run.tokenizer, run.row_length, workers)


def prepare_again(run: Run, cache_dir: str | None) -> Prepared:
    """The run may be a stranger's, and must not choose where to write or what to connect to."""
    own = Housekeeping(cache_dir=cache_dir, hub_dir=run.settings.hub_dir)
    return _prepare(run, replace(run.settings, **vars(own)))


def shards_of(run: Run, cache_dir: str | None) -> data.Shards | None:
    """From the cache, or made again. None if its text is gone or has changed."""
    if shards := run.shards():
        return shards
    try:
        prepared = prepare_again(run, cache_dir)
    except (data.DataError, UserError):
        return None
    return prepared.shards if prepared.corpus_digest == run.config["corpus_digest"] else None


def _files_are_the_same(run: Run, inputs: Inputs) -> bool:
    """Files that are gone have not changed. A run of slmkit 0.2 kept no digest of them."""
    try:
        if recorded := run.config.get("inputs_digest"):
            return recorded == inputs.digest()
        started = (run.folder / "token_counts.safetensors").stat().st_mtime
        files = (file for source in inputs.sources for file in inputs.files(source))
        if any(os.path.isfile(f.name) and os.path.getmtime(f.name) > started for f in files):
            say(
                f"notice: {run.folder} keeps its own shards, though its files were written to since"
            )
    except data.DataError:
        pass
    return True


def recorded_data(run: Run, asked: Settings) -> Prepared | None:
    """None if the data has changed."""
    settings = as_it_ran(run, asked)
    if (shards := run.shards()) and _files_are_the_same(run, inputs_of(settings)):
        if run.config.get("data_code", data_code()) != data_code():
            say(f"notice: {run.folder} keeps its own shards, though the code in data/ has changed")
        return as_recorded(run, shards)
    prepared = replace(_prepare(run, settings), seen=run.seen_spans())
    return prepared if prepared.shards.digest == run.config["shards_digest"] else None


def data_has_changed(run: Run, asked: Settings) -> bool:
    """An edit may still give the same tokens, so one is followed through to the shards."""
    if not run.config["shards_digest"]:
        return False
    if _files_are_the_same(run, inputs_of(as_it_ran(run, asked))):
        return False
    return recorded_data(run, asked) is None
