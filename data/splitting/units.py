"""A unit of work on disk: a few megabytes of curated documents, with their fingerprints."""

import json
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, get_args

import numpy as np

from ..curation.filters import Curation, Tally, curate
from ..document import Document, Kind
from ..formats.chat_text import REJECTED, prompt_of_pair
from ..storage import read_arrays, write_arrays
from . import duplicates, passages
from .words import find_words

KINDS = get_args(Kind)


def _as_array(value: object) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def read_tally(path: Path) -> dict[str, Any]:
    return json.loads(read_arrays(path, "tally")[0].tobytes())


def read_unit(path: Path, rows: np.ndarray | slice = slice(None)) -> list[Document]:
    text, sizes, traits = read_arrays(path, "text", "sizes", "traits")
    view, ends = text.data, np.cumsum(sizes)[rows].tolist()
    return [
        Document(str(view[end - size : end], "utf-8"), KINDS[kind], bool(starts), bool(closes))
        for size, end, (kind, starts, closes) in zip(
            sizes[rows].tolist(), ends, traits[rows].tolist(), strict=True
        )
    ]


def read_files(path: Path) -> list[str]:
    """The file that each of the unit's documents came from."""
    runs = json.loads(read_arrays(path, "files")[0].tobytes())
    return [file for file, documents in runs for _ in range(documents)]


def write_unit(path: Path, documents: list[Document], tally: Tally, grain: str | None) -> None:
    """With a `grain`, fingerprints the lines or paragraphs; otherwise the documents."""
    texts = [document.text.encode() for document in documents]
    traits = [(KINDS.index(d.kind), d.starts, d.ends) for d in documents]
    files = groupby(document.file for document in documents)
    arrays: dict[str, np.ndarray] = {
        "text": np.frombuffer(b"".join(texts), np.uint8),
        "sizes": np.array([len(text) for text in texts], np.int64),
        "traits": np.array(traits, np.uint8).reshape(-1, 3),
        "tally": _as_array(vars(tally)),
        "files": _as_array([(file, len(list(run))) for file, run in files]),
    }
    if grain:
        prose = [duplicates.passages(d.text, grain) for d in documents if d.kind == "prose"]
        long = (pieces[n].strip().encode() for _, pieces, numbers in prose for n in numbers)
        arrays["passages"] = duplicates.hashes(long)
    else:
        arrays["hashes"] = duplicates.hashes(text.strip() for text in texts)
        arrays["prompt_hashes"] = arrays["hashes"].copy()
        for row, document in enumerate(documents):
            if document.kind == "chat" and REJECTED in document.text:
                prompt = prompt_of_pair(document.text).encode()
                arrays["prompt_hashes"][row] = duplicates.hashes([prompt])[0]
        texts = list(map(passages.trained_text, documents, texts))
        words = find_words(texts)
        five_grams = words.five_grams()
        arrays["signatures"] = duplicates.sign(texts, five_grams, words.offsets)
        grams = passages.grams_of(words, five_grams, passages.STRIDE)
        arrays["grams"] = grams.values
        arrays["gram_counts"] = np.bincount(grams.text, minlength=len(texts))
    write_arrays(path, arrays, durable=False)


def curate_unit(
    path: Path,
    documents: list[Document],
    settings: Curation,
    perplexity: Callable[[str], float] | None,
) -> None:
    tally = Tally()
    kept = list(curate(documents, settings, tally, perplexity))
    write_unit(path, kept, tally, settings.drop_repeated)


def drop_repeats(path: Path, curated: Path, is_repeat: np.ndarray, grain: str) -> None:
    """Write the `curated` unit again, without the passages that `is_repeat` marks."""
    tally, kept, marks = Tally(), [], iter(is_repeat.tolist())
    tally.add(read_tally(curated))
    for document, file in zip(read_unit(curated), read_files(curated), strict=True):
        document = document._replace(file=file)
        if document.kind == "prose":
            separator, pieces, long = duplicates.passages(document.text, grain)
            repeats = {number for number in long if next(marks)}
            rest = separator.join(p for number, p in enumerate(pieces) if number not in repeats)
            if repeats and document.whole and not rest.strip():
                tally.drop(f"only repeated {grain}", True, lambda: document)  # noqa: B023
                continue
            if repeats:
                tally.changed[f"repeated {grain} removed"] += len(repeats)
                document = document._replace(text=rest)
        kept.append(document)
    write_unit(path, kept, tally, None)


class Units:
    """A corpus's units as one list of texts, whose rows are numbered through all of them."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self.starts = np.cumsum([0, *(len(read_arrays(path, "sizes")[0]) for path in paths)])

    def column(self, name: str) -> np.ndarray:
        """An array of every unit, end to end. Unlike `concatenate`, it never holds them twice."""
        (first,) = read_arrays(self.paths[0], name)
        joined = np.empty((self.starts[-1], *first.shape[1:]), first.dtype)
        for path, start, end in zip(self.paths, self.starts, self.starts[1:], strict=False):
            joined[start:end] = read_arrays(path, name)[0]
        return joined

    def read(self, rows: np.ndarray) -> Iterator[tuple[list[int], list[Document]]]:
        """The sorted `rows` with their documents, a unit at a time."""
        by_unit = np.split(rows, np.searchsorted(rows, self.starts[1:-1]))
        for path, start, own in zip(self.paths, self.starts, by_unit, strict=False):
            if len(own):
                yield own.tolist(), read_unit(path, own - start)

    def text_at(self, row: int) -> str:
        return next(self.read(np.array([row])))[1][0].text

    def document_at(self, row: int) -> Document:
        """With the name of its file."""
        unit = np.searchsorted(self.starts, row, "right") - 1
        return Document(
            self.text_at(row), file=read_files(self.paths[unit])[row - self.starts[unit]]
        )

    def grams(self) -> Iterator[passages.Grams]:
        """Each unit's kept grams, with their texts numbered as rows."""
        for path, start in zip(self.paths, self.starts, strict=False):
            values, counts = read_arrays(path, "grams", "gram_counts")
            text = np.repeat(np.arange(len(counts)), counts)
            word = passages.STRIDE * (np.arange(len(text)) - (np.cumsum(counts) - counts)[text])
            yield passages.Grams(values, text + start, word)
