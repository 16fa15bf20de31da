"""A model's scores on benchmarks, beside chance, and their centred average."""

import math
from statistics import mean
from typing import Any

from slmkit.model import GPT
from slmkit.tokenizer import Tokenizer

from ..choices import score_questions, wilson_interval
from ..questions import Question
from .catalog import TASKS


def _score_task(
    model: GPT, tokenizer: Tokenizer, name: str, questions: list[Question]
) -> dict[str, Any]:
    card = score_questions(model, tokenizer, questions, name)
    metric = "accuracy_norm" if TASKS[name].by_length else "accuracy"
    score, chance = card[metric], card["chance"]
    return card | {
        "metric": metric,
        "score": score,
        "interval": wilson_interval(score, card["questions"]),
        "centred": (score - chance) / (1 - chance),
    }


def score_tasks(
    model: GPT, tokenizer: Tokenizer, tasks: dict[str, list[Question]]
) -> dict[str, Any]:
    """The average is 0 for guessing and 1 for no mistake, as nanochat's CORE is."""
    cards = {name: _score_task(model, tokenizer, name, own) for name, own in tasks.items()}
    average = mean(card["centred"] for card in cards.values())
    margins = [
        (c["interval"][1] - c["interval"][0]) / 2 / (1 - c["chance"]) for c in cards.values()
    ]
    margin = math.hypot(*margins) / len(cards)  # the tasks' errors are independent
    return {
        "tasks": cards,
        "centred_average": average,
        "centred_interval": [average - margin, average + margin],
    }
