"""Somebody's `tokenizer.json`, run by the `tokenizers` library."""

import json
from collections.abc import Iterable
from typing import Any, Self

from .base import Tokenizer, well_formed
from .chat.templates import template_in
from .errors import TokenizerError
from .reserved import ROLES, check_room, check_size

# For a tokenizer.json that comes without the config that names its roles.
_USUAL_NAMES = {
    "bos": ("<s>", "<bos>", "<|bos|>", "<|begin_of_text|>", "[BOS]", "[CLS]"),
    "eos": ("</s>", "<eos>", "<|eos|>", "<|endoftext|>", "<|end_of_text|>", "[EOS]", "[SEP]"),
    "pad": ("<pad>", "<|pad|>", "[PAD]"),
    "unk": ("<unk>", "<|unk|>", "[UNK]"),
    "cls": ("[CLS]",),
    "sep": ("[SEP]",),
    "mask": ("<mask>", "[MASK]"),
}


def _open(definition: str) -> Any:
    import tokenizers

    try:
        library = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise TokenizerError(f"not a tokenizer.json: {error}") from None
    library.no_padding()
    library.no_truncation()
    library.encode_special_tokens = True  # text that spells a special token stays text
    return library


def _token_list(library: Any) -> list[str]:
    by_id = {index: token for token, index in library.get_vocab().items()}
    size = max(by_id, default=-1) + 1
    check_size(size)
    return [by_id.get(index, f"<|unused_{index}|>") for index in range(size)]


def _template(library: Any, *texts: str) -> str:
    """What the file's own postprocessor puts around one text or two."""
    encoding = library.encode(*texts)
    slots = zip(encoding.ids, encoding.sequence_ids, strict=True)
    parts = [library.id_to_token(index) if slot is None else "AB"[slot] for index, slot in slots]
    return " ".join(p for n, p in enumerate(parts) if p not in ("A", "B") or p not in parts[:n])


class HuggingFaceTokenizer(Tokenizer):
    """Keeps the BOS, EOS and template that it came with, and gains a distinct PAD."""

    kind = "huggingface"
    stored = ("definition", "lossless")

    def __init__(self, definition: str, config: dict[str, Any]) -> None:
        library = _open(definition)
        self.definition = library.to_str()  # in today's layout, whatever the file's age
        tokens = _token_list(library)
        added = library.get_added_tokens_decoder()
        roles = {}
        for role, usual in _USUAL_NAMES.items():
            named = config.get(f"{role}_token")
            named = named.get("content") if isinstance(named, dict) else named
            known = [
                name for name in (named, *usual) if name and library.token_to_id(name) is not None
            ]
            if known:
                roles[role] = known[0]
        special = [added[index].content for index in sorted(added) if added[index].special]
        special = list(dict.fromkeys([*special, *roles.values()]))
        super().__init__(tokens, special, {"eos": ROLES["eos"]} | roles)
        if "eos" not in roles:
            self.add_special(eos=ROLES["eos"])
        if roles.get("pad") in (None, *(roles.get(role) for role in ("bos", "eos", "unk"))):
            self.add_special(pad=ROLES["pad"])

        eos, document = self.roles["eos"], _template(library, "a") or "A"
        prompt = " ".join(document.split()[: document.split().index("A") + 1])
        pair = f"{prompt} B {eos}" if prompt == document else _template(library, "a", "a")
        document = document if document.endswith(eos) else f"{document} {eos}"
        self.set_templates(document=document, prompt=prompt, pair=pair)
        self.chat_template = template_in(config)
        probe = "A  b\n\tÉ\u0301 ﬁ 字\U0001f9ea "
        self.lossless = self.decode(self.encode(probe)) == probe

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int, like: Self | None = None) -> Self:
        from tokenizers.pre_tokenizers import ByteLevel

        if like is None:
            raise TokenizerError("this kind trains only like an existing tokenizer.json")
        spec = json.loads(like.definition) | {"added_tokens": [], "post_processor": None}
        alphabet = ByteLevel.alphabet() if "ByteLevel" in json.dumps(spec["pre_tokenizer"]) else []
        check_room(vocab_size, len(alphabet) + len(like.special_tokens) + 1)
        library = _open(json.dumps(spec))
        options = {"vocab_size": vocab_size, "special_tokens": like.special_tokens}
        if spec["model"].get("type", "BPE") != "WordLevel":
            options["initial_alphabet"] = alphabet
        if spec["model"].get("type") == "Unigram":
            options["unk_token"] = like.roles.get("unk")
        for affix in ("continuing_subword_prefix", "end_of_word_suffix"):
            if spec["model"].get(affix):
                options[affix] = spec["model"][affix]
        trainer = type(library.model.get_trainer())(show_progress=False, **options)
        library.train_from_iterator(map(well_formed, texts), trainer)
        return cls(library.to_str(), {f"{role}_token": name for role, name in like.roles.items()})

    def _rebuild(self) -> None:
        super()._rebuild()
        self._library = _open(self.definition)
        self._control_ids = self.special_ids - {self.unk_token_id}

    def _encode(self, text: str) -> list[int]:
        ids = self._library.encode(text, add_special_tokens=False).ids
        if self._control_ids.isdisjoint(ids):
            return ids
        # A unigram or word model can reach a special token as an ordinary piece: spell it out.
        spelled = (self.tokens[i] if i in self._control_ids else [self.tokens[i]] for i in ids)
        return [self.convert_tokens_to_ids(token) for tokens in spelled for token in tokens]

    def _decode(self, ids: list[int]) -> str:
        return self._library.decode(ids, skip_special_tokens=False)

    def _spellings(self, word: str) -> list[str]:
        return super()._spellings(word) if self.lossless else [word]

    def _put(self, index: int, token: str, special: bool) -> None:
        if self._library.token_to_id(token) is not None:
            return
        (self._library.add_special_tokens if special else self._library.add_tokens)([token])
        self.definition = self._library.to_str()
        self.tokens = _token_list(self._library)

    def _droppable(self) -> list[int]:
        model = json.loads(self.definition)["model"]
        if "merges" not in model:
            raise TokenizerError(
                "only a BPE tokenizer.json can shrink; train a smaller one like it"
            )
        made = ["".join(merge) for merge in reversed(model["merges"])]
        return [
            self.ids[t]
            for t in dict.fromkeys(made)
            if t in self.ids and t not in self.special_tokens
        ]

    def _keep(self, ids: list[int]) -> None:
        super()._keep(ids)
        new_ids = {token: index for index, token in enumerate(self.tokens)}
        spec = json.loads(self.definition) | {"post_processor": None}  # its ids would be stale
        merges = spec["model"]["merges"]
        spec["model"]["vocab"] = new_ids
        spec["model"]["merges"] = [m for m in merges if new_ids.keys() >= {*m, "".join(m)}]
        for added in spec["added_tokens"]:
            added["id"] = new_ids[added["content"]]
        self.definition = json.dumps(spec)
