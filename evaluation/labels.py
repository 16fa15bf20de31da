"""Telling runs apart by the settings in which they differ."""

from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any

from slmkit.runs.run import Run
from slmkit.settings.request import SHAPE

PATHS = ("data", "val_data", "init_from", "tokenizer", "objective", "optimizer", "perplexity_run")
MOST_IN_A_LABEL = 4


def shown(name: str, value: Any) -> str:
    """With no path in it: a report gets handed on.

    >>> shown("data", ["/home/ada/notes", "b.txt"]), shown("max_flops", 2e12), shown("seed", None)
    ('notes+b.txt', '2e+12', 'auto')
    """
    if isinstance(value, list | tuple):
        return "+".join(shown(name, item) for item in value) or "none"
    if isinstance(value, dict):  # a source
        return str(value.get("name"))
    if isinstance(value, float):
        return f"{value:g}"
    text = "auto" if value is None else str(value)
    return PureWindowsPath(text).name if name in PATHS else " ".join(text.split())[:40]


def _in_force(run: Run, as_they_ran: Sequence[str]) -> dict[str, Any]:
    """A run takes its shape from its base whatever it asked, and max_iters overrules the time."""
    if run.config.get("imported_from"):
        return {}
    settings = run.asked | {name: getattr(run.settings, name) for name in as_they_ran}
    return settings | ({"max_minutes": None} if settings["max_iters"] else {})


def differing_settings(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """For each run, what was asked for that is not the same in all. What merely follows from that,
    as weight decay does from the learning rate, is left out; and so are pretrained models."""
    inherited = SHAPE if any(run.settings.init_from for run in runs) else []
    asked = [_in_force(run, inherited) for run in runs]
    first, *others = [*filter(None, asked)] or [{}]
    names = [name for name in first if any(other.get(name) != first[name] for other in others)]
    return [{name: own.get(name) for name in names if own} for own in asked]


def label_of(settings: dict[str, Any]) -> str:
    return " ".join(f"{name}={shown(name, value)}" for name, value in settings.items())


def labels(runs: Sequence[Run]) -> list[str]:
    """Each run's settings, if a few tell all the runs apart; otherwise its name."""
    differing = differing_settings(runs)
    found = [label_of(own) or run.name for run, own in zip(runs, differing, strict=True)]
    if len(set(found)) < len(found) or max(map(len, differing)) > MOST_IN_A_LABEL:
        found = [run.name for run in runs]
    return [f"{name} ({n})" if found.count(name) > 1 else name for n, name in enumerate(found, 1)]
