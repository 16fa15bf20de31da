"""The demo: how long its commands take from an empty cache, and how well its model writes.

python -m bench.demo --dictionary=/usr/share/dict/words
"""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import slmkit
from slmkit.common.flags import read_options
from slmkit.common.messages import table
from slmkit.data.curation.filters import parses_as_python

from .common import command, hardware, run_benchmark, timed

SAMPLES = 200
STORY, CODE = "Once upon a time", "def "


@dataclass(frozen=True, kw_only=True)
class Options:
    """The demo"""

    dictionary: str = "/usr/share/dict/words"
    """A file of real words, one on each line."""


def words_of(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower())


def judge(
    lm: "slmkit.LanguageModel", words: Collection[str], temperature: float
) -> dict[str, float]:
    """Each figure is a share."""

    def written(prompt: str, most: int) -> list[str]:
        texts = lm.generate(
            [prompt] * SAMPLES, temperature=temperature, max_new_tokens=most, seed=0
        )
        return [prompt + text for text in texts]

    stories, functions = written(STORY, 150), written(CODE, 100)
    used = words_of(" ".join(stories))
    sentences = [part for story in stories for part in re.split(r"(?<=[.!?])\s+", story.strip())]
    whole = re.compile(r'"?[A-Z][A-Za-z ,.!?"\n]*[.!?]"?')
    return {
        "real words": sum(word in words for word in used) / len(used),
        "whole sentences": sum(bool(whole.fullmatch(s)) for s in sentences) / len(sentences),
        "functions that parse": sum(map(parses_as_python, functions)) / SAMPLES,
    }


def run_demo(run: Path) -> None:
    """As the Makefile does."""
    command("train.py", "config/tiny.py", out_dir=run)
    command("sample.py", out_dir=run, start=STORY, temperature=0.5, max_new_tokens=150)
    command(
        "sample.py", out_dir=run, start=CODE, temperature=0.5, num_samples=3, max_new_tokens=100
    )


def main(argv: list[str]) -> None:
    options = read_options(Options, argv, __doc__)
    words = set(Path(options.dictionary).read_text("utf-8").lower().split())
    with TemporaryDirectory() as work:
        os.environ["SLMKIT_CACHE"] = f"{work}/cache"
        seconds, _ = timed(run_demo, Path(work, "run"))
        scores = {t: judge(slmkit.load(f"{work}/run"), words, t) for t in (0.5, 0.8)}
    rows = [[t, *(f"{share:.1%}" for share in own.values())] for t, own in scores.items()]
    print(f"{hardware()}: {seconds:.0f} s\n{table([['temperature', *scores[0.5]], *rows])}")


if __name__ == "__main__":
    run_benchmark(main)
