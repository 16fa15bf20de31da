"""LoRA, DPO and GRPO against TRL: the same model, records and steps, in float32 on the CPU.

    python -m bench.post_training --data=CHAT_FILES --model=HuggingFaceTB/SmolLM2-135M-Instruct

Each makes one pass over the same records, uncompiled. TRL's fastest of several ways counts.
The peer needs `pip install trl peft`. Linux only.
"""

import json
import random
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

from slmkit import data
from slmkit.common.flags import read_options
from slmkit.common.messages import say, table
from slmkit.data.formats.chats import messages_of
from slmkit.interop.lookup import find_or_import
from slmkit.preparation.sources import read_files
from slmkit.runs.run import Run
from slmkit.settings.config_file import settings_from
from slmkit.settings.request import cache_folder
from slmkit.tokenizer import Chat

from .common import alone, command, hardware, has_peer, peak_megabytes, run_benchmark

RANK, GROUP, BETA = 8, 8, 0.1
LEARNING_RATE = 1e-6  # so low that both go on writing replies of the same length
Record = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Post-training"""

    data: str = ""
    """A file or folder of conversations. A pair's rejected reply is that of another one."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A chat model: a name on the hub, or a run without token tables, which an export widens."""
    records: int = 32
    """How many LoRA and DPO train on. GRPO takes a quarter as many prompts."""
    batch_size: int = 8
    """Records in a step; for GRPO, a quarter as many prompts."""
    block_size: int = 256
    """The most tokens in a record."""
    max_new_tokens: int = 64
    """The longest reply in GRPO."""
    parts: tuple[str, ...] = ("lora", "dpo", "grpo")
    """What to measure."""


def _records(options: Options, run: Run) -> dict[str, list[Record]]:
    chat, exchanges = Chat(run.tokenizer), {}
    for document in read_files(options.data, data.Reading(), chat=True, quiet=True):
        turns = [turn for turn in messages_of(document.text) if turn["role"] != "system"][:2]
        if [turn["role"] for turn in turns] != ["user", "assistant"] or not turns[1]["content"]:
            continue
        ids, ((start, end),) = chat.encode(turns)
        # Any reply must fit after any prompt.
        if start <= options.block_size // 2 and end - start < options.block_size // 2:
            exchanges[turns[0]["content"]] = turns
    chosen = random.Random(0).sample(list(exchanges.values()), options.records)
    others = chosen[1:] + chosen[:1]
    return {
        "lora": [{"prompt": [asked], "completion": [reply]} for asked, reply in chosen],
        "dpo": [
            {"prompt": [asked], "chosen": [reply], "rejected": [other]}
            for (asked, reply), (_, other) in zip(chosen, others, strict=True)
        ],
        "grpo": [{"prompt": [asked]} for asked, _ in chosen[: options.records // 4]],
    }


def _reward(prompt: str, reply: str, record: Record) -> float:
    return reply.count(" the ")


def _rewards(completions: list[Any], **_: Any) -> list[float | None]:
    """As TRL asks for them."""
    return [_reward("", turns[0]["content"], {}) for turns in completions]


def _ours(part: str, options: Options, base: Path, path: Path, work: Path) -> Record:
    from slmkit.training.job import run_job

    batch = options.batch_size
    flags: Record = dict(init_from=str(base), data=(str(path),), block_size=options.block_size)
    flags |= dict(val_fraction=0, test_fraction=0, redact=(), device="cpu", dtype="float32")
    flags |= dict(optimizer="adamw", learning_rate=LEARNING_RATE, compile=False)
    steps = options.records // batch
    if part == "lora":  # so that a step has the same records; the padding is never computed
        flags |= dict(lora_rank=RANK, packing="padded")
    elif part == "dpo":
        flags |= dict(preferences=True, beta=BETA)
    else:
        flags |= dict(group_size=GROUP, reward=_reward, beta=BETA)
        flags, batch = flags | dict(max_new_tokens=options.max_new_tokens), batch // 4
    flags |= dict(batch_size=batch, max_iters=steps, eval_interval=10**6)
    flags |= dict(checkpoint_interval=steps, checkpoint_minutes=10**6)
    metrics = run_job(work / part, settings_from("chat", flags)[1]).run.read_metrics()
    lengths = [row.get("reply_length", 0) for row in metrics]
    return _result(metrics[-1]["train_seconds"], mean(lengths))


def _result(seconds: float, reply_length: float) -> Record:
    return {"seconds": seconds, "megabytes": peak_megabytes(), "length": reply_length}


def _trl(part: str, options: Options, model: str, path: Path, work: Path, way: Record) -> Record:
    import datasets
    import peft
    import transformers
    import trl

    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    records = datasets.Dataset.from_list(list(map(json.loads, path.read_text().splitlines())))
    settings: Record = dict(use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[])
    settings |= dict(num_train_epochs=1, learning_rate=LEARNING_RATE)
    settings |= dict(save_strategy="no", disable_tqdm=True, logging_strategy="epoch")
    settings |= dict(model_init_kwargs={"dtype": "float32"}, **way)
    if part == "lora":
        adapters = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
        config = trl.SFTConfig(str(work), max_length=options.block_size, **settings)
        trainer: Any = trl.SFTTrainer(model, config, train_dataset=records, peft_config=adapters)
    elif part == "dpo":
        trainer = trl.DPOTrainer(
            model, args=trl.DPOConfig(str(work), beta=BETA, **settings), train_dataset=records
        )
    else:
        settings |= dict(num_generations=GROUP, max_completion_length=options.max_new_tokens)
        trainer = trl.GRPOTrainer(
            model,
            _rewards,
            trl.GRPOConfig(str(work), beta=BETA, **settings),
            train_dataset=records,
        )
    starts = []

    class Stopwatch(transformers.TrainerCallback):
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            starts.append(time.perf_counter())

    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Stopwatch())
    trainer.train()
    seconds = time.perf_counter() - starts[-1]
    return _result(seconds, trainer.state.log_history[-2].get("completions/mean_length", 0))


def _ways(part: str, options: Options) -> dict[str, Record]:
    """One record at a time has no padding, and larger batches have less overhead."""
    step = options.batch_size // 4 * GROUP if part == "grpo" else options.batch_size
    ways: dict[str, Record] = {
        f"{size} at once": {
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": step // size,
        }
        for size in sorted({1, max(1, step // 4), step})
    }
    if part == "lora":
        ways["without padding"] = {"per_device_train_batch_size": step, "padding_free": True}
    return ways


def main(argv: list[str]) -> None:
    options = read_options(Options, argv, __doc__)
    print(hardware())
    run = find_or_import(options.model, cache_folder())
    rows: list[list[object]] = [["", "seconds", "peak MB", "tokens a reply", "speed"]]
    with TemporaryDirectory() as folder:
        work, model, records = Path(folder), options.model, _records(options, run)
        if not run.config.get("imported_from"):
            model = command("export.py", out_dir=run.folder, to=work / "hf").strip()
        for part in options.parts:
            path = work / f"{part}.jsonl"
            path.write_text("".join(json.dumps(record) + "\n" for record in records[part]))
            results = {"slmkit": alone(_ours, part, options, run.folder, path, work)}
            for name, way in _ways(part, options).items() if has_peer("trl") else ():
                results[f"TRL, {name}"] = alone(_trl, part, options, model, path, work, way)
                say(f"{part}, TRL, {name}: {results[f'TRL, {name}']['seconds']:.1f} s")
            # Sampled replies differ a little in length, so their time is compared by the token.
            costs = {name: r["seconds"] / (r["length"] or 1) for name, r in results.items()}
            best = min([cost for name, cost in costs.items() if name != "slmkit"], default=0)
            for name, r in results.items():
                figures = f"{r['seconds']:.2f}", round(r["megabytes"]), round(r["length"]) or ""
                rows.append(
                    [f"{part}: {name}", *figures, f"{best / costs[name]:.2f}x" * (best > 0)]
                )
    print(table(rows))


if __name__ == "__main__":
    run_benchmark(main)
