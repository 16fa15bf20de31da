"""Telling whether a source's files have changed, without reading them every time."""

import hashlib
import os
from contextlib import suppress

from . import builtin, hub
from .errors import DataError
from .sources import File, Source
from .storage import fingerprint, read_json, write_json

MOSTLY_UNREAD = 20  # times max_mb: such a file is known by its size and times alone


def _content(source: Source, file: File) -> object:
    if file.name.startswith((hub.PREFIX, builtin.PREFIX)):
        return file.identity()
    if source.max_mb and os.path.getsize(file.name) > MOSTLY_UNREAD * 1e6 * source.max_mb:
        return file.identity()
    try:
        with open(file.name, "rb") as stream:
            return hashlib.file_digest(stream, "sha1").hexdigest()
    except OSError:  # the reader says so, or counts it
        return file.identity()


def contents_digest(source: Source, files: list[File]) -> str:
    """Equal for equal contents. It is worked out again only when a file has been written to."""
    if not files:
        return ""
    state = fingerprint([file.identity() for file in files], source.max_mb)
    note = files[0].places.cache / "digests" / f"{fingerprint(source.paths)}.json"
    with suppress(OSError, DataError):
        if (noted := read_json(note, 1))["state"] == state:
            return noted["digest"]
    digest = fingerprint([(_content(source, f), f.suffix, f.in_folder) for f in files])
    with suppress(OSError):  # a cache that cannot be written to may still have all that is needed
        note.parent.mkdir(parents=True, exist_ok=True)
        write_json(note, 1, {"state": state, "digest": digest})
    return digest
