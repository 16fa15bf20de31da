"""Finding, in new shards, the text that was trained on in other ones."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from ..shards import Shards
from ..splitting.duplicates import hashes
from .loader import Seen
from .spans import merged, moved


def _file_identity(shards: Shards, name: str) -> list[int]:
    return shards.manifest["files"][shards.path(name, "train").name]


def _document_hashes(shards: Shards, name: str) -> np.ndarray:
    spans = pairwise(shards.offsets(name, "train").tolist())
    return hashes(example.ids.tobytes() for example in shards.read(name, "train", spans))


def carry_over(seen: Seen, old: Shards, new: Shards, names: Iterable[str]) -> Seen:
    """For those sources of `new`. A document is known by its ids, in whichever source it was."""
    carried, old_hashes = {}, {}
    for name in names:
        twins = [n for n in seen if _file_identity(old, n) == _file_identity(new, name)]
        if twins:
            carried[name] = seen[twins[0]]
            continue
        own, starts = _document_hashes(new, name), new.offsets(name, "train")
        order, parts = np.argsort(own), []
        for earlier, spans in seen.items():
            if earlier not in old_hashes:
                old_hashes[earlier] = _document_hashes(old, earlier)
            wanted = old_hashes[earlier]
            nearest = order[np.searchsorted(own[order], wanted).clip(max=len(own) - 1)]
            new_starts = np.where(own[nearest] == wanted, starts[nearest], -1)
            parts.append(moved(spans, old.offsets(earlier, "train"), new_starts))
        carried[name] = merged(*parts)
    return {name: spans for name, spans in carried.items() if len(spans)}
