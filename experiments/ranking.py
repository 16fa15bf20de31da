"""Ranking a grid's settings, and judging a lead against the spread over seeds."""

import math
from collections.abc import Sequence
from statistics import mean, stdev
from typing import Any

from slmkit.common.messages import say
from slmkit.data import Document, encode_documents
from slmkit.evaluation.held_out import as_document
from slmkit.runs.run import Run

from .grid import Point

Result = dict[str, Any]
COMMON_BYTES = 300_000  # of validation text, if the runs must be scored again


# What runs are ranked by, lowest first: its key in the results, and its heading.
MEASURES = {
    "chats": ("val_bits_per_byte", "bits per byte"),
    "pairs": ("val_preference_error", "pairs wrong"),
    "prompts": ("val_negative_reward", "minus the reward"),
}


def last_score(run: Run) -> float | None:
    row = (run.read_metrics() or [{}])[-1]
    if run.settings.records == "pairs" and "val_criterion" in row:
        return 1 - row["val_preference_accuracy"]  # which, unlike the loss, compares across beta
    return row.get("val_criterion" if run.settings.records != "chats" else "val_bits_per_byte")


def _validation_documents(run: Run) -> list[Document]:
    if not (shards := run.shards()):
        return []
    examples = (
        example for name in shards.tokens("val") for example in shards.documents(name, "val")
    )
    return [as_document(example, run.tokenizer) for example in examples]


def _score_again(run: Run, documents: list[Document]) -> float:
    from slmkit.common.device import place
    from slmkit.inference.scores import score_documents

    model = place(run.load_model(), None, "float32")
    examples = encode_documents(documents, run.tokenizer)
    return score_documents(model, run.tokenizer, examples, run.row_length).bits_per_byte


def comparable_scores(runs: Sequence[Run]) -> tuple[list[float], str]:
    """Validation bits per byte, and a sentence on what they were measured on, if it needs saying.

    A run's own score is on a selection that depends on its tokens, and is weighted by its mix.
    """
    own = [math.nan if score is None else score for score in map(last_score, runs)]
    by_shards = {run.config["shards_digest"]: run for run in runs}
    ways = {
        (tuple(run.config["prepared"]["mix"].values()), run.config["eval_tokens"]) for run in runs
    }
    if len(by_shards) == len(ways) == 1:
        return own, ""
    chats = any(run.settings.chat for run in runs)
    first, *others = [[] if chats else _validation_documents(run) for run in by_shards.values()]
    common = set(first).intersection(*others)
    if not (documents := [document for document in first if document in common]):
        return own, (
            "These runs have no plain validation text in common, so their scores do not compare. "
            "Give them --val_data, and tokenizers that lose no text."
        )
    say("scoring the runs on the validation text that they have in common")
    size = sum(len(document.text.encode()) for document in documents)
    documents = documents[:: math.ceil(size / COMMON_BYTES) or 1]
    return [_score_again(run, documents) for run in runs], (
        "The runs' own validations differ in text or weights, so all were scored again on "
        f"{len(documents):,} validation documents that they have in common."
    )


def rank(outcomes: Sequence[tuple[Point, float | str]], measure: str) -> list[Result]:
    """An outcome is a score or what went wrong. Settings of which any run failed come last."""
    groups: dict[str, Result] = {}
    for point, outcome in outcomes:
        settings = {name: value for name, value in point.varied.items() if name != "seed"}
        key = "error" if isinstance(outcome, str) else measure
        run = {"seed": point.asked.seed, "folder": str(point.folder), key: outcome}
        groups.setdefault(repr(settings), {"settings": settings, "runs": []})["runs"].append(run)
    for group in groups.values():
        scores = [run[measure] for run in group["runs"] if "error" not in run]
        group[measure] = mean(scores) if scores else None
        group["spread"] = stdev(scores) if scores[1:] else None
        group["failed"] = len(group["runs"]) - len(scores)
    return sorted(
        groups.values(),
        key=lambda g: (g["failed"] > 0, math.inf if g[measure] is None else g[measure]),
    )


def student_t(degrees: int) -> float:
    """The two-sided 95% point, to within 1% from two degrees of freedom on.

    >>> [round(student_t(degrees), 1) for degrees in (2, 4, 10)]
    [4.3, 2.8, 2.2]
    """
    return 1.96 + 2.4 / degrees + 3 / degrees**2 + 3 / degrees**3


def noise_between(first: Result, second: Result) -> float | None:
    """The difference that their seeds alone exceed once in twenty times, by a two-sample t-test."""
    if first["spread"] is None or second["spread"] is None:
        return None
    seeds = len(first["runs"])
    return student_t(2 * seeds - 2) * math.hypot(first["spread"], second["spread"]) / seeds**0.5
