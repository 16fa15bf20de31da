"""Writing to disk so that a kill or a full disk never leaves half a result under its real name."""

import hashlib
import json
import os
import shutil
import sys
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from .errors import DataError


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """The error of a full disk does not say where."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a file to write, which is then renamed. `durable` also waits for the disk, to survive
    a power cut."""
    aside = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with naming(path):
            yield aside
            if durable:
                with open(aside, "r+b") as file:
                    os.fsync(file.fileno())
            os.replace(aside, path)
    finally:
        with suppress(OSError):
            aside.unlink()


def write_file(path: Path, content: bytes, durable: bool = True) -> None:
    with replacing(path, durable) as aside, open(aside, "wb") as file:
        file.write(content)


def write_json(path: Path, version: int, content: dict[str, Any], sealed: bool = True) -> None:
    """A `sealed` file is refused once it is altered."""
    content = json.loads(json.dumps({"format_version": version, **content}))
    seal = {"seal": fingerprint(content)} if sealed else {}
    write_file(path, json.dumps(content | seal, indent=1).encode())


def read_json(path: Path, version: int) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        found = int(content["format_version"])
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
        raise DataError(f"{path} is damaged, or was not written by slmkit") from None
    if found > version:
        raise DataError(f"{path} has format {found}, newer than this slmkit reads; upgrade slmkit")
    if "seal" in content and content.pop("seal") != fingerprint(content):
        raise damaged(path)
    return content


def damaged(path: Path) -> DataError:
    return DataError(f"{path} is cut short or altered; delete {path.parent} and run again")


def write_arrays(path: Path, arrays: dict[str, np.ndarray], durable: bool = True) -> None:
    checksums = {name: zlib.crc32(array.data) for name, array in arrays.items()}
    # Under one key: the library writes several in an order that varies from run to run.
    write_file(path, save(arrays, {"checksums": json.dumps(checksums)}), durable)


def read_arrays(path: Path, *names: str) -> list[np.ndarray]:
    try:
        with safe_open(path, "numpy") as file:
            arrays = [file.get_tensor(name) for name in names]
            checksums = json.loads((file.metadata() or {}).get("checksums", "null"))
        if not checksums or all(
            checksums[name] == zlib.crc32(array.data)
            for name, array in zip(names, arrays, strict=True)
        ):
            return arrays
    except (SafetensorError, ValueError, KeyError):
        pass
    raise damaged(path)


def checksum(path: Path) -> int:
    crc = 0
    with open(path, "rb") as file:
        while block := file.read(2**22):
            crc = zlib.crc32(block, crc)
    return crc


def fingerprint(*things: Any) -> str:
    return hashlib.sha256(json.dumps(things, sort_keys=True, default=str).encode()).hexdigest()[:16]


def code_fingerprint(folder: Path) -> str:
    """People edit this code, and a cache must not hide their change."""
    return fingerprint([path.read_text(encoding="utf-8") for path in sorted(folder.rglob("*.py"))])


@contextmanager
def building(folder: Path) -> Iterator[Path | None]:
    """Yields a folder to fill, which then becomes `folder`; or None if that already exists.

    What an interrupted attempt left is still there. A second process waits for the first.
    """
    if folder.exists():
        yield None
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        print(f"waiting for another process that is preparing {folder}", file=sys.stderr)
        lock.acquire()
    try:
        if folder.exists():
            yield None
            return
        partial = folder.with_suffix(".partial")
        partial.mkdir(exist_ok=True)
        yield partial
        shutil.rmtree(partial / "scratch", ignore_errors=True)
        for leftover in partial.glob(".*.tmp"):
            leftover.unlink()
        partial.rename(folder)
    finally:
        lock.release()
