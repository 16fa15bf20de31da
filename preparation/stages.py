"""Settings to prepared data: sources, then a corpus, a tokenizer and shards, each one cached."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from slmkit import data
from slmkit import tokenizer as tokenizers
from slmkit.common.errors import UserError
from slmkit.common.messages import say
from slmkit.data import Corpus, Shards, Workers
from slmkit.data.encoding import CUT
from slmkit.data.storage import building, code_fingerprint, fingerprint, read_json, write_json
from slmkit.settings.post_training import reply_length
from slmkit.settings.request import Settings
from slmkit.tokenizer import Tokenizer
from slmkit.tokenizer.reserved import FIM_TOKENS

from .sources import Inputs, inputs_of

TOKENIZER_SAMPLE_BYTES = 20_000_000
# What is passed over on purpose, or was never anybody's text.
NO_LOSS = (
    "hidden,excluded,not included,virtual environment,generated folder,part of a run,tokenizer,"
    "slmkit's cache,description of a data set,cache of a data set,held-out split of a data set,"
    "lock file,credentials,minified,records outside `where`"
).split(",")
Loader = data.Loader | data.ExampleLoader
Packing = Literal["packed", "padded", "concatenated"]
EXAMPLE_LOADERS = {
    "chats": data.ExampleLoader,
    "pairs": data.PairLoader,
    "prompts": data.PromptLoader,
}


@dataclass(frozen=True)
class Rows:
    """How the shards become training rows."""

    length: int
    packing: Packing
    padding_side: Literal["left", "right"]
    pack_multiple: int
    isolate_documents: bool
    seed: int


def rows_of(settings: Settings, length: int, seed: int | None = None) -> Rows:
    """A run that goes on with the data of another has a `seed` of its own for it."""
    usual: Packing = "packed" if settings.chat else "concatenated"
    return Rows(
        length,
        settings.packing or (usual if settings.records == "chats" else "padded"),
        settings.padding_side,
        settings.pack_multiple,
        settings.isolate_documents,
        settings.seed if seed is None else seed,
    )


@dataclass(frozen=True)
class Prepared:
    tokenizer: Tokenizer
    shards: Shards
    mix: dict[str, float]  # each source's share of the training tokens
    corpus_folder: Path
    corpus_digest: str
    inherited: data.Fingerprints | None = None  # what the splits had to agree with
    seen: data.Seen = field(default_factory=dict)  # by an earlier stage, so it waits an epoch
    fim_rates: dict[str, float] = field(default_factory=dict)  # of the sources that have one

    def epochs(self, tokens: float) -> dict[str, float]:
        """How often a run of `tokens` goes through each source."""
        sizes = self.shards.tokens("train")
        return {name: tokens * share / sizes[name] for name, share in self.mix.items()}

    def mean_epochs(self, tokens: float) -> float:
        """How often the average training token's source is gone through."""
        return sum(self.mix[name] * count for name, count in self.epochs(tokens).items())

    def loader(self, rows: Rows) -> Loader:
        if rows.packing == "concatenated":
            rates = self.fim_rates
            infilling = data.Infilling(self.tokenizer, FIM_TOKENS, rates) if rates else None
            cutting = rows.length, rows.seed, rows.isolate_documents
            return data.Loader(self.shards, self.mix, *cutting, self.seen, infilling)
        pad_id, packed = self.tokenizer.pad_token_id, rows.packing == "packed"
        layout = data.Layout(rows.length, pad_id, packed, rows.pack_multiple, rows.padding_side)
        return EXAMPLE_LOADERS[self.shards.records](
            self.shards, self.mix, layout, rows.seed, self.seen
        )


def make_corpus(
    inputs: Inputs, workers: Workers, inherited: data.Fingerprints | None = None
) -> Corpus:
    perplexities = {}
    for run in {s.perplexity_run for s in inputs.sources if s.max_perplexity is not None}:
        if run is not None:
            from .perplexity import PerplexityUnder

            perplexities[run] = PerplexityUnder(run)
    return data.build_corpus(
        inputs.sources, inputs.places, inputs.shares, workers, perplexities, inherited
    )


def data_code() -> str:
    return code_fingerprint(Path(data.__file__).parent)


def _tokenizer_code() -> str:
    return code_fingerprint(Path(tokenizers.__file__).parent)


def chat_encoder(settings: Settings, tokenizer: Tokenizer, row_length: int) -> data.ChatEncoder:
    context = row_length - row_length % settings.pack_multiple
    chat, room = tokenizers.Chat(tokenizer), reply_length(settings, row_length)
    return data.ChatEncoder(chat, context, settings.loss_on, settings.records, room)


def make_tokenizer(kind: str, size: int, corpus: Corpus, cache: Path) -> Tokenizer:
    """`kind` is one to train on the corpus, or else names a tokenizer that exists."""
    if kind not in tokenizers.TRAINABLE:
        return tokenizers.load(kind)
    folder = cache / "tokenizers" / fingerprint(corpus.folder.name, kind, size, _tokenizer_code())
    with building(folder) as work:
        if work is not None:
            say(f"training a {kind} tokenizer")
            sample = corpus.sample(2**62 if kind == "char" else TOKENIZER_SAMPLE_BYTES)
            tokenizers.train(sample, size, kind).save(work)
    tokenizer = tokenizers.load(folder)
    if len(tokenizer) < size and kind != "char":
        say(f"the text is too small for vocab_size={size:,}; it gave {len(tokenizer):,} tokens")
    return tokenizer


def count_wide_characters(corpus: Corpus) -> int:
    """The distinct characters of three or four bytes that make up nearly all of such text."""
    note = corpus.folder / "characters.json"
    if not note.exists():
        text = "".join(text for text in corpus.sample(2_000_000) if not text.isascii())
        codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
        wide = codes[codes >= 0x800]
        rarest_first = np.sort(np.unique(wide, return_counts=True)[1])
        count = np.count_nonzero(np.cumsum(rarest_first) > 0.001 * len(wide))
        write_json(note, 1, {"count": int(count) if len(wide) > 0.05 * len(codes) else 0})
    return read_json(note, 1)["count"]


def make_shards(
    settings: Settings, corpus: Corpus, tokenizer: Tokenizer, row_length: int, workers: Workers
) -> Prepared:
    if tokenizer.document_frame()[1][-1:] != [tokenizer.eos_token_id]:
        raise UserError("the tokenizer's document template must end in EOS to train a model")
    chat = chat_encoder(settings, tokenizer, row_length) if settings.chat else None
    encoder = tokenizers.Accelerated(tokenizer) if settings.gigatoken else tokenizer
    shards = data.build_shards(corpus, encoder, workers, _tokenizer_code(), chat)
    inputs = inputs_of(settings)
    weights = {s.name: s.weight for s in inputs.sources if not s.validation}
    warn_of_large_losses(shards, corpus)
    mix = data.mix_shares(shards.tokens("train"), weights)
    return Prepared(
        tokenizer, shards, mix, corpus.folder, corpus.digest, fim_rates=inputs.fim_rates
    )


def warn_of_large_losses(shards: Shards, corpus: Corpus) -> None:
    """From all causes together: reading, curating, splitting and encoding."""
    for name, source in shards.sources.items():
        unread = {why: n for why, n in source["skipped"].items() if why not in NO_LOSS}
        losses = Counter(source["dropped"]) + Counter(unread)
        offered = source["documents_read"] + sum(unread.values())
        if losses.total() > offered / 2:
            reasons = ", ".join(f"{count:,} {why}" for why, count in losses.most_common())
            examples = f". Examples are in {corpus.folder / 'corpus.json'}"
            say(
                f"WARNING: {losses.total():,} of the {offered:,} documents of {name} were dropped: "
                + reasons
                + examples * bool(corpus.sources[name]["examples"])
            )
        if (cut := source["changed"].get(CUT, 0)) > offered / 2:
            say(f"WARNING: {cut:,} of the {offered:,} documents of {name} were {CUT}")
