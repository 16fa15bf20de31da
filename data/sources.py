"""What a source of text is, and a file of it."""

import inspect
import io
import os
import pickle
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Literal

import cloudpickle

from . import builtin, hub
from .curation.filters import Curation
from .document import Kind, Records
from .storage import read_json

COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
TABLES = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv"}
TABLES |= {".parquet": "parquet", ".arrow": "arrow", ".feather": "arrow"}
PROSE = {".txt", ".text", ".md", ".markdown", ".rst"}
PYTHON = {".py", ".pyi", ".pyw"}
CODE = PYTHON | {
    f".{ending}"
    for ending in "c cc cfg cpp cs css cu go h hpp html ini ipynb java jl js jsx kt lua php pl "
    "pyx r rb rs scala sh sql svg swift tex toml ts tsx xml yaml yml".split()
}


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Reading files"""

    text_column: str | None = None
    """The field of a record that holds the text, if slmkit cannot tell. `a.b` reaches inside a
    field, and into lists."""
    file_format: Literal["text", "json", "jsonl", "csv", "tsv", "parquet", "arrow"] | None = None
    """Read every file as this, whatever its name ends in."""
    csv_header: bool = True
    """False if a CSV's first line is a record. Its columns are then named 1, 2 and so on."""
    encoding: str = "utf-8-sig"
    """The files' text encoding, such as cp1252 or utf-16. The default is UTF-8, BOM or none."""
    skip_bad_records: bool = False
    """Skip and count malformed records and unreadable files, instead of stopping."""
    exclude: tuple[str, ...] = ()
    """Names or patterns of files and folders to leave out, such as tests,build,*.svg."""
    include: tuple[str, ...] = ()
    """Of the files in folders, read only those with these names or patterns, such as *.py,*.md."""


def _function_identity(function: Callable[..., Any]) -> list[object]:
    """Changes whenever its results may have. It may use all that is in its file."""
    file = Path(function.__code__.co_filename) if inspect.isfunction(function) else None
    code = file.read_bytes() if file and file.is_file() else None
    if function.__module__ == "<run_path>" and code:  # a config, which has nothing but its file
        return [function.__name__, code]
    try:  # in a program or a notebook, it also depends on the values of its variables
        return [code, cloudpickle.dumps(function)]
    except (TypeError, pickle.PicklingError):
        return [uuid.uuid4().hex]


@dataclass(frozen=True, kw_only=True)
class Source(Reading, Curation):
    name: str
    paths: tuple[str, ...]  # files, folders, globs, hf://datasets/..., builtin:...
    weight: float | None = None  # its share of the training tokens; None follows its size
    kind: Kind | None = None  # None goes by each file's name
    where: dict[str, str] = field(default_factory=dict)  # keep the records with these values
    max_mb: float | None = None  # stop after reading this much text
    license: str | None = None
    validation: bool = False  # all of it is validation data
    chat: bool = False  # its records are conversations
    records: Records = "chats"
    fim_rate: float = 0.0  # the share of its rows that become fill-in-the-middle examples
    columns: tuple[str, ...] = ()  # such as "prompt=question"
    format_record: Callable[[dict[str, Any]], Any] | None = None  # gives messages, or None to skip

    def identity(self) -> dict[str, Any]:
        """The settings that decide its documents."""
        function = self.format_record and _function_identity(self.format_record)
        return (
            vars(self)
            | dict.fromkeys(("weight", "paths", "fim_rate"))
            | {"format_record": function}
        )

    def format_of(self, file: "File") -> str | None:
        return self.file_format or TABLES.get(file.suffix)

    @property
    def on_hub(self) -> bool:
        return any(path.startswith(hub.PREFIX) for path in self.paths)


@dataclass(frozen=True)
class Places:
    cache: Path
    hub_copy: Path | None = None  # holds OWNER/NAME/FILE for files that need no download


@dataclass(frozen=True)
class File:
    name: str  # a path, or an hf:// or builtin: address
    places: Places
    in_folder: bool = False  # found, not asked for by name

    @cached_property
    def compression(self) -> str:
        ending = os.path.splitext(self.name)[1].lower()
        return ending if ending in COMPRESSED else ""

    @cached_property
    def suffix(self) -> str:
        return os.path.splitext(self.name[: len(self.name) - len(self.compression)])[1].lower()

    @property
    def kind(self) -> Kind:
        if self.suffix in PYTHON:
            return "python"
        return "code" if self.suffix in CODE else "prose"

    def identity(self) -> list[object]:
        """Changes whenever the content may have, and is found without reading it."""
        if self.name.startswith(hub.PREFIX):
            return [self.name]
        if self.name.startswith(builtin.PREFIX):
            return [self.name, builtin.digest(self.name)]
        status = os.stat(self.name)
        return [os.path.abspath(self.name), status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    def revision(self) -> str | None:
        """The commit that the hub served, if this is a hub file and any of it was read."""
        if not self.name.startswith(hub.PREFIX):
            return None
        about = hub.HubFile.parse(self.name).about(self.places.cache)
        return read_json(about, 1)["commit"] if about.exists() else None

    def open(self) -> BinaryIO:
        """The bytes as stored."""
        if self.name.startswith(hub.PREFIX):
            return io.BufferedReader(hub.Download(hub.HubFile.parse(self.name), self.places.cache))
        return open(self.name, "rb")
