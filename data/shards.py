"""A corpus as token files. For each source and split there are three, all little-endian:

`.bin` holds the ids as uint16, or as uint32 if the vocabulary needs it; `.idx` the int64 offset
where each document starts, and then the end; `.len` each document's size in UTF-8 bytes, as int64.
Chats have a fourth, `.mask`, with a byte for each id: 1 where it is scored. A preference pair is
two documents, the chosen one first. Prompts have a fifth, `.jsonl`, with what a reward is told.
"""

import json
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from .corpus import Corpus, kept_documents
from .document import Records
from .encoding import CUT, NO_TURN, ChatEncoder, Tokenizer, encode_documents
from .errors import DataError
from .loading.batch import Example
from .splitting.splits import SPLITS
from .splitting.units import read_tally
from .storage import (
    building,
    checksum,
    damaged,
    fingerprint,
    naming,
    read_arrays,
    read_json,
    write_arrays,
    write_json,
)
from .workers import Workers

FORMAT_VERSION = 2
ALWAYS_CHECKED_BYTES = 2**28  # a larger file is read through only if it has been written to since


class Shards:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self.folder = folder
        self.manifest = read_json(folder / "manifest.json", FORMAT_VERSION)
        self.sources: dict[str, dict[str, Any]] = self.manifest["sources"]
        self.masked = "0-train.mask" in self.manifest["files"]
        self.id_type: str = self.manifest.get("id_type", "<u2")
        self.records: Records = self.manifest.get("records", "chats")
        self.per_record = 2 if self.records == "pairs" else 1  # documents
        if self.manifest["tokenizer"] != tokenizer.digest:
            raise DataError(f"the shards in {folder} were written with another tokenizer")
        written = (folder / "manifest.json").stat().st_mtime_ns
        for name, (size, expected) in self.manifest["files"].items():
            path = folder / name
            if not path.is_file() or path.stat().st_size != size:
                raise damaged(path)
            doubtful = size < ALWAYS_CHECKED_BYTES or path.stat().st_mtime_ns > written
            if doubtful and checksum(path) != expected:
                raise damaged(path)

    @property
    def digest(self) -> str:
        """Equal for equal tokens, wherever and whenever they were prepared."""
        return fingerprint(self.manifest["tokenizer"], self.manifest["files"])

    def tokens(self, split: str) -> dict[str, int]:
        """How many there are in each source that has any."""
        counts = {name: source["splits"][split]["tokens"] for name, source in self.sources.items()}
        return {name: count for name, count in counts.items() if count}

    def path(self, name: str, split: str) -> Path:
        return self.folder / f"{list(self.sources).index(name)}-{split}.bin"

    def token_counts(self) -> np.ndarray:
        """How often each id occurs in the training split."""
        return read_arrays(self.folder / "token_counts.safetensors", "counts")[0]

    def offsets(self, name: str, split: str) -> np.ndarray:
        return np.asarray(np.memmap(self.path(name, split).with_suffix(".idx"), "<i8", "r"))

    def read(self, name: str, split: str, spans: Iterable[Sequence[int]]) -> Iterator[Example]:
        """The ids from each start to its end. Their size in bytes is left at 0."""
        path = self.path(name, split)
        with ExitStack() as stack:
            endings = (".bin", ".mask")[: 1 + self.masked]
            files = [stack.enter_context(open(path.with_suffix(e), "rb", 0)) for e in endings]
            for start, end in spans:
                ids, mask = np.empty(end - start, self.id_type), np.empty(end - start, bool)
                for file, array in zip(files, (ids, mask), strict=False):
                    file.seek(start * array.itemsize)
                    if file.readinto(array.data) != array.nbytes:
                        raise damaged(path)
                yield Example(ids, 0, mask if self.masked else None)

    def documents(
        self, name: str, split: str, max_tokens: int | None = None, rejected: bool = False
    ) -> Iterator[Example]:
        """All of them; or with `max_tokens`, an evenly spread selection.

        Of pairs, the chosen side; or the `rejected` side of the same pairs.
        """
        offsets = self.offsets(name, split)
        sizes = np.fromfile(self.path(name, split).with_suffix(".len"), "<i8")
        numbers = self.selection(name, split, max_tokens)[int(rejected) :: self.per_record]
        spans = (offsets[n : n + 2].tolist() for n in numbers)
        for example, size in zip(self.read(name, split, spans), sizes[numbers], strict=True):
            yield example._replace(size=int(size))

    def selection(self, name: str, split: str, max_tokens: int | None) -> np.ndarray:
        """The numbers of evenly spread records' documents, with about `max_tokens` in all."""
        offsets = self.offsets(name, split)
        stride = max(1, round(offsets[-1] / max_tokens)) if max_tokens else 1
        return np.arange(len(offsets) - 1).reshape(-1, self.per_record)[::stride].ravel()

    @property
    def longest(self) -> int:
        """The tokens of the longest training document."""
        return max(int(np.diff(self.offsets(name, "train")).max()) for name in self.tokens("train"))


_unpickle = lru_cache(1)(pickle.loads)  # so that a worker builds its encoder once


def _encode_unit(
    path: Path, unit: Path, split_labels: np.ndarray, pieces: np.ndarray, sent: bytes
) -> None:
    encoder, kept, arrays = _unpickle(sent), list(kept_documents(unit, split_labels, pieces)), {}
    counts: Counter[str] = Counter()
    id_type = (encoder.template.tokenizer if isinstance(encoder, ChatEncoder) else encoder).id_type
    for number, split in enumerate(SPLITS):
        documents = [document for label, document in kept if label == number]
        notes: list[str] = []
        if isinstance(encoder, ChatEncoder):
            examples = encoder.encode(documents, counts, notes)
        else:
            examples = encode_documents(documents, encoder)
        masks = [example.mask for example in examples if example.mask is not None]
        arrays[f"{split}.ids"] = np.concatenate([np.zeros(0, id_type), *(e.ids for e in examples)])
        arrays[f"{split}.mask"] = np.concatenate([np.zeros(0, bool), *masks])
        arrays[f"{split}.tokens"] = np.array([len(example.ids) for example in examples], "<i8")
        arrays[f"{split}.bytes"] = np.array([example.size for example in examples], "<i8")
        lines = "".join(f"{note}\n" for note in notes).encode()
        arrays[f"{split}.notes"] = np.frombuffer(lines, np.uint8)
    arrays["tally"] = np.frombuffer(json.dumps(counts).encode(), np.uint8)
    write_arrays(path, arrays, durable=False)


def _join(
    parts: list[Path], split: str, path: Path, counts: np.ndarray, chat: ChatEncoder | None
) -> dict[str, int]:
    """Write one source's files for `split`, and add its tokens to `counts`."""
    totals = {"documents": 0, "bytes": 0, "tokens": 0}
    with naming(path.parent), ExitStack() as stack:
        endings = [".bin", ".idx", ".len"]
        if chat:
            endings += [".mask", ".jsonl"] if chat.records == "prompts" else [".mask"]
        files = [stack.enter_context(open(path.with_suffix(ending), "wb")) for ending in endings]
        files[1].write(bytes(8))
        for part in parts:
            names = (f"{split}.{name}" for name in ("ids", "tokens", "bytes", "mask", "notes"))
            ids, lengths, sizes, mask, notes = read_arrays(part, *names)
            ends = totals["tokens"] + np.cumsum(lengths, dtype="<i8")
            for file, array in zip(files, (ids, ends, sizes, mask, notes), strict=False):
                file.write(array.data)
            counts += np.bincount(ids, minlength=len(counts))
            totals["documents"] += len(lengths)
            totals["bytes"] += int(sizes.sum())
            totals["tokens"] += len(ids)
    return totals


def build_shards(
    corpus: Corpus,
    tokenizer: Tokenizer,
    workers: Workers = Workers(),  # noqa: B008
    code_version: str = "",
    chat: ChatEncoder | None = None,
) -> Shards:
    """Encode `corpus`, unless the cache has it. An interrupted call is carried on."""
    cutting = chat and (chat.context, chat.loss_on, chat.reply_room)
    key = fingerprint(corpus.folder.name, tokenizer.digest, code_version, cutting)
    folder = corpus.folder.parents[1] / "shards" / key
    with building(folder) as work:
        if work is not None:
            _write_shards(work, corpus, tokenizer, workers, chat)
    return Shards(folder, tokenizer)


def _report(source: dict[str, Any], parts: list[Path]) -> dict[str, Any]:
    """The corpus's report on a source, with what encoding dropped or cut."""
    dropped = sum((Counter(read_tally(part)) for part in parts), Counter())
    changed = Counter({what: dropped.pop(what, 0) for what in (CUT, NO_TURN)})
    report = {k: v for k, v in source.items() if k not in ("units", "examples", "train_bytes")}
    return report | {
        "documents_kept": source["documents_kept"] - dropped.total(),
        "dropped": Counter(source["dropped"]) + dropped,
        "changed": Counter(source["changed"]) + changed,
    }


def _write_shards(
    work: Path, corpus: Corpus, tokenizer: Tokenizer, workers: Workers, chat: ChatEncoder | None
) -> None:
    scratch, sent = work / "scratch", pickle.dumps(chat or tokenizer)
    scratch.mkdir(exist_ok=True)
    unfinished = [
        (scratch / unit.name, unit, split_labels, pieces, sent)
        for name in corpus.sources
        for unit, split_labels, pieces in corpus.units(name)
        if not (scratch / unit.name).exists()
    ]
    workers.run(_encode_unit, tqdm(unfinished, "encoding", delay=1, disable=None, leave=False))

    counts = {split: np.zeros(len(tokenizer), np.int64) for split in SPLITS}
    sources: dict[str, Any] = {}
    is_plain = []  # for each source of training text: whether none of it has a chat turn
    for index, (name, source) in enumerate(corpus.sources.items()):
        parts = [scratch / unit for unit in source["units"]]
        splits = {s: _join(parts, s, work / f"{index}-{s}", counts[s], chat) for s in SPLITS}
        sources[name] = _report(source, parts) | {"splits": splits}
        if chat and source["train_bytes"]:
            kept = sum(split["documents"] for split in splits.values())
            encoded = kept + source["documents_kept"] - sources[name]["documents_kept"]
            is_plain.append(sources[name]["changed"][NO_TURN] == encoded)
    if is_plain and all(is_plain):
        raise DataError(
            "the data has no chat turn: it is plain text, without a marker of the chat template. "
            "Give records with messages, or with a prompt and a completion (--columns maps other "
            "names), or train on it without the chat config"
        )
    if not counts["train"].any():
        dropped: Counter[str] = sum((source["dropped"] for source in sources.values()), Counter())
        reasons = ", ".join(f"{count:,} {why}" for why, count in dropped.items())
        context = f"; the context is {chat.context:,} tokens" if chat else ""
        raise DataError(f"nothing is left to train on (dropped: {reasons}){context}")
    write_arrays(work / "token_counts.safetensors", {"counts": counts["train"]})
    files = {p.name: [p.stat().st_size, checksum(p)] for p in sorted(work.glob("[!.]*-*"))}
    manifest = {"tokenizer": tokenizer.digest, "vocab_size": len(tokenizer), "sources": sources}
    manifest |= {"id_type": tokenizer.id_type, "records": chat.records if chat else "chats"}
    write_json(work / "manifest.json", FORMAT_VERSION, manifest | {"files": files})
