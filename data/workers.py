"""Running units of work on this machine's cores, or on a Dask cluster."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from .errors import DataError

WORKER_ENVIRONMENT = {
    # One process a core already: a library's own threads would only get in each other's way.
    "RAYON_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONSAFEPATH": "1",  # or it would import a `socket.py` that lies in the working folder
}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Workers:
    """Any `concurrent.futures.Executor`, and how many units it works on at once."""

    executor: Executor | None = None  # None works in this process
    count: int = 1

    def run(self, function: Callable[..., object], units: Iterable[tuple[Any, ...]]) -> None:
        """Call `function(*unit)` for each unit, holding only a few of them in memory."""
        units = iter(units)
        first = list(islice(units, 3))
        if self.executor is None or len(first) < 3:  # too little to repay starting processes
            for unit in chain(first, units):
                function(*unit)
            return
        running: deque[Future[object]] = deque()
        try:
            for unit in chain(first, units):
                if len(running) > 2 * self.count:
                    running.popleft().result()
                running.append(self.executor.submit(function, *unit))
            while running:
                running.popleft().result()
        except BrokenExecutor:
            raise DataError("a worker died; run again to continue, with fewer --workers") from None
        finally:
            for future in running:
                future.cancel()


def start_worker(parent_id: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle

    def end_with_parent() -> None:
        if sys.platform == "win32" and (parent := multiprocessing.parent_process()):
            parent.join()
        else:
            while os.getppid() == parent_id:
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


@contextmanager
def start_workers(count: int | None = None, scheduler: str | None = None) -> Iterator[Workers]:
    """A process on every core, or the workers of the Dask scheduler at that address."""
    count = count or usable_cores()
    if scheduler:
        from distributed import Client

        try:
            client = Client(scheduler, timeout=10)
        except (OSError, ValueError) as error:
            raise DataError(f"scheduler={scheduler} cannot be reached: {error}") from None
        with client:
            yield Workers(client.get_executor(pure=False), max(1, sum(client.nthreads().values())))
    elif count == 1:
        yield Workers()
    else:
        from loky import ProcessPoolExecutor

        # Unlike the standard library's, loky's processes do not run the user's program again, so
        # it needs no `if __name__ == "__main__"`.
        with ProcessPoolExecutor(
            count, initializer=start_worker, initargs=(os.getpid(),), env=WORKER_ENVIRONMENT
        ) as pool:
            yield Workers(pool, count)
