"""`slmkit.train` and `slmkit.load`."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from slmkit.common.chance import generators_restored
from slmkit.common.errors import UserError, as_user_error
from slmkit.common.flags import checked
from slmkit.common.messages import say
from slmkit.interop.lookup import chosen_run
from slmkit.runs.lookup import ROOT
from slmkit.settings.choice import RunOptions
from slmkit.settings.config_file import settings_from
from slmkit.settings.request import Settings
from slmkit.training.job import run_job

from .language_model import LanguageModel

_ONE_AT_A_TIME = threading.Lock()  # a run tunes torch for all threads


@contextmanager
def _torch_left_as_it_was() -> Iterator[None]:
    """Training seeds and tunes torch for the whole process, which here is somebody else's."""
    threads, precision = torch.get_num_threads(), torch.get_float32_matmul_precision()
    try:
        with generators_restored(), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision(precision)


def _as_flags(values: dict[str, Any]) -> dict[str, Any]:
    """A flag names these by text."""

    def as_flag(value: Any) -> Any:
        if isinstance(value, torch.dtype | torch.device):
            return str(value).removeprefix("torch.")
        return value.folder if isinstance(value, LanguageModel) else value

    return {name: as_flag(value) for name, value in values.items()}


def train(config: str | os.PathLike[str], **settings: Any) -> LanguageModel:
    """Do what `python train.py CONFIG --name=value` does, and return the trained model.

    The same call resumes a run that was interrupted. With an `out_dir` that holds the finished
    run, it only loads that; with a larger `max_iters` or `max_minutes` too, it extends it.
    """
    with as_user_error():
        name, asked = settings_from(str(config), checked(Settings, _as_flags(settings), typed=True))
        # Absolute, since another thread may change the working folder.
        stem = ROOT.absolute() / name
        if asked.out_dir:
            asked = replace(asked, out_dir=str(Path(asked.out_dir).expanduser().absolute()))
        with _ONE_AT_A_TIME, _torch_left_as_it_was():
            outcome = run_job(stem, asked)
        if outcome.was_finished:
            say(f"{outcome.run.folder} is already finished, so it is only loaded")
        return LanguageModel(outcome.run, device=asked.device)


def load(
    name: str | os.PathLike[str] | None = None,
    *,
    best: bool = False,
    step: int | None = None,
    device: str | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] = "float32",
) -> LanguageModel:
    """A run's folder, or a pretrained model such as "gpt2"; by default the newest run in out/.

    `best` takes the weights that validated best, and `step` those kept at that step.
    """
    with as_user_error():
        if name == "":
            raise UserError("the name is empty; leave it out to load the newest run")
        given = dict(init_from=name, best=best, step=step, device=device, dtype=dtype)
        choice = RunOptions(**checked(RunOptions, _as_flags(given)))
        return LanguageModel(chosen_run(choice), choice.device, choice.dtype)
