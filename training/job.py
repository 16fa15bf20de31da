"""The whole job that train.py and `slmkit.train` do. It imports torch only if there is work."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from slmkit.common.errors import UserError
from slmkit.preparation.recorded import data_has_changed
from slmkit.runs.lookup import run_started_by
from slmkit.runs.run import Run
from slmkit.settings.request import Settings

from .parallel.layout import check_suits_method, read_layout
from .parallel.ranks import Ranks
from .plugins import edited_code


@dataclass(frozen=True)
class Outcome:
    run: Run
    was_finished: bool  # before this job
    is_main: bool


def join_ranks(asked: Settings) -> Ranks:
    """Just this process, unless torchrun started it."""
    world_size = int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1
    layout = read_layout(asked.parallel, world_size)
    check_suits_method(layout, asked)
    if world_size == 1:
        return Ranks()
    from .parallel.mesh import MeshRanks

    return MeshRanks(layout, asked.device)


def run_job(
    stem: Path, asked: Settings, confirm: Callable[[str], bool] = lambda _: True
) -> Outcome:
    """Start a run, or resume or extend the one that these settings started.

    Without an `out_dir`, its folder is `stem` and a number, as in out/tiny-001.
    `confirm` answers whether to go on with a run that would take hours without a GPU.
    """
    ranks = join_ranks(asked)
    run = ranks.run_on_main(lambda: run_started_by(stem, asked))
    if run and ranks.run_on_main(lambda: run.final.exists() and not run.differences(asked)):
        data_changed = ranks.run_on_main(lambda: data_has_changed(run, asked))
        if what := "the data" if data_changed else edited_code(run, asked):
            raise UserError(
                f"{what} has changed since {run.folder} was trained. Choose another --out_dir"
            )
        outcome = Outcome(run, True, ranks.is_main)
    else:
        # Imported only now: torch takes seconds, and help and mistakes should not wait for it.
        from .start import train_run

        outcome = Outcome(train_run(stem, asked, run, ranks, confirm), False, ranks.is_main)
    ranks.leave()
    return outcome
