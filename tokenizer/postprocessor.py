"""The only place where BOS, EOS and their like are put around text."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Literal

from .errors import TokenizerError

Template = Literal["document", "prompt", "pair"]
SLOTS = ("A", "B")


@dataclass(frozen=True)
class Postprocessor:
    """Three templates of special tokens and the slots A and B, separated by spaces.

    >>> Postprocessor(document="<s> A </s>", prompt="<s> A", pair="<s> A B </s>").special_tokens
    ['<s>', '</s>']
    """

    document: str  # a whole text, to train on
    prompt: str  # a text that the model is to continue
    pair: str  # a prompt (A) with its response (B)

    def __post_init__(self) -> None:
        for name, wanted in (("document", ["A"]), ("prompt", ["A"]), ("pair", ["A", "B"])):
            template = getattr(self, name)
            if [part for part in template.split() if part in SLOTS] != wanted:
                raise TokenizerError(
                    f"the {name} template {template!r} must hold {' then '.join(wanted)}, once"
                )

    @classmethod
    def around(cls, bos: str | None, eos: str) -> "Postprocessor":
        """The usual templates of a language model."""
        prompt = f"{bos} A" if bos else "A"
        return cls(document=f"{prompt} {eos}", prompt=prompt, pair=f"{prompt} B {eos}")

    @property
    def special_tokens(self) -> list[str]:
        parts = " ".join(astuple(self)).split()
        return [part for part in dict.fromkeys(parts) if part not in SLOTS]

    def apply(
        self,
        template: Template,
        texts: Sequence[list[int]],
        ids: Mapping[str, int],
        limit: int | None = None,
    ) -> list[int]:
        """Fill the slots with `texts`, cutting them on the right to fit `limit` ids in all."""
        parts = getattr(self, template).split()
        room = sum(map(len, texts)) if limit is None else limit - (len(parts) - len(texts))
        if room < 0:
            raise TokenizerError(f"max_sequence_length={limit} cannot hold the special tokens")
        row: list[int] = []
        for part in parts:
            if part in SLOTS:
                kept = texts[SLOTS.index(part)][:room]
                room -= len(kept)
                row += kept
            elif part in ids:
                row.append(ids[part])
            else:
                raise TokenizerError(f"the special token {part} is not in the vocabulary")
        return row
