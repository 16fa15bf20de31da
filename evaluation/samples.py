"""Judging a model by what it writes. Nothing that it writes is ever run."""

from collections.abc import Iterable, Sequence
from itertools import islice
from statistics import mean

import numpy as np

from slmkit.data import Example, Shards
from slmkit.data.curation import scripts
from slmkit.data.curation.filters import parses_as_python
from slmkit.inference.completion import whole_texts
from slmkit.model import GPT, Sampling
from slmkit.tokenizer import Tokenizer

from .instructions import words_asked, words_used

BATCH = 32
PYTHON_OPENINGS = ("import ", "def ", "class ", "from ")
MATCH_TOKENS = 8  # a shorter stretch is common phrasing, not copying
_MIX = np.uint64(0x9E3779B97F4A7C15)


def write(
    model: GPT, tokenizer: Tokenizer, prompts: Sequence[list[int]], length: int
) -> list[tuple[str, bool]]:
    written = []
    for start in range(0, len(prompts), BATCH):
        sampling = Sampling(max_new_tokens=length, seed=start)
        written += whole_texts(model, tokenizer, prompts[start : start + BATCH], sampling)
    return written


def _runs(text: str, length: int) -> list[tuple[str, ...]]:
    words = scripts.words(text)
    return list(zip(*(words[start:] for start in range(length)), strict=False))


def variety(texts: Sequence[str]) -> dict[str, float]:
    """Repetition is the share of a text's four-word runs that it has used before. Diversity is
    the share of distinct word pairs among all the texts'.

    >>> variety(["a b a b a b a", "c d"])
    {'repetition': 0.5, 'diversity': 0.42857142857142855}
    """
    fours = [_runs(text, 4) for text in texts]
    pairs = [pair for text in texts for pair in _runs(text, 2)]
    return {
        "repetition": 1 - sum(len(set(runs)) for runs in fours) / (sum(map(len, fours)) or 1),
        "diversity": len(set(pairs)) / (len(pairs) or 1),
    }


def _window_hashes(ids: np.ndarray) -> np.ndarray:
    hashes = ids.astype(np.uint64) + np.uint64(1)
    for reach in (1, 2, 4):  # each doubles the window, up to MATCH_TOKENS
        hashes = hashes[:-reach] * _MIX + hashes[reach:]
        hashes ^= hashes >> np.uint64(29)
    return hashes


def longest_copy(samples: Sequence[list[int]], chunks: Iterable[np.ndarray]) -> list[int]:
    """The longest run of ids that a sample shares with a chunk, if it has MATCH_TOKENS or more."""
    joined = np.array([index for sample in samples for index in (*sample, 2**32)], np.int64)
    own = _window_hashes(joined)
    order, best = np.argsort(own), joined[:0]
    known, seen = own[order], np.zeros(2**22, bool)
    seen[own >> np.uint64(42)] = True
    for chunk in chunks:
        hashes = _window_hashes(chunk)
        places = np.flatnonzero(seen[hashes >> np.uint64(42)])
        first, last = (np.searchsorted(known, hashes[places], side) for side in ("left", "right"))
        counts = last - first
        ours = order[np.repeat(last - np.cumsum(counts), counts) + np.arange(counts.sum())]
        # Windows that match one after another lie on one diagonal, and get consecutive keys.
        span = len(joined) + 1
        keys = np.sort((np.repeat(places, counts) - ours + span) * span + ours)
        edges = np.flatnonzero(np.diff(keys, prepend=-2, append=-2) != 1)
        if len(keys) and (length := np.diff(edges).max() + MATCH_TOKENS - 1) > len(best):
            start = keys[edges[np.diff(edges).argmax()]] % span
            best = joined[start : start + length]
    return best.tolist()


def training_chunks(shards: Shards, overlap: int) -> Iterable[np.ndarray]:
    for name, tokens in shards.tokens("train").items():
        spans = ((at, min(tokens, at + 2**21 + overlap)) for at in range(0, tokens, 2**21))
        yield from (chunk.ids for chunk in shards.read(name, "train", spans))


def chat_prompts(examples: Iterable[Example], count: int) -> list[list[int]]:
    """Each conversation up to its first scored token."""
    return [example.prompt_ids for example in islice(examples, count) if example.mask is not None]


def judge(
    model: GPT, tokenizer: Tokenizer, prompts: list[list[int]], length: int, shards: Shards | None
) -> dict[str, float | str]:
    written = write(model, tokenizer, prompts, length)
    texts = [text for text, _ in written]
    scores: dict[str, float | str] = {
        "ends_by_itself": mean(float(ended) for _, ended in written),
        **variety(texts),
    }
    asked = [words_asked(tokenizer.decode(prompt)) for prompt in prompts]
    if used := [words_used(words, text) for words, text in zip(asked, texts, strict=True) if words]:
        scores["instructions_followed"] = mean(float(all(each)) for each in used)
        scores["asked_words_used"] = mean(float(word) for each in used for word in each)
    if shards is not None:
        copied = longest_copy(tokenizer.encode(texts), training_chunks(shards, length))
        scores |= {"longest_copy_tokens": len(copied), "longest_copy": tokenizer.decode(copied)}
    return scores


def python_that_parses(model: GPT, tokenizer: Tokenizer, count: int, length: int) -> float:
    """A sample that the length cut off loses its last top-level statement, if it has several."""
    openings = [PYTHON_OPENINGS[n % len(PYTHON_OPENINGS)] for n in range(count)]
    prompts = [tokenizer.encode_prompt(opening.strip()) for opening in openings]
    programs = []
    for opening, (text, ended) in zip(
        openings, write(model, tokenizer, prompts, length), strict=True
    ):
        lines = (opening.strip() + text).split("\n")
        last = max(n for n, line in enumerate(lines) if line[:1].isalpha())
        programs.append("\n".join(lines if ended else lines[: last or len(lines)]))
    return mean(float(parses_as_python(program)) for program in programs)
