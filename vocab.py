"""Make, inspect and reshape tokenizers. `python vocab.py VERB --help` lists a verb's settings.

python vocab.py train --data=notes/ --vocab_size=4096 --to=my_tokenizer
python vocab.py show --tokenizer=my_tokenizer,gpt2 --text="Hello there" --data=notes/
python vocab.py extend --words=PyTorch,tokenizer      # the newest run, into a new run
python vocab.py shrink --tokenizer=my_tokenizer --vocab_size=512 --to=small_tokenizer
python vocab.py glitches
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from slmkit import data
from slmkit import tokenizer as tokenizers
from slmkit.common.command import run_command
from slmkit.common.errors import UserError, check_is_local
from slmkit.common.flags import read_options
from slmkit.common.messages import as_typed, say, table, wants_colour
from slmkit.evaluation.tokens import bytes_per_token, paint
from slmkit.interop.lookup import chosen_run
from slmkit.preparation.sources import inputs_of, read_files
from slmkit.preparation.stages import TOKENIZER_SAMPLE_BYTES, make_corpus
from slmkit.runs.lookup import find_run
from slmkit.settings.choice import RunChoice
from slmkit.settings.request import Settings
from slmkit.tokenizer import BPETokenizer, Tokenizer


@dataclass(frozen=True, kw_only=True)
class Text(data.Reading):
    """Text"""

    data: tuple[str, ...] = ()
    """Files, folders or globs."""
    cache_dir: str | None = None
    """For downloads and prepared text. By default $SLMKIT_CACHE or ~/.cache/slmkit."""

    def sample(self) -> Iterator[str]:
        """Curated as for training, so that no key or address is learned as a token."""
        if not self.data:
            raise UserError("give the text to learn from with --data=PATH")
        given = {field.name: getattr(self, field.name) for field in fields(Text)}
        settings = Settings(**given, val_fraction=0, test_fraction=0)
        with data.start_workers() as workers:
            return make_corpus(inputs_of(settings), workers).sample(TOKENIZER_SAMPLE_BYTES)


@dataclass(frozen=True, kw_only=True)
class Train(Text):
    """A new tokenizer"""

    to: str | None = None
    """The folder to write."""
    tokenizer: str | None = None
    """Its kind: bpe (the default), word, char, unigram or sp-bpe."""
    like: str | None = None
    """Instead, take the kind, special tokens and templates of this tokenizer or run."""
    vocab_size: int | None = None
    """The most tokens to learn. By default 8,192, or as many as `like` has."""


@dataclass(frozen=True, kw_only=True)
class Show(Text):
    """What to show"""

    tokenizer: tuple[str, ...] = ()
    """Tokenizers or runs to set side by side. By default the newest run's."""
    text: str = ""
    """A text to print with its tokens marked. With `data`, bytes per token are printed."""


@dataclass(frozen=True, kw_only=True)
class Edit:
    """What to change"""

    out_dir: str | None = None
    """The run to copy with a changed vocabulary. By default the newest under out/."""
    tokenizer: str | None = None
    """Change this tokenizer instead of a run."""
    to: str | None = None
    """The folder to write. A new run is by default numbered under out/."""


@dataclass(frozen=True, kw_only=True)
class Extend(Edit, Text):
    """What to add"""

    words: tuple[str, ...] = ()
    """Words that each become one token, with or without a space before them."""
    special: tuple[str, ...] = ()
    """Special tokens, such as <de>; or with a role, such as sep=[SEP]."""
    merges: int = 0
    """Learn this many more BPE tokens from `data`."""


@dataclass(frozen=True, kw_only=True)
class Shrink(Edit):
    """What to keep"""

    vocab_size: int | None = None
    """The number of tokens to keep."""


@dataclass(frozen=True, kw_only=True)
class Glitches(RunChoice):
    """Undertrained tokens"""

    top: int = 30
    """The most tokens to list."""
    json: bool = False
    """Print all of them, as JSON."""


def empty_folder(to: str | None) -> Path:
    if to is None:
        raise UserError("name the folder to write with --to=PATH")
    check_is_local("to", to)
    folder = Path(to).expanduser()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and would be overwritten; choose another --to")
    return folder


def train(options: Train) -> None:
    folder, size = empty_folder(options.to), options.vocab_size
    if options.like and options.tokenizer:
        raise UserError("give like or tokenizer, not both: like decides the kind")
    if options.like:
        like = tokenizers.load(options.like)
        size = len(like) if size is None else size
        tokenizer = tokenizers.train_like(like, options.sample(), size)
    else:
        size = 8192 if size is None else size
        tokenizer = tokenizers.train(options.sample(), size, options.tokenizer or "bpe")
    if len(tokenizer) < size and tokenizer.kind != "char":
        say(f"the text is too small for vocab_size={size:,}")
    tokenizer.save(folder)
    print(f"{folder}: a {tokenizer.kind} tokenizer of {len(tokenizer):,} tokens")


def show(options: Show) -> None:
    if not (options.text or options.data):
        raise UserError("give --text=TEXT to see its tokens, or --data=PATH for bytes per token")
    names = options.tokenizer or (str(find_run(None).folder),)
    loaded = {name: tokenizers.load(name) for name in names}
    for name, tokenizer in loaded.items() if options.text else ():
        ids = tokenizer.encode(options.text)
        print(f"{name}: {len(ids):,} tokens\n{paint(tokenizer, ids, wants_colour())}\n")
    if options.data:
        rows = [["bytes per token", *(f"{name} ({len(t):,})" for name, t in loaded.items())]]
        for path in options.data:
            texts = (document.text for document in read_files(path, options, options.cache_dir))
            rows.append([path, *bytes_per_token(list(loaded.values()), texts)])
        print(table(rows))


def edit(options: Edit, name: str, change: Callable[[Tokenizer], list[int] | None]) -> None:
    """`change` edits a tokenizer, and returns each token's former id if any has moved."""
    if options.tokenizer and options.out_dir:
        raise UserError("give tokenizer or out_dir, not both")
    if options.tokenizer or options.to:
        folder = empty_folder(options.to)
    run = None if options.tokenizer else find_run(options.out_dir)
    tokenizer = tokenizers.load(run.folder if run else str(options.tokenizer))
    before, former_ids = len(tokenizer), change(tokenizer)
    if run:
        from slmkit.runs.resize_embeddings import copy_with_tokenizer

        folder = copy_with_tokenizer(run, tokenizer, former_ids, name, options.to).folder
    else:
        tokenizer.save(folder)
    print(f"{folder}: {len(tokenizer):,} tokens, from {before:,}")


def extend(options: Extend) -> None:
    if not (options.words or options.special or options.merges > 0):
        raise UserError("nothing to add: give --words, --special, or --merges=N with --data")

    def change(tokenizer: Tokenizer) -> None:
        parts = [token.partition("=") for token in options.special]
        roles = {role: token for role, _, token in parts if role.isalpha() and token}
        plain = ["".join(part) for part in parts if part[0] not in roles]
        tokenizer.add_special(plain, **roles)
        if options.merges > 0:
            if not isinstance(tokenizer, BPETokenizer):
                raise UserError(f"merges needs a bpe tokenizer, and this one is {tokenizer.kind}")
            tokenizer.learn_merges(options.sample(), options.merges)
        tokenizer.add_words(options.words)

    edit(options, "extended", change)


def shrink(options: Shrink) -> None:
    if (size := options.vocab_size) is None:
        raise UserError("give the number of tokens to keep with --vocab_size=N")
    edit(options, "shrunk", lambda tokenizer: tokenizer.shrink(size))


def glitches(options: Glitches) -> None:
    run = chosen_run(options)

    from slmkit.evaluation.glitches import find_glitches

    found = find_glitches(run.load_model(), run.tokenizer, run.token_counts())
    if options.json:
        print(json.dumps([asdict(glitch) for glitch in found], indent=1))
        return
    rows: list[list[object]] = [["token", "id", "count", "embedding", "head"]]
    for g in found[: options.top]:
        count = "" if g.count is None else g.count
        rows.append([repr(g.token), str(g.id), count, f"{g.embedding:.2f}", f"{g.head:.2f}"])
    print(f"{len(found):,} of {len(run.tokenizer):,} tokens look undertrained")
    if found:
        print(table(rows))
        say("embedding and head: distance from an untrained row, where the median token has 1")


VERBS: dict[str, tuple[type, Callable[[Any], None]]] = {
    "train": (Train, train),
    "show": (Show, show),
    "extend": (Extend, extend),
    "shrink": (Shrink, shrink),
    "glitches": (Glitches, glitches),
}


def main(argv: list[str]) -> None:
    if argv[:1] in (["--help"], ["-h"]):
        print(as_typed(__doc__))
    elif argv and argv[0] in VERBS:
        options, verb = VERBS[argv[0]]
        verb(read_options(options, argv[1:], __doc__))
    else:
        raise UserError(f"begin with one of {', '.join(VERBS)}; --help has examples")


if __name__ == "__main__":
    run_command(main)
