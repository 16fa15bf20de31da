"""Objectives and optimizers are each one file: ours, by its name, or a user's, by its path."""

import ast
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from slmkit.common.errors import UserError
from slmkit.data.storage import fingerprint
from slmkit.runs.run import Run
from slmkit.settings.config_file import run_file
from slmkit.settings.request import Settings

Kind = Literal["objective", "optimizer"]
SHIPPED = ("next_token", "dpo", "grpo", "distill", "muon", "adamw")
MUST_DEFINE = {"objective": "loss(model, batch)", "optimizer": "build(parameters, plan)"}


def built_in(kind: Kind) -> list[str]:
    return sorted(path.stem for path in Path(__file__).with_name(f"{kind}s").glob("[!_]*.py"))


def _code_of(function: Any) -> object:
    """In a config: all of the file but its settings. Elsewhere, the names and values in it."""
    if not (code := getattr(function, "__code__", None)):
        return type(function).__name__
    if function.__module__ != "<run_path>":
        constants = [c for c in code.co_consts if isinstance(c, str | int | float)]
        return code.co_names, constants
    settings = Settings.__dataclass_fields__.keys() - {"reward"}
    return [
        ast.unparse(statement)
        for statement in ast.parse(Path(code.co_filename).read_bytes()).body
        if not any(
            getattr(name, "id", "") in settings for name in getattr(statement, "targets", [])
        )
    ]


def own_code(asked: Settings) -> dict[str, str]:
    """A digest of each such file of the user's, whatever its comments and layout."""
    digests = {}
    for kind, name in (("objective", asked.objective), ("optimizer", asked.optimizer or "muon")):
        path = Path(name if name.endswith(".py") else Path(__file__).parent / f"{kind}s/{name}.py")
        if name not in SHIPPED and path.is_file():
            with suppress(SyntaxError, ValueError):  # which loading it will report
                digests[kind] = fingerprint(ast.unparse(ast.parse(path.read_bytes())))
    if asked.reward:
        digests["reward"] = fingerprint(_code_of(asked.reward))
    return digests


def edited_code(run: Run, asked: Settings) -> str | None:
    """What has changed since `run` was started, if anything."""
    then, now = run.config.get("own_code", {}), own_code(asked)
    # A reward that has failed is recorded as None, and may change.
    changed = (kind for kind in now if then.get(kind, "") not in (now[kind], None))
    return next((f"the {kind}'s file" for kind in changed), None)


def load_plugin(kind: Kind, name: str) -> dict[str, Any]:
    """The names that its file defines."""
    if name in built_in(kind):
        names = vars(import_module(f"slmkit.training.{kind}s.{name}"))
    elif name.endswith(".py") and Path(name).is_file():
        names = run_file(Path(name))
    else:
        known = ", ".join(built_in(kind))
        raise UserError(f"{kind} must be {known} or the path of a .py file, not {name}")
    if not callable(names.get(MUST_DEFINE[kind].partition("(")[0])):
        raise UserError(f"the {kind} {name} must define a function {MUST_DEFINE[kind]}")
    return names
