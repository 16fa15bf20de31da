"""Packing, preparing conversations and tuning on them, against a heap packer and TRL.

    python -m bench.chatting --data=CHAT_FILES --out_dir=BASE_RUN

The peer needs `pip install trl`. Linux only.
"""

import heapq
import json
import random
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from slmkit import data
from slmkit.common.flags import read_options
from slmkit.common.messages import table
from slmkit.data.formats.chats import messages_of
from slmkit.preparation.sources import read_files
from slmkit.runs.lookup import find_run
from slmkit.runs.run import Run

from .common import (
    alone,
    command,
    hardware,
    has_peer,
    peak_megabytes,
    run_benchmark,
    timed,
    watched,
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Chat"""

    data: str = ""
    """A file or folder of conversations."""
    out_dir: str | None = None
    """The base run to tune. By default the newest."""
    chats: int = 1_000_000
    """How many to prepare. They are made by joining the given ones at random."""
    peer_chats: int = 1_000_000
    """How many of them TRL prepares. slmkit is timed on this number too."""
    lengths: int = 10_000_000
    """How many examples to pack."""
    steps: int = 100
    """How long to tune. The first fifth is not timed."""
    parts: tuple[str, ...] = ("packing", "preparing", "tuning")
    """What to measure."""


def _heap_rows(lengths: np.ndarray, capacity: int) -> int:
    """Longest first, each into the emptiest open row."""
    used, rows = [(0, 0)], [[]]  # type: ignore[var-annotated]
    order = np.argsort(-lengths, kind="stable")
    for number, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if used[0][0] + length > capacity:
            heapq.heappush(used, (length, len(rows)))
            rows.append([number])
        else:
            rows[heapq.heapreplace(used, (used[0][0] + length, used[0][1]))[1]].append(number)
    return len(rows)


def _pack(count: int, capacity: int, ours: bool) -> list[object]:
    lengths = np.random.default_rng(0).lognormal(np.log(capacity / 8), 0.9, count)
    lengths = lengths.clip(1, capacity).astype(np.int64)
    start = time.perf_counter()
    rows = len(data.pack(lengths, capacity)[1]) - 1 if ours else _heap_rows(lengths, capacity)
    seconds, full = time.perf_counter() - start, lengths.sum() / rows / capacity
    name = f"rows of {capacity:,}, {'slmkit' if ours else 'a heap'}"
    return [name, f"{seconds:.2f}", round(peak_megabytes()), f"{full:.2%}"]


def packing(options: Options, work: Path) -> None:
    rows = [
        alone(_pack, options.lengths, capacity, ours)
        for capacity in (2048, 32_768)
        for ours in (True, False)
    ]
    print(table([[f"{options.lengths:,} lengths", "seconds", "peak MB", "full"], *rows]))


def _chats(options: Options) -> list[Any]:
    documents = read_files(options.data, data.Reading(), chat=True)
    return [messages_of(text) for text in dict.fromkeys(document.text for document in documents)]


def _write(path: Path, chats: Any) -> Path:
    with open(path, "w") as file:
        file.writelines(json.dumps({"messages": messages}) + "\n" for messages in chats)
    return path


def _tune(base: Path, path: Path, to: Path, **flags: object) -> Run:
    command("train.py", "chat", init_from=base, data=path, out_dir=to, device="cpu", **flags)
    return Run(to)


def _trl(model: Path, path: Path, work: Path, steps: int, **options: Any) -> float:
    """Prepare as SFTTrainer does, then take `steps`. Returns the real tokens a second."""
    import datasets
    import trl

    from slmkit.data.workers import usable_cores

    datasets.disable_progress_bars()
    records = datasets.Dataset.from_json(str(path), cache_dir=str(work))
    options |= dict(use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[])
    options |= dict(
        max_steps=steps or 1, save_strategy="no", disable_tqdm=True, logging_steps=10**6
    )
    config = trl.SFTConfig(str(work), dataset_num_proc=usable_cores(), **options)
    trainer = trl.SFTTrainer(str(model), config, train_dataset=records)
    if not steps:
        return 0.0
    seconds, _ = timed(trainer.train)
    return trainer.state.log_history[-1]["num_tokens"] / seconds


def _exported(base: Path, path: Path, work: Path) -> Path:
    """The base model with its chat template, for TRL."""
    command(
        "export.py", out_dir=_tune(base, path, work / "one", max_iters=1).folder, to=work / "hf"
    )
    return work / "hf"


def preparing(options: Options, work: Path) -> None:
    chats, rng, base = _chats(options), random.Random(0), find_run(options.out_dir).folder
    short = [messages for messages in chats if messages[0]["role"] == "user"]
    model, rows = _exported(base, _write(work / "few.jsonl", chats), work), []
    for count in sorted({options.peer_chats, options.chats}):
        joined = (rng.choice(short) + rng.choice(short) for _ in range(count))
        path = _write(work / f"{count}.jsonl", joined)
        flags = dict(init_from=base, data=path, block_size=2048, cache_dir=work / f"cache{count}")
        rows.append(
            [f"slmkit, {count:,}", *watched(partial(command, "prepare.py", "chat", **flags))]
        )
        if count == options.peer_chats and has_peer("trl"):
            peer = partial(_trl, model, path, work / "trl", 0, packing=True, max_length=2048)
            rows.append([f"TRL, {count:,}", *watched(partial(alone, peer))])
    print(table([["chats to packed rows", "seconds", "peak MB a process"], *rows]))


def tuning(options: Options, work: Path) -> None:
    """All score every token here, so that scored tokens are real tokens for TRL too."""
    base, path = find_run(options.out_dir), _write(work / "chats.jsonl", _chats(options))
    speeds, context = {}, base.model_config.block_size
    for name, rows in {"packed": 8, "padded": 32}.items():  # about as many tokens in a step
        flags = dict(packing=name, batch_size=rows, max_iters=options.steps, loss_on="all")
        metrics = _tune(
            base.folder, path, work / name, compile=name == "packed", **flags
        ).read_metrics()
        warm, last = metrics[options.steps // 5], metrics[-1]
        tokens, seconds = (last[key] - warm[key] for key in ("tokens", "train_seconds"))
        speeds[f"slmkit, {name}"] = tokens / seconds
    if has_peer("trl"):
        job = _exported(base.folder, path, work), path, work / "trl", options.steps * 2 // 5
        for name, rows in {"packed": 8, "padded": 32}.items():
            peer: Any = dict(packing=name == "packed", per_device_train_batch_size=rows)
            speeds[f"TRL, {name}"] = alone(partial(_trl, *job, max_length=context, **peer))
    print(table([["tuning", "scored tokens/s"], *([n, round(s)] for n, s in speeds.items())]))


def main(argv: list[str]) -> None:
    options = read_options(Options, argv, __doc__)
    print(hardware())
    for part in options.parts:
        with TemporaryDirectory() as work:
            {"packing": packing, "preparing": preparing, "tuning": tuning}[part](
                options, Path(work)
            )


if __name__ == "__main__":
    run_benchmark(main)
