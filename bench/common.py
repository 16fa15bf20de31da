"""What the benchmarks share: each measurement runs alone, in a fresh process."""

import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import psutil

from slmkit.common.command import run_command
from slmkit.common.errors import UserError
from slmkit.common.messages import say
from slmkit.data.workers import usable_cores

if TYPE_CHECKING:
    import torch

    from slmkit.model import GPTConfig
    from slmkit.settings.request import Settings
    from slmkit.training.parallel.layout import Layout
    from slmkit.training.planning.plan import Plan

ROOT = Path(__file__).parents[1]
H100_TRAINING_FLOPS = 300e12  # a second
Result = TypeVar("Result")


def run_benchmark(main: Callable[[list[str]], None]) -> None:
    def able_to_start_scripts(argv: list[str]) -> None:
        del os.environ["PYTHONSAFEPATH"]  # under which a script cannot import what lies beside it
        main(argv)

    run_command(able_to_start_scripts)


def has_peer(package: str) -> bool:
    if not (found := importlib.util.find_spec(package) is not None):
        say(f"{package} is not installed, so it is left out")
    return found


def alone(function: Callable[..., Result], *arguments: Any) -> Result:
    """So that no contestant inherits another's imports, allocator or compiled code."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def timed(function: Callable[..., Result], *arguments: Any) -> tuple[float, Result]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def command(script: str, *plain: object, **flags: object) -> str:
    """Run one of our commands as a user would. Returns what it prints."""
    line = [sys.executable, ROOT / script, *plain, *(f"--{k}={v}" for k, v in flags.items())]
    done = subprocess.run(list(map(str, line)), capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"{script} failed: {done.stderr[-2000:]}")
    return done.stdout


def read_preset(path: str, **flags: Any) -> tuple["Settings", "GPTConfig", int]:
    """Return a preset's settings, and its model and batch size on an H100 with unlimited text."""
    from slmkit.settings.config_file import settings_from
    from slmkit.training.planning import sizing

    _, settings = settings_from(path, flags)
    flops = H100_TRAINING_FLOPS * 60 * (settings.max_minutes or sizing.DEFAULT_MINUTES)
    config = sizing.choose_model(settings, flops, sizing.Text()).resolved()
    tokens = sizing.planned_tokens(settings, config, flops)
    return settings, config, sizing.choose_batch_size(settings, config.block_size, tokens)


def plan_for(config: "GPTConfig", asked: "Settings", layout: "Layout") -> "Plan":
    """The plan of a run of 1,000 steps, with no data behind it."""
    # Imported only here: torch would count in the memory of benchmarks that do not train.
    from slmkit.preparation.stages import rows_of
    from slmkit.training.planning.machine import choose_machine
    from slmkit.training.planning.plan import Sizes
    from slmkit.training.planning.planner import make_plan

    assert asked.batch_size
    sizes = Sizes(
        model=config,
        rows=rows_of(asked, config.block_size),
        batch_size=asked.batch_size,
        gradient_accumulation_steps=asked.gradient_accumulation_steps,
    )
    return make_plan(asked, sizes, choose_machine(asked, sizes, 1000, layout), 1000)


def peak_megabytes() -> float:
    """This process's largest resident size so far. Linux only."""
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def watched(job: Callable[[], object]) -> list[object]:
    """Its seconds, and the most megabytes that any one of its processes held."""
    peak, done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.2):
            for child in psutil.Process().children(recursive=True):
                try:
                    peak = max(peak, child.memory_info().rss)
                except psutil.Error:
                    continue

    threading.Thread(target=watch).start()
    try:
        return [f"{timed(job)[0]:.1f}", round(peak / 1e6)]
    finally:
        done.set()


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{usable_cores()} cores of {name[1] if name else platform.processor()}"


def describe_device(device: "torch.device") -> str:
    import torch

    return torch.cuda.get_device_name(device) if device.type == "cuda" else hardware()


def remembered(path: Path, key: dict[str, Any], measure: Callable[[], dict[str, Any]]) -> Any:
    """`key` with its measurement, which is kept in `path`: a long benchmark can be interrupted."""
    key = json.loads(json.dumps(key))
    for line in path.read_text().splitlines() if path.exists() else []:
        if (row := json.loads(line))["key"] == key:
            return key | row["result"]
    result = measure()
    with open(path, "a") as file:
        file.write(json.dumps({"key": key, "result": result}) + "\n")
    return key | result
