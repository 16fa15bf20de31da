"""Preference pairs, and prompts with their records, in the order that ExampleLoader gives."""

import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..shards import Shards
from .batch import Batch, Example, fill_rows
from .example_loader import ExampleLoader


def fill_pairs(pairs: Iterable[Iterable[Example]], pad_id: int) -> Batch:
    """(pairs, 2, length), padded on the right."""
    batch = fill_rows([[side] for pair in pairs for side in pair], pad_id)
    return Batch(batch.ids, batch.targets).map(lambda array: array.reshape(-1, 2, array.shape[1]))


class Prompt(NamedTuple):
    ids: list[int]
    text: str  # of the user's last turn
    record: dict[str, Any]


class PromptFile:
    """One source's prompts in one split."""

    def __init__(self, shards: Shards, name: str, split: str) -> None:
        self.shards, self.name, self.split = shards, name, split
        self.offsets = shards.offsets(name, split)
        self.notes = np.memmap(shards.path(name, split).with_suffix(".jsonl"), np.uint8, "r")
        self.lines = np.r_[0, np.flatnonzero(self.notes == ord("\n")) + 1]  # where each starts

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, number: int) -> Prompt:
        span = self.offsets[number : number + 2].tolist()
        (example,) = self.shards.read(self.name, self.split, [span])
        note = json.loads(self.notes[self.lines[number] : self.lines[number + 1]].tobytes())
        return Prompt(example.prompt_ids, note["prompt"], note["record"])


class RecordLoader(ExampleLoader):
    def numbers(self, first: int, count: int) -> Iterator[tuple[int, int]]:
        """For each row, in order: its source, and its record's number there."""
        found = {}
        for source, slots, rows, _ in self.order.draw(first, count):
            for slot, row in zip(slots.tolist(), rows.tolist(), strict=True):
                found[slot] = source, self._examples_in(source, row)[0]
        return (found[slot] for slot in range(count))


class PairLoader(RecordLoader):
    def batch(self, first: int, count: int) -> Batch:
        pairs = []
        for source, number in self.numbers(first, count):
            name = self.names[source]
            start, middle, end = self.shards.offsets(name, "train")[2 * number :][:3].tolist()
            pairs.append(list(self.shards.read(name, "train", [(start, middle), (middle, end)])))
        return fill_pairs(pairs, self.layout.pad_id)


class PromptLoader(RecordLoader):
    @cached_property
    def files(self) -> list[PromptFile]:
        return [PromptFile(self.shards, name, "train") for name in self.names]

    def prompts(self, first: int, count: int) -> list[Prompt]:
        return [self.files[source][number] for source, number in self.numbers(first, count)]
