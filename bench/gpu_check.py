"""Check a GPU in one command, with no network: tests, real runs, the race, a profile and sampling.

    python -m bench.gpu_check --nanochat=../nanochat --train=a.txt --val=b.txt [--only=tests,run]

The stages that time nothing run in parallel, and compile for the timed ones. Those then run one
at a time. The race needs --nanochat, --train and --val.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

from slmkit import data
from slmkit.common.device import pick_device
from slmkit.common.errors import UserError
from slmkit.common.flags import read_options
from slmkit.preparation.sources import read_files
from slmkit.runs.run import Run

from .common import ROOT, run_benchmark

TEXT = "--data=builtin:python,builtin:help,builtin:stories"
TOY = "--n_layer=1 --n_embd=64 --block_size=64 --batch_size=2 --vocab_size=512 --eval_tokens=99"
BYTES_PER_STAGE = 15e9  # of GPU memory
PARALLEL_STAGES = ("compile", "tests", "run", "float16", "laptop")
TIMED_STAGES = ("race", "profile", "sampling")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The check"""

    nanochat: str | None = None
    """A checkout of nanochat, for the race."""
    train: str | None = None
    """The race's training text. nanochat needs about 400 MB for 45 seconds on an H100."""
    val: str | None = None
    """The text that the race scores."""
    only: tuple[str, ...] = ()
    """The stages to run, by default all: compile, tests, run, float16, laptop, race, profile and
    sampling."""
    minutes: float = 9
    """The stages that are not done by then fail."""
    toy: bool = False
    """Try the check itself, with a toy model on the CPU."""


def write_chats(path: Path) -> Path:
    texts = (document.text for document in read_files("builtin:help", data.Reading()))
    paragraphs = [p for text in texts for p in text.split("\n\n") if 40 < len(p) < 600]
    chats = ({"prompt": p[:20], "completion": p[20:]} for p in paragraphs)
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    return path


def check_learning(run_directory: Path) -> None:
    """A run can end well and still have skipped its steps, or have failed every validation."""
    rows = Run(run_directory).read_metrics()
    first, last = rows[0], rows[-1]
    if last["skipped"] or "val_loss" not in last or not last["loss"] < first["loss"]:
        raise UserError(f"it did not learn: its last step logged {last}")


class Stage:
    """Runs one stage's commands, with their output in one log. Each stage is a method."""

    def __init__(self, options: Options, directory: Path, deadline: float) -> None:
        self.options = options
        self.directory = directory
        self.deadline = deadline
        self.log_path = directory / "log"
        self.device_flag = "--device=cpu" if options.toy else "--device=cuda"
        self.toy_flags = TOY.split() if options.toy else []

    def run_python(self, *arguments: str, interrupt_if: Callable[[], bool] | None = None) -> None:
        """Run a command to its end, or send it Ctrl-C as soon as `interrupt_if` is true."""
        with open(self.log_path, "a") as log:
            line = [sys.executable, *arguments]
            process = psutil.Popen(line, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT)
        expected_status = 0
        while process.poll() is None:
            if time.monotonic() > self.deadline:
                for member in [*process.children(recursive=True), process]:
                    member.kill()
                raise UserError(f"it was not done after minutes={self.options.minutes:g}")
            if interrupt_if and expected_status == 0 and interrupt_if():
                process.send_signal(signal.SIGINT)
                expected_status = 128 + signal.SIGINT
            time.sleep(0.05)
        if process.returncode != expected_status:
            raise UserError(f"{arguments[0]} exited with status {process.returncode}")

    def build_train_command(self, config: str, name: str, *flags: str) -> list[str]:
        out_dir = f"--out_dir={self.directory / name}"
        return ["train.py", config, self.device_flag, "--compile=True", out_dir, *flags]

    def build_race_command(self) -> list[str]:
        options = self.options
        inputs = [f"--{name}={getattr(options, name)}" for name in ("nanochat", "train", "val")]
        budgets = ["--seconds=12,20", "--peer_seconds=45", "--seeds=1"]
        return ["-m", "bench.race", self.device_flag, f"--to={self.directory}", *inputs, *budgets]

    def check_compile(self) -> None:
        self.run_python(*self.build_race_command(), "--only_compile")

    def check_tests(self) -> None:
        self.run_python(
            "-m", "pytest", "-q", "-n4", "--dist=worksteal", "tests/training/test_gpu.py"
        )

    def check_run(self) -> None:
        """The main job at its real shape: train, stop, resume, sample, export and fine-tune."""
        run = Run(self.directory / "run")
        train = self.build_train_command("config/slm.py", "run", TEXT, "--max_iters=200")
        train += self.toy_flags

        def has_logged_steps() -> bool:
            return run.metrics.exists() and run.metrics.stat().st_size > 0

        self.run_python(*train, "--eval_interval=50", interrupt_if=has_logged_steps)
        self.run_python(*train)
        check_learning(run.folder)
        self.run_python("sample.py", self.device_flag, f"--out_dir={run.folder}", "--start=def ")
        self.run_python("export.py", f"--out_dir={run.folder}", f"--to={self.directory / 'export'}")
        chats = write_chats(self.directory / "chats.jsonl")
        flags = [f"--init_from={run.folder}", f"--data={chats}", "--max_iters=40"]
        self.run_python(*self.build_train_command("config/chat.py", "chat", *flags))
        check_learning(self.directory / "chat")

    def check_float16(self) -> None:
        """What a T4 gets by default: float16, in several micro-batches."""
        flags = [TEXT, "--max_iters=40", "--dtype=float16", "--micro_batch_size=16"]
        self.run_python(*self.build_train_command("config/slm.py", "run", *flags, *self.toy_flags))
        check_learning(self.directory / "run")

    def check_laptop(self) -> None:
        flags = [TEXT, "--max_minutes=0.1", *self.toy_flags]
        self.run_python(*self.build_train_command("config/laptop.py", "run", *flags))
        check_learning(self.directory / "run")

    def check_race(self) -> None:
        self.run_python(*self.build_race_command())

    def check_profile(self) -> None:
        toy_flags = ["--config=config/tiny.py", "--compile=False"] if self.options.toy else []
        self.run_python("-m", "bench.profile", self.device_flag, *toy_flags)

    def check_sampling(self) -> None:
        toy_flags = ["--tokens=4"] if self.options.toy else []
        self.run_python("-m", "bench.sampling", self.device_flag, *toy_flags)


def run_stage(name: str, options: Options, deadline: float) -> bool:
    """Print the stage's output in one piece, and return whether it passed."""
    start = time.monotonic()
    with TemporaryDirectory() as directory:
        stage = Stage(options, Path(directory), deadline)
        try:
            getattr(stage, f"check_{name}")()
            outcome = "passed"
        except UserError as error:
            outcome = f"failed: {error}"
        log = stage.log_path.read_text(errors="replace")
    print(f"{log}== {name}, {time.monotonic() - start:.0f} s: {outcome}\n", flush=True)
    return outcome == "passed"


def select_stages(options: Options) -> list[str]:
    names = [*PARALLEL_STAGES, *TIMED_STAGES]
    if unknown := set(options.only) - set(names):
        raise UserError(f"there is no stage {min(unknown)}; there are {', '.join(names)}")
    race_stages = {"compile", "race"}
    if not (options.nanochat and options.train and options.val):
        if race_stages.intersection(options.only):
            raise UserError("the race needs --nanochat, --train and --val")
        print("The race is skipped, because it needs --nanochat, --train and --val.")
        names = [name for name in names if name not in race_stages]
    return [name for name in names if name in (options.only or names)]


def main(argv: list[str]) -> None:
    options = read_options(Options, argv, __doc__)
    deadline = time.monotonic() + 60 * options.minutes
    device = pick_device("cpu" if options.toy else "cuda")
    names = select_stages(options)
    job_count = 1
    if device.type == "cuda":
        job_count = max(1, int(torch.cuda.mem_get_info(device)[0] / BYTES_PER_STAGE))
    # Each process would otherwise start a compiler worker for every core.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    parallel = [name for name in names if name in PARALLEL_STAGES]
    with ThreadPoolExecutor(job_count) as threads:
        outcomes = list(threads.map(lambda name: run_stage(name, options, deadline), parallel))
    outcomes += [run_stage(name, options, deadline) for name in names if name in TIMED_STAGES]
    failed = [name for name, passed in zip(names, outcomes, strict=True) if not passed]
    if failed:
        raise UserError(f"these stages failed: {', '.join(failed)}")
    print("every stage passed")


if __name__ == "__main__":
    run_benchmark(main)
