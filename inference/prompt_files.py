"""A file of prompts: one on each line, as plain text or as JSON."""

import json
import re
from pathlib import Path
from typing import Any

from slmkit.common.errors import UserError

Record = dict[str, Any]
JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
LOOKS_LIKE_JSON = re.compile(r"""\s*(\{\s*["']|\[\s*["'{])""")
NOT_LINES = (".csv", ".tsv", ".parquet", ".xlsx")


def read_text(name: str) -> str:
    try:
        text = Path(name).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise UserError(f"{name} is not UTF-8 text; save it as UTF-8")
    return text


def _parse(text: str, name: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{name}, line {line} must be JSON: {error.msg}") from None
    except RecursionError:
        raise UserError(f"{name}, line {first_line} is nested too deeply") from None


def _values(name: str, text: str, named_json: bool) -> dict[str, Any]:
    """Each prompt or record, under where it stands."""
    lines = {n: line for n, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines or not (named_json or LOOKS_LIKE_JSON.match(text)):
        return {f"{name}, line {n}": line for n, line in lines.items()}
    first = lines[min(lines)].strip()
    if not (first.startswith("[") or first == "{"):
        return {f"{name}, line {n}": _parse(line, name, n) for n, line in lines.items()}
    whole = _parse(text, name)
    items = whole if isinstance(whole, list) else [whole]
    return {f"{name}, item {n}": item for n, item in enumerate(items, 1)}


def _as_record(value: Any, where: str, keys: tuple[str, ...]) -> Record:
    if isinstance(value, str):
        return {"prompt": value}
    if not isinstance(value, dict):
        raise UserError(f'{where} must be JSON: a text, or an object such as {{"prompt": "Once"}}')
    record = {key.lower() if key.lower() in keys else key: item for key, item in value.items()}
    if len(record) < len(value) or sum(key in record for key in keys) != 1:
        wanted = " or ".join(keys)
        raise UserError(f"{where} must have one {wanted}; it has {', '.join(value) or 'nothing'}")
    if not isinstance(record.get("prompt", ""), str):
        raise UserError(f"{where}: the prompt must be a text")
    if "messages" in keys and not isinstance(record.get("messages", []), list):
        raise UserError(f"{where}: messages must be a list")
    for key in record.keys() & {"completion", "sample"}:
        raise UserError(f"{where} has a field {key}, which the output would overwrite; rename it")
    return record


def read_prompts(name: str, chat: bool) -> list[Record]:
    """Each has a `prompt`, or for a `chat` may have `messages`. Other fields are kept."""
    ending = Path(name).suffix.lower()
    if ending in NOT_LINES:
        raise UserError(f"{name} is a table; give a prompt on each line, as text or as JSON")
    values = _values(name, read_text(name), ending in JSON_ENDINGS)
    if not values:
        raise UserError(f"{name} has no prompts")
    keys = ("prompt", "messages") if chat else ("prompt",)
    return [_as_record(value, where, keys) for where, value in values.items()]


def as_conversation(record: Record, opening: list[Record]) -> list[Record]:
    if record.get("system"):
        opening = [{"role": "system", "content": record["system"]}]
    if "messages" in record:
        return opening + record["messages"]
    return [*opening, {"role": "user", "content": record["prompt"]}]
