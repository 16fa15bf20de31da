"""The files that a source stands for, and those in its folders that are no person's text."""

import fnmatch
import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from . import builtin, hub
from .errors import DataError
from .sources import File, Places, Source

_NOT_TEXT = {  # by name, in lower case
    "credentials": r".*\.(env|pem|key|crt|p12|pfx|ppk|jks|tfvars|tfstate)|env\.local"
    r"|id_(rsa|dsa|ecdsa|ed25519)(\.pub)?|(credentials|secrets)(\.(json|ya?ml|toml|ini))?",
    "lock file": r".*[.-]lock(\.(json|yaml))?|go\.sum|npm-shrinkwrap\.json",
    "minified": r".*\.min\.(js|css)|.*\.(js|css)\.map",
}
_NOT_TEXT_PATTERNS = {reason: re.compile(pattern) for reason, pattern in _NOT_TEXT.items()}
_GENERATED_FOLDERS = {"__pycache__", "node_modules"}
_IN_A_RUN = (
    "token_counts.safetensors config.json tokenizer checkpoints model.safetensors metrics.jsonl "
    "report.html fingerprints.safetensors inherited.safetensors seen.safetensors stages wandb"
).split()
_DESCRIBE_A_DATA_SET = ("state.json", "dataset_info.json", "dataset_dict.json")


def _matches(path: str, patterns: Sequence[str]) -> bool:
    name = os.path.basename(path)
    return any(fnmatch.fnmatch(name, p) or fnmatch.fnmatch(path, f"*/{p}") for p in patterns)


@dataclass
class Listing:
    source: Source
    places: Places
    passed_over: dict[str, str] = field(default_factory=dict)  # each path's reason

    def files(self) -> list[File]:
        """In a fixed order."""
        files = (file for address in self.source.paths for file in self._under(address))
        return list({file.name: file for file in files}.values())

    def _under(self, address: str) -> list[File]:
        if address.startswith(hub.PREFIX) and self.places.hub_copy:
            wanted = hub.HubFile.parse(address)
            copy = self.places.hub_copy / wanted.repository / wanted.name
            address = str(copy) if copy.is_file() else address
        path = os.path.expanduser(address)
        if address.startswith((hub.PREFIX, builtin.PREFIX)) or os.path.isfile(path):
            return [File(path, self.places)]
        names = self._walk(path) if os.path.isdir(path) else self._glob(path)
        return [File(name, self.places, in_folder=True) for name in names]

    def _walk(self, folder: str) -> Iterator[str]:
        for name in sorted(os.listdir(folder)):
            yield from self._visit(os.path.join(folder, name))

    def _visit(self, path: str) -> Iterator[str]:
        if not os.path.isdir(path):
            if self._wanted(path, self._against_file(path)):
                yield path
        elif self._wanted(path, self._against_folder(path, follow_links=False)):
            yield from self._walk(path)

    def _glob(self, pattern: str) -> Iterator[str]:
        matches = sorted(glob.glob(pattern, recursive=True))
        if not matches:
            raise DataError(f"{pattern}: no such file or folder")
        parts = Path(pattern).parts
        fixed = next((n for n, part in enumerate(parts) if glob.has_magic(part)), len(parts))
        verdicts: dict[Path, bool] = {}

        def may_enter(folder: Path) -> bool:
            if folder not in verdicts:
                spelled_out = len(folder.parts) <= fixed or folder.name in parts
                against = self._against_folder(str(folder), follow_links=True)
                verdicts[folder] = spelled_out or self._wanted(str(folder), against)
            return verdicts[folder]

        for match in matches:
            if all(map(may_enter, reversed(Path(match).parents))):
                yield from self._visit(os.path.normpath(match))

    def _wanted(self, path: str, reason: str | None) -> bool:
        reason = self._written_by_a_program(path) or reason
        if os.path.basename(path).startswith("."):
            reason = "hidden"
        elif _matches(path, self.source.exclude):
            reason = "excluded"
        if reason:
            self.passed_over[path] = reason
        return reason is None

    def _against_file(self, path: str) -> str | None:
        if not os.path.isfile(path):
            return "not a regular file"
        if self.source.include:
            return None if _matches(path, self.source.include) else "not included"
        name = os.path.basename(path).lower()
        return next(
            (why for why, names in _NOT_TEXT_PATTERNS.items() if names.fullmatch(name)), None
        )

    def _against_folder(self, path: str, follow_links: bool) -> str | None:
        if os.path.islink(path) and not follow_links:
            return "linked folder"
        if any(os.path.exists(os.path.join(path, mark)) for mark in ("pyvenv.cfg", "conda-meta")):
            return "virtual environment"
        return "generated folder" if os.path.basename(path) in _GENERATED_FOLDERS else None

    def _written_by_a_program(self, path: str) -> str | None:
        """By slmkit, or by `datasets`' save_to_disk. Whatever else lies there is still read."""
        folder, name = os.path.split(path)

        def beside(other: str) -> bool:
            return os.path.exists(os.path.join(folder, other))

        if name in _IN_A_RUN and beside("tokenizer/vocabulary.json") and beside(_IN_A_RUN[0]):
            return "part of a run"
        if name in ("vocabulary.json", "tokenizer.json"):
            with suppress(OSError), open(path, "rb") as file:
                if re.search(rb'"(format_version|added_tokens)":', file.read(500)):
                    return "tokenizer"
        if name in _DESCRIBE_A_DATA_SET and (beside("dataset_info.json") or "dict" in name):
            return "description of a data set"
        if re.fullmatch(r"cache-\w+\.arrow", name) and beside("state.json"):
            return "cache of a data set"
        if not os.path.isdir(path):
            return None
        if name != "train" and beside("dataset_dict.json") and beside("train"):
            return "held-out split of a data set"
        is_cache = self.places.cache.exists() and self.places.cache.samefile(path)
        return "slmkit's cache" if is_cache else None


def list_files(source: Source, places: Places) -> tuple[list[File], Counter[str]]:
    """The source's files in a fixed order, and how many others were passed over, by reason."""
    listing = Listing(source, places)
    return listing.files(), Counter(listing.passed_over.values())
