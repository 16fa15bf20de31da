"""What is in the cache, which of it a run still uses, and deleting the rest."""

import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from slmkit.common.errors import UserError
from slmkit.common.messages import table
from slmkit.data import DataError
from slmkit.data.storage import fingerprint, read_json, write_json

from .lookup import ROOT
from .run import Run

KINDS = "downloads corpus tokenizers shards packing imported fingerprints digests".split()
# The cache may be a folder of the user's, where only names like these are ours.
_OUR_NAME = re.compile(r"[0-9a-f]{16}(\.partial|\.json)?")


class Entry(NamedTuple):
    kind: str
    path: Path
    size: int
    in_use: bool


def register(run: Run, cache: Path) -> None:
    """Runs can lie anywhere, so each leaves its address."""
    folder = str(run.folder.absolute())
    with suppress(OSError):  # a cache that cannot be written to cannot be trimmed either
        (cache / "runs").mkdir(exist_ok=True)
        write_json(cache / "runs" / f"{fingerprint(folder)}.json", 1, {"folder": folder})


def _names_in_use(cache: Path) -> set[str]:
    folders, names = list(ROOT.glob("*")), set()
    for note in cache.glob("runs/*.json"):
        with suppress(DataError, KeyError):
            folders.append(Path(read_json(note, 1)["folder"]))
    for run in map(Run, folders):
        with suppress(OSError, DataError, UserError, TypeError):
            names.add(Path(run.config["prepared"]["shards"]).name)
            if not run.latest and not run.final.exists():  # its base is yet to be loaded
                names.add(Path(run.config["init_from"]).name)
    return names


def _has_unknown_users(kind: str, path: Path) -> bool:
    """The runs of slmkit 0.2 left no address, and today's curation may not give their shards."""
    with suppress(OSError, DataError):
        sources = read_json(path / "manifest.json", 1)["sources"] if kind == "shards" else {}
        return any("fields" not in source for source in sources.values())
    return False


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def list_entries(cache: Path) -> list[Entry]:
    used = _names_in_use(cache)
    entries = [
        Entry(kind, path, _size(path), path.name in used or _has_unknown_users(kind, path))
        for kind in KINDS
        for path in sorted(cache.glob(f"{kind}/*"))
        if _OUR_NAME.fullmatch(path.name)
    ]
    if (cache / "compiled" / "fxgraph").is_dir():  # so it is torch's
        entries.append(Entry("compiled", cache / "compiled", _size(cache / "compiled"), False))
    return entries


def remove(cache: Path, entries: list[Entry]) -> None:
    for lock in (path for kind in KINDS for path in cache.glob(f"{kind}/*.lock")):
        try:
            if _OUR_NAME.fullmatch(lock.stem):
                with FileLock(lock, timeout=0):
                    pass
        except Timeout:
            raise UserError(
                "another process is preparing data; try again when it is done"
            ) from None
    for entry in entries:
        if entry.path.is_file():
            entry.path.unlink()
            continue
        # Renamed first, so that a kill cannot leave half of an entry under its real name.
        doomed = entry.path.with_name(f"{fingerprint(entry.path, 'deleted')}.partial")
        shutil.rmtree(doomed, ignore_errors=True)
        with suppress(FileNotFoundError):
            shutil.rmtree(entry.path.rename(doomed))


def describe(entries: list[Entry]) -> str:
    def row(name: str, own: list[Entry]) -> list[object]:
        sizes = sum(e.size for e in own), sum(e.size for e in own if e.in_use)
        return [name, len(own), *(f"{size / 1e6:,.1f}" for size in sizes)]

    kinds = dict.fromkeys(entry.kind for entry in entries)
    rows = [row(kind, [entry for entry in entries if entry.kind == kind]) for kind in kinds]
    return table([["", "entries", "MB", "MB that runs use"], *rows, row("all", entries)])
