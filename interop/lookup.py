"""Which model a name means: a run, or a pretrained model, which is imported as one."""

import re
from collections.abc import Sequence
from pathlib import Path

from slmkit.common.errors import UserError
from slmkit.runs.lookup import find_run, find_runs
from slmkit.runs.run import Run
from slmkit.settings.choice import RunChoice
from slmkit.settings.request import cache_folder


def find_or_import(name: str, cache: Path, chat: bool | None = None) -> Run:
    """As `find_run`; or a pretrained model, from a folder or the hub."""
    path = Path(name).expanduser()
    config = path / "config.json"
    if config.is_file():
        pretrained = b'"model_type"' in config.read_bytes() and not (path / "tokenizer").is_dir()
    else:  # a mistyped path is not sent to the hub
        on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+|(distil)?gpt2[\w-]*", name)
        pretrained = bool(on_hub) and not Path(path.parts[0]).exists() and path.parts[0] != "out"
    if not pretrained:
        return find_run(name, chat)
    from .hf_import import import_model

    return import_model(name, cache)


def chosen_run(choice: RunChoice, chat: bool | None = None) -> Run:
    if choice.init_from is None or choice.init_from == "resume":  # nanoGPT's word
        found = find_run(choice.out_dir, chat)
    else:
        found = find_or_import(choice.init_from, cache_folder(), chat)
    return Run(found.folder, choice.chosen)


def _listed(names: str | None) -> list[str]:
    return [] if not names else [names] if Path(names).exists() else names.split(",")


def chosen_runs(choice: RunChoice, more: Sequence[str] = ()) -> list[Run]:
    """Its `out_dir` and `init_from` may list several, and `out_dir` may have globs."""
    if more and not choice.out_dir:
        raise UserError(f"unexpected argument {more[0]!r}; settings are given as --name=value")
    runs = [run for name in (*_listed(choice.out_dir), *more) for run in find_runs(name)]
    runs += [chosen_run(RunChoice(init_from=name)) for name in _listed(choice.init_from)]
    runs = runs or [find_run(None)]
    # Beside runs, a pretrained model has no step to choose.
    return [
        run if runs[1:] and run.config.get("imported_from") else Run(run.folder, choice.chosen)
        for run in runs
    ]
