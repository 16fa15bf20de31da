"""Token healing: continuing a prompt that ends in a space, or in the middle of a word.

In training, " little" was always one token, and a space always began the next word's. A prompt
that ends in " littl" or " " is spelled with tokens that the model never saw there, and what
follows is nonsense. So those tokens are taken back, and the next one must begin with their text.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import takewhile
from math import log
from typing import NamedTuple

import torch

from slmkit.model import GPT
from slmkit.tokenizer import Tokenizer

MOST_TAKEN_BACK = 8  # tokens
CONTEXT = 48  # tokens of the prompt that decide; more would be a second pass over all of it
# A prompt is left alone unless a longer token is this much likelier than what was typed. So
# "a" goes on as a word of its own, and not as "and".
ODDS = 10


class Prompt(NamedTuple):
    ids: list[int]
    taken_back: Sequence[int] = ()  # the ids that followed, whose text the next token repeats
    first_ids: Sequence[int] = ()  # the tokens that do so


class Healer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        # A token's name spells its text, so names that begin alike are neighbours once sorted.
        special = tokenizer.special_ids
        self.ordinary = {
            name: index
            for name, index in tokenizer.ids.items()
            if index not in special and not name.startswith("<0x")  # SentencePiece's bytes
        }
        self.names = sorted(self.ordinary) if tokenizer.lossless else []

    def _longer_than(self, start: str) -> list[int]:
        later = map(self.names.__getitem__, range(bisect_left(self.names, start), len(self.names)))
        alike = takewhile(lambda name: name.startswith(start), later)
        return [self.ordinary[name] for name in alike if name != start]

    def _ways_back(self, ids: list[int], most: int) -> Iterator[Prompt]:
        tail = ""
        for cut in reversed(range(max(1, len(ids) - most), len(ids))):
            name = self.tokenizer.tokens[ids[cut]]
            if name not in self.ordinary:
                return
            tail = name + tail
            in_a_character = self.tokenizer.decode(ids[max(0, cut - 4) : cut]).endswith("\ufffd")
            if not in_a_character and (longer := self._longer_than(tail)):
                yield Prompt(ids[:cut], ids[cut:], longer)

    @torch.inference_mode()
    def heal(self, model: GPT, prompts: Sequence[list[int]]) -> list[Prompt]:
        """Each prompt as it is, or with the ending taken back that makes the likeliest text."""
        context = min(CONTEXT, model.config.block_size)
        ways = [list(self._ways_back(ids, min(MOST_TAKEN_BACK, context - 1))) for ids in prompts]
        healed = [Prompt(ids) for ids in prompts]
        doubtful = [row for row in range(len(prompts)) if ways[row]]
        if not doubtful:
            return healed
        seen = [prompts[row][-context:] for row in doubtful]
        padded = [ids + [0] * (max(map(len, seen)) - len(ids)) for ids in seen]
        hidden = model.hidden_states(torch.tensor(padded, device=model.embedding.weight.device))
        for row, ids, states in zip(doubtful, seen, hidden, strict=True):
            depth = len(ways[row][-1].taken_back)
            # (depth, V): the model's guess at each of the prompt's last tokens
            logits = model.logits(states[len(ids) - depth - 1 : len(ids) - 1])
            logprobs = logits.float().log_softmax(dim=1).cpu()
            typed = logprobs[torch.arange(depth), ids[-depth:]]
            best = log(ODDS)
            for way in ways[row]:
                place = depth - len(way.taken_back)
                odds = float(logprobs[place, way.first_ids].logsumexp(0) - typed[place:].sum())
                if odds > best:
                    best, healed[row] = odds, way
        return healed
