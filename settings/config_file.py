"""Reading the settings from a config file, with flags laid over it."""

import os
import runpy
import traceback
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slmkit.common.errors import UserError, check_is_local
from slmkit.common.flags import checked, read_flags
from slmkit.data import Source
from slmkit.tokenizer import TRAINABLE

from .post_training import check_post_training
from .request import FUNCTIONS, NEED_RUNNING_TEXT, PER_SOURCE, SHAPE, Settings

PRESETS = Path(__file__).parents[1] / "config"


def _find_config(name: str) -> Path:
    """A file, or else the preset of that name."""
    path = Path(name)
    if not path.is_file() and path.parent in (Path("config"), Path()):
        path = (PRESETS / path.name).with_suffix(".py")
    if not path.is_file():
        presets = ", ".join(f"config/{preset.name}" for preset in sorted(PRESETS.glob("*.py")))
        raise UserError(f"no config file {name}; the presets are {presets}")
    return path


def run_file(path: Path) -> dict[str, Any]:
    """The names that a user's Python file defines."""
    try:
        return runpy.run_path(str(path))
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = frames[-1].lineno if frames else getattr(error, "lineno", "?")
        raise UserError(f"{path}, line {line}: {type(error).__name__}: {error}") from None


def _read_config(path: Path) -> dict[str, Any]:
    values = {
        name: value
        for name, value in run_file(path).items()
        if not (name.startswith("_") or isinstance(value, types.ModuleType))
        and (name in FUNCTIONS or not callable(value))
    }
    try:
        return _with_sources_checked({"sources": ()} | checked(Settings, values))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _with_sources_checked(values: dict[str, Any]) -> dict[str, Any]:
    sources = tuple(checked(Source, source) for source in values["sources"])
    if not all(source.keys() >= {"name", "paths"} for source in sources):
        raise UserError("each of the sources needs a name and paths")
    return values | {"sources": sources}


def _overlaid(values: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    lengths = [name for name in ("max_iters", "max_minutes", "max_flops") if flags.get(name)]
    if len(lengths) > 1:
        raise UserError(f"give {lengths[0]} or {lengths[1]}, not both")
    if flags.get("data") == ():
        raise UserError("data is empty; give a file or folder")
    if "sources" in flags:
        values["sources"] = _with_sources_checked(flags)["sources"]
        del flags["sources"]
    # A flag also unsets what the config chose only to go with the value that the flag replaces.
    if flags.get("max_minutes") or flags.get("max_flops"):
        values.pop("max_iters", None)
    if flags.get("max_flops"):
        values.pop("max_minutes", None)
    if flags.get("max_iters") or flags.get("max_minutes"):
        values.pop("max_flops", None)
    optimizer = values.get("optimizer") or "muon"
    if (flags.get("optimizer", optimizer) or "").lower() != optimizer.lower():
        for name in ("learning_rate", "min_lr", "weight_decay"):
            values.pop(name, None)
    if "learning_rate" in flags and values.get("min_lr") and values.get("learning_rate"):
        values["min_lr"] *= (flags["learning_rate"] or 0) / values["learning_rate"]
    for name in NEED_RUNNING_TEXT if flags.get("isolate_documents") else ():
        values.pop(name, None)
    if "data" in flags:
        values.pop("weights", None)
    if flags.get("init_from") == "resume":  # nanoGPT's word for what the same command does here
        del flags["init_from"]
    if (values | flags).get("init_from") in ("scratch", "resume"):
        flags["init_from"] = None
    elif (values | flags).get("init_from"):
        inherited = () if "init_from" in values else (*SHAPE, "mlp_ratio", "tokenizer")
        values = {name: value for name, value in values.items() if name not in inherited}
    if flags.get("teacher"):  # who brings the tokenizer
        values = {n: value for n, value in values.items() if n not in ("vocab_size", "tokenizer")}
    per_source = {name: flags[name] for name in PER_SOURCE if name in flags}
    values["sources"] = tuple(source | per_source for source in values["sources"])
    given = [*flags, *(values if values.get("init_from") else ())]
    return values | flags | {"given": tuple(given)}


def _absolute(path: str) -> str:
    special = path.startswith(("hf://", "builtin:"))
    return path if special else os.path.abspath(os.path.expanduser(path))


def _with_paths_resolved(values: dict[str, Any]) -> dict[str, Any]:
    """So that a run means the same files from any working folder."""
    for name in ("data", "val_data"):
        paths = values.get(name, ())
        paths = [",".join(paths)] if os.path.exists(",".join(paths)) else paths
        values[name] = tuple(dict.fromkeys(map(_absolute, paths)))
    if (template := values.get("chat_template")) and "{" not in template:
        try:
            values["chat_template"] = Path(template).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"chat_template is neither Jinja nor a UTF-8 file: {error}") from None
    for name in ("objective", "optimizer"):
        if value := values.get(name):
            values[name] = _absolute(value) if value.endswith(".py") else value.lower()
    for name in ("out_dir", "cache_dir"):
        check_is_local(name, values.get(name))
    if values["data"]:
        values["sources"] = ()
    if values.get("tokenizer", "bpe") not in (*TRAINABLE, "gpt2"):
        if not os.path.exists(_absolute(values["tokenizer"])):
            kinds = ", ".join(TRAINABLE)
            raise UserError(f"tokenizer must be {kinds}, gpt2 or a path, not {values['tokenizer']}")
        values["tokenizer"] = _absolute(values["tokenizer"])
    return values


def read_settings(
    argv: Sequence[str], usage: str, options: type[Settings] = Settings
) -> tuple[str, Any]:
    """The config's name, and its settings with the flags laid over them."""
    plain, flags = read_flags(options, argv, usage)
    if len(plain) != 1:
        extra = f"unexpected argument {plain[1]!r}; " if plain else ""
        raise UserError(f"{extra}give one config file, such as config/tiny.py, then --name=value")
    return settings_from(plain[0], flags, options)


def settings_from(
    config: str, flags: dict[str, Any], options: type[Settings] = Settings
) -> tuple[str, Any]:
    """As `read_settings`, for `flags` that are already checked."""
    path = _find_config(config)
    asked = options(**_with_paths_resolved(_overlaid(_read_config(path), flags)))
    check_post_training(asked)
    return path.stem, asked
