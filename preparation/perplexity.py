"""An earlier run as a judge of text, for curation."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from slmkit.data import Example
from slmkit.inference.scores import score_documents
from slmkit.model import GPT
from slmkit.runs.lookup import find_run
from slmkit.runs.run import Run
from slmkit.tokenizer import Tokenizer

JUDGED_CHARS = 4000


@lru_cache(1)
def _load(folder: Path, _version: int) -> tuple[GPT, Tokenizer]:
    run = Run(folder)
    return run.load_model(), run.tokenizer


class PerplexityUnder:
    """Small enough to send to a worker, which loads the model once."""

    def __init__(self, folder: str) -> None:
        run = find_run(folder)
        self.folder, self.version = run.folder.absolute(), run.weights().stat().st_mtime_ns

    def __repr__(self) -> str:
        return f"PerplexityUnder({self.folder}, {self.version})"

    def __call__(self, text: str) -> float:
        model, tokenizer = _load(self.folder, self.version)
        ids = tokenizer.encode(text[:JUDGED_CHARS]) or [tokenizer.eos_token_id]
        return score_documents(model, tokenizer, [Example(np.array(ids), 0)]).perplexity
