"""Accuracy on multiple-choice and minimal-pair files, scored as lm-evaluation-harness does."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from slmkit.common.errors import UserError
from slmkit.inference.prefix_trees import Continuation, can_share_rows, score_continuations
from slmkit.model import GPT
from slmkit.tokenizer import Tokenizer

from .questions import Question

AT_ONCE = 512  # questions; those that begin alike share their tokens


class _Row(NamedTuple):
    given: list[int]
    scored: list[int]

    def is_cropped(self, block_size: int) -> bool:
        return len(self.given) + len(self.scored) > block_size + 1

    def fits(self, block_size: int) -> bool:
        """A choice must leave room for its question, or for enough of a long one to matter."""
        room = block_size + 1 - len(self.scored)
        return room >= min(len(self.given), max(1, block_size // 4))

    def cropped_to(self, block_size: int) -> Continuation:
        return Continuation((self.given + self.scored)[-block_size - 1 :], len(self.scored))


def _after(context: str, text: str) -> str:
    return f"{context} {text}" if context else text


def _rows_after(tokenizer: Tokenizer, context: str, texts: list[str]) -> Iterator[_Row]:
    stripped = context.rstrip()  # a line's end may share a token with its full stop
    plain = {given: tokenizer.encode(given) for given in {stripped, context}}
    framed = {given: tokenizer.encode_prompt(given) for given in plain}
    for text in texts:
        whole = _after(context, text)
        ids = tokenizer.encode(whole)
        given = next((g for g in (stripped, context) if ids[: len(plain[g])] == plain[g]), None)
        if given is None:  # a token spans the join, and part of the choice would go unscored
            yield _Row(framed[context], tokenizer.encode(whole[len(context) :]))
        else:
            yield _Row(framed[given], ids[len(plain[given]) :])


def _rows(tokenizer: Tokenizer, question: Question) -> list[_Row]:
    context, choices, _, continuation = question
    if not continuation:
        return list(_rows_after(tokenizer, context, choices))
    contexts = (_after(context, choice) for choice in choices)
    return [row for own in contexts for row in _rows_after(tokenizer, own, [continuation])]


class Likelihoods(NamedTuple):
    question: Question
    of_choices: np.ndarray
    cropped: bool  # the start of its context did not fit
    greedy: bool  # greedy decoding writes the right choice

    def is_right(self, by_length: bool = False) -> bool:
        """The answer is the likeliest choice. A single choice must be written greedily."""
        _, choices, answer, continuation = self.question
        if len(choices) == 1:
            return self.greedy
        characters = [max(1, len(continuation or choice)) if by_length else 1 for choice in choices]
        return bool((self.of_choices / characters).argmax() == answer)


def log_likelihoods(
    model: GPT, tokenizer: Tokenizer, questions: Iterable[Question]
) -> list[Likelihoods]:
    """Of the questions whose choices all fit the model's context."""
    block_size, share = model.config.block_size, can_share_rows(model)
    results, waiting = [], iter(questions)
    while posed := [(q, _rows(tokenizer, q)) for q in islice(waiting, AT_ONCE)]:
        posed = [(q, rows) for q, rows in posed if all(row.fits(block_size) for row in rows)]
        continuations = [row.cropped_to(block_size) for _, rows in posed for row in rows]
        totals, greedy = score_continuations(model, continuations, share)
        start = 0
        for question, rows in posed:
            own, start = slice(start, start + len(rows)), start + len(rows)
            cropped = any(row.is_cropped(block_size) for row in rows)
            written = bool(greedy[own][question.answer])
            results.append(Likelihoods(question, totals[own], cropped, written))
    return results


def wilson_interval(share: float, count: int) -> list[float]:
    """At 95%.

    >>> [round(end, 4) for end in wilson_interval(0.8, 10)]
    [0.4902, 0.9433]
    """
    pull = 1.959964**2 / count
    spread = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return [(share + pull / 2 + sign * spread) / (1 + pull) for sign in (-1, 1)]


def score_questions(
    model: GPT, tokenizer: Tokenizer, questions: list[Question], name: str
) -> dict[str, Any]:
    """`accuracy_norm` goes by the likelihood for each character."""
    shown = tqdm(questions, name, unit="question", delay=1, disable=None, leave=False)
    results = log_likelihoods(model, tokenizer, shown)
    if not results:
        raise UserError(
            f"{name}: every question has a choice too long for the model's context of "
            f"{model.config.block_size} tokens"
        )
    accuracy = float(np.mean([result.is_right() for result in results]))
    counts = np.array([len(result.question.choices) for result in results])
    card = {
        "accuracy": accuracy,
        "interval": wilson_interval(accuracy, len(results)),
        "accuracy_norm": float(np.mean([result.is_right(by_length=True) for result in results])),
        "chance": float(np.mean((counts > 1) / counts)),
        "questions": len(results),
        "skipped": len(questions) - len(results),
        "cropped": sum(result.cropped for result in results),
    }
    if (counts == 1).all():
        card["perplexity"] = math.exp(min(700, -np.mean([r.of_choices for r in results])))
    return card
