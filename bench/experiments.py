"""Training in stages against one run, a sweep against a shell loop, and a law against the truth.

python -m bench.experiments --only=stages --config=config/laptop.py --data=stories.txt
python -m bench.experiments --only=grid,law --data=code.txt
"""

import json
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from slmkit.common.flags import read_options
from slmkit.common.messages import table
from slmkit.runs.run import Run

from .common import command, hardware, run_benchmark, timed

Rows = list[list[object]]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The measurements"""

    only: tuple[str, ...] = ("stages", "grid", "law")
    """Which to make."""
    config: str = "config/tiny.py"
    """What is trained."""
    data: str | None = None
    """In place of the config's."""
    flags: str = ""
    """More settings for every run, as in "n_layer=2 n_embd=96"."""
    steps: int | None = None
    """Of a run: by default 1,000 in stages, and the config's own in the grid."""
    sizes: str = "2x32,2x48,2x64,2x96"
    """For the law."""
    budgets: str = "5e11,1e12,2e12"
    """For the law."""


def _shared(options: Options) -> dict[str, Any]:
    flags = dict(flag.split("=", 1) for flag in options.flags.split())
    return flags | ({"data": options.data} if options.data else {})


def _train(options: Options, folder: Path, **flags: Any) -> float:
    command("train.py", options.config, out_dir=folder, **_shared(options) | flags)
    return Run(folder).read_metrics()[-1]["val_bits_per_byte"]


def stages(options: Options, work: Path) -> Rows:
    steps = options.steps or 1000
    scores = {"one run": _train(options, work / "one", max_iters=steps)}
    for count in (2, 4):
        for stage in range(1, count + 1):
            score = _train(options, work / str(count), max_iters=steps * stage // count)
        scores[f"{count} stages"] = score
    base = dict(init_from=work / "2/stages/1", n_layer="auto", n_embd="auto", vocab_size="auto")
    scores["2 with init_from"] = _train(options, work / "on", max_iters=steps // 2, **base)
    rows: Rows = [[n, f"{s:.4f}", f"{s - scores['one run']:+.4f}"] for n, s in scores.items()]
    return [[f"{steps:,} steps", "bits per byte", "behind"], *rows]


def grid(options: Options, work: Path) -> Rows:
    """Each starts with an empty cache."""
    rates, seeds = (0.01, 0.02, 0.04, 0.08), (1, 2)
    length = {"max_iters": options.steps} if options.steps else {}

    def loop() -> None:
        for rate, seed in product(rates, seeds):
            flags = dict(learning_rate=rate, seed=seed, cache_dir=work / "loop cache")
            _train(options, work / f"{rate}-{seed}", **flags, **length)

    def sweep() -> None:
        vary = f"learning_rate={','.join(map(str, rates))} seed={','.join(map(str, seeds))}"
        flags = dict(vary=vary, out_dir=work / "sweep", cache_dir=work / "sweep cache")
        command("sweep.py", options.config, **flags, **length, **_shared(options))

    by_hand, swept = timed(loop)[0], timed(sweep)[0]
    return [
        ["eight runs", "seconds", "share"],
        ["shell loop", f"{by_hand:.1f}", ""],
        ["sweep.py", f"{swept:.1f}", f"{swept / by_hand:.2f}"],
    ]


def law(options: Options, work: Path) -> Rows:
    flags = dict(sizes=options.sizes, budgets=options.budgets, out_dir=work / "law", json=True)
    summary = json.loads(command("sweep.py", options.config, **flags, **_shared(options)))
    if not summary["scaling_law"]:
        return [[note] for note in summary["notes"]]
    predicted = summary["scaling_law"]["prediction"]
    score = _train(options, work / "large", **predicted["settings"])
    return [
        [
            "{max_flops:g} FLOPs, {n_layer}x{n_embd}".format(**predicted["settings"]),
            "bits per byte",
        ],
        ["predicted", f"{predicted['val_bits_per_byte']:.4f}"],
        ["its interval", "{:.4f} to {:.4f}".format(*predicted["interval"])],
        ["trained", f"{score:.4f}"],
        ["error", f"{predicted['val_bits_per_byte'] / score - 1:+.1%}"],
    ]


def main(argv: list[str]) -> None:
    options = read_options(Options, argv, __doc__)
    print(hardware())
    for measure in (stages, grid, law):
        if measure.__name__ in options.only:
            with TemporaryDirectory() as folder:
                print(table(measure(options, Path(folder))), flush=True)


if __name__ == "__main__":
    run_benchmark(main)
