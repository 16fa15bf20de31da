"""A file's bytes, decompressed as they are read."""

import bz2
import gzip
import io
import lzma
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from ..errors import DataError
from ..sources import File
from .records import TOO_PACKED, unpacks_too_far

MAX_HELD_BYTES = 10**9


def _decompressor(packed: BinaryIO, ending: str) -> Any:
    if ending == ".zst":
        import pyarrow

        return pyarrow.CompressedInputStream(packed, "zstd")
    modules: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
    return modules[ending].open(packed)


class _Unpacking(io.RawIOBase):
    def __init__(self, packed: BinaryIO, file: File) -> None:
        self.packed, self.name, self.given = packed, file.name, 0
        self.stream = _decompressor(packed, file.compression)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self.stream.readinto(buffer)
        self.given += count
        if unpacks_too_far(self.packed.tell(), self.given):
            raise DataError(f"{self.name}: {TOO_PACKED.reason}; if it is text, unpack it first")
        return count


@contextmanager
def open_unpacked(file: File, seekable: bool = False) -> Iterator[BinaryIO]:
    """To be `seekable`, a compressed file is held in memory."""
    with file.open() as packed:
        if not file.compression:
            yield packed
            return
        stream = io.BufferedReader(_Unpacking(packed, file), 2**16)
        held = io.BytesIO()
        while seekable and held.write(stream.read(2**20)):
            if held.tell() > MAX_HELD_BYTES:
                raise DataError(f"{file.name} unpacks to over 1 GB; unpack it to a file first")
        yield held if seekable else stream
