"""The settings of `sweep.py`, and the runs that they stand for."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, get_origin, get_type_hints

from slmkit.common.errors import UserError, check_is_local
from slmkit.common.flags import checked, read_flags
from slmkit.data.storage import fingerprint
from slmkit.evaluation.labels import label_of, shown
from slmkit.model import ModelError
from slmkit.runs.lookup import ROOT
from slmkit.runs.run import deciding_settings
from slmkit.settings.config_file import settings_from
from slmkit.settings.request import Settings

MOST_RUNS = 10_000
FIXED = ("out_dir", "parallel", "sources", "format_record", "given")  # cannot be varied
Axis = list[dict[str, Any]]  # its choices, each of one or more settings


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """Sweep (any setting below holds for all of its runs, which lie in folders under out_dir)"""

    vary: list[str] = field(default_factory=list)
    """Settings and their values, as in "learning_rate=0.01,0.03 seed=1,2"."""
    sizes: tuple[str, ...] = ()
    """For a scaling law: three or more shapes, as layers x width, such as 2x64,3x96,4x128."""
    budgets: tuple[float, ...] = ()
    """For a scaling law: three or more values of max_flops. Each size is trained on each."""
    predict: float | None = None
    """The FLOPs that a scaling law is asked about. By default four times the largest."""
    jobs: int | None = None
    """Runs at once. By default one for each GPU; or else for each core, as memory allows."""
    json: bool = False
    """Print the results as JSON."""


@dataclass(frozen=True, kw_only=True)
class Options(Sweep, Settings):
    pass


class Point(NamedTuple):
    varied: dict[str, Any]
    asked: Settings
    folder: Path


class Grid(NamedTuple):
    options: Sweep
    folder: Path
    points: list[Point]


def _axis(name: str, texts: list[str]) -> Axis:
    """A list's items are joined by +, as in weights=0.7+0.3,0.5+0.5."""
    if name in FIXED:
        raise UserError(f"{name} cannot be varied")
    if not all(texts):
        raise UserError(f"vary has an empty value for {name}")
    if get_origin(get_type_hints(Settings).get(name)) is tuple:
        texts = [text.replace("+", ",") for text in texts]
    return [checked(Settings, {name: text}, typed=True) for text in texts]


def _varied_axes(text: str) -> list[Axis]:
    """
    >>> _varied_axes("seed = 1, 2; qk-norm=no")
    [[{'seed': 1}, {'seed': 2}], [{'qk_norm': False}]]
    """
    before, *parts = re.split(r"(?:^|[\s,;]+)(?:--)?([A-Za-z][\w-]*)\s*=", text.strip())
    if before:
        raise UserError(f'vary should read like "learning_rate=0.01,0.03 seed=1,2", not {text!r}')
    return [
        _axis(name.replace("-", "_"), [value.strip() for value in values.split(",")])
        for name, values in zip(parts[::2], parts[1::2], strict=True)
    ]


def _shape(text: str) -> dict[str, int]:
    if not (found := re.fullmatch(r"\s*(\d+)\s*[xX×]\s*(\d+)\s*", text)):
        raise UserError(f"a size is layers x width, as in 4x128, not {text}")
    return {"n_layer": int(found[1]), "n_embd": int(found[2])}


def _axes(options: Sweep, flags: dict[str, Any]) -> list[Axis]:
    axes: list[Axis] = [
        list(map(_shape, options.sizes)),
        [{"max_flops": budget} for budget in options.budgets],
        *(axis for text in options.vary for axis in _varied_axes(text)),
    ]
    if not (axes := list(filter(None, axes))):
        raise UserError('say what to vary, as in --vary="learning_rate=0.01,0.03 seed=1,2"')
    names = [*flags, *(name for axis in axes for name in axis[0])]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"{twice} is both varied and given a second time")
    if (count := math.prod(map(len, axes))) > MOST_RUNS:
        raise UserError(f"that is {count:,} runs, and a sweep has at most {MOST_RUNS:,}")
    for axis in axes:
        if twin := next((choice for choice in axis if axis.count(choice) > 1), None):
            raise UserError(f"{label_of(twin)} is listed twice")
    return sorted(axes, key=lambda axis: "seed" in axis[0])  # last


def _folder_name(varied: dict[str, Any]) -> str:
    """The same in every grid, so that a wider one finds the runs that are done."""
    name = label_of({n: varied[n] for n in sorted(varied, key=lambda n: (n == "seed", n))})
    safe = re.sub(r"[^\w=.+-]", "_", name, flags=re.ASCII)[:120]
    exact = all(
        float(shown(n, v)) == v if isinstance(v, float) else shown(n, v) == str(v)
        for n, v in varied.items()
    )
    whole = exact and safe == name.replace(" ", "_")
    return safe if whole else f"{safe}_{fingerprint(varied)[:6]}"


def read_grid(argv: Sequence[str], usage: str) -> Grid:
    """Every run's settings are checked before any is trained."""
    plain, flags = read_flags(Options, argv, usage)
    if len(plain) != 1:
        extra = f"unexpected argument {plain[1]!r} (vary needs quotes around it); " if plain else ""
        raise UserError(f"{extra}give one config file, such as config/tiny.py, then --vary=...")
    options = Sweep(**{f.name: flags.pop(f.name) for f in fields(Sweep) if f.name in flags})
    if any(value is not None and value <= 0 for value in (options.jobs, options.predict)):
        raise UserError("jobs and predict must be above 0")
    if flags.get("parallel"):
        raise UserError("a sweep gives each run one process, so it takes no --parallel")
    out_dir = flags.pop("out_dir", None)
    check_is_local("out_dir", out_dir)

    points = []
    for choices in product(*_axes(options, flags)):
        varied = {name: value for choice in choices for name, value in choice.items()}
        try:
            config, asked = settings_from(plain[0], flags | varied)
        except (UserError, ModelError) as error:
            raise UserError(f"with {label_of(varied)}: {error}") from None
        points.append((varied, asked))
    varied, asked = points[0]
    shared = {n: value for n, value in deciding_settings(asked).items() if n not in varied}
    usual = ROOT / f"{config}-sweep-{fingerprint(shared, sorted(varied))[:6]}"
    folder = Path(out_dir).expanduser() if out_dir else usual
    placed = [(varied, asked, folder / _folder_name(varied)) for varied, asked in points]
    return Grid(
        options,
        folder,
        [Point(v, replace(a, out_dir=str(own.absolute())), own) for v, a, own in placed],
    )
