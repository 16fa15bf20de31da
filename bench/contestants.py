"""Train slmkit or a peer on one text and score it on another, in bits per byte."""

import json
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor

from slmkit import data
from slmkit import tokenizer as tokenizers
from slmkit.common.device import synchronize, tune
from slmkit.data import IGNORE_INDEX
from slmkit.data.storage import fingerprint, read_arrays, write_arrays
from slmkit.inference.scores import Window, padded_batches, windows
from slmkit.preparation.sources import read_files
from slmkit.runs.run import Run
from slmkit.settings.request import cache_folder

from .common import command, timed
from .peers import PEERS, Recipe

COMPILE_STEPS = 2  # a peer's first steps compile, and are not timed
Measurement = dict[str, Any]


class Text(NamedTuple):
    """The paths of a training text and of the held-out text that scores it."""

    train: str
    val: str

    def compute_digest(self) -> str:
        """Identify the files, so that cached results for other contents are not reused."""
        statuses = [Path(path).stat() for path in self]
        return fingerprint([*self, *((s.st_size, s.st_mtime_ns) for s in statuses)])


class Budget(NamedTuple):
    """A peer's run ends at whichever limit it reaches first."""

    seconds: float = math.inf
    steps: float = math.inf


def train_slmkit(config: str, text: Text, device: str, **flags: object) -> Measurement:
    """Run train.py and evaluate.py as a user does."""
    with TemporaryDirectory() as run_directory:
        run_flags = {"out_dir": run_directory, "device": device}
        data_flags = {"data": text.train, "val_data": text.val, "test_fraction": 0}
        wall_seconds, _ = timed(
            lambda: command("train.py", config, **run_flags, **data_flags, **flags)
        )
        scores = json.loads(command("evaluate.py", data=text.val, json=True, **run_flags))
        run = Run(run_directory)
        last_step = run.read_metrics()[-1]
        train_tokens = run.config["prepared"]["tokens"]["train"]
        return {
            "bits_per_byte": scores["bits_per_byte"],
            "train_seconds": last_step["train_seconds"],
            "wall_seconds": wall_seconds,
            "tokens": last_step["tokens"],
            "flops": last_step["tokens"] * run.model_config.flops_per_token,
            "epochs": last_step["tokens"] / train_tokens,
            "model": vars(run.model_config),
        }


def _train_tokenizer(
    name: str, checkout: str, texts: list[str], vocab_size: int
) -> tuple[Callable[[list[str]], list[list[int]]], int]:
    """Return a peer's encoder and its separator id. nanoGPT has no trainer, so it uses our BPE."""
    if name == "nanogpt":
        tokenizer = tokenizers.train(texts, vocab_size)
        return tokenizer.encode, tokenizer.eos_token_id
    sys.path.append(checkout)
    from nanochat.tokenizer import RustBPETokenizer

    logging.disable(logging.INFO)
    peer_tokenizer = RustBPETokenizer.train_from_iterator(iter(texts), vocab_size)
    return peer_tokenizer.encode, peer_tokenizer.get_bos_token_id()


def tokenize_for_peer(name: str, checkout: str, text: Text, vocab_size: int) -> Path:
    """Return the path of the cached token ids. Each document starts with the separator."""
    path = cache_folder() / "bench" / f"{name}-{vocab_size}-{text.compute_digest()}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if path.exists():
            return path
        train_texts = [document.text for document in read_files(text.train, data.Reading())]
        val_texts = [document.text for document in read_files(text.val, data.Reading())]
        encode, separator = _train_tokenizer(name, checkout, train_texts, vocab_size)

        def encode_documents(texts: list[str]) -> np.ndarray:
            documents = []
            for start in range(0, len(texts), 1000):  # bounds the memory of Python lists
                encoded = encode(texts[start : start + 1000])
                documents += [np.array([separator, *ids], np.int32) for ids in encoded]
            return np.concatenate(documents)

        arrays = {
            "train": encode_documents(train_texts),
            "val": encode_documents(val_texts),
            "val_bytes": np.array([len(val_text.encode()) for val_text in val_texts]),
        }
        write_arrays(path, arrays)
    return path


def _iterate_batches(stream: np.ndarray, recipe: Recipe, seed: int) -> Iterator[Tensor]:
    """Yield (batch_size, block_size + 1) ids, drawn without replacement within each epoch."""
    rng = np.random.default_rng(seed)
    length = recipe.block_size
    ids = torch.from_numpy(stream).to(recipe.device)
    offsets = torch.arange(length + 1, device=recipe.device)
    while True:
        starts = rng.permutation(np.arange(rng.integers(length), len(stream) - length, length))
        starts = np.resize(starts, (max(1, len(starts) // recipe.batch_size), recipe.batch_size))
        for batch_starts in torch.from_numpy(starts).to(recipe.device):
            yield ids[batch_starts[:, None] + offsets].long()


@torch.no_grad()
def _compute_nats(peer: Any, stream: np.ndarray, recipe: Recipe) -> float:
    """Score every document and its closing separator, in the windows that evaluate.py uses."""
    separator = stream[0]
    documents = np.split(stream.astype(np.int64), np.flatnonzero(stream == separator)[1:])
    all_windows: list[Window] = []
    for document in documents:
        ids = np.append(document, separator)
        all_windows += windows(ids, np.arange(len(ids)) > 0, recipe.block_size)
    nats = 0.0
    for inputs, targets, _ in padded_batches(all_windows, 4096):
        logits = peer.logits(inputs.to(recipe.device)).float().flatten(0, 1)  # (tokens, vocabulary)
        targets = targets.to(recipe.device).flatten()
        nats += F.cross_entropy(logits, targets, ignore_index=IGNORE_INDEX, reduction="sum").item()
    return nats


def train_peer(
    name: str, checkout: str, recipe: Recipe, text: Text, budget: Budget, seed: int
) -> Measurement:
    """Drive a peer's own model, optimizer and schedule. Call this in a process of its own."""
    device = torch.device(recipe.device)
    tune(device)
    torch.manual_seed(seed)
    peer = PEERS[name](checkout, recipe)
    path = tokenize_for_peer(name, checkout, text, recipe.vocab_size)
    train_ids, val_ids, val_bytes = read_arrays(path, "train", "val", "val_bytes")
    batches = _iterate_batches(train_ids, recipe, seed)

    step = 0
    seconds = 0.0
    while (progress := max(seconds / budget.seconds, step / budget.steps)) < 1:
        start = time.perf_counter()
        ids = next(batches)
        peer.step(ids[:, :-1].contiguous(), ids[:, 1:].contiguous(), step, progress)
        if budget.seconds < math.inf:  # as in nanochat's own loop, which also times each step
            synchronize(device)
        step += 1
        if step > COMPILE_STEPS:
            seconds += time.perf_counter() - start

    nats = _compute_nats(peer, val_ids, recipe)
    tokens = step * recipe.batch_size * recipe.block_size
    return {
        "bits_per_byte": nats / math.log(2) / int(val_bytes.sum()),
        "train_seconds": seconds,
        "tokens": tokens,
        "flops": tokens * peer.get_flops_per_token(),
        "epochs": tokens / len(train_ids),
    }


def interpolate_cost(points: list[Measurement], cost: str, score: float) -> tuple[str, float]:
    """Return the `cost` at which `points`, in ascending order of it, reach `score`.

    The interpolation is in the logarithm of the cost. Outside the points, the result is the
    nearest cost with the prefix "under " or "over ".
    """
    scores = np.minimum.accumulate([point["bits_per_byte"] for point in points])
    log_costs = np.log([point[cost] for point in points])
    prefix = ""
    if score > scores[0]:
        prefix = "under "
    elif score < scores[-1]:
        prefix = "over "
    return prefix, float(np.exp(np.interp(-score, -scores, log_costs)))
