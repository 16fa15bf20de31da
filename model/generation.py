"""Continuing a prompt, one token at a time."""

import random
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import count

import torch
from torch import Tensor

from .attention import KVCache
from .decoding import StaticDecoder
from .gpt import GPT
from .sampling import Sampling

KEPT_SHARE = 0.8  # leaving rows behind copies the cache, so it waits until only these go on
TOKENS_THAT_REPAY_A_GRAPH = 64  # a guess; it spares the short samples of a validation


def choose(logits: Tensor, history: Tensor, sampling: Sampling, uniform: Tensor) -> Tensor:
    """Each row's next id, (B, 1), from `logits` (B, V), the ids so far, and `uniform` in [0, 1)."""
    if sampling.repetition_penalty != 1:
        seen, penalty = logits.gather(1, history), sampling.repetition_penalty
        logits = logits.scatter(1, history, torch.where(seen > 0, seen / penalty, seen * penalty))
    if sampling.temperature < 1e-6:
        return logits.argmax(dim=1, keepdim=True)
    if not sampling.top_k and sampling.top_p == 1 and not sampling.min_p:  # nothing needs sorting
        total = (logits / sampling.temperature).softmax(dim=1).cumsum(dim=1)
        # Strictly above the draw, which no token of probability 0 is; and the draw is below 1.
        return torch.searchsorted(total, uniform.clamp(max=1 - 1e-6) * total[:, -1:], right=True)
    best, ids = logits.topk(min(sampling.top_k or logits.size(1), logits.size(1)))
    probabilities = (best / sampling.temperature).softmax(dim=1)  # likeliest first
    if sampling.top_p < 1:
        probabilities *= probabilities.cumsum(dim=1) - probabilities < sampling.top_p
    if sampling.min_p > 0:
        probabilities *= probabilities >= sampling.min_p * probabilities[:, :1]
    total = probabilities.cumsum(dim=1)
    return ids.gather(1, torch.searchsorted(total, uniform * total[:, -1:]))


def decodes_statically(device: torch.device, sampling: Sampling) -> bool:
    return device.type == "cuda" and sampling.max_new_tokens >= TOKENS_THAT_REPAY_A_GRAPH


def _restrict(logits: Tensor, allowed: Sequence[Collection[int]]) -> None:
    for row, ids in zip(logits, map(list, allowed), strict=False):
        if ids:
            kept = row[ids]
            row.fill_(-torch.inf)
            row[ids] = kept


def count_repeats(prompts: Sequence[list[int]]) -> list[int]:
    """How many equal prompts come before each.

    >>> count_repeats([[1], [2], [1]])
    [0, 0, 1]
    """
    counters: defaultdict[tuple[int, ...], Iterator[int]] = defaultdict(count)
    return [next(counters[tuple(prompt)]) for prompt in prompts]


class _Rows:
    """The texts that are being written, and the model's KV cache of them."""

    def __init__(self, model: GPT, prompts: Sequence[list[int]], sampling: Sampling) -> None:
        self.model, self.context = model, model.config.block_size
        weight, longest = model.embedding.weight, max(map(len, prompts))
        # Shorter prompts are padded on the left, with an id that the penalty counts anyway.
        padded = [row[:1] * (longest - len(row)) + row for row in prompts]
        self.history = torch.tensor(padded, device=weight.device)
        self.in_view = [min(len(row), self.context) for row in prompts]  # the ids that each sees
        capacity = min(self.context, longest + sampling.max_new_tokens)
        self.columns = torch.arange(capacity, device=weight.device)
        # Recording a graph makes state for the whole process, which must not be for inference only.
        with torch.inference_mode(False), torch.no_grad():
            self.cache = KVCache(model.config, len(prompts), capacity, weight)
            static = decodes_statically(weight.device, sampling)
            self.decoder = StaticDecoder(model, self.cache, len(prompts)) if static else None

    def next_logits(self) -> Tensor:
        """(B, V)"""
        cache, unread = self.cache, self.history[:, -1:]
        if cache.length in (0, self.context):
            # A row whose context is full starts again from its later half. That costs one pass
            # for every half a context; sliding it by one token would cost a pass for every token.
            half = (self.context + 1) // 2
            self.in_view = [n if n <= self.context else half for n in self.in_view]
            cache.length, unread = 0, self.history[:, -max(self.in_view) :]
            lengths = torch.tensor(self.in_view, device=unread.device)[:, None]
            self.positions = self.columns - unread.size(1) + lengths  # negative in the padding
            self.ragged = len(set(self.in_view)) > 1
        now = slice(cache.length, cache.length + unread.size(1))
        if self.decoder and cache.length:
            return self.decoder(unread, self.positions[:, now])[:, 0]
        layout = {}
        if self.ragged:
            layout["positions"] = self.positions[:, now].clamp(min=0)
            layout["segments"] = self.positions >= 0
        hidden = self.model.hidden_states(unread, cache=cache, **layout)
        return self.model.logits(hidden[:, -1:])[:, 0]

    def append(self, ids: Tensor) -> None:
        self.history = torch.cat([self.history, ids], dim=1)
        self.in_view = [n + 1 for n in self.in_view]

    def select(self, rows: list[int]) -> None:
        """Go on with just these, which may repeat."""
        self.in_view = [self.in_view[row] for row in rows]
        self.history, self.positions = self.history[rows], self.positions[rows]
        index = torch.tensor(rows, device=self.history.device)
        for layer, (keys, values) in enumerate(self.cache.layers):
            self.cache.layers[layer] = keys.index_select(0, index), values.index_select(0, index)


@torch.inference_mode()
def generate(
    model: GPT,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    banned: Collection[int] = (),
    first_ids: Sequence[Collection[int]] = (),
    repeats: Sequence[int] = (),
    ends: Collection[int] = (),
) -> Iterator[list[int]]:
    """Yields each row's next id, until the caller stops, every row has ended, or `max_new_tokens`.

    Each prompt gets what it would get alone. Repeat one for several samples of it; `repeats` is
    `count_repeats` over all batches, if there are several. A row that has `first_ids` starts
    with one of them. A row that has written one of the `ends` only repeats it.
    """
    device = model.embedding.weight.device
    never = torch.zeros(model.config.vocab_size, device=device)
    never[list(banned)] = -torch.inf
    # A row's draws depend on its prompt and on how many equal ones precede it, not on the batch.
    seed = random.SystemRandom().random() if sampling.seed is None else sampling.seed
    numbered = zip(prompts, repeats or count_repeats(prompts), strict=True)
    streams = [random.Random(f"{seed} {prompt} {number}") for prompt, number in numbered]

    # Equal prompts are read once, and ended rows are left behind, unless the shapes must stay.
    rows_can_change = not decodes_statically(device, sampling)
    distinct = {ids: row for row, ids in enumerate(dict.fromkeys(map(tuple, prompts)))}
    shared = rows_can_change and len(distinct) < len(prompts)
    rows = _Rows(model, list(map(list, distinct)) if shared else prompts, sampling)
    numbers, latest = list(range(len(prompts))), [-1] * len(prompts)  # each row's prompt, last id
    for step in range(sampling.max_new_tokens):
        logits = rows.next_logits().float() + never
        if step == 0 and shared:
            rows.select(copies := [distinct[tuple(prompt)] for prompt in prompts])
            logits = logits[copies]
        if step == 0:
            _restrict(logits, first_ids)
        uniform = torch.tensor([[streams[number].random()] for number in numbers], device=device)
        chosen = choose(logits, rows.history, sampling, uniform)
        rows.append(chosen)
        for number, index in zip(numbers, chosen[:, 0].tolist(), strict=True):
            if latest[number] not in ends:
                latest[number] = index
        yield list(latest)
        writing = [row for row, number in enumerate(numbers) if latest[number] not in ends]
        if not writing:
            return
        if rows_can_change and len(writing) <= KEPT_SHARE * len(numbers):
            rows.select(writing)
            numbers = [numbers[row] for row in writing]
