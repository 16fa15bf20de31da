"""What a run and its ancestors trained on and held out."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from slmkit.common.errors import UserError
from slmkit.common.messages import say
from slmkit.data import DataError, Document, Fingerprints, Shards
from slmkit.data.splitting import duplicates, lineage, passages
from slmkit.data.splitting.passages import GramSet
from slmkit.data.splitting.splits import SPLITS, TEST, TRAIN, VAL
from slmkit.data.splitting.words import find_words
from slmkit.data.storage import building
from slmkit.tokenizer import Tokenizer

from .run import Run

ShardsOf = Callable[[Run], Shards | None]


def _stored(path: Path) -> Fingerprints | None:
    try:
        return Fingerprints.load(path) if path.exists() else None
    except DataError as error:
        if "upgrade" in str(error):
            raise
        raise UserError(f"{path} is damaged; without it, the run's splits are not known") from None


def inherited_by(run: Run) -> Fingerprints | None:
    """Its ancestors', as they were when it started."""
    return _stored(run.inherited)


def lineage_of(run: Run, cache: Path, shards_of: ShardsOf = Run.shards) -> Fingerprints | None:
    """Its own and its ancestors'. None if nothing is known, as of a pretrained model."""
    known = Fingerprints()
    found, visited = False, set()
    while run.folder not in visited and run.config_path.exists():
        visited.add(run.folder)
        own = _stored(run.fingerprints) or _from_shards(run, cache, shards_of)
        for part in filter(None, (own, inherited_by(run))):
            known, found = known | part, True
        if run.fingerprints.exists() or not run.settings.init_from:
            break
        run = Run(run.settings.init_from)  # a run without fingerprints inherited none either
    return known if found else None


def _documents(shards: Shards, tokenizer: Tokenizer, split: int) -> Iterator[Document]:
    for name in shards.tokens(SPLITS[split]):
        for ids, _, mask in shards.documents(name, SPLITS[split]):
            scored = ids if mask is None else ids[mask]
            yield Document(tokenizer.decode(scored, skip_special_tokens=True))


def _from_shards(run: Run, cache: Path, shards_of: ShardsOf) -> Fingerprints | None:
    """For a run of slmkit 0.2, which kept none."""
    if not run.config["prepared"]:
        return None
    folder = cache / "fingerprints" / Path(str(run.config["shards_digest"])).name
    shards = None if folder.exists() else shards_of(run)
    if not (shards or folder.exists()):
        say(
            f"WARNING: {run.name} kept no record of its splits, and its shards cannot be made "
            "again. Held-out scores are too good if they are on text that it trained on"
        )
        return None
    with building(folder) as work:
        if work is not None and shards:
            _read_back(shards, run.tokenizer).save(work / lineage.FILE_NAME)
    return Fingerprints.load(folder / lineage.FILE_NAME)


def _read_back(shards: Shards, tokenizer: Tokenizer) -> Fingerprints:
    stride = lineage.stride_for(sum(s["splits"]["train"]["bytes"] for s in shards.sources.values()))
    result, training = Fingerprints(), _documents(shards, tokenizer, TRAIN)
    values, hashes = [], []
    while texts := [document.text.encode() for document in islice(training, 1000)]:
        words = find_words(texts)
        values.append(passages.grams_of(words, words.five_grams(), stride).values)
        hashes.append(duplicates.hashes(text.strip() for text in texts))
    distinct, counts = np.unique(np.concatenate(values), return_counts=True)
    result.trained[stride] = GramSet(distinct[counts <= passages.MOST_SHARERS], stride=stride)
    result.documents[TRAIN] = GramSet(lineage.document_ids(np.concatenate(hashes)))
    for split in (VAL, TEST):
        documents = list(_documents(shards, tokenizer, split))
        own = duplicates.hashes(document.text.encode().strip() for document in documents)
        result.held_out[split] = passages.held_out_grams(documents)
        result.documents[split] = GramSet(lineage.document_ids(own))
    return result
