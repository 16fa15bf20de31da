"""Sources to a corpus: curated text in the cache, with each document's split. No tokenizer yet."""

import hashlib
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, pairwise, zip_longest
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
from tqdm import tqdm

from .curation.filters import Tally
from .document import Document
from .errors import DataError
from .formats.fields import FieldReport
from .formats.readers import read_documents
from .inputs import contents_digest
from .listing import list_files
from .sources import File, Places, Source
from .splitting import duplicates, lineage, splits, units
from .splitting.leaks import Division, fingerprints_of, stop_leaks
from .splitting.lineage import Fingerprints
from .splitting.split_labels import divide
from .splitting.splits import CARVED, DROPPED, TRAIN, Shares
from .storage import (
    building,
    code_fingerprint,
    fingerprint,
    read_arrays,
    read_json,
    write_arrays,
    write_json,
)
from .workers import Workers

FORMAT_VERSION = 1
UNIT_CHARS = 2**21
UNIT_DOCUMENTS = 20_000
Perplexities = Mapping[str, Callable[[str], float]]  # by run; a scorer's repr identifies its model


def kept_documents(
    unit: Path, split_labels: np.ndarray, pieces: np.ndarray
) -> Iterator[tuple[int, Document]]:
    """A unit's documents, each with the number of its split. `pieces` has a row for each piece of
    the documents that are divided: the document's number, and then a `splits.Piece`."""
    divided = defaultdict(list)
    for row, *piece in pieces.tolist():
        divided[row].append(piece)
    for row, (label, document) in enumerate(
        zip(split_labels.tolist(), units.read_unit(unit), strict=True)
    ):
        if row in divided:
            yield from (
                (p[2], splits.cut_into(document, p)) for p in divided[row] if p[2] != DROPPED
            )
        elif label != DROPPED:
            yield TRAIN if label == CARVED else label, document


class Corpus:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        manifest = read_json(folder / "corpus.json", FORMAT_VERSION)
        self.sources: dict[str, dict[str, Any]] = manifest["sources"]
        self.digest: str = manifest["digest"]  # equal for the same texts in the same splits

    @property
    def train_bytes(self) -> int:
        return sum(source["train_bytes"] for source in self.sources.values())

    @property
    def mean_document_bytes(self) -> float:
        """A little low, since the documents that are held out count too."""
        return self.train_bytes / sum(source["documents_kept"] for source in self.sources.values())

    def units(self, name: str) -> list[tuple[Path, np.ndarray, np.ndarray]]:
        """Each of the source's units, as `kept_documents` takes it."""
        names, path = self.sources[name]["units"], self.folder / "split_labels.safetensors"
        split_labels = read_arrays(path, *names)
        pieces = read_arrays(path, *(f"{unit}.pieces" for unit in names))
        return list(zip((self.folder / unit for unit in names), split_labels, pieces, strict=True))

    def sample(self, total_bytes: int, seed: int = 0) -> Iterator[str]:
        """Training text from every source, in shares that follow the square root of their sizes."""
        if self.train_bytes <= total_bytes:
            total_bytes = 2**62
        roots = {name: math.sqrt(source["train_bytes"]) for name, source in self.sources.items()}
        for name, root in roots.items():
            if not root:
                continue
            rng, all_units = random.Random(seed), self.units(name)
            share = total_bytes * root / sum(roots.values()) / root**2
            # Some documents from each of many units: reading every unit would grow with the corpus.
            chosen = rng.sample(
                all_units, min(len(all_units), math.ceil(8 * share * len(all_units)))
            )
            chance = share * len(all_units) / len(chosen)
            for unit in chosen:
                for split, document in kept_documents(*unit):
                    if split == TRAIN and rng.random() < chance:
                        yield document.text


def build_corpus(
    sources: Sequence[Source],
    places: Places,
    shares: Shares = Shares(),  # noqa: B008
    workers: Workers = Workers(),  # noqa: B008
    perplexities: Perplexities = MappingProxyType({}),
    earlier: Fingerprints | None = None,
) -> Corpus:
    """Curate `sources`, unless the cache has them. An interrupted call is carried on.

    The splits agree with those of the `earlier` runs.
    """
    if len({source.name for source in sources}) < len(sources):
        raise DataError("two sources have the same name")
    # Validation data comes first, so that where there are copies it is the one that stays.
    sources = sorted(sources, key=lambda source: not source.validation)
    listed = [list_files(source, places) for source in sources]
    key = fingerprint(
        [source.identity() for source in sources],
        [
            contents_digest(source, files)
            for source, (files, _) in zip(sources, listed, strict=True)
        ],
        [[file.name for file in files] for files, _ in listed],
        asdict(shares),
        earlier and earlier.digest,
        perplexities,
        code_fingerprint(Path(__file__).parent),
    )
    folder = places.cache / "corpus" / key
    with building(folder) as work:
        if work is not None:
            (work / "scratch").mkdir(exist_ok=True)
            fields = [FieldReport() for _ in sources]
            paths = _curate(work, sources, listed, fields, workers, perplexities)
            _finish(work, sources, listed, fields, paths, shares, earlier)
    return Corpus(folder)


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch: list[Document] = []
    size = 0
    for document in documents:
        batch.append(document)
        size += len(document.text)
        if size >= UNIT_CHARS or len(batch) >= UNIT_DOCUMENTS:
            yield batch
            batch, size = [], 0
    yield batch


def _curate(
    work: Path,
    sources: Sequence[Source],
    listed: list[tuple[list[File], Counter[str]]],
    fields: list[FieldReport],
    workers: Workers,
    perplexities: Perplexities,
) -> list[list[Path]]:
    """Write every source's units. Returns their paths."""
    paths: list[list[Path]] = [[] for _ in sources]
    progress = tqdm(desc="reading", unit="B", unit_scale=True, delay=1, disable=None, leave=False)

    def unfinished(index: int) -> Iterator[tuple[Any, ...]]:
        source, (files, skipped) = sources[index], listed[index]
        perplexity = perplexities.get(source.perplexity_run or "")
        documents = read_documents(source, files, skipped, fields[index])
        for number, batch in enumerate(_batches(documents)):
            path = work / f"{index}-{number:06}.safetensors"
            paths[index].append(path)
            path = work / "scratch" / path.name if source.drop_repeated else path
            if not path.exists():
                yield path, batch, replace(source, format_record=None), perplexity
            progress.update(sum(len(document.text) for document in batch))

    # Hub sources take turns: one downloads while another is curated, and a wrong address shows
    # at once. The others come first, one by one, so that few files are open.
    on_hub = [unfinished(n) for n, source in enumerate(sources) if source.on_hub]
    local = [unfinished(n) for n, source in enumerate(sources) if not source.on_hub]
    in_turns = filter(None, chain.from_iterable(zip_longest(*on_hub)))
    with progress:
        workers.run(units.curate_unit, chain(*local, in_turns))
    for source, own in zip(sources, paths, strict=True):
        if source.drop_repeated and not all(path.exists() for path in own):
            drafts = [work / "scratch" / path.name for path in own]
            hashes = [read_arrays(draft, "passages")[0] for draft in drafts]
            first = duplicates.first_equal(np.concatenate(hashes))
            marks = np.split(
                first != np.arange(len(first)), np.cumsum([len(h) for h in hashes])[:-1]
            )
            grain = [source.drop_repeated] * len(own)
            workers.run(units.drop_repeats, zip(own, drafts, marks, grain, strict=True))
    return paths


def _tally(division: Division, own: np.ndarray, paths: list[Path], starts: np.ndarray) -> Tally:
    """What became of one source, whose rows `own` marks."""
    tally = Tally()
    for path in paths:
        tally.add(units.read_tally(path))
    for reason, rows in division.dropped.items():
        for row in filter(own.__getitem__, rows):
            tally.drop(reason, starts[row], partial(division.units.document_at, row))
    for (reason, row), count in division.changed.items():
        tally.changed[reason] += count * int(own[row])
    tally.changed = +tally.changed
    return tally


def _write_division(path: Path, division: Division) -> None:
    rows = [(row, *piece) for row, own in sorted(division.pieces.items()) for piece in own]
    pieces, arrays = np.array(rows, np.int64).reshape(-1, 4), {}
    for unit, (start, end) in zip(
        division.units.paths, pairwise(division.units.starts), strict=True
    ):
        own = slice(*np.searchsorted(pieces[:, 0], [start, end]))
        arrays[unit.name] = division.split_labels[start:end]
        arrays[f"{unit.name}.pieces"] = pieces[own] - [start, 0, 0, 0]
    write_arrays(path, arrays)


def _finish(
    work: Path,
    sources: Sequence[Source],
    listed: list[tuple[list[File], Counter[str]]],
    fields: list[FieldReport],
    paths: list[list[Path]],
    shares: Shares,
    earlier: Fingerprints | None,
) -> None:
    """Drop copies, split what is left, and write the manifest."""
    texts = units.Units([path for own in paths for path in own])
    arrays = {name: texts.column(name) for name in ("sizes", "traits", "hashes")}
    owner = np.repeat([n for n, own in enumerate(paths) for _ in own], np.diff(texts.starts))
    division = divide(sources, owner, texts, arrays, shares, earlier)
    held_out = stop_leaks(division)

    is_python = arrays["traits"][:, 0] == units.KINDS.index("python")
    reports: dict[str, dict[str, Any]] = {}
    for index, (source, (files, skipped)) in enumerate(zip(sources, listed, strict=True)):
        tally = _tally(division, owner == index, paths[index], arrays["traits"][:, 1])
        trained = (owner == index) & division.training
        reports[source.name] = {
            "paths": source.paths,
            "license": source.license,
            "revisions": {file.name: seen for file in files if (seen := file.revision())},
            "documents_read": tally.read,
            "documents_kept": tally.read - tally.dropped.total(),
            "dropped": tally.dropped,
            "changed": tally.changed,
            "skipped": skipped,
            "fields": fields[index].as_dict(),
            "examples": tally.examples,
            "train_bytes": int(arrays["sizes"][trained].sum()),
            "python_bytes": int(arrays["sizes"][trained & is_python].sum()),
            "units": [path.name for path in paths[index]],
        }
    _refuse_if_empty(sources, reports)
    _write_division(work / "split_labels.safetensors", division)
    train_bytes = sum(report["train_bytes"] for report in reports.values())
    fingerprints_of(division, held_out, arrays["hashes"], train_bytes).save(
        work / lineage.FILE_NAME
    )
    deciding = arrays["hashes"].tobytes() + division.split_labels.tobytes()
    if earlier or division.changed:  # or else the pieces follow from the texts
        deciding += repr(sorted(division.pieces.items())).encode()
    manifest = {"digest": fingerprint(hashlib.sha256(deciding).hexdigest()), "sources": reports}
    write_json(work / "corpus.json", FORMAT_VERSION, manifest)


def _refuse_if_empty(sources: Sequence[Source], reports: dict[str, dict[str, Any]]) -> None:
    nothing_to_train_on = not any(report["train_bytes"] for report in reports.values())
    for source in sources:
        report = reports[source.name]
        needed = nothing_to_train_on or source.validation or source.weight
        if needed and not report["documents_kept"]:
            reasons = [f"{n:,} {why}" for why, n in (report["dropped"] + report["skipped"]).items()]
            raise DataError(
                f"{', '.join(source.paths)} gave no documents"
                + (f" (left out: {', '.join(reasons)})" if reasons else "")
                + (". --keep_splits=False lifts that" if "earlier run" in str(reasons) else "")
            )
    if nothing_to_train_on and any("earlier run" in str(r["changed"]) for r in reports.values()):
        raise DataError("an earlier run held out all of this text; --keep_splits=False lifts that")
