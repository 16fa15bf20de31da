"""Everything that evaluate.py says of a run."""

from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import Any

from slmkit.common.device import place
from slmkit.common.messages import say, table
from slmkit.inference.scores import Score, has_targets, score_documents
from slmkit.model import GPT
from slmkit.runs.run import Run
from slmkit.runs.stages import stages_of

from . import samples
from .choices import score_questions
from .held_out import (
    Documents,
    borrowed_split,
    file_documents,
    shards_for_testing,
    split_documents,
    trained_shares,
)
from .labels import differing_settings, labels, shown
from .options import Options, Questions
from .preferences import held_out_pairs, preference_scores, reply_logprobs
from .tasks.scoring import score_tasks

Card = dict[str, Any]


def _held_out(run: Run, options: Options) -> dict[str, Documents]:
    if options.data:
        return {
            path: file_documents(run, path, options, options.cache_dir) for path in options.data
        }
    return split_documents(run, options.cache_dir)


def _judge_samples(run: Run, model: GPT, options: Options, count: int) -> Card:
    tokenizer, length = run.tokenizer, options.max_new_tokens
    prompts = [tokenizer.encode_prompt("")] * count
    if run.settings.chat:
        in_turn = chain.from_iterable(zip_longest(*_held_out(run, options).values()))
        prompts = samples.chat_prompts(filter(None, in_turn), count)
        if not prompts:  # it was scored on plain text
            return {}
    card: Card = {
        "count": len(prompts),
        **samples.judge(model, tokenizer, prompts, length, run.shards()),
    }
    if not run.settings.chat and any(stage.get("python") for stage in stages_of(run)):
        card["python_parses"] = samples.python_that_parses(model, tokenizer, count, length)
    return card


def _add_trained_shares(card: Card, run: Run, options: Options) -> None:
    found = trained_shares(run, options.data, options, options.cache_dir)
    for path, (trained, size) in found.items():
        card["sources"][path]["trained_share"] = trained / max(size, 1)
    if found:
        trained, size = map(sum, zip(*found.values(), strict=True))
        card["trained_share"] = trained / max(size, 1)


def _preferences(run: Run, model: GPT, options: Options) -> Card:
    pairs = held_out_pairs(shards_for_testing(run, options.cache_dir), "test")
    reference = place(run.load_base(), options.device, options.dtype or "float32")
    gains = reply_logprobs(model, pairs) - reply_logprobs(reference, pairs)
    return preference_scores(gains, run.settings.beta)


def _trained(run: Run) -> Card:
    step, tokens, seconds = run.progress()
    return {"step": step, "tokens": tokens, "train_seconds": seconds} if tokens else {}


def score_run(
    run: Run, model: GPT, options: Options, questions: Questions, tasks: Questions, split_of: Run
) -> Card:
    """`split_of` is the run whose test split to use."""
    card: Card = {"run": run.name, "parameters": model.config.parameters, "trained": _trained(run)}
    asks_questions = bool(questions or tasks)
    if options.data or not asks_questions and (split_of.has_test_split or not options.samples):
        if options.data or split_of is run:
            sources = _held_out(run, options).items()
        else:
            sources = borrowed_split(run, split_of, options.cache_dir).items()
        scores = {
            name: score
            for name, found in sources
            if (score := score_documents(model, run.tokenizer, filter(has_targets, found))).tokens
        }
        if scores:  # prompts may come without replies
            card |= sum(scores.values(), Score()).as_dict()
        if run.settings.preferences and not options.data:
            card["preferences"] = _preferences(run, model, options)
        card["sources"] = {name: score.as_dict() for name, score in scores.items()}
        if options.data:
            _add_trained_shares(card, run, options)
        card["test_split"] = None if options.data else split_of.config["corpus_digest"]
        if not run.tokenizer.lossless:
            say(f"{run.name}'s tokenizer loses text, so its bits per byte compare with no other's")
    usual_count = 100 if run.settings.chat and not asks_questions else 0
    if count := usual_count if options.samples is None else options.samples:
        card["samples"] = _judge_samples(run, model, options, count)
    if questions:
        card["choices"] = {
            p: score_questions(model, run.tokenizer, q, p) for p, q in questions.items()
        }
    return card | (score_tasks(model, run.tokenizer, tasks) if tasks else {})


def score_runs(
    runs: list[Run], options: Options, questions: Questions, tasks: Questions
) -> list[Card]:
    """A pretrained model is scored on the test split of the first run that has one."""
    lender = next((run for run in runs if run.has_test_split), None)
    cards, splits = [], dict[str, str]()
    for run, label, settings in zip(runs, labels(runs), differing_settings(runs), strict=True):
        split_of = lender if lender and run.config.get("imported_from") else run
        model = place(run.load_model(), options.device, options.dtype or "float32")
        card = score_run(run, model, options, questions, tasks, split_of)
        del model  # before the next is loaded
        if card.get("test_split") and (tokens := split_of.config["shards_digest"]):
            # A run that goes on from another has a corpus of its own, but maybe the same shards.
            card["test_split"] = splits.setdefault(tokens, card["test_split"])
        cards.append(card | ({"label": label, "settings": settings} if runs[1:] else {}))
    return cards


def _with_interval(score: float, interval: list[float]) -> str:
    return "{:.1%} ({:.1%} to {:.1%})".format(score, *interval)


def _question_lines(name: str, score: Card) -> Iterator[tuple[str, object]]:
    metric = score.get("metric", "accuracy")
    words = "accuracy by length" if metric == "accuracy_norm" else "accuracy"
    yield f"{name}: {words}", _with_interval(score[metric], score["interval"])
    yield f"{name}: chance", f"{score['chance']:.1%}"
    if "perplexity" in score:
        yield f"{name}: perplexity", f"{score['perplexity']:,.1f}"
    if score["skipped"] or score["cropped"]:
        yield f"{name}: questions scored", score["questions"]
    if score["skipped"]:
        yield f"{name}: skipped, a choice is too long", score["skipped"]
    if score["cropped"]:
        yield f"{name}: cropped to fit the context", score["cropped"]


def _lines(card: Card, split_label: str) -> Iterator[tuple[str, object]]:
    yield from ((name, shown(name, value)) for name, value in card.get("settings", {}).items())
    yield "parameters", card["parameters"]
    if trained := card["trained"]:
        yield "training: tokens", trained["tokens"]
        yield "training: seconds", round(trained["train_seconds"])
    sources = card.get("sources", {})
    for source, score in (sources | {"all": card} if len(sources) > 1 else sources).items():
        name = source + split_label
        yield f"{name}: tokens", score["tokens"]
        yield f"{name}: loss", f"{score['loss']:.4f}"
        yield f"{name}: perplexity", f"{score['perplexity']:.2f}"
        yield f"{name}: bits per byte", f"{score['bits_per_byte']:.4f}"
        if "trained_share" in score:
            yield f"{name}: share trained on", f"{score['trained_share']:.0%}"
    if preferences := card.get("preferences"):
        yield "preferences: pairs", preferences["pairs"]
        yield "preferences: accuracy", f"{preferences['accuracy']:.1%}"
    for name, value in card.get("samples", {}).items():
        if not isinstance(value, str):
            yield (
                f"samples: {name.replace('_', ' ')}",
                value if type(value) is int else f"{value:.1%}",
            )
    for name, score in [*card.get("choices", {}).items(), *card.get("tasks", {}).items()]:
        yield from _question_lines(name, score)
    if "centred_average" in card:
        yield "centred average", _with_interval(card["centred_average"], card["centred_interval"])


def describe(cards: list[Card]) -> str:
    """A column for each run. Scores on different texts never share a row."""
    splits = list(dict.fromkeys(card.get("test_split") for card in cards))
    marks = {split: f" (split {n})" if splits[1:] else "" for n, split in enumerate(splits, 1)}
    if splits[1:]:
        say("these runs hold out different text; to compare them, score both with --data=PATH")
    columns = [dict(_lines(card, marks[card.get("test_split")])) for card in cards]
    rows = [[name, *(c.get(name, "") for c in columns)] for name in dict.fromkeys(chain(*columns))]
    return table([["", *(card["run"] for card in cards)], *rows])
