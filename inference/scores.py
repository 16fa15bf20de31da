"""Loss, perplexity and bits per byte of whole documents."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slmkit.data import IGNORE_INDEX, Example, fill_rows
from slmkit.model import GPT
from slmkit.tokenizer import Tokenizer

Window = tuple[np.ndarray, np.ndarray]  # ids, and which of them are scored


@dataclass(frozen=True)
class Score:
    nats: float = 0.0
    tokens: float = 0
    bytes: float = 0

    def __add__(self, other: "Score") -> "Score":
        return Score(self.nats + other.nats, self.tokens + other.tokens, self.bytes + other.bytes)

    def scaled(self, factor: float) -> "Score":
        return Score(self.nats * factor, self.tokens * factor, self.bytes * factor)

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))

    @property
    def bits_per_byte(self) -> float:
        return self.nats / math.log(2) / max(self.bytes, 1e-9)

    def as_dict(self) -> dict[str, float]:
        names = ("loss", "perplexity", "bits_per_byte", "tokens", "bytes")
        return {name: getattr(self, name) for name in names}


def has_targets(example: Example) -> bool:
    return example.mask is None or bool(example.mask.any())


def windows(ids: np.ndarray, scored: np.ndarray, block_size: int) -> Iterator[Window]:
    """Score each of the `scored` ids once, with at least half a context before it.

    >>> [(w.tolist(), w[mask].tolist()) for w, mask in windows(np.arange(8), np.arange(8) > 0, 4)]
    [([0, 1, 2, 3, 4], [1, 2, 3, 4]), ([2, 3, 4, 5, 6], [5, 6]), ([3, 4, 5, 6, 7], [7])]
    """
    done = max(1, int(scored.argmax()))
    while done < len(ids):
        end = min(len(ids), max(block_size + 1, done + (block_size + 1) // 2))
        start = max(0, end - block_size - 1)
        yield ids[start:end], scored[start:end] & (np.arange(start, end) >= done)
        done = end


def padded_batches(
    rows: Iterable[Window], max_tokens: int
) -> Iterator[tuple[Tensor, Tensor, list[int]]]:
    """Ids, targets, and which of `rows` they are. Rows of like length go together, and are padded
    on the right, which causal attention never sees."""
    numbered = enumerate(rows)
    while pool := sorted(islice(numbered, 4096), key=lambda row: len(row[1][0])):
        while pool:
            length = len(pool[-1][1][0]) - 1
            batch = [pool.pop() for _ in range(min(len(pool), max(1, max_tokens // length)))]
            ids, targets, *_ = fill_rows([[Example(ids, 0, mask)] for _, (ids, mask) in batch], 0)
            yield torch.from_numpy(ids), torch.from_numpy(targets), [n for n, _ in batch]


def batch_tokens(model: GPT, at_least: int = 512) -> int:
    """As many as keep the logits small enough."""
    logits = 2**23 if model.embedding.weight.device.type == "cpu" else 2**26
    return max(at_least, logits // max(model.config.vocab_size, 2048))


def token_losses(model: GPT, ids: Tensor, targets: Tensor) -> Tensor:
    """(B, T), in nats; 0 where a target is not scored."""
    device = model.embedding.weight.device
    scored = (targets != IGNORE_INDEX).to(device)
    hidden, wanted = model.hidden_states(ids.to(device))[scored], targets.to(device)[scored]
    size = batch_tokens(model, at_least=128)  # the head takes fewer at once than the blocks can
    parts = [
        F.cross_entropy(model.logits(states).float(), next_ids, reduction="none")
        for states, next_ids in zip(hidden.split(size), wanted.split(size), strict=True)
    ]
    return torch.zeros(ids.shape, device=device).masked_scatter(scored, torch.cat(parts))


@torch.inference_mode()
def score_documents(
    model: GPT, tokenizer: Tokenizer, documents: Iterable[Example], context: int | None = None
) -> Score:
    """A text and its EOS are scored, given BOS; a chat where its mask says."""
    opening = tokenizer.encode_prompt("")
    tokens = size = 0

    def all_windows() -> Iterator[Window]:
        nonlocal tokens, size
        for ids, text_bytes, mask in documents:
            if mask is None:
                if ids[: len(opening)].tolist() != opening:  # a stretch from inside a book
                    ids = np.concatenate([opening, ids])
                mask = np.arange(len(ids)) >= len(opening)
            tokens, size = tokens + int(mask.sum()), size + text_bytes
            yield from windows(ids, mask, context or model.config.block_size)

    nats = 0.0
    for ids, targets, _ in padded_batches(all_windows(), batch_tokens(model)):
        nats += token_losses(model, ids, targets).sum().item()
    return Score(nats, tokens, size)


@torch.inference_mode()
def token_logprobs(model: GPT, texts: Sequence[list[int]], given: int) -> list[list[float]]:
    """For each text, the natural log-probability of each of its ids after the first `given`."""
    owners, rows = [], []
    for number, ids in enumerate(map(np.array, texts)):
        if len(ids) > given:
            for window in windows(ids, np.arange(len(ids)) >= given, model.config.block_size):
                owners.append(number)
                rows.append(window)
    found: dict[int, list[float]] = {}
    for inputs, targets, numbers in padded_batches(rows, batch_tokens(model)):
        logprobs = -token_losses(model, inputs, targets).cpu()
        for row, own, scored in zip(numbers, logprobs, targets != IGNORE_INDEX, strict=True):
            found[row] = own[scored].tolist()
    results: list[list[float]] = [[] for _ in texts]
    for row, owner in enumerate(owners):
        results[owner] += found[row]
    return results
