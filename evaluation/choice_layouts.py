"""How each benchmark lays out a question in a record."""

import re
from collections.abc import Sequence
from itertools import takewhile
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from .choice_fields import Fields, NotAQuestion, as_text, unpacked

_COPA_LINKS = {"cause": "because", "effect": "therefore"}


class Posed(NamedTuple):
    """A question, before its answer is known."""

    context: str
    choices: list[str]
    labels: Sequence[str] = ()  # what the answer calls each choice, where the layout says
    continuation: str = ""


def one_for_each_question(record: Any) -> list[dict[str, Any]]:
    """RACE has several questions for an article, in parallel lists or under `problems`."""
    if not isinstance(record, dict):
        raise NotAQuestion("a record must have keys")
    shared = dict(record)
    if isinstance(problems := unpacked(shared.pop("problems", None)), list):
        if not all(isinstance(problem, dict) for problem in problems):
            raise NotAQuestion("each of the problems must have keys")
        return [shared | {str(key): value for key, value in own.items()} for own in problems]
    if not isinstance(questions := unpacked(record.get("questions")), list):
        return [record]
    shared = dict(record)
    del shared["questions"]
    options = unpacked(shared.pop("options", None))
    answers = unpacked(shared.pop("answers", None)) or [None] * len(questions)
    if not all(
        isinstance(each, list) and len(each) == len(questions) for each in (options, answers)
    ):
        raise NotAQuestion("questions, options and answers must be lists of one length")
    return [
        shared | {"question": question, "options": choices, "answer": answer}
        for question, choices, answer in zip(questions, options, answers, strict=True)
    ]


def pose_pair(fields: Fields) -> Posed | None:
    """A minimal pair, with the good sentence first."""
    if "choices" in fields.columns:
        return None
    pair = [fields.part("good"), fields.part("bad")]
    if not all(isinstance(sentence, str) for sentence in pair):
        return None
    question = as_text(fields.part("question"), "the question").strip(" ")
    sentences = [as_text(sentence, "a sentence").strip() for sentence in pair]
    return Posed(_context(fields, question, optional=True), sentences)


def pose(fields: Fields) -> Posed:
    if fields.columns.keys() & {"question", "choices"}:
        return _general(fields)
    if fields.has("sentence", "option1", "option2"):
        return _winogrande(fields)
    if fields.has("premise", "question", "choice1", "choice2"):
        return _copa(fields)
    if fields.has("activity_label", "endings"):
        return _hellaswag(fields)
    return _general(fields)


def _winogrande(fields: Fields) -> Posed:
    before, blank, after = fields.text("sentence").partition("_")
    if not blank:
        raise NotAQuestion("the sentence has no _ for the options to fill")
    options, labels = [fields.text("option1"), fields.text("option2")], ["1", "2"]
    if not after:
        return Posed(before.strip(), options, labels)
    contexts = [before + option for option in options]
    return Posed("", contexts, labels, after.strip())


def _copa(fields: Fields) -> Posed:
    if not (link := _COPA_LINKS.get(fields.text("question").casefold())):
        raise NotAQuestion("the question must be cause or effect, as in COPA")
    sentences = [fields.text("choice1"), fields.text("choice2")]
    clauses = [sentence[0].lower() + sentence[1:] for sentence in sentences]
    return Posed(f"{fields.text('premise').removesuffix('.')} {link}", clauses)


def without_wikihow_tags(text: str) -> str:
    """To the very spaces as lm-evaluation-harness has it, so that scores compare."""
    sentences = ". ".join(text.strip().split(" [title]"))
    return re.sub(r"\[[^]\n]*]", "", sentences).replace("  ", " ")


def _hellaswag(fields: Fields) -> Posed:
    if fields.has("ctx_a", "ctx_b"):
        subject = as_text(fields.take("ctx_b"), "ctx_b")
        scene = f"{fields.text('ctx_a')} {subject.capitalize()}"
        fields.used.add("ctx")  # the same words in one piece
    else:
        scene = fields.text("ctx")
    context = without_wikihow_tags(f"{fields.text('activity_label')}: {scene}")
    endings, _ = _listed_choices(fields.take("endings"))
    return Posed(context, [without_wikihow_tags(ending) for ending in endings])


def _listed_choices(value: Any) -> tuple[list[str], list[str]]:
    """The texts, and their labels if they have any."""
    texts, labels = unpacked(value), []
    if isinstance(texts, dict) and "text" in texts:  # ARC on the hub
        texts, labels = texts["text"], texts.get("label", [])
    elif isinstance(texts, dict):  # {"A": ..., "B": ...}
        texts, labels = list(texts.values()), list(texts)
    elif isinstance(texts, list) and all(isinstance(choice, dict) for choice in texts):  # ARC
        labels = [choice["label"] for choice in texts if "label" in choice]
        texts = [choice.get("text") for choice in texts]
    if not isinstance(texts, list) or any(isinstance(text, list) for text in texts):
        raise NotAQuestion("the choices must be a list of texts")
    if not isinstance(labels, list) or len(labels) not in (0, len(texts)):
        raise NotAQuestion("each choice must have one label")
    return [as_text(text, "a choice") for text in texts], [as_text(n, "a label") for n in labels]


def _from_columns(values: list[Any]) -> list[str]:
    """A table leaves its last cells empty where a question has fewer choices."""
    texts = [as_text(value, "a choice").strip() for value in values]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def _choices(fields: Fields) -> tuple[list[str], Sequence[str]]:
    listed = fields.part("choices")
    if len(fields.columns.get("choices", ())) > 1:
        return _from_columns(listed), ()
    if listed is not None:
        return _listed_choices(listed)
    if fields.has("context_options"):
        return _listed_choices(fields.take("context_options"))
    if fields.has("sol1", "sol2"):
        return [fields.text("sol1"), fields.text("sol2")], ()
    texts = _from_columns([fields.take(letter) for letter in takewhile(fields.has, LETTERS)])
    return texts, LETTERS[: len(texts)]


def _split_off_choices(text: str) -> tuple[str, list[str], Sequence[str]]:
    """ARC's CSV files end each question with its choices.

    >>> _split_off_choices("Is gas (A) light? (A) yes (B) no")
    ('Is gas (A) light?', ['yes', 'no'], 'AB')
    """
    labels = max(LETTERS, "123456789", key=lambda labels: text.rfind(f"({labels[0]})"))
    question, _, rest = text.rpartition(f"({labels[0]})")
    choices = []
    for next_label in labels[1:]:
        choice, found, rest = rest.partition(f"({next_label})")
        choices.append(choice.strip())
        if not found:
            break
    return question.strip(), choices, labels[: len(choices)]


def _context(fields: Fields, question: str, optional: bool) -> str:
    passage = as_text(fields.part("passage"), "the passage").strip(" ")
    if question.strip():
        return f"{passage.rstrip()}\n{question}" if passage.strip() else question
    if optional or fields.columns.get("question") == []:
        return passage
    # A context may be all there is to continue, unless other words could be the question.
    other_words = any(" " in text or not text.isascii() for text in fields.left_out().values())
    question_is_blank = "question" in fields.columns or fields.has("question")
    is_context = bool(passage.strip() and fields.used & {"context", "ctx"})
    if is_context and not other_words and not question_is_blank:
        return passage
    raise NotAQuestion("found no question")


def _general(fields: Fields) -> Posed:
    choices, labels = _choices(fields)
    question = as_text(fields.part("question"), "the question").strip(" ")
    if not choices and fields.has("answerkey"):
        question, choices, labels = _split_off_choices(question)
    if len(choices) < 2:
        raise NotAQuestion("found no two choices")
    if not labels and fields.has("article", "options"):
        labels = LETTERS[: len(choices)]  # in RACE an option's text, too, may be a letter
    continuation = ""
    if fields.has("context_options") or "continuation" in fields.columns:
        continuation = as_text(fields.part("continuation"), "the continuation").strip()
        if not continuation:
            raise NotAQuestion("found no continuation")
    return Posed(_context(fields, question, bool(continuation)), choices, labels, continuation)
