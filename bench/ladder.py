"""The fraction of nanochat's FLOPs that config/slm.py needs for its score, at several model sizes.

    python -m bench.ladder --nanochat=../nanochat --train=a.txt,b.txt --val=a.val.txt,b.val.txt

Both have the same depth, width, context, vocabulary size and batch. nanochat gets its best
learning rate at each size. Nothing is timed, so runs can share a device. nanochat needs
`pip install rustbpe`.
"""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Semaphore
from typing import Any, NamedTuple

from slmkit.common.device import fastest_dtype, pick_device
from slmkit.common.errors import UserError
from slmkit.common.flags import read_options
from slmkit.common.messages import say, table
from slmkit.experiments import scaling_law
from slmkit.experiments.forecast import FEWEST
from slmkit.model import GPTConfig

from .common import ROOT, alone, remembered, run_benchmark
from .contestants import Budget, Measurement, Text, interpolate_cost, train_peer, train_slmkit
from .peers import Recipe


@dataclass(frozen=True, kw_only=True)
class Options:
    """The ladder"""

    train: tuple[str, ...] = ()
    """The texts to train on. Each must be long enough for the largest size to repeat none of it."""
    val: tuple[str, ...] = ()
    """For each, the text to score."""
    nanochat: str = "../nanochat"
    """A checkout of nanochat."""
    config: str = "config/slm.py"
    """slmkit's recipe."""
    shapes: tuple[str, ...] = ("4x64", "4x96", "4x160", "4x256")
    """Layers x width, in ascending order. The defaults need a GPU and 50M tokens of each text."""
    law_shapes: tuple[str, ...] = ()
    """More sizes, which only slmkit trains. The scaling law needs three below the largest."""
    tokens_per_parameter: float = 12
    """nanochat's tokens for each parameter of its blocks and head. 12 is its own default."""
    fractions: tuple[float, ...] = (0.25, 0.4, 0.6)
    """slmkit's budgets, as fractions of nanochat's FLOPs."""
    rates: tuple[float, ...] = (0.25, 0.5, 1)
    """Factors for nanochat's learning rates. More are tried until the best lies between two."""
    block_size: int = 256
    """The context length."""
    vocab_size: int = 4096
    """The vocabulary size. Each contestant trains its own tokenizer."""
    device: str | None = None
    """By default the best one present."""
    jobs: int = 1
    """How many runs share the device. Small models need several to fill a GPU."""
    to: str = "out/bench"
    """The directory for results. A result that is there is not measured again."""


class Comparison(NamedTuple):
    """Both contestants at one size, on one text."""

    shape: str
    rate: float  # nanochat's best learning rate factor
    nanochat: Measurement
    slmkit: list[Measurement]  # in ascending order of FLOPs


def count_parameters(n_layer: int, n_embd: int, vocab_size: int) -> int:
    """Count those of nanochat's blocks and head, from which it chooses its number of tokens."""
    return 12 * n_layer * n_embd**2 + vocab_size * n_embd


def build_recipe(options: Options, shape: str) -> tuple[Recipe, int]:
    """Return the settings that both contestants share, and nanochat's number of steps."""
    if not re.fullmatch(r"\d+x\d+", shape):
        raise UserError(f"shapes must be layers x width, such as 4x96, not {shape}")
    n_layer, n_embd = map(int, shape.split("x"))
    tokens = options.tokens_per_parameter * count_parameters(n_layer, n_embd, options.vocab_size)
    # The best batch grows about as the square root of the run's tokens.
    batch_size = 2 ** max(0, round(math.log2(2 * math.sqrt(tokens) / options.block_size)))
    device = pick_device(options.device)
    recipe = Recipe(
        n_layer=n_layer,
        n_embd=n_embd,
        block_size=options.block_size,
        batch_size=batch_size,
        vocab_size=options.vocab_size,
        dtype=fastest_dtype(device),
        device=str(device),
    )
    return recipe, math.ceil(tokens / batch_size / options.block_size)


class Ladder:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.job_slots = Semaphore(options.jobs)

    def _run_cached(self, text: Text, key: dict[str, Any], train: Any) -> Measurement:
        key = key | {"text": text.compute_digest()}
        with self.job_slots:
            result = remembered(Path(self.options.to, "ladder.jsonl"), key, train)
        if result["epochs"] > 1:
            raise UserError(
                f"{text.train} is too short for {key['shape']}, which took "
                f"{result['epochs']:.2f} epochs of it; give more text or smaller shapes"
            )
        return result

    def run_nanochat(self, text: Text, shape: str, rate: float) -> Measurement:
        recipe, steps = build_recipe(self.options, shape)
        recipe = replace(recipe, rate=rate)
        arguments = ("nanochat", self.options.nanochat, recipe, text, Budget(steps=steps), 0)
        key = {"name": "nanochat", "shape": shape, "recipe": vars(recipe), "steps": steps}
        result = self._run_cached(text, key, partial(alone, train_peer, *arguments))
        say(f"{text.train}, {shape}: nanochat at rate {rate:g}: {result['bits_per_byte']:.4f}")
        return result

    def run_slmkit(self, text: Text, shape: str, flops: float) -> Measurement:
        recipe, _ = build_recipe(self.options, shape)
        shared = ("n_layer", "n_embd", "block_size", "batch_size", "vocab_size", "compile")
        flags = {name: getattr(recipe, name) for name in shared}
        # One short validation is enough, since evaluate.py gives the score.
        flags |= {"max_flops": flops, "eval_interval": 10**9, "eval_tokens": 1000}
        config_source = (ROOT / self.options.config).read_text(encoding="utf-8")
        key = {"name": "slmkit", "shape": shape, "flags": flags, "config": config_source}
        train = partial(train_slmkit, self.options.config, text, recipe.device, **flags)
        result = self._run_cached(text, key, train)
        say(f"{text.train}, {shape}: slmkit at {flops:.2g} FLOPs: {result['bits_per_byte']:.4f}")
        return result

    def tune_nanochat(self, text: Text, shape: str) -> tuple[float, Measurement]:
        """Return the best learning rate factor, and its result."""
        run = partial(self.run_nanochat, text, shape)
        with ThreadPoolExecutor() as threads:
            rates = self.options.rates
            results = dict(zip(rates, threads.map(run, rates), strict=True))
        while True:
            best = min(results, key=lambda rate: results[rate]["bits_per_byte"])
            if best == min(results):
                results[best / 2] = run(best / 2)
            elif best == max(results):
                results[best * 2] = run(best * 2)
            else:
                return best, results[best]

    def compare(self, text: Text, shape: str) -> Comparison:
        rate, nanochat = self.tune_nanochat(text, shape)
        return Comparison(shape, rate, nanochat, self.run_budgets(text, shape, nanochat["flops"]))

    def run_budgets(self, text: Text, shape: str, full_flops: float) -> list[Measurement]:
        budgets = [fraction * full_flops for fraction in sorted(self.options.fractions)]
        with ThreadPoolExecutor() as threads:
            return list(threads.map(partial(self.run_slmkit, text, shape), budgets))

    def run_law_shape(self, text: Text, shape: str) -> list[Measurement]:
        """Train slmkit alone, on the budgets that a comparison at this size would have."""
        r, steps = build_recipe(self.options, shape)
        flops_per_token = 6 * count_parameters(r.n_layer, r.n_embd, r.vocab_size)
        flops_per_token += 12 * r.n_layer * r.n_embd * r.block_size  # attention
        return self.run_budgets(text, shape, flops_per_token * steps * r.batch_size * r.block_size)


def format_comparisons(comparisons: list[Comparison]) -> str:
    header = "shape|nanochat's FLOPs|its rate|its bits per byte|slmkit's, by budget|fraction"
    rows = [header.split("|")]
    for shape, rate, nanochat, slmkit in comparisons:
        score = nanochat["bits_per_byte"]
        prefix, flops = interpolate_cost(slmkit, "flops", score)
        scores = ", ".join(f"{run['bits_per_byte']:.3f}" for run in slmkit)
        fraction = f"{prefix}{flops / nanochat['flops']:.2f}"
        rows.append(
            [shape, f"{nanochat['flops']:.1e}", f"{rate:g}", f"{score:.3f}", scores, fraction]
        )
    return table(rows)


def check_scaling_law(smaller: list[list[Measurement]], largest: Comparison) -> str:
    """Fit sweep.py's law to the runs of the `smaller` sizes, and test its interval on `largest`."""
    if min(len(smaller), len(largest.slmkit)) < FEWEST:
        return f"Testing the scaling law needs {FEWEST} smaller sizes and {FEWEST} fractions."
    measured = [
        scaling_law.Measured(GPTConfig(**run["model"]), run["tokens"], run["bits_per_byte"])
        for runs in smaller
        for run in runs
    ]
    if not (laws := scaling_law.fit(measured)):
        return "No scaling law fits the smaller sizes."
    rows = [[f"the law at {largest.shape}", "predicted", "95% interval", "trained", "inside"]]
    for run in largest.slmkit:
        prediction = scaling_law.predict(laws, [GPTConfig(**run["model"])], run["flops"])
        low, high = prediction.interval
        score = run["bits_per_byte"]
        inside = "yes" if low <= score <= high else "no"
        budget = f"{run['flops']:.1e} FLOPs"
        rows.append(
            [budget, f"{prediction.score:.3f}", f"{low:.3f}-{high:.3f}", f"{score:.3f}", inside]
        )
    return table(rows)


def main(argv: list[str]) -> None:
    options = read_options(Options, argv, __doc__)
    if not 0 < len(options.train) == len(options.val):
        raise UserError("give --train=PATH and --val=PATH, with as many paths in each")
    Path(options.to).mkdir(parents=True, exist_ok=True)
    ladder = Ladder(options)
    texts = list(map(Text, options.train, options.val))
    with ThreadPoolExecutor(len(texts) * len(options.shapes)) as threads:
        futures = {
            text: [threads.submit(ladder.compare, text, shape) for shape in options.shapes]
            for text in texts
        }
        for text in texts:
            comparisons = [future.result() for future in futures[text]]
            print(text.train, format_comparisons(comparisons), sep="\n")
            smaller = [comparison.slmkit for comparison in comparisons[:-1]]
            smaller += [ladder.run_law_shape(text, shape) for shape in options.law_shapes]
            print(check_scaling_law(smaller, comparisons[-1]), flush=True)


if __name__ == "__main__":
    run_benchmark(main)
