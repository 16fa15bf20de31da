"""Files of Hugging Face data sets, fetched block by block as they are read.

Blocks stay in the cache. So a prefix costs only its own bytes, and an interrupted download goes on
where it stopped. The next few are fetched side by side while this one is curated.
"""

import io
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any

from .errors import DataError
from .storage import fingerprint, read_json, write_file, write_json

PREFIX = "hf://"
BLOCK_BYTES = 8 * 2**20
BLOCKS_AHEAD = 4
PATIENCE = 60  # seconds for an answer, before a request is made again
_ADDRESS = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)")


@dataclass(frozen=True)
class HubFile:
    repository: str
    revision: str
    name: str

    @classmethod
    def parse(cls, address: str) -> "HubFile":
        match = _ADDRESS.fullmatch(address)
        if not match:
            raise DataError(f"{address} should read hf://datasets/OWNER/NAME[@REVISION]/FILE")
        return cls(match[1], match[2] or "main", match[3])

    def about(self, cache: Path) -> Path:
        """Where its commit and size are noted, beside its blocks."""
        return cache / "downloads" / fingerprint(vars(self)) / "file.json"

    def url(self, revision: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.repository, self.name, repo_type="dataset", revision=revision)

    def unavailable(self, error: object) -> DataError:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        advice = login_advice(error, f"datasets/{self.repository}") or "Run again to continue."
        return DataError(
            f"could not download {self.name} of the data set {self.repository} ({reason}).\n"
            f"{advice} Or put a copy at DIR/{self.repository}/{self.name} and add "
            "--hub_dir=DIR, or use your own files: --data=PATH to train, --choices=PATH to score."
        )


def login_advice(error: object, page: str) -> str | None:
    """If the hub's `error` may mean that it wants to know who is asking."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    if isinstance(error, GatedRepoError):
        return f"It is gated: accept its terms at https://huggingface.co/{page}, and {log_in}."
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, RepositoryNotFoundError) or status == 401:
        return f"Check its name; if it is private or gated, {log_in}."
    return None


class Download(io.RawIOBase):
    """A seekable view of a hub file. The revision first served is the one used from then on."""

    def __init__(self, file: HubFile, cache: Path) -> None:
        self.file, self.position = file, 0
        about = file.about(cache)
        self.folder = about.parent
        self._held = (-1, b"")
        self._coming: dict[int, Thread] = {}
        self._streak = 0  # of blocks that were read one after the other
        if not about.exists():
            from huggingface_hub import get_hf_file_metadata

            try:
                url = file.url(file.revision)
                served = get_hf_file_metadata(url, timeout=PATIENCE, retry_on_errors=True)
            except Exception as error:  # which errors its HTTP client raises varies by version
                raise file.unavailable(error) from None
            if served.size is None:
                raise file.unavailable("the server did not give its size")
            self.folder.mkdir(parents=True, exist_ok=True)
            commit = served.commit_hash or file.revision
            write_json(about, 1, {**vars(file), "commit": commit, "size": served.size})
        stored = read_json(about, 1)
        self.commit: str = stored["commit"]
        self.size: int = stored["size"]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        if self.position >= self.size:
            return 0
        number, start = divmod(self.position, BLOCK_BYTES)
        if self._held[0] != number:
            self._fetch_ahead(number)
            if number in self._coming:
                self._coming.pop(number).join()  # if that failed, it is tried again here
            self._held = (number, self._block(number))
        piece = self._held[1][start : start + len(buffer)]
        buffer[: len(piece)] = piece
        self.position += len(piece)
        return len(piece)

    def _fetch_ahead(self, number: int) -> None:
        """Further, the longer the reader has gone straight on: a short read wastes little."""
        self._streak = self._streak + 1 if 0 <= self._held[0] == number - 1 else 0
        last = min(number + min(self._streak, BLOCKS_AHEAD), (self.size - 1) // BLOCK_BYTES)
        for ahead in range(number + 1, last + 1):
            if ahead not in self._coming:
                # A daemon, so that Ctrl-C does not wait for the network.
                self._coming[ahead] = Thread(target=self._try_block, args=(ahead,), daemon=True)
                self._coming[ahead].start()

    def _try_block(self, number: int) -> None:
        with suppress(DataError, OSError):
            self._block(number)

    def _block(self, number: int) -> bytes:
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

        start, end = number * BLOCK_BYTES, min((number + 1) * BLOCK_BYTES, self.size)
        path = self.folder / f"{number:06}.block"
        if path.exists() and path.stat().st_size == end - start:
            return path.read_bytes()
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        try:
            url = self.file.url(self.commit)
            response = http_backoff(
                "GET", url, headers=build_hf_headers() | headers, timeout=PATIENCE
            )
            hf_raise_for_status(response)
        except Exception as error:
            raise self.file.unavailable(error) from None
        if len(response.content) != end - start:
            raise self.file.unavailable(
                f"asked for {end - start} bytes, got {len(response.content)}"
            )
        write_file(path, response.content)
        return response.content
