"""Quality for the time: slmkit, nanochat and nanoGPT on the same text, scored the same way.

    python -m bench.race --nanogpt=../nanoGPT --nanochat=../nanochat --train=a.txt --val=b.txt

Every point is a whole run, whose schedule ends at its budget. The contestants take turns, seed by
seed, since a machine's speed drifts. nanochat needs `pip install rustbpe`.
"""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

from slmkit.common.device import fastest_dtype, pick_device
from slmkit.common.errors import UserError
from slmkit.common.flags import read_options
from slmkit.common.messages import say, table

from .common import ROOT, alone, describe_device, remembered, run_benchmark, timed
from .contestants import Budget, Text, interpolate_cost, train_peer, train_slmkit
from .peers import Recipe

# Layers, width, context, batch, vocabulary, and a factor for the peer's own learning rates.
# These are the best found at 120 s on TinyStories; docs/performance.md lists what was tried.
TUNED = {"nanochat": "2x128x128x16x3072x1", "nanogpt": "2x128x64x32x3072x6"}
# These have the shape of config/slm.py. Their learning rate factors are not tuned.
GPU_RECIPES = {"nanochat": "7x512x512x128x8192x0.5", "nanogpt": "7x512x512x128x8192x3"}
MEASURES = "train_seconds", "tokens", "bits_per_byte"
Point = dict[str, Any]
Results = dict[str, list[list[Point]]]  # for each contestant and seed, a point for each budget


@dataclass(frozen=True, kw_only=True)
class Options:
    """The race"""

    train: tuple[str, ...] = ()
    """The texts to train on, one for each race."""
    val: tuple[str, ...] = ()
    """For each, the text to score."""
    nanogpt: str | None = None
    """A checkout of nanoGPT."""
    nanochat: str | None = None
    """A checkout of nanochat."""
    nanochat_recipes: tuple[str, ...] = ()
    """For each text: layers x width x context x batch x vocabulary x rate, such as in TUNED."""
    seconds: tuple[float, ...] = (15, 40)
    """slmkit's budgets."""
    peer_seconds: tuple[float, ...] = (120,)
    """The peers' budgets."""
    seeds: int = 3
    """Runs for each point, of which the median is taken."""
    dtype: str | None = None
    """For all contestants. By default the fastest here."""
    device: str | None = None
    """By default the best one present."""
    config: str | None = None
    """slmkit's preset. By default config/laptop.py on a CPU, and config/slm.py on a GPU."""
    only_compile: bool = False
    """Prepare the data and compile all contestants in parallel, so that a race starts quickly."""
    to: str = "out/bench"
    """For the plot and the results. A result that is there is not measured again."""


class Race(NamedTuple):
    text: Text
    config: str  # slmkit's
    device: torch.device
    dtype: str
    recipes: dict[str, str]  # of the peers that take part


def read_recipe(text: str, device: torch.device, dtype: str) -> Recipe:
    if not re.fullmatch(r"(\d+x){5}\d*\.?\d+", text):
        raise UserError(f"a recipe looks like {TUNED['nanochat']}, not {text}")
    *sizes, rate = text.split("x")
    names = "n_layer", "n_embd", "block_size", "batch_size", "vocab_size"
    values: Point = dict(zip(names, map(int, sizes), strict=True))
    # nanochat's default heads of 128 channels suit a GPU; narrow CPU models do better with 64.
    head_size = 64 if device.type == "cpu" else 128
    return Recipe(**values, rate=float(rate), dtype=dtype, device=str(device), head_size=head_size)


def run_contestant(options: Options, race: Race, name: str, seconds: float, seed: int) -> Point:
    if name == "slmkit":
        flags = {"max_minutes": seconds / 60, "seed": seed, "dtype": race.dtype}
        if race.device.type != "cpu":  # the default depends on the budget
            flags["compile"] = True
        return train_slmkit(race.config, race.text, str(race.device), **flags)
    recipe = read_recipe(race.recipes[name], race.device, race.dtype)
    job = (name, getattr(options, name), recipe, race.text, Budget(seconds=seconds), seed)
    wall_seconds, result = timed(alone, train_peer, *job)
    return result | {"wall_seconds": wall_seconds}


def compile_contestants(options: Options, race: Race) -> None:
    """Fill the caches of tokens and compiled code for all contestants at once. Nothing is timed."""
    names = ["slmkit", *race.recipes]
    with ThreadPoolExecutor(len(names)) as threads:
        list(threads.map(lambda name: run_contestant(options, race, name, 1, 0), names))


def measure(options: Options, race: Race, name: str, seconds: float, seed: int) -> Point:
    say(f"{race.text.train}: {name}, {seconds:g} s, seed {seed}")
    key: Point = {"name": name, "seconds": seconds, "seed": seed, "dtype": race.dtype}
    key |= {"hardware": describe_device(race.device), "text": race.text.compute_digest()}
    key["recipe"] = race.recipes.get(name) or (ROOT / race.config).read_text(encoding="utf-8")
    run = partial(run_contestant, options, race, name, seconds, seed)
    return remembered(Path(options.to, "race.jsonl"), key, run)


def run_race(options: Options, race: Race) -> Results:
    budgets = {"slmkit": options.seconds} | dict.fromkeys(race.recipes, options.peer_seconds)
    results: Results = {name: [] for name in budgets if budgets[name]}
    for seed in range(options.seeds):
        for name, rounds in results.items():
            rounds.append([measure(options, race, name, s, seed) for s in sorted(budgets[name])])
    return results


def share_of_time(ours: list[list[Point]], theirs: Sequence[Point]) -> str:
    """slmkit's time to a peer's score over the peer's: the median seed's, then every seed's."""
    shares = []
    for points, peer in zip(ours, theirs, strict=True):
        bound, seconds = interpolate_cost(points, "train_seconds", peer["bits_per_byte"])
        shares.append((seconds / peer["train_seconds"], bound))
    written = [f"{bound}{share:.2f}" for share, bound in sorted(shares)]
    return f"{written[len(written) // 2]} ({', '.join(written)})"


def describe(results: Results) -> str:
    header = (
        "system|training s|other s|M tokens|epochs|bits per byte|range|slmkit's share of the time"
    )
    rows: list[Any] = [header.split("|")]
    for name, rounds in results.items():
        for runs in zip(*rounds, strict=True):
            seconds, tokens, score = (median(run[key] for run in runs) for key in MEASURES)
            other = sorted(run["wall_seconds"] - run["train_seconds"] for run in runs)
            scores = sorted(run["bits_per_byte"] for run in runs)
            raced = name in TUNED and "slmkit" in results
            row = [name, f"{seconds:.0f}", f"{other[0]:.0f}-{other[-1]:.0f}", f"{tokens / 1e6:.2f}"]
            row.append(f"{median(run['epochs'] for run in runs):.2f}")
            row += [f"{score:.3f}", f"{scores[0]:.3f}-{scores[-1]:.3f}"]
            rows.append([*row, share_of_time(results["slmkit"], runs) if raced else ""])
    return table(rows)


def plot(races: dict[str, Results], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1 + 3 * len(races), 3.4), layout="constrained")
    panels = figure.subplots(1, len(races), squeeze=False)[0]
    for axes, (title, results) in zip(panels, races.items(), strict=True):
        ticks = set()
        for name, rounds in results.items():
            budgets = [point["seconds"] for point in rounds[0]]
            scores = np.array([[point["bits_per_byte"] for point in run] for run in rounds])
            (line,) = axes.plot(budgets, np.median(scores, axis=0), "o-", label=name)
            axes.vlines(budgets, scores.min(axis=0), scores.max(axis=0), line.get_color())
            ticks.update(budgets)
        axes.set(xscale="log", xlabel="seconds of training", title=Path(title).name)
        axes.set_xticks(sorted(ticks), [f"{tick:g}" for tick in sorted(ticks)])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("bits per byte (lower is better)")
    panels[0].legend()
    figure.savefig(path, dpi=100)


def main(argv: list[str]) -> None:
    options = read_options(Options, argv, __doc__)
    device = pick_device(options.device)
    on_cpu = device.type == "cpu"
    default_recipes = TUNED if on_cpu else GPU_RECIPES
    config = options.config or ("config/laptop.py" if on_cpu else "config/slm.py")
    recipes = options.nanochat_recipes or [default_recipes["nanochat"]] * len(options.train)
    if not 0 < len(options.train) == len(options.val) == len(recipes):
        raise UserError("give --train=PATH and --val=PATH, and as many of each as of any recipes")
    Path(options.to).mkdir(parents=True, exist_ok=True)
    dtype = options.dtype or fastest_dtype(device)
    print(f"{describe_device(device)}; {config}; medians of {options.seeds}")
    print("other s is start-up, compiling and scoring")
    races = {}
    for train, val, recipe in zip(options.train, options.val, recipes, strict=True):
        candidates = default_recipes | {"nanochat": recipe}
        peers = {name: value for name, value in candidates.items() if getattr(options, name)}
        race = Race(Text(train, val), config, device, dtype, peers)
        if options.only_compile:
            compile_contestants(options, race)
            continue
        races[train] = run_race(options, race)
        print(f"{train}\n{describe(races[train])}", flush=True)
    if races:
        plot(races, Path(options.to, "race.png"))


if __name__ == "__main__":
    run_benchmark(main)
