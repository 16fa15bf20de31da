"""What a sweep over sizes and budgets says of a larger budget, in numbers, words and charts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slmkit.evaluation.charts import Line, chart, short
from slmkit.model import GPTConfig
from slmkit.runs.run import Run
from slmkit.settings.request import LENGTH

from .ranking import Result
from .scaling_law import Laws, Measured, fit, predict, shapes_near

FEWEST = 3  # sizes, and budgets
MANY_EPOCHS = 4  # past which repeated text teaches clearly less than new text
LAW = (
    "Scaling law: bits per byte = {E:.3g} + {A:.3g} / N^{alpha:.2f} + {B:.3g} / D^{beta:.2f}, "
    "for N parameters in blocks and D tokens. The runs lie about {scatter:.1%} off it."
)
PREDICTION = (
    "For {flops:.3g} FLOPs it predicts {val_bits_per_byte:.3f} (95%: {interval[0]:.3f} to "
    "{interval[1]:.3f}) from {settings[n_layer]}x{settings[n_embd]} on {tokens:,} tokens; the "
    "best size is from {sizes[0]} to {sizes[1]}."
)
Facts = dict[str, Any]


def _shape(model: GPTConfig) -> str:
    return f"{model.n_layer}x{model.n_embd}"


def _measurements(results: Sequence[Result]) -> dict[tuple[int, str], Measured]:
    """By size and budget. Where other settings vary too, the best of them counts."""
    found: dict[tuple[int, str], Measured] = {}
    for result in results:  # best first
        if not result["failed"]:
            runs = [Run(run["folder"]) for run in result["runs"]]
            model = replace(runs[0].model_config.resolved(), block_size=runs[0].row_length)
            tokens = float(np.mean([run.progress().tokens for run in runs]))
            budget = repr([result["settings"].get(name) for name in LENGTH])
            measured = Measured(model, tokens, result["val_bits_per_byte"])
            found.setdefault((model.block_parameters, budget), measured)
    return found


def _charts(laws: Laws, measured: Sequence[Measured], flops: float) -> list[Facts]:
    tried = sorted({m.model for m in measured}, key=lambda model: model.block_parameters)
    shapes = shapes_near(tried)
    budgets = np.geomspace(min(m.flops for m in measured), flops, 40)
    by_budget = []
    for colour, model in enumerate(tried):
        curve = [(budget, laws.scores([model], budget)[0, 0]) for budget in budgets]
        dots = [(m.flops, m.score) for m in measured if m.model == model]
        by_budget += [Line("", curve, colour), Line(_shape(model), dots, colour, True, False)]
    best = predict(laws, shapes, flops)
    marks = [(flops, best.interval[0]), (flops, best.score), (flops, best.interval[1])]
    by_budget.append(Line(f"{_shape(best.model)}, predicted", marks, 11, True))
    shown = [
        m
        for m in shapes
        if m.block_parameters <= 4 * max(best.model.block_parameters, tried[-1].block_parameters)
    ]
    sizes = [model.block_parameters for model in shown]
    by_size = [
        Line(
            f"{short(budget)} FLOPs",
            list(zip(sizes, laws.scores(shown, budget)[0], strict=True)),
            n,
        )
        for n, budget in enumerate([laws.largest_flops, flops])
    ]
    by_size.append(Line("predicted best", [(best.model.block_parameters, best.score)], 11, True))
    charts = [
        chart("Bits per byte: the runs, and the law", "FLOPs", by_budget, log_x=True),
        chart(
            "Bits per byte for a budget, by the law", "parameters in blocks", by_size, log_x=True
        ),
    ]
    return list(filter(None, charts))


def forecast(results: Sequence[Result], flops: float | None) -> tuple[Facts | None, list[Facts]]:
    """The law with its prediction, and its charts. None without enough sizes and budgets."""
    found = _measurements(results)
    if len(found) < 7 or min(len(set(each)) for each in zip(*found, strict=True)) < FEWEST:
        return None, []
    measured = list(found.values())
    if not (laws := fit(measured)):
        return None, []
    flops = flops or float(f"{4 * laws.largest_flops:.2g}")
    best = predict(laws, shapes_near([m.model for m in measured]), flops)
    tokens = round(flops / best.model.flops_per_token)
    prepared = Run(results[0]["runs"][0]["folder"]).config["prepared"]
    sizes = {
        name: source["splits"]["train"]["tokens"] for name, source in prepared["sources"].items()
    }
    values = [*laws.coefficients[0].tolist(), *laws.exponents[0].tolist()]
    law: Facts = dict(zip(("E", "A", "B", "alpha", "beta"), values, strict=True))
    law["scatter"] = laws.scatter
    law["prediction"] = {
        "flops": flops,
        "val_bits_per_byte": best.score,
        "interval": best.interval,
        "settings": {
            "n_layer": best.model.n_layer,
            "n_embd": best.model.n_embd,
            "max_flops": flops,
        },
        "parameters": best.model.parameters,
        "tokens": tokens,
        "sizes": [_shape(best.smallest), _shape(best.largest)],
        "epochs": max(tokens * share / sizes[name] for name, share in prepared["mix"].items()),
    }
    return law, _charts(laws, measured, flops)


def describe_law(law: Facts) -> list[str]:
    best = law["prediction"]
    sentences = [
        LAW.format(**law),
        PREDICTION.format(**best),
        "To train that, give " + " ".join(f"--{n}={v:g}" for n, v in best["settings"].items()),
    ]
    if best["epochs"] > MANY_EPOCHS:
        sentences.append(
            f"That takes {best['epochs']:.0f} epochs of a source. The law knows nothing of "
            "repeated text, so expect a worse score unless you add data."
        )
    return sentences
