"""Which run a command means: the newest, one to resume, or a new one."""

import glob
import os
import re
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from slmkit.common.errors import UserError
from slmkit.common.messages import say
from slmkit.data import DataError
from slmkit.settings.request import LENGTH, Settings

from .run import Run

ROOT = Path("out")


def _trained(folders: Iterable[Path]) -> list[Run]:
    runs = [Run(folder) for folder in folders if (folder / "tokenizer").is_dir()]  # not an export
    return [run for run in runs if run.config_path.exists() and (run.final.exists() or run.latest)]


def _by_its_numbers(name: str) -> list[str | float]:
    """So that 64 comes before 128."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e[+-]\d+)?)", name)
    return [float(part) if number % 2 else part for number, part in enumerate(parts)]


def find_runs(pattern: str) -> list[Run]:
    """As `find_run`; or every trained run that a glob matches."""
    pattern = os.path.expanduser(pattern)
    if os.path.exists(pattern) or not glob.has_magic(pattern):
        return [find_run(pattern)]
    folders = [Path(name) for name in sorted(glob.glob(pattern), key=_by_its_numbers)]
    if not (runs := _trained(folders)):
        raise UserError(f"{pattern} matches no trained run")
    for folder in sorted(set(folders) - {run.folder for run in runs}):
        if (folder / "metrics.jsonl").exists():
            say(f"{folder} has no weights yet, so it is left out")
    return runs


def find_run(out_dir: str | None, chat: bool | None = None) -> Run:
    """The run in `out_dir`; or the one trained last under it, or under out/.

    With `chat`, a tuned run (True) or a base run (False) is preferred.
    """
    root = Path(out_dir).expanduser() if out_dir else ROOT
    if (root / "config.json").is_file():
        return Run(root)
    if root.is_file():
        raise UserError(f"{root} is a file; give the folder of a run")
    trained = _trained(path.parent for path in root.glob("*/config.json"))
    if not trained:
        raise UserError(f"there is no trained run in {root}; try: python train.py config/tiny.py")
    newest = max(
        trained,
        key=lambda run: (
            chat is not None and run.config.get("chat") == chat,
            run.weights().stat().st_mtime_ns,
        ),
    )
    say(f"using {newest.folder}")
    return newest


def _asks_for_more(run: Run, asked: Settings) -> bool:
    """As far as that is plain without planning."""
    if not run.config["shards_digest"]:  # imported, or a copy with an edited vocabulary
        return False
    if asked.max_iters:
        return asked.max_iters > run.config["max_iters"]
    pairs = [(getattr(asked, name), run.asked[name]) for name in LENGTH]
    return all(now >= then for now, then in pairs if now and then)


def run_started_by(stem: Path, asked: Settings) -> Run | None:
    """The run in the `out_dir` asked for, which may be shorter than is asked now; or else an
    unfinished one of this same command."""
    if asked.out_dir:
        run = Run(asked.out_dir)
        if not run.config_path.exists():
            run.check_is_free()
            return None
        differences = run.differences(asked)
        if differences and not (differences.keys() <= set(LENGTH) and _asks_for_more(run, asked)):
            raise UserError(
                f"{run.folder} holds a run with other settings: {', '.join(differences.values())}. "
                "Choose another --out_dir; or, to extend the run, only raise its length"
            )
        return run
    for path in sorted(stem.parent.glob("*-[0-9]*/config.json"), reverse=True):
        run = Run(path.parent)
        try:
            same_name = run.folder.name.rpartition("-")[0] == stem.name
            if same_name and not run.final.exists() and not run.differences(asked):
                return run
        except (DataError, UserError):
            continue  # not a run of ours, so not this command's
    return None


def new_run(stem: Path, out_dir: str | None) -> Run:
    """An empty, claimed run in `out_dir`, or in the next numbered folder."""
    outer = Run(out_dir).folder if out_dir else stem.parent
    new_folders = [folder for folder in (outer, *outer.parents) if not folder.exists()]
    if out_dir:
        run = Run(out_dir)
    else:
        stem.parent.mkdir(exist_ok=True)
        taken = [path.name.rpartition("-") for path in stem.parent.iterdir()]
        last = max(
            (int(n) for name, _, n in taken if name == stem.name and n.isdecimal()), default=0
        )
        for number in count(last + 1):
            run = Run(f"{stem}-{number:03}")
            try:
                run.folder.mkdir(parents=True)
                break
            except FileExistsError:  # another process was quicker
                continue
        new_folders.insert(0, run.folder)
    run.new_folders = new_folders
    run.begin()
    return run
