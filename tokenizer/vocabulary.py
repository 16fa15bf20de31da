"""The half of a tokenizer that is its list of tokens: looking them up, adding and removing them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import asdict
from numbers import Integral
from typing import Any

from .errors import TokenizerError
from .postprocessor import Postprocessor
from .reserved import RESERVED, ROLES, SPARES, check_size


def listed(items: Any) -> Any:
    return items.tolist() if hasattr(items, "tolist") else items  # arrays and tensors


class Vocabulary(ABC):
    def __init__(
        self,
        tokens: Iterable[str],
        special_tokens: Iterable[str] = RESERVED,
        roles: dict[str, str] = ROLES,
    ) -> None:
        self.tokens = list(tokens)  # by id
        self.special_tokens = list(special_tokens)  # never produced from text
        self.roles = dict(roles)  # "bos", "eos", "pad", "unk", "cls", "sep", "mask" -> token
        self.postprocessor = Postprocessor.around(roles.get("bos"), roles["eos"])
        self._rebuild()

    def _rebuild(self) -> None:
        """Derive the look-up tables, after any change to the vocabulary."""
        check_size(len(self.tokens))
        self.ids = {token: index for index, token in enumerate(self.tokens)}

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    # Looking up

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def id_type(self) -> str:
        """numpy's name for the smallest type that holds every id: uint16, or else uint32."""
        return "<u2" if len(self) <= 2**16 else "<u4"

    def _role_id(self, role: str) -> int | None:
        return self.ids.get(self.roles[role]) if role in self.roles else None

    bos_token_id = property(lambda self: self._role_id("bos"))
    eos_token_id = property(lambda self: self._role_id("eos"))
    pad_token_id = property(lambda self: self._role_id("pad"))
    unk_token_id = property(lambda self: self._role_id("unk"))
    cls_token_id = property(lambda self: self._role_id("cls"))
    sep_token_id = property(lambda self: self._role_id("sep"))
    mask_token_id = property(lambda self: self._role_id("mask"))

    @property
    def special_ids(self) -> set[int]:
        return {self.ids[token] for token in self.special_tokens if token in self.ids}

    def convert_tokens_to_ids(self, tokens: Any) -> Any:
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        index = self.ids.get(tokens, self.unk_token_id)
        if index is None:
            raise TokenizerError(f"{tokens!r} is not in the vocabulary, which has no UNK token")
        return index

    def convert_ids_to_tokens(self, ids: Any) -> Any:
        ids = listed(ids)
        if not isinstance(ids, Integral):
            return [self.convert_ids_to_tokens(index) for index in ids]
        self._check_ids([int(ids)])
        return self.tokens[int(ids)]

    def _check_ids(self, ids: list[int]) -> None:
        for index in (min(ids), max(ids)) if ids else ():
            if not 0 <= index < len(self):
                raise TokenizerError(f"id {index} is outside the vocabulary of {len(self):,}")

    # Editing. A kind overrides the first four where it needs to.

    def _put(self, index: int, token: str, special: bool) -> None:
        """Rename the token at `index`, or append it if `index` is one past the end."""
        self.tokens[index : index + 1] = [token]

    def _keep(self, ids: list[int]) -> None:
        """Drop every other token."""
        self.tokens = [self.tokens[index] for index in ids]

    def _droppable(self) -> list[int]:
        """The ids that `shrink` may remove, in the order to remove them."""
        special = self.special_ids
        return [index for index in reversed(range(len(self))) if index not in special]

    def _spellings(self, word: str) -> list[str]:
        """The texts that become tokens when `word` is added: running text has a space in front."""
        return [word, " " + word]

    def add_words(self, words: Iterable[str]) -> None:
        """Make each word one token. Existing ids do not move."""
        wanted = dict.fromkeys(text for word in words for text in self._spellings(word.strip()))
        for text in wanted:
            if not text.strip() or text.strip() in self.special_tokens:
                raise TokenizerError(f"{text!r} cannot be a word: it is empty or a special token")
        encoded = {text: self._encode(text) for text in wanted}
        new = [text for text, ids in encoded.items() if len(ids) != 1 or self.unk_token_id in ids]
        check_size(len(self) + len(new))
        for text in new:
            self._put(len(self), text, special=False)
        self._rebuild()

    def add_special(self, tokens: Iterable[str] = (), **roles: str) -> None:
        """Add special tokens, in the spare slots first: `add_special(["<de>"], sep="[SEP]")`."""
        unknown = roles.keys() - {*ROLES, "cls", "sep", "mask"}
        if unknown:
            raise TokenizerError(f"unknown role {min(unknown)}; use bos/eos/pad/unk/cls/sep/mask")
        merged = self.roles | roles
        for role in ("bos", "pad", "unk"):
            if merged.get(role) == merged["eos"] and roles.keys() & {role, "eos"}:
                raise TokenizerError(
                    f"EOS and {role.upper()} are both {merged['eos']}: the model could not learn "
                    "where a text ends"
                )
        named = dict.fromkeys([*([tokens] if isinstance(tokens, str) else tokens), *roles.values()])
        new = [name for name in named if name not in self.special_tokens or name not in self.ids]
        for token in new:
            in_templates = token in roles.values()  # whose parts are separated by spaces
            if (
                len(token) < 2
                or token != token.strip()
                or (in_templates and token.split() != [token])
            ):
                raise TokenizerError(f"{token!r} cannot be a special token")
            if token in self.ids:
                raise TokenizerError(f"{token!r} is already an ordinary token")
        in_use = {*merged.values(), *named, *self.postprocessor.special_tokens}
        spares = [spare for spare in SPARES if spare in self.ids and spare not in in_use]
        check_size(len(self) + len(new) - len(spares))
        for token in new:
            index = len(self)
            if spares:
                index = self.ids[spares[0]]
                self.special_tokens.remove(spares.pop(0))
            self._put(index, token, special=True)
            self.special_tokens = list(dict.fromkeys([*self.special_tokens, token]))
        # The templates follow a role to its new token.
        moved = {
            self.roles[role]: roles[role]
            for role in ("bos", "eos") & roles.keys() & self.roles.keys()
        }
        self.postprocessor = Postprocessor(**{
            name: " ".join(moved.get(part, part) for part in template.split())
            for name, template in asdict(self.postprocessor).items()
        })  # fmt: skip
        self.roles = merged
        self._rebuild()

    def set_templates(self, **templates: str) -> None:
        """Replace some of `document`, `prompt` and `pair`, such as `prompt="<s> <de> A"`."""
        postprocessor = Postprocessor(**asdict(self.postprocessor) | templates)
        for token in postprocessor.special_tokens:
            if token not in self.special_tokens:
                raise TokenizerError(f"a template uses {token}, which is not a special token here")
        if postprocessor.prompt.split()[-1] == self.roles["eos"]:
            raise TokenizerError("the prompt template ends in EOS, so nothing could follow it")
        self.postprocessor = postprocessor

    def shrink(self, size: int) -> list[int]:
        """Cut the vocabulary to `size`. Returns each remaining token's former id."""
        droppable = self._droppable()
        smallest = len(self) - len(droppable)
        if not smallest <= size <= len(self):
            raise TokenizerError(f"vocab_size must be from {smallest} to {len(self)}, not {size}")
        kept = sorted(set(range(len(self))) - set(droppable[: len(self) - size]))
        self._keep(kept)
        self._rebuild()
        return kept
