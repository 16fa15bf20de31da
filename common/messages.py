"""Notices and tables."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO


def discard(stream: TextIO) -> None:
    """From now on: its reader has gone."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(message: str) -> None:
    """Progress and notices go to stderr, above any progress bar. Results go to stdout."""
    from tqdm import tqdm

    if "LOCAL_RANK" not in os.environ or os.environ.get("RANK") == "0":  # the main process
        try:
            tqdm.write(message, file=sys.stderr)
        except OSError:  # as in `train.py 2>&1 | head`, which is no reason to stop training
            discard(sys.stderr)


def as_typed(text: str) -> str:
    """With the commands in it spelled as this user starts them."""
    installed = not (Path(__file__).parents[1] / "train.py").exists()  # the wheel has it elsewhere
    return re.sub(r"python (\w+)\.py", r"slmkit \1", text) if installed else text


def wants_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def percent(share: float) -> str:
    """
    >>> percent(0.7), percent(0.0023)
    ('70%', '0.2%')
    """
    return f"{share:.0%}" if share >= 0.01 else f"{100 * share:.1g}%"


def table(rows: Sequence[Sequence[object]]) -> str:
    """The first row is the header. The first column is set left, the others right."""
    cells = [[f"{cell:,}" if type(cell) is int else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in cells
    )
