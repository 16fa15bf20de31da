"""A tokenizer's state on disk: one JSON file, with a version and a hash."""

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

from .errors import TokenizerError

FILE_NAME = "vocabulary.json"
FORMAT_VERSION = 1
SETTINGS = ("add_special_tokens", "padding", "padding_side", "truncate", "max_sequence_length")
STORED = ("kind", "special_tokens", "roles", "chat_template", *SETTINGS)


def digest_of(state: dict[str, Any]) -> str:
    """A hash of everything that decides a document's ids."""
    deciding = {name: value for name, value in state.items() if name not in SETTINGS}
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:16]


def replace_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        aside.write_text(text, encoding="utf-8", newline="\n")
        os.replace(aside, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        aside.unlink(missing_ok=True)


def write_state(folder: Path, state: dict[str, Any]) -> None:
    stored = {"format_version": FORMAT_VERSION, "digest": digest_of(state), **state}
    replace_file(folder / FILE_NAME, json.dumps(stored, indent=0))


def read_state(path: Path) -> dict[str, Any]:
    state = dict(json.loads(path.read_bytes()))
    version, digest = state.pop("format_version"), state.pop("digest")
    if version > FORMAT_VERSION:
        raise TokenizerError(f"format {version} is newer than this slmkit reads; upgrade slmkit")
    if digest != digest_of(state):
        raise TokenizerError("it was altered after it was saved; change it with vocab.py instead")
    return state
