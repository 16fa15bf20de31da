"""Turn text into a tokenizer and token shards, and report on them. train.py does this by itself.

python prepare.py config/tiny.py --data=my_notes/
"""

import json
import os
from dataclasses import dataclass
from itertools import islice

from slmkit.common.command import run_command
from slmkit.common.messages import say, wants_colour
from slmkit.data import Listing
from slmkit.evaluation.tokens import highlight
from slmkit.preparation.sources import inputs_of
from slmkit.preparation.stages import Prepared
from slmkit.preparation.summary import describe, describe_curation, summarize
from slmkit.settings.config_file import read_settings
from slmkit.settings.request import Settings
from slmkit.training.planning.draft import draft_run


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    """Output of prepare.py"""

    json: bool = False
    """Print the report as JSON."""
    show: int = 0
    """Instead, print this many training examples of each source, with what is scored marked."""
    list_files: bool = False
    """Instead, print each file with its size, or why it is passed over. None is opened."""


def print_files(settings: Settings) -> None:
    inputs = inputs_of(settings)
    for source in inputs.sources:
        listing = Listing(source, inputs.places)
        for file in listing.files():
            size = f"{os.path.getsize(file.name):,}" if os.path.isfile(file.name) else ""
            print(f"{size:>20}  {file.name}")
        for path, reason in listing.passed_over.items():
            print(f"{reason:>20}  {path}")


def print_examples(prepared: Prepared, name: str, count: int) -> None:
    sides = (
        [f"{name}, chosen", f"{name}, rejected"] if prepared.shards.records == "pairs" else [name]
    )
    found = [prepared.shards.documents(name, "train", rejected=n > 0) for n in range(len(sides))]
    for examples in islice(zip(*found, strict=True), count):
        for title, (ids, _, mask) in zip(sides, examples, strict=True):
            print(f"--- {title}\n{highlight(prepared.tokenizer, ids, mask, wants_colour())}")


def main(argv: list[str]) -> None:
    _, options = read_settings(argv, __doc__, Options)
    if options.list_files:
        print_files(options)
        return
    draft = draft_run(options)
    prepared = draft.prepared
    if draft.sizes.rows.packing == "packed":
        prepared.loader(draft.sizes.rows)  # which stores how the chats are packed
    if options.show:
        for line in describe_curation(summarize(prepared)):
            say(line)
        for name in prepared.mix:
            print_examples(prepared, name, options.show)
        return
    summary = summarize(prepared)
    print(json.dumps(summary, indent=1) if options.json else describe(summary))


if __name__ == "__main__":
    run_command(main)
