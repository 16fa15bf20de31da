"""Training and encoding with every kind of tokenizer, beside the library beneath it.

python -m bench.tokenizing --data=FOLDER
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from slmkit import data
from slmkit import tokenizer as tokenizers
from slmkit.common.flags import read_options
from slmkit.common.messages import table
from slmkit.preparation.sources import read_files
from slmkit.preparation.stages import TOKENIZER_SAMPLE_BYTES

from .common import alone, hardware, peak_megabytes, run_benchmark, timed


@dataclass(frozen=True, kw_only=True)
class Options:
    """Tokenizers"""

    data: str = ""
    """A file or folder with at least as much text as the largest size."""
    megabytes: tuple[int, ...] = (1, 100)
    """The sizes to measure."""
    kinds: tuple[str, ...] = tuple(tokenizers.TRAINABLE)
    """The kinds to measure."""


def first_texts(path: str, megabytes: float) -> list[str]:
    size = 0

    def room_left(text: str) -> bool:
        nonlocal size
        size += len(text.encode())
        return size - len(text.encode()) < megabytes * 1e6

    documents = read_files(path, data.Reading(skip_bad_records=True))
    return list(takewhile(room_left, (document.text for document in documents)))


def _beneath(tokenizer: Any) -> Callable[[str], object] | None:
    if tokenizer.kind == "bpe":
        return tokenizer._encoding.encode_ordinary
    return tokenizer._processor.encode if tokenizer.lossless else None


def measure(kind: str, path: str, megabytes: int) -> list[object]:
    texts = first_texts(path, megabytes)
    size, before = sum(len(text.encode()) for text in texts) / 1e6, peak_megabytes()
    sample = texts[:: max(1, round(size * 1e6 / TOKENIZER_SAMPLE_BYTES))]  # as the commands do
    training, tokenizer = timed(tokenizers.train, sample, 8192, kind)
    memory, library = peak_megabytes() - before, _beneath(tokenizer)
    encoders: list[Any] = [tokenizer.encode, library] if library else [tokenizer.encode]
    seconds = [0.0, 0.0]
    for number, text in enumerate(texts):  # taking turns to go first, so that neither gains by it
        for turn in range(len(encoders))[:: 1 if number % 2 else -1]:
            seconds[turn] += timed(encoders[turn], text)[0]
    added = f"{seconds[0] / seconds[1] - 1:+.1%}" if library else ""
    return [kind, round(size), f"{training:.1f}", round(memory), f"{size / seconds[0]:.1f}", added]


def main(argv: list[str]) -> None:
    options = read_options(Options, argv, __doc__)
    header = ["kind", "MB", "training s", "training MB", "encoding MB/s", "time over the library's"]
    rows = [alone(measure, k, options.data, mb) for k in options.kinds for mb in options.megabytes]
    print(f"{hardware()}; encoding uses one\n{table([header, *rows])}")


if __name__ == "__main__":
    run_benchmark(main)
