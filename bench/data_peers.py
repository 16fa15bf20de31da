"""The peers of bench/preparing.py."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from slmkit import tokenizer as tokenizers
from slmkit.data.workers import usable_cores

_load = lru_cache(tokenizers.load)


def _encode(record: dict[str, Any], bpe: str) -> dict[str, Any]:
    tokenizer: Any = _load(bpe)
    return {"ids": [*tokenizer._encoding.encode_ordinary(record["text"]), tokenizer.eos_token_id]}


def map_to_shard(folder: Path, bpe: Path, work: Path) -> None:
    """nanoGPT's recipe, with our vocabulary: load, map tiktoken on every core, write uint16."""
    import datasets

    datasets.disable_progress_bars()
    files, cores = sorted(map(str, folder.iterdir())), usable_cores()
    records = datasets.Dataset.from_json(files, cache_dir=str(work), num_proc=cores)
    encoded = records.map(
        _encode, fn_kwargs={"bpe": str(bpe)}, remove_columns=records.column_names, num_proc=cores
    )
    with open(work / "train.bin", "wb") as file:
        for batch in encoded.with_format("numpy").iter(1024):
            np.concatenate(batch["ids"]).astype(np.uint16).tofile(file)


def curate(
    folder: Path, work: Path, min_chars: int, max_chars: int, drop_pattern: str
) -> list[str]:
    """datatrove's filters and four MinHash stages. Returns how each kept document ends."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline import dedup, filters
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter
    from datatrove.utils.word_tokenizers import WordTokenizer

    class Blanks(WordTokenizer):
        """Many times faster than its default, spaCy."""

        def word_tokenize(self, text: str) -> list[str]:
            return text.split()

        sent_tokenize = span_tokenize = word_tokenize

    config = dedup.minhash.MinhashConfig()
    clean, signatures, pairs, copies, kept = (str(work / name) for name in "abcde")
    filtering = [
        JsonlReader(str(folder)),
        filters.LambdaFilter(lambda document: min_chars <= len(document.text) <= max_chars),
        filters.RegexFilter(drop_pattern),
        JsonlWriter(clean, compression=None),
        dedup.MinhashDedupSignature(signatures, config, language=Blanks()),
    ]
    removing = [
        JsonlReader(clean),
        dedup.MinhashDedupFilter(copies),
        JsonlWriter(kept, compression=None),
    ]
    stages = [
        (filtering, usable_cores()),
        ([dedup.MinhashDedupBuckets(signatures, pairs, config=config)], config.num_buckets),
        ([dedup.MinhashDedupCluster(pairs, copies, config)], 1),
        (removing, usable_cores()),
    ]
    for number, (pipeline, tasks) in enumerate(stages):
        logs, workers = str(work / f"logs{number}"), min(tasks, usable_cores())
        LocalPipelineExecutor(pipeline, tasks, workers, logs, start_method="fork").run()
    lines = (line for path in Path(kept).iterdir() for line in path.read_bytes().splitlines())
    return [json.loads(line)["text"][-12:] for line in lines]
