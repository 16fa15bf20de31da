"""Raw text to shards against nanoGPT's recipe, curation against datatrove, and the loader.

    python -m bench.preparing --data=FOLDER

The peers need `pip install datasets datatrove[processing] orjson spacy`. Linux only.
"""

import json
import os
import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil

from slmkit import data
from slmkit import tokenizer as tokenizers
from slmkit.common.flags import read_options
from slmkit.common.messages import table
from slmkit.data.corpus import kept_documents
from slmkit.data.splitting import duplicates
from slmkit.preparation.stages import TOKENIZER_SAMPLE_BYTES

from . import data_peers
from .common import alone, command, hardware, has_peer, run_benchmark, timed, watched
from .tokenizing import first_texts

FILTERS: dict[str, Any] = dict(min_chars=200, max_chars=200_000, drop_pattern="lorem ipsum")
EDIT_SHARES = (0.002, 0.01, 0.02, 0.2)  # of a copy's words; the last makes it a different text


@dataclass(frozen=True, kw_only=True)
class Options:
    """Preparation"""

    data: str = ""
    """A file or folder of varied text."""
    megabytes: int = 500
    """How much of it to turn into shards."""
    curation_megabytes: int = 50
    """How much of it to filter and search for near copies."""
    loader_megabytes: int = 10_000
    """The size of the shard that the loader reads."""
    parts: tuple[str, ...] = ("shards", "curation", "loader")
    """What to measure."""


def write_lines(folder: Path, texts: list[str]) -> Path:
    """In several files, since the peers share out their work by file."""
    folder.mkdir()
    for part, rows in enumerate(np.array_split(np.arange(len(texts)), 8)):
        with open(folder / f"{part}.jsonl", "w") as file:
            file.writelines(json.dumps({"id": str(n), "text": texts[n]}) + "\n" for n in rows)
    return folder


def shards(options: Options, work: Path) -> None:
    texts = first_texts(options.data, options.megabytes)
    size, bpe = sum(len(text.encode()) for text in texts), work / "bpe"
    tokenizers.train(texts[:: 1 + 4 * size // TOKENIZER_SAMPLE_BYTES], 8192).save(bpe)
    whole, tenth = write_lines(work / "whole", texts), write_lines(work / "tenth", texts[::10])
    prepare = partial(command, "prepare.py", "tiny", tokenizer=bpe)
    jobs = {
        "slmkit, a tenth of the text": partial(prepare, data=tenth, cache_dir=work / "a"),
        "slmkit, tiktoken": partial(prepare, data=whole, cache_dir=work / "b"),
        "slmkit, again": partial(prepare, data=whole, cache_dir=work / "b"),
        "slmkit, gigatoken": partial(prepare, data=whole, cache_dir=work / "c", gigatoken=True),
    }
    if has_peer("datasets"):
        peer = partial(alone, data_peers.map_to_shard, whole, bpe, work / "d")
        jobs["datasets.map, tiktoken"] = peer
    rows = [[name, *watched(job)] for name, job in jobs.items()]
    print(table([[f"{size / 1e6:.0f} MB to shards", "seconds", "peak MB a process"], *rows]))


def plant_copies(texts: list[str]) -> tuple[list[str], list[float]]:
    """Adds edited copies of texts that had none. Pair N ends in `firstN` and `secondN`.

    Also returns each pair's share of replaced words.
    """
    rng, texts, signatures = (
        random.Random(0),
        list(texts),
        duplicates.signatures([t.encode() for t in texts]),
    )
    copied = set(duplicates.near_copies(signatures).ravel().tolist())
    single = [n for n, text in enumerate(texts) if 2000 < len(text) < 100_000 and n not in copied]
    chosen = rng.sample(single, min(800, len(single)))
    shares = [EDIT_SHARES[pair % len(EDIT_SHARES)] for pair in range(len(chosen))]
    for pair, (n, share) in enumerate(zip(chosen, shares, strict=True)):
        words = (
            f"w{rng.random()}"[::2] if w and rng.random() < share else w
            for w in texts[n].split(" ")
        )
        texts.append(" ".join(words) + f"\nsecond{pair}")
        texts[n] += f"\nfirst{pair}"
    return texts, shares


def _curate(folder: Path, cache: Path) -> list[str]:
    source = data.Source(
        name="a", paths=(str(folder),), redact=(), drop_near_duplicates=True, **FILTERS
    )
    with data.start_workers() as workers:
        corpus = data.build_corpus([source], data.Places(cache), data.Shares(0, 0), workers)
    units = corpus.units("a")
    return [d.text[-12:] for unit in units for _, d in kept_documents(*unit)]


def curation(options: Options, work: Path) -> None:
    texts, planted = plant_copies(first_texts(options.data, options.curation_megabytes))
    folder = write_lines(work / "planted", texts)
    edits = (f"{share:.1%} edited" for share in EDIT_SHARES)
    size = sum(len(text.encode()) for text in texts) / 1e6
    rows = [[f"{size:.0f} MB: pairs found", "seconds", *edits, "precision"]]
    jobs: dict[str, Any] = {"slmkit": _curate}
    if has_peer("datatrove"):
        jobs["datatrove"] = partial(data_peers.curate, **FILTERS)
    for name, job in jobs.items():
        seconds, endings = timed(alone, job, folder, work / name)
        kept = {ending.rpartition("\n")[2] for ending in endings}
        gone = [s for n, s in enumerate(planted) if not {f"first{n}", f"second{n}"} <= kept]
        recall = (f"{gone.count(s) / planted.count(s):.1%}" for s in EDIT_SHARES)
        rows.append(
            [name, f"{seconds:.1f}", *recall, f"{1 - gone.count(EDIT_SHARES[-1]) / len(gone):.1%}"]
        )
    print(table(rows))


def loader(options: Options, work: Path) -> None:
    path, block = work / "0-train.bin", os.urandom(10**4 * options.loader_megabytes)
    with open(path, "wb") as file:
        file.writelines([block] * 100)
    os.sync()
    stand_in: Any = SimpleNamespace(
        tokens=lambda _: {"a": 50 * len(block)}, path=lambda *_: path, masked=False, id_type="<u2"
    )
    rows, process = data.Loader(stand_in, {"a": 1.0}, 512, 0).batch, psutil.Process()
    before = process.memory_info().rss
    seconds, _ = timed(lambda: [len(rows(step * 256, 256)) for step in range(2000)])
    grown = (process.memory_info().rss - before) / 1e6
    speed = 2000 * 256 * 512 / seconds / 1e6
    print(f"loader, {options.loader_megabytes:,} MB of shards: {speed:.0f}M tokens/s")
    print(f"resident memory grew by {grown:.1f} MB")


def main(argv: list[str]) -> None:
    options = read_options(Options, argv, __doc__)
    print(hardware())
    for part in options.parts:
        with TemporaryDirectory() as work:
            {"shards": shards, "curation": curation, "loader": loader}[part](options, Path(work))


if __name__ == "__main__":
    run_benchmark(main)
