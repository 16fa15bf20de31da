"""Benchmark scores and speed, beside lm-evaluation-harness on the same model and files.

pip install lm_eval accelerate
python -m bench.tasks --tasks=piqa,arc_easy --limit=200 [--shots=5] [--hub_dir=DIR]
"""

from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np

from slmkit import data
from slmkit.common.flags import read_options
from slmkit.common.messages import say, table
from slmkit.data.formats.readers import read_records
from slmkit.evaluation.tasks.catalog import TASKS
from slmkit.evaluation.tasks.reading import read_task, task_names
from slmkit.preparation.sources import places_of

from .common import alone, hardware, run_benchmark, timed

# Of a task with many parts, one stands for all.
THEIR_NAMES = {
    "lambada": "lambada_openai",
    "blimp": "blimp_adjunct_island",
    "mmlu": "mmlu_abstract_algebra",
}
Measurement = tuple[float, list[float], list[float]]  # seconds, both accuracies, log-likelihoods


@dataclass(frozen=True, kw_only=True)
class Options:
    """The comparison"""

    tasks: tuple[str, ...] = ("all",)
    """As in evaluate.py."""
    model: str = "openai-community/gpt2"
    """On the hub."""
    limit: int = 200
    """Questions of each task."""
    shots: int = 0
    """Examples before each."""
    batch_sizes: tuple[int, ...] = (8, 32)
    """For the harness; its fastest counts."""
    hub_dir: str | None = None
    """As in evaluate.py."""
    device: str = "cpu"
    """For both, in float32."""


def _ours(name: str, options: Options) -> Measurement:
    import slmkit
    from slmkit.evaluation.choices import log_likelihoods

    lm = slmkit.load(options.model, device=options.device)
    questions = read_task(name, places_of(None, options.hub_dir), options.shots, options.limit)
    if name in ("blimp", "mmlu"):
        questions = questions[: len(_records(name, TASKS[name].files[0], options)[: options.limit])]
    log_likelihoods(lm.model, lm.tokenizer, questions[:1])
    seconds, results = timed(log_likelihoods, lm.model, lm.tokenizer, questions)
    scores = [float(np.mean([r.is_right(norm) for r in results])) for norm in (False, True)]
    return seconds, scores, [value for result in results for value in result.of_choices]


def _records(name: str, file_name: str, options: Options) -> list[dict[str, Any]]:
    address = f"hf://datasets/{TASKS[name].data_set}/{file_name}"
    source = data.Source(name=name, paths=(address,), chat=True)
    (file,), _ = data.list_files(source, places_of(None, options.hub_dir))
    records: list[Any] = [record for _, record in read_records(source, file, ())]
    return [r for r in records if r.get("subject", "abstract_algebra") == "abstract_algebra"]


def _theirs(name: str, options: Options, batch_size: int) -> Measurement:
    """Its own task file and code, on the records that we read. Only the model's work is timed."""
    import datasets
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    task = TASKS[name]
    scored = datasets.Dataset.from_list(_records(name, task.files[0], options))
    examples = scored
    if options.shots and task.examples:
        examples = datasets.Dataset.from_list(_records(name, task.examples, options))
    splits = {"test": scored, "validation": scored, "train": examples, "dev": examples}
    model = HFLM(options.model, device=options.device, batch_size=batch_size, dtype="float32")
    real, times = model.loglikelihood, []

    def timed_loglikelihood(requests: list[Any]) -> Any:
        real(requests[:1])
        seconds, results = timed(real, requests)
        times.append(seconds)
        return results

    model.loglikelihood = timed_loglikelihood
    their_name = THEIR_NAMES.get(name, name)
    with patch("datasets.load_dataset", return_value=datasets.DatasetDict(splits)):
        found = lm_eval.simple_evaluate(
            model,
            tasks=[their_name],
            num_fewshot=options.shots,
            limit=options.limit,
            bootstrap_iters=0,
        )
    scores = [found["results"][their_name].get(f"{m},none", np.nan) for m in ("acc", "acc_norm")]
    samples = found["samples"][their_name]
    return sum(times), scores, [value for s in samples for value, _ in s["filtered_resps"]]


def main(argv: list[str]) -> None:
    options = read_options(Options, argv, __doc__)
    header = [
        "task",
        "acc, acc_norm",
        "the harness's",
        "largest gap in nats",
        "s",
        "its s",
        "speed",
    ]
    rows: list[list[object]] = [list(header)]
    for name in task_names(options.tasks):
        seconds, scores, values = alone(_ours, name, options)
        peer = min(alone(_theirs, name, options, size) for size in options.batch_sizes)
        both = ["{:.4f}, {:.4f}".format(*each) for each in (scores, peer[1])]
        gap = np.abs(np.subtract(values, peer[2])).max()
        times = f"{seconds:.1f}", f"{peer[0]:.1f}", f"{peer[0] / seconds:.2f}x"
        rows.append([name, *both, f"{gap:.4f}", *times])
        say(table([rows[0], rows[-1]]))
    print(f"{hardware()}; {options.model}, {options.limit} questions, {options.shots} shots")
    print(table(rows))


if __name__ == "__main__":
    run_benchmark(main)
