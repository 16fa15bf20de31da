"""Training a grid's runs side by side. A process trains one after another, and so pays only once
for importing torch and for compiling."""

import os
import signal
import traceback
from collections import deque
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import psutil

from slmkit.common.errors import Diverged, Stopped, UserError, as_user_error
from slmkit.data.storage import fingerprint
from slmkit.data.workers import start_worker, usable_cores
from slmkit.runs.run import deciding_settings
from slmkit.settings.request import Settings
from slmkit.training.job import run_job

from .grid import Grid, Point

BYTES_FOR_A_JOB = 2e9  # torch, and a small model's passes


def _devices(name: str | None) -> list[str]:
    """Every device of the best kind, or the one named. Only workers import torch."""
    import torch

    from slmkit.common.device import pick_device

    with as_user_error():
        device = pick_device(name)
    if device.type == "cuda" and device.index is None:
        return [f"cuda:{n}" for n in range(torch.cuda.device_count())]
    return [str(device)]


def _train(asked: Settings, threads: int, log: Path) -> str | None:
    """In a worker. Returns what went wrong, if anything did."""
    import torch

    # Training it again would take as long, and end the same way.
    verdict = log.with_name(f"{log.stem}.{fingerprint(deciding_settings(asked))}.diverged")
    if verdict.exists():
        return verdict.read_text("utf-8")
    torch.set_num_threads(threads)
    with open(log, "a", 1, "utf-8", errors="replace") as file, redirect_stderr(file):
        try:
            with as_user_error():
                run_job(Path(), asked)
        except Diverged as error:
            verdict.write_text(f"diverged: {str(error).partition('. ')[0]}", "utf-8")
            return verdict.read_text("utf-8")
        except UserError as error:
            return str(error)
        except Stopped:
            return "stopped by a signal"
        except Exception as error:  # as from a user's own objective: no reason to stop the others
            traceback.print_exc()
            return f"{error!r:.200}; see {log}"
    return None


class Worker:
    """One process. With a pool of its own, its death takes no other run with it."""

    def __init__(self, device: str = "") -> None:
        self.device = device
        # Not loky's, which takes a run's memory for a leak, and starts a new process.
        self.pool = ProcessPoolExecutor(1, get_context("spawn"), start_worker, (os.getpid(),))
        self.process_id = self.pool.submit(os.getpid)

    def stop(self) -> None:
        """A run that is under way saves a checkpoint first."""
        with suppress(BrokenExecutor, OSError):
            os.kill(self.process_id.result(), signal.SIGTERM)


def count_jobs(grid: Grid, devices: list[str], memory: float) -> int:
    if any(p.asked.max_minutes and not p.asked.max_iters for p in grid.points):
        wanted = len(devices)  # a timed run has its device to itself
        if (grid.options.jobs or 0) > wanted:
            raise UserError(f"timed runs would slow each other, so jobs can be at most {wanted}")
    elif devices == ["cpu"]:
        wanted = max(1, min(usable_cores(), int(memory / BYTES_FOR_A_JOB)))
    else:
        wanted = len(devices)
    return min(grid.options.jobs or wanted, len(grid.points))


def train_points(grid: Grid) -> Generator[tuple[Point, str | None], None, None]:
    """Each point as it ends, with what went wrong."""
    (logs := grid.folder / "logs").mkdir(exist_ok=True)
    idle, waiting = [Worker()], deque(grid.points)
    busy: dict[Future[str | None], tuple[Worker, Point]] = {}
    try:
        devices = idle[0].pool.submit(_devices, grid.points[0].asked.device).result()
        jobs = count_jobs(grid, devices, psutil.virtual_memory().available)
        idle[0].device = devices[0]
        idle += [Worker(devices[number % len(devices)]) for number in range(1, jobs)]
        threads = max(1, usable_cores() // jobs)
        while waiting or busy:
            while waiting and idle:
                worker, point = idle.pop(0), waiting.popleft()
                asked = replace(point.asked, device=point.varied.get("device", worker.device))
                log = logs.absolute() / f"{point.folder.name}.log"
                busy[worker.pool.submit(_train, asked, threads, log)] = worker, point
            for done in wait(busy, return_when=FIRST_COMPLETED).done:
                worker, point = busy.pop(done)
                if isinstance(done.exception(), BrokenExecutor):
                    idle.append(Worker(worker.device))
                    yield point, "its process died, perhaps for want of memory; try fewer --jobs"
                else:
                    idle.append(worker)
                    yield point, done.result()
    finally:
        for worker, _ in busy.values():
            worker.stop()
        for worker in [*idle, *(worker for worker, _ in busy.values())]:
            worker.pool.shutdown()
