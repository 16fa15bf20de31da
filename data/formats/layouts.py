"""The records in a JSON file of one object: wrapped in it, keyed by id, or stored by column."""

from typing import Any, NamedTuple

from .fields import measure

MANY_KEYS = 20  # more than a record has fields, so they are ids


class Unwrapped(NamedTuple):
    records: list[Any]
    path: str  # to them, in the object
    beside: dict[str, Any]  # the rest of the object


def _by_row(value: dict[str, Any]) -> list[Any] | None:
    """From pandas' orientations, and their like."""
    parts = list(value.values())
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        names = list(map(str, value["columns"]))
        if all(isinstance(row, list) and len(row) == len(names) for row in value["data"]):
            return [dict(zip(names, row, strict=True)) for row in value["data"]]
    if all(isinstance(part, dict) for part in parts) and len(parts) > 1:
        same_keys = all(part.keys() == parts[0].keys() for part in parts)
        if same_keys and (all(map(str.isdigit, parts[0])) or len(parts[0]) > MANY_KEYS):
            return [{name: part[key] for name, part in value.items()} for key in parts[0]]
        return parts if same_keys or len(parts) > MANY_KEYS else None
    if len(parts) == 1 and isinstance(parts[0], dict) and all(map(str.isdigit, parts[0])):
        return [dict.fromkeys(value, cell) for cell in parts[0].values()]
    if len(parts) > MANY_KEYS and all(isinstance(part, str) for part in parts):
        return parts
    flat = all(isinstance(p, list) and not any(isinstance(c, dict) for c in p) for p in parts)
    if flat and len({len(part) for part in parts}) == 1:
        return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    return None


def unwrap(value: Any, names: tuple[str, ...], by_column: bool) -> Unwrapped | None:
    """None if `value` is itself the record, as it is when it has one of the `names`."""
    keys: list[str] = []
    beside: dict[str, Any] = {}
    while isinstance(value, dict) and value:
        if by_column and (rows := _by_row(value)):
            return Unwrapped(rows, ".".join(keys).casefold(), beside)
        if any(key.casefold() in names for key in value):
            return None
        largest = max(value.items(), key=lambda item: len(str(item[1])))[0]
        key = "train" if isinstance(value.get("train"), list) else largest
        beside |= {".".join([*keys, other]): v for other, v in value.items() if other != key}
        value, keys = value[key], [*keys, key]
    if not (keys and isinstance(value, list)):
        return None
    is_most_of_it = keys[-1] == "train" or len(str(value)) >= len(str(beside))
    lines_under_a_title = value and isinstance(value[0], str) and measure([beside]).values
    if is_most_of_it and not lines_under_a_title:
        return Unwrapped(value, ".".join(keys).casefold(), beside)
    return None
