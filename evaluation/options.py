"""The settings of `evaluate.py`, and reading the questions that they name."""

from dataclasses import dataclass

from slmkit.common.errors import UserError
from slmkit.data import Reading
from slmkit.preparation.sources import places_of
from slmkit.settings.choice import RunOptions

from .questions import Question, read_questions
from .tasks.reading import read_task, task_names

Questions = dict[str, list[Question]]  # by file, or by task


@dataclass(frozen=True, kw_only=True)
class Options(RunOptions, Reading):
    """Evaluation (give several runs, with commas or a glob, to set them side by side)"""

    data: tuple[str, ...] = ()
    """Files, folders or globs to score, instead of the run's test split."""
    choices: tuple[str, ...] = ()
    """Multiple-choice or minimal-pair files to measure accuracy on, instead of the test split."""
    tasks: tuple[str, ...] = ()
    """The benchmarks to score: hellaswag, arc_easy, arc_challenge, piqa, winogrande, lambada,
    blimp, mmlu, or all."""
    shots: int = 0
    """Score tasks few-shot: put this many solved examples before each question."""
    limit: int | None = None
    """With tasks: score the first so many questions of each (of each part, in BLiMP and MMLU)."""
    hub_dir: str | None = None
    """With tasks: a folder with copies of hub files, as OWNER/NAME/FILE, instead of downloading."""
    columns: tuple[str, ...] = ()
    """The keys of a choice file in another layout, as in question=stem,choices=opts,answer=key."""
    samples: int | None = None
    """Write this many samples and judge them. By default 100 for a chat model, else none."""
    max_new_tokens: int = 400
    """The most tokens in a sample."""
    report: str | None = None
    """Instead of scoring, write an HTML report here, with the runs on shared charts."""
    cache_dir: str | None = None
    """The folder for downloads, and for the test split if its shards are gone. By default it is as
    in train.py."""
    json: bool = False
    """Print the scores as JSON: an object, or for several runs a list of them."""

    def __post_init__(self) -> None:
        if (self.samples or 0) < 0 or self.max_new_tokens < 1:
            raise UserError("samples must be 0 or more, and max_new_tokens at least 1")
        if self.shots < 0 or (self.limit is not None and self.limit < 1):
            raise UserError("shots must be 0 or more, and limit at least 1")
        if self.columns and not self.choices:
            raise UserError("columns names the keys of choice files, so it needs --choices")
        if (self.shots or self.limit or self.hub_dir) and not self.tasks:
            raise UserError("shots, limit and hub_dir are for benchmarks, so they need --tasks")
        task_names(self.tasks)  # which refuses an unknown one

    def read_choices_and_tasks(self) -> tuple[Questions, Questions]:
        places = places_of(self.cache_dir, self.hub_dir)
        choices = {path: read_questions(path, places, self.columns, self) for path in self.choices}
        names = task_names(self.tasks)
        return choices, {name: read_task(name, places, self.shots, self.limit) for name in names}
