"""Taking fields out of a chat record, so that those that are left can be named."""

from collections.abc import Mapping
from typing import Any

_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class NotAChat(ValueError):
    """The message says what is wrong with the record."""


def folded(record: Mapping[str, Any]) -> dict[str, Any]:
    """A copy to take from. Parquet has None where a key is absent."""
    return {key.strip().casefold(): value for key, value in record.items() if value is not None}


def take(fields: dict[str, Any], *names: str) -> Any:
    """Remove and return the first of `names` that is there."""
    for name in names:
        if name in fields:
            return fields.pop(name)
    return None


def as_flag(value: Any) -> bool | None:
    """A spreadsheet has it as text. None if it is neither true nor false."""
    return _FLAGS.get(str(value).strip().lower())


def as_text(value: Any, name: str) -> str:
    if type(value) in (int, float):  # such as the answer to a sum
        return str(value)
    if not isinstance(value, str):
        raise NotAChat(f"{name} is missing" if value is None else f"{name} is not text")
    return value


def has_text(value: Any) -> bool:
    waiting = [value]
    for item in waiting:
        if isinstance(item, str):
            if item.strip():
                return True
        elif isinstance(item, dict):
            waiting += item.values()
        elif isinstance(item, list | tuple):
            waiting += item
    return False


def left_over(fields: Mapping[str, Any], path: str) -> set[str]:
    return {f"{path}.{name}" for name, value in fields.items() if has_text(value)}
