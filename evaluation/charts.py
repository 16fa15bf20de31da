"""The geometry of a line chart, for the report's template to draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

LEFT, RIGHT, TOP, BOTTOM = 52, 462, 10, 226  # the plot's edges, in a picture of 480 by 264
MAX_POINTS = 200


@dataclass(frozen=True)
class Line:
    label: str
    points: Sequence[tuple[float, float | None]]
    colour: int = 0
    dots: bool = False
    joined: bool = True


def ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose the range.

    >>> ticks(0.3, 9.2)
    [0, 2, 4, 6, 8, 10]
    """
    rough = (high - low or abs(high) or 1) / 5
    step = next(s for n in (1, 2, 5, 10) if (s := n * 10 ** math.floor(math.log10(rough))) >= rough)
    first = math.floor(low / step)
    return [n * step for n in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def log_ticks(low: float, high: float) -> list[float]:
    """Round numbers within the range, for a logarithmic axis.

    >>> log_ticks(15, 600)
    [20, 50, 100, 200, 500]
    """
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    digits = (1, 2, 5) if high < 200 * low else (1,)
    return [n * 10**power for power in powers for n in digits if low <= n * 10**power <= high]


def short(number: float) -> str:
    if abs(number) >= 1e11:
        return f"{number:.3g}".replace("e+", "e")
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(number) >= size:
            return f"{number / size:.4g}{suffix}"
    return f"{number:.4g}"


def chart(
    title: str,
    x_label: str,
    lines: Sequence[Line],
    from_zero: bool = False,
    log_x: bool = False,
    whole: bool = False,
) -> dict[str, Any] | None:
    """Long lines are averaged over stretches. None if there is nothing to draw."""
    drawn = []
    for line in lines:
        points = np.array(line.points, float).reshape(-1, 2)
        if len(points := points[np.isfinite(points).all(axis=1)]):
            stretches = np.array_split(points, min(len(points), MAX_POINTS))
            drawn.append((line, np.array([stretch.mean(axis=0) for stretch in stretches])))
    if not drawn:
        return None
    # The first steps are far off the scale of the rest; unless `whole`, they may leave the picture.
    xs, ys = np.concatenate([p if whole else p[len(p) // 40 :] for _, p in drawn]).T
    x_ticks, y_ticks = ticks(0, xs.max()), ticks(0 if from_zero else ys.min(), ys.max())
    x_ticks = [tick for tick in x_ticks if tick <= xs.max()]
    scale = math.log if log_x else float
    first, last = (xs.min() / 1.2, xs.max() * 1.2) if log_x else (0, xs.max() or 1)
    if log_x:
        x_ticks = log_ticks(first, last)

    def across(x: float) -> float:
        share = (scale(x) - scale(first)) / (scale(last) - scale(first))
        return round(LEFT + (RIGHT - LEFT) * share, 1)

    def down(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    return {
        "title": title,
        "x_label": x_label,
        "x_ticks": [(across(x), short(x)) for x in x_ticks],
        "y_ticks": [(down(y), short(y)) for y in y_ticks],
        "lines": [(line, [(across(x), down(y), y) for x, y in points]) for line, points in drawn],
    }
