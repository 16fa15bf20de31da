"""Our tokenizers as a tokenizer.json that gives the same ids."""

import json

import tokenizers as library
from tokenizers.processors import TemplateProcessing

from slmkit.common.errors import UserError
from slmkit.tokenizer import BPETokenizer, CharTokenizer, HuggingFaceTokenizer, Tokenizer
from slmkit.tokenizer.bpe import bytes_of

PROBE = "def f(x):\n\treturn x ** 2  # It's 12345, naïve e\u0301 汉字 🧪\n\n  Once upon a time. "


def to_library(tokenizer: Tokenizer) -> library.Tokenizer:
    """Asked to add special tokens, it adds those of our prompts."""
    words = []
    if isinstance(tokenizer, HuggingFaceTokenizer):
        result = library.Tokenizer.from_str(tokenizer.definition)
    elif isinstance(tokenizer, BPETokenizer):
        spec, words = tokenizer.as_tokenizer_json(), [bytes_of(w).decode() for w in tokenizer.words]
        spelled = dict(zip(tokenizer.words, words, strict=True))  # it matches them in the raw text
        spec["model"]["vocab"] = {spelled.get(name, name): i for name, i in tokenizer.ids.items()}
        result = library.Tokenizer.from_str(json.dumps(spec))
    elif isinstance(tokenizer, CharTokenizer):
        result = library.Tokenizer(
            library.models.BPE(tokenizer.ids, [], unk_token=tokenizer.roles["unk"])
        )
        result.decoder = library.decoders.Fuse()
    else:
        raise UserError(
            f"tokenizer={tokenizer.kind} is in the way: other programs would divide some texts "
            "differently, and nothing is exported roughly. bpe and gpt2 export to both formats"
        )
    result.add_special_tokens(
        [token for token in tokenizer.special_tokens if token in tokenizer.ids]
    )
    result.add_tokens(words)
    parts = [f"${part}" if part == "A" else part for part in tokenizer.postprocessor.prompt.split()]
    special = [(part, tokenizer.ids[part]) for part in set(parts) - {"$A"}]
    result.post_processor = TemplateProcessing(parts, [*parts, "$B:1"], special)
    for text in (PROBE, *words):
        ids = tokenizer.encode(text)
        same_ids = result.encode(text, add_special_tokens=False).ids == ids
        if not same_ids or result.decode(ids, skip_special_tokens=False) != tokenizer.decode(ids):
            raise UserError(f"the tokenizer is in the way: tokenizer.json would misread {text!r}")
    return result
