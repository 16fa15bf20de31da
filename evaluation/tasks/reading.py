"""A benchmark's files as questions, with few-shot examples before them."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

from slmkit import data
from slmkit.common.errors import UserError
from slmkit.common.messages import say
from slmkit.data.formats.readers import read_records

from ..questions import Question
from .catalog import GROUPS, TASKS, Task

EXAMPLES_SEED = 1234  # lm-evaluation-harness's, so that both draw the same examples
Subjects = dict[str, list[Question]]  # by subject; a task without subjects has the one named ""


def task_names(asked: Sequence[str]) -> list[str]:
    names = []
    for spelled in asked:
        name = spelled.strip().lower().replace("-", "_")
        if name not in TASKS and name not in GROUPS:
            raise UserError(
                f"there is no task {spelled}; there are {', '.join(TASKS)}, arc and all. "
                "--choices scores a file of your own"
            )
        names += GROUPS.get(name, [name])
    return list(dict.fromkeys(names))


def _read_file(task: Task, places: data.Places, name: str) -> Subjects:
    address = f"hf://datasets/{task.data_set}/{name}"
    source = data.Source(name=name, paths=(address,), chat=True)  # a chat's record is read whole
    (file,), _ = data.list_files(source, places)
    subjects: Subjects = defaultdict(list)
    for place, record in read_records(source, file, ()):
        try:
            question, subject = task.question(record), record["subject"] if task.heading else ""
            if not 0 <= question.answer < len(question.choices):
                raise ValueError("its answer names no choice")
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{file.name}, {place} is not as the task has it: {error!r}") from None
        subjects[subject].append(question)
    if not subjects:
        raise UserError(f"{file.name} holds no questions")
    return subjects


def _solved(question: Question) -> str:
    context, choices, answer, continuation = question
    return " ".join(filter(None, [context, choices[answer], continuation])) + "\n\n"


def _examples(task: Task, own: list[Question], pool: list[Question], shots: int) -> Iterator[str]:
    """For each of the `own` questions. None is ever its own example."""
    same_file = task.examples in task.files
    if shots > (most := max(0, len(pool) - task.spare)):
        raise UserError(f"shots can be at most {most} for {task.data_set.partition('@')[0]}")
    rng = random.Random(EXAMPLES_SEED)
    for question in own:
        drawn = pool if task.heading or not shots else rng.sample(pool, shots + task.spare)
        others = (example for example in drawn if not (same_file and example == question))
        yield "".join(map(_solved, islice(others, shots)))


def _after(opening: str, question: Question) -> Question:
    if question.continuation:
        return question._replace(choices=[opening + choice for choice in question.choices])
    return question._replace(context=opening + question.context)


def read_task(name: str, places: data.Places, shots: int, limit: int | None) -> list[Question]:
    """With a `limit`, the first so many of each file, or of each subject."""
    task, questions = TASKS[name], []
    if shots and not task.examples:
        say(f"{name} has no few-shot form, so it is scored without examples")
    shots = shots if task.examples else 0
    pools = _read_file(task, places, task.examples) if shots and task.examples else {}
    with ThreadPoolExecutor(8) as threads:  # many small downloads
        for subjects in threads.map(partial(_read_file, task, places), task.files):
            for subject, own in subjects.items():
                heading = task.heading.format(subject=subject.replace("_", " "))
                examples = _examples(task, own[:limit], pools.get(subject, []), shots)
                questions += [_after(heading + e, q) for e, q in zip(examples, own, strict=False)]
    return questions
