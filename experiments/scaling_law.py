"""Fitting score = E + A / N^alpha + B / D^beta, for N block parameters and D tokens.

That is the form of Hoffmann et al. (2022). Given the two exponents, the rest is linear least
squares, so every pair on a fine grid is tried, and no search can end in the wrong place.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from slmkit.model import GPTConfig

EXPONENTS = np.geomspace(0.05, 2.0, 90)
DRAWS = 2000
# The form itself is not exact. Real runs have missed it by about this share, as a standard
# deviation, for each doubling past the largest budget; see docs/performance.md.
DRIFT = 0.03
FARTHEST = 16  # times the largest size: no larger model is proposed


class Measured(NamedTuple):
    model: GPTConfig
    tokens: float
    score: float

    @property
    def flops(self) -> float:
        return self.model.flops_per_token * self.tokens


@dataclass(frozen=True)
class Laws:
    """The best fit, and then others that the measurements allow, drawn by their likelihood."""

    exponents: np.ndarray  # (laws, 2): alpha, beta
    coefficients: np.ndarray  # (laws, 3): E, A, B
    scatters: np.ndarray  # (laws,): of one run around each, relative
    largest_flops: float  # that was measured
    scatter: float  # of the measurements around the best fit, relative

    def scores(self, models: Sequence[GPTConfig], flops: float) -> np.ndarray:
        """(laws, models), for that budget."""
        sizes = np.array([(m.block_parameters, flops / m.flops_per_token) for m in models], float)
        return (_terms(sizes, self.exponents) @ self.coefficients[..., None])[..., 0]


def _terms(sizes: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """(laws, runs, 3), from each run's N and D."""
    powers = sizes ** -exponents[:, None, :]
    return np.concatenate([np.ones_like(powers[..., :1]), powers], axis=2)


def fit(measured: Sequence[Measured]) -> Laws | None:
    """None if no such law describes them: the score must fall with both size and tokens."""
    sizes = np.array([(m.model.block_parameters, m.tokens) for m in measured], float)
    exponents = np.stack(np.meshgrid(EXPONENTS, EXPONENTS), axis=-1).reshape(-1, 2)
    # Over the score, so that errors are relative; and each column is brought to length 1.
    terms = _terms(sizes, exponents) / np.array([m.score for m in measured])[:, None]
    lengths = np.linalg.norm(terms, axis=1)
    inverses = np.linalg.pinv(terms / lengths[:, None]) / lengths[..., None]  # (laws, 3, runs)
    coefficients = inverses.sum(axis=2)
    squares = (((terms @ coefficients[..., None])[..., 0] - 1) ** 2).sum(axis=1) + 1e-18
    squares[(coefficients < 0).any(axis=1)] = np.inf
    if np.isinf(squares[best := squares.argmin()]):
        return None

    rng, spare = np.random.default_rng(0), len(measured) - 5  # degrees of freedom
    likelihoods = (squares[best] / squares) ** ((spare + 2) / 2)
    drawn = np.r_[best, rng.choice(len(squares), DRAWS, p=likelihoods / likelihoods.sum())]
    scatters = np.r_[0, np.sqrt(squares[drawn[1:]] / rng.chisquare(spare + 2, DRAWS))]
    errors = rng.normal(size=(len(drawn), len(measured), 1)) * scatters[:, None, None]
    return Laws(
        exponents[drawn],
        coefficients[drawn] + (inverses[drawn] @ errors)[..., 0],
        scatters,
        max(m.flops for m in measured),
        float(np.sqrt(squares[best] / spare)),
    )


def shapes_near(tried: Sequence[GPTConfig]) -> list[GPTConfig]:
    """Those, and others between and beyond them in which depth and width grow in the same way."""
    logs = np.log([(m.block_parameters, m.n_layer, m.n_embd) for m in tried])
    slopes, offsets = np.polyfit(logs[:, 0], logs[:, 1:], 1)
    shapes = {(model.n_layer, model.n_embd): model for model in tried}
    for size in np.linspace(logs[:, 0].min(), logs[:, 0].max() + np.log(FARTHEST), 100):
        depth, width = np.exp(slopes * size + offsets)
        layers, channels = max(1, round(depth)), 32 * max(1, round(width / 32))
        like = tried[np.abs(logs[:, 0] - size).argmin()]
        hidden = like.hidden_size * channels // like.n_embd
        one_head = replace(like, n_head=1, n_kv_head=None, head_dim=None)  # which costs the same
        new = replace(one_head, n_layer=layers, n_embd=channels, n_hidden=hidden)
        shapes.setdefault((layers, channels), new)
    return sorted(shapes.values(), key=lambda model: model.block_parameters)


class Prediction(NamedTuple):
    model: GPTConfig
    score: float
    interval: list[float]  # at 95%, for one run of that model
    smallest: GPTConfig  # that may be the best, at 95%
    largest: GPTConfig


def predict(laws: Laws, shapes: Sequence[GPTConfig], flops: float) -> Prediction:
    """`shapes` are in order of size."""
    scores = laws.scores(shapes, flops)
    winners = scores.argmin(axis=1)
    best = winners[0]
    drift = DRIFT * max(0.0, np.log2(flops / laws.largest_flops))
    errors = np.random.default_rng(1).normal(0, np.hypot(laws.scatters, drift))
    interval = np.quantile(scores[:, best] * np.exp(errors), [0.025, 0.975]).tolist()
    low, high = np.quantile(winners, [0.025, 0.975], method="nearest")
    return Prediction(
        shapes[best],
        float(scores[0, best]),
        interval,
        shapes[min(low, best)],
        shapes[max(high, best)],
    )
