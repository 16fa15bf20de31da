"""Going on where an earlier stage left its data, so that no row comes again before its time."""

from slmkit import data
from slmkit.common.messages import say
from slmkit.data.loading.carrying import carry_over
from slmkit.runs.run import Run

from .recorded import as_recorded, recorded_rows, shards_of
from .stages import Prepared


def seen_by(run: Run, prepared: Prepared, cache_dir: str | None) -> data.Seen:
    """What the chosen weights have trained on in the current epoch, as spans of `prepared`."""
    if not run.config["shards_digest"]:  # its vocabulary was edited, and with it the tokens
        return {}
    same = run.config["shards_digest"] == prepared.shards.digest
    shards = prepared.shards if same else shards_of(run, cache_dir)
    if shards is None:
        say(
            f"notice: the shards of {run.name} cannot be made again, so the rows that it has seen "
            "are not known. They are cut anew, and drawn in another order"
        )
        return {}
    steps = max(0, run.step - run.start.step)
    rows = steps * run.config["batch_size"] * run.settings.gradient_accumulation_steps
    seen = as_recorded(run, shards).loader(recorded_rows(run)).seen_after(rows)
    return carry_over(seen, shards, prepared.shards, prepared.mix)
