"""The documents to score a run on: its test split, or any files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from slmkit import data
from slmkit.common.errors import UserError
from slmkit.common.messages import say
from slmkit.preparation.recorded import prepare_again
from slmkit.preparation.sources import read_files
from slmkit.preparation.stages import chat_encoder
from slmkit.runs.lineage import lineage_of
from slmkit.runs.run import Run
from slmkit.settings.request import cache_folder
from slmkit.tokenizer import Tokenizer

Documents = Iterator[data.Example]


def shards_for_testing(run: Run, cache_dir: str | None) -> data.Shards:
    """The run's own, which are prepared again if the cache has lost them."""
    if not run.has_test_split:
        raise UserError(f"{run.name} has no test split; give --data=PATH, or a run's --out_dir")
    shards = run.shards()
    if shards is None:
        try:
            prepared = prepare_again(run, cache_dir)
        except data.DataError as error:
            raise UserError(f"the run's test split is gone: {error}. Give --data=PATH") from None
        shards = prepared.shards
        if prepared.corpus_digest != run.config["corpus_digest"]:
            raise UserError(
                "the run's data has changed, so a new test split could hold text that it trained "
                "on. Give --data=PATH"
            )
    return shards


def split_documents(run: Run, cache_dir: str | None) -> dict[str, Documents]:
    shards = shards_for_testing(run, cache_dir)
    return {name: shards.documents(name, "test") for name in shards.tokens("test")}


def borrowed_split(run: Run, owner: Run, cache_dir: str | None) -> dict[str, Documents]:
    """The text of the `owner`'s test split, in the run's own tokens."""
    theirs = owner.tokenizer
    if owner.settings.chat or not theirs.lossless:
        why = "is of chats" if owner.settings.chat else "has lost text to its tokenizer"
        raise UserError(
            f"{run.name} cannot be scored on the test split of {owner.name}, which {why}. "
            "Give --data=PATH"
        )

    def encoded_again(examples: Documents) -> Documents:
        for example in examples:
            yield from data.encode_documents([as_document(example, theirs)], run.tokenizer)

    return {name: encoded_again(own) for name, own in split_documents(owner, cache_dir).items()}


def as_document(example: data.Example, tokenizer: Tokenizer) -> data.Document:
    """A stretch from inside a book has no BOS, or no EOS."""
    ids, (before, after) = example.ids.tolist(), tokenizer.document_frame()
    starts, ends = ids[: len(before)] == before, ids[len(ids) - len(after) :] == after
    text = tokenizer.decode(ids[len(before) * starts : len(ids) - len(after) * ends])
    return data.Document(text, starts=starts, ends=ends)


def file_documents(run: Run, path: str, reading: data.Reading, cache_dir: str | None) -> Documents:
    """For a tuned model the files may hold conversations, and a text with no marker is plain."""
    if not run.settings.chat:
        for document in read_files(path, reading, cache_dir):
            yield from data.encode_documents([document], run.tokenizer)
        return
    encoder = chat_encoder(run.settings, run.tokenizer, run.row_length)
    encoder = replace(encoder, records="chats")  # of a pair, the chosen side
    counts, found = Counter[str](), 0
    for document in read_files(path, reading, cache_dir, chat=True, columns=run.settings.columns):
        marked = any(token in document.text for token in run.tokenizer.special_tokens)
        if document.kind in ("chat", "ids") or marked:
            examples = encoder.encode([document], counts)
        else:
            examples = data.encode_documents([document], run.tokenizer)
        found += len(examples)
        yield from examples
    left_out = ", ".join(f"{count:,} {why}" for why, count in counts.items())
    if not found:
        raise UserError(f"{path} gave nothing to score ({left_out})")
    if left_out:
        say(f"{path}: {left_out}")


def trained_shares(
    run: Run, paths: Sequence[str], reading: data.Reading, cache_dir: str | None
) -> dict[str, tuple[float, int]]:
    """For each path, the bytes that were in the training split of the run or of an ancestor, and
    all its bytes. Empty if that is not known."""
    if not (known := lineage_of(run, cache_folder(cache_dir))):
        return {}
    shares = {}
    for path in paths:
        layout = dict(chat=run.settings.chat, columns=run.settings.columns)
        documents, trained, size = read_files(path, reading, cache_dir, True, **layout), 0.0, 0
        while batch := list(islice(documents, 100)):
            counts = known.trained_bytes(batch)
            trained, size = trained + counts[0], size + counts[1]
        shares[path] = trained, size
    return shares
