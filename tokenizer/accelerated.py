"""Encoding a BPE tokenizer's documents with gigatoken, which is faster than tiktoken, and young."""

import json
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np

from .base import Tokenizer, well_formed
from .bpe import BPETokenizer
from .errors import TokenizerError


class Accelerated:
    """As much of a tokenizer as writing shards needs."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not isinstance(tokenizer, BPETokenizer) or tokenizer.words:
            raise TokenizerError("gigatoken=True needs a bpe or gpt2 tokenizer with no added words")
        if not find_spec("gigatoken"):
            raise TokenizerError("gigatoken=True needs the package: pip install gigatoken")
        self.tokenizer, self.digest = tokenizer, tokenizer.digest
        self.document_frame, self.id_type = tokenizer.document_frame, tokenizer.id_type

    def __len__(self) -> int:
        return len(self.tokenizer)

    @cached_property
    def _library(self) -> Any:
        import gigatoken

        # It is told of no special tokens, so text that spells one stays text.
        return gigatoken.Tokenizer.from_json(json.dumps(self.tokenizer.as_tokenizer_json()))

    def encode_array(self, text: str) -> np.ndarray:
        if self.tokenizer.has_long_blank(text):  # which it encodes in pieces
            return self.tokenizer.encode_array(text)
        return self._library.encode(well_formed(text)).astype(self.id_type)
