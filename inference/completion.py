"""Prompts' continuations as streamed text, each ended by EOS, a stop string or the length."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slmkit.model import GPT, Sampling, generate
from slmkit.model.generation import count_repeats
from slmkit.tokenizer import Chat, Tokenizer

from .healing import Healer, Prompt

MOST_ROWS = 64  # in a batch
CACHE_BYTES = 2**30  # the most that a batch's KV cache may take


class Piece(NamedTuple):
    row: int  # the prompt's number
    text: str
    ended: bool  # the model has ended the text here


class StopStrings:
    """Passes text on, holding back what may yet turn out to begin a stop string.

    >>> stops = StopStrings(["ab"])
    >>> [stops.feed(letter) for letter in "aab"], stops.found
    (['', 'a', ''], True)
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops, self.held, self.found = [stop for stop in stops if stop], "", False

    def feed(self, text: str, last: bool = False) -> str:
        text = self.held + text
        end = len(text)
        for start in range(len(text)) if self.stops else ():
            self.found = any(text.startswith(stop, start) for stop in self.stops)
            if self.found or (not last and any(s.startswith(text[start:]) for s in self.stops)):
                end = start
                break
        self.held = "" if self.found else text[end:]
        return text[:end]


class Writer:
    """One row's ids to its text."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stops: Sequence[str]) -> None:
        self.decoder, self.stop = tokenizer.stream(), StopStrings(stops)
        special = tokenizer.special_ids
        before = [index for index in prompt.ids[-8:] if index not in special]
        for index in before:  # how a token reads can depend on those before
            self.decoder.step(index)
        self.decoder.finish()
        with_ending = tokenizer.decode([*before, *prompt.taken_back])
        self.repeated = len(with_ending) - len(tokenizer.decode(before))  # characters of the prompt

    def _new(self, text: str) -> str:
        new = text[self.repeated :]
        self.repeated -= len(text) - len(new)
        return new

    def step(self, index: int) -> str:
        return self.stop.feed(self._new(self.decoder.step(index)))

    def finish(self) -> str:
        return self.stop.feed(self._new(self.decoder.finish()), last=True)


def end_ids(tokenizer: Tokenizer) -> list[int]:
    return Chat(tokenizer).end_ids if tokenizer.chat_template else [tokenizer.eos_token_id]


def banned_ids(tokenizer: Tokenizer) -> set[int]:
    """The special tokens that are never sampled."""
    allowed = {*end_ids(tokenizer), None if tokenizer.lossless else tokenizer.unk_token_id}
    return tokenizer.special_ids - allowed


def _batches(model: GPT, prompts: Sequence[list[int]], sampling: Sampling) -> Iterator[list[int]]:
    """The prompts' numbers. Those of like length go together, so that little is padding."""
    config = model.config
    bytes_per_token = 8 * config.n_layer * config.kv_heads * config.head_size
    waiting = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
    while waiting:
        tokens = min(config.block_size, len(prompts[waiting[0]]) + sampling.max_new_tokens)
        rows = max(1, min(MOST_ROWS, CACHE_BYTES // (tokens * bytes_per_token)))
        yield waiting[:rows]
        del waiting[:rows]


def complete(
    model: GPT,
    tokenizer: Tokenizer,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    stops: Sequence[str] = (),
    healer: Healer | None = None,
) -> Iterator[Piece]:
    """Any number of prompts, in batches."""
    ends, banned = end_ids(tokenizer), banned_ids(tokenizer)
    repeats = count_repeats(prompts)
    for rows in _batches(model, prompts, sampling):
        typed = [prompts[row] for row in rows]
        batch = healer.heal(model, typed) if healer else list(map(Prompt, typed))
        running = {place: Writer(tokenizer, prompt, stops) for place, prompt in enumerate(batch)}
        steps = generate(
            model,
            [prompt.ids for prompt in batch],
            sampling,
            banned,
            first_ids=[prompt.first_ids for prompt in batch],
            repeats=[repeats[row] for row in rows],
            ends=ends,
        )
        for chosen in steps:
            for place, writer in list(running.items()):
                ended = chosen[place] in ends
                text = writer.finish() if ended else writer.step(chosen[place])
                yield Piece(rows[place], text, ended)
                if ended or writer.stop.found:
                    del running[place]
            if not running:
                break
        for place, writer in running.items():
            yield Piece(rows[place], writer.finish(), False)


def sample_ids(
    model: GPT,
    tokenizer: Tokenizer,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    numbers: Sequence[int],
) -> list[list[int]]:
    """What follows each prompt, with the id that ends it. Other `numbers` give other samples."""
    ends, banned = end_ids(tokenizer), banned_ids(tokenizer)
    results: list[list[int]] = [[] for _ in prompts]
    for rows in _batches(model, prompts, sampling):
        batch, repeats = [prompts[row] for row in rows], [numbers[row] for row in rows]
        steps = generate(model, batch, sampling, banned, repeats=repeats, ends=ends)
        for row, ids in zip(rows, zip(*steps, strict=True), strict=True):
            length = next((n for n, index in enumerate(ids, 1) if index in ends), len(ids))
            results[row] = list(ids[:length])
    return results


def without_second_space(pieces: Iterator[Piece], prompts: Sequence[str]) -> Iterator[Piece]:
    """For a tokenizer that drops a prompt's last space, and puts one before every word."""
    spaced = {row for row, prompt in enumerate(prompts) if prompt[-1:].isspace()}
    for piece in pieces:
        if piece.text and piece.row in spaced:
            spaced.remove(piece.row)
            piece = piece._replace(text=piece.text.removeprefix(" "))
        yield piece


def joined(pieces: Iterator[Piece], rows: int) -> list[tuple[str, bool]]:
    """Each row's text, and whether the model ended it."""
    results = [("", False)] * rows
    for row, text, ended in pieces:
        results[row] = results[row][0] + text, ended
    return results


def whole_texts(
    model: GPT, tokenizer: Tokenizer, prompts: Sequence[list[int]], sampling: Sampling
) -> list[tuple[str, bool]]:
    return joined(complete(model, tokenizer, prompts, sampling), len(prompts))
