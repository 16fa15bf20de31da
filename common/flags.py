"""Flags and config values, checked against a dataclass, whose docstrings are the help."""

import ast
import dataclasses
import difflib
import inspect
import math
import os
import sys
import textwrap
import types
from collections.abc import Collection, Iterator, Sequence
from numbers import Real
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from .errors import UserError
from .messages import as_typed

Options = TypeVar("Options")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# What other programs call our settings.
_OTHER_NAMES = {
    "learning_rate": "lr",
    "max_passes": "epochs num_epochs max_epochs",
    "max_iters": "steps max_steps iters",
    "max_minutes": "minutes time",
    "n_layer": "layers num_layers depth",
    "n_head": "heads num_heads",
    "n_embd": "width d_model hidden_size",
    "block_size": "context context_length seq_len",
    "data": "dataset",
    "out_dir": "out output_dir",
    "to": "out output",
    "start": "prompt",
    "temperature": "temp",
    "max_new_tokens": "max_tokens max_length",
    "recompute": "gradient_checkpointing activation_checkpointing",
}


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "|".join(get_args(kind))
    if get_origin(kind) in (Union, types.UnionType):
        return _describe(get_args(kind)[0])
    if get_origin(kind) in (tuple, list):
        return _describe(get_args(kind)[0]) + (",..." if get_origin(kind) is tuple else "")
    names = {bool: "True|False", int: "an integer", float: "a number", str: "text"}
    return names.get(kind, "a dict" if get_origin(kind) is dict else "a function")


def _convert(value: Any, kind: Any, typed: bool) -> Any:
    """`value` as a `kind`; `typed` values came as text from the command line."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        if value is None or (typed and value.lower() in ("none", "auto")):
            return None
        return _convert(value, inner[0], typed)
    if origin is tuple:
        if isinstance(value, str | os.PathLike):
            value = [part for part in str(value).split(",") if part] if typed else [value]
        return tuple(_convert(item, inner[0], typed) for item in value)
    if origin is Literal:
        return {choice: choice for choice in inner}[value.lower()]
    if typed and kind is bool:
        return _BOOLEANS[value.lower()]
    if kind in (int, float) and (typed or (isinstance(value, Real) and type(value) is not bool)):
        number = value if not typed else int(value) if value.isdigit() else float(value)
        if math.isfinite(number) and kind(number) == number:
            return kind(number)
    elif kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif kind not in (int, float) and isinstance(value, origin or kind):
        return value
    raise ValueError


def _hint(unknown: str, names: Collection[str]) -> str:
    """A guess only for a slip of a letter or two, or another program's word for the same thing."""
    meant = [name for name in names if unknown in _OTHER_NAMES.get(name, "").split()]
    for name in difflib.get_close_matches(unknown, names, cutoff=0.75):
        changes = [step for step in difflib.ndiff(unknown, name) if step[0] != " "]
        # A wrong letter, or two that are swapped, counts as two. A digit, as in beta2, is no slip.
        if len(changes) <= 2 and not any(step[-1].isdigit() for step in changes):
            meant.append(name)
    if meant:
        return f"did you mean {meant[0]}?"
    return "--help and docs/settings.md list them all"


def checked(options: type, values: dict[str, Any], typed: bool = False) -> dict[str, Any]:
    """`values` in the types that the dataclass `options` gives them."""
    kinds, result = get_type_hints(options), {}
    for name, value in values.items():
        if name not in kinds:
            raise UserError(f"unknown setting {name}; {_hint(name.lower(), kinds)}")
        try:
            result[name] = _convert(value, kinds[name], typed and isinstance(value, str))
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
            raise UserError(f"{name} must be {_describe(kinds[name])}, not {value!r}") from None
    return result


def read_flags(options: type, argv: Sequence[str], usage: str) -> tuple[list[str], dict[str, Any]]:
    """The plain arguments, and the flags: `--name=value`, `--name value`, or `--name` for True."""
    if "--help" in argv or "-h" in argv:
        print(f"{as_typed(usage.strip())}\n{_help(options)}")
        sys.exit(0)
    kinds, remaining, plain = get_type_hints(options), list(argv), []
    flags: dict[str, Any] = {}
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith("--"):
            plain.append(argument)
            continue
        name, equals, value = argument[2:].partition("=")
        name = name.replace("-", "_")
        if not equals and name in kinds:
            if kinds[name] in (bool, bool | None):
                spelled = remaining and remaining[0].lower() in _BOOLEANS
                value = remaining.pop(0) if spelled else "True"
            elif remaining and not remaining[0].startswith("--"):
                value = remaining.pop(0)
            else:
                raise UserError(f"--{name} needs a value: {_describe(kinds[name])}")
        if get_origin(kinds.get(name)) is list:  # a list's items may hold commas: repeat the flag
            flags[name] = [*flags.get(name, []), value]
        elif get_origin(kinds.get(name)) is tuple and name in flags:
            flags[name] += f",{value}"
        else:
            flags[name] = value
    return plain, checked(options, flags, typed=True)


def read_options(options: type[Options], argv: Sequence[str], usage: str) -> Options:
    plain, flags = read_flags(options, argv, usage)
    if plain:
        raise UserError(f"unexpected argument {plain[0]!r}; settings are given as --name=value")
    return options(**flags)


def documented(options: type) -> Iterator[tuple[str, list[tuple[str, str, Any, str]]]]:
    """Each group's title with its settings: name, type, default, and the text below the field."""
    kinds = get_type_hints(options)
    defaults = {field.name: field.default for field in dataclasses.fields(options)}
    for group in options.__mro__[:-1]:
        body: Any = ast.parse(inspect.getsource(group)).body[0].body  # type: ignore[attr-defined]
        rows = [
            (
                name,
                _describe(kinds[name]),
                defaults[name],
                " ".join(ast.literal_eval(after.value).split()),
            )
            for line, after in zip(body, body[1:], strict=False)
            if isinstance(line, ast.AnnAssign) and isinstance(after, ast.Expr)
            for name in [ast.unparse(line.target)]
        ]
        if rows:
            yield group.__doc__ or "", rows


def show_default(default: Any) -> str:
    unset = default in (None, (), "", dataclasses.MISSING)
    return "" if unset else ",".join(default) if isinstance(default, tuple) else str(default)


def _help(options: type) -> str:
    lines = []
    for title, rows in documented(options):
        lines.append(f"\n{title}:")
        for name, kind, default, text in rows:
            shown = f"; default {show_default(default)}" if show_default(default) else ""
            lines.append(f"  --{name}  ({kind}{shown})")
            lines += textwrap.wrap(text, 94, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)
