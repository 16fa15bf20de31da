"""torch has one random generator for all threads, so our own uses of it take turns."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_TURN = threading.RLock()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with _TURN:
        torch.manual_seed(seed)
        yield


@contextmanager
def generator_put_back() -> Iterator[None]:
    """Whatever is drawn on the CPU in here leaves no trace."""
    with _TURN, torch.random.fork_rng(devices=[]):
        yield


@contextmanager
def generators_restored() -> Iterator[None]:
    """As `generator_put_back`, for long work: other threads get turns in between."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    forked = ExitStack()
    with _TURN:
        forked.enter_context(torch.random.fork_rng(gpus))
    try:
        yield
    finally:
        with _TURN:
            forked.close()
