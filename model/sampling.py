"""How to choose each next token. Importing this does not import torch."""

from dataclasses import dataclass

from .config import ModelError


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Sampling"""

    max_new_tokens: int = 300
    """Stop after this many tokens, if the model has not ended the text itself."""
    temperature: float = 0.8
    """The logits are divided by this. Higher gives more varied text, and 0 always takes the
    likeliest token (greedy decoding)."""
    top_k: int = 200
    """Choose among this many of the likeliest tokens; 0 means all."""
    top_p: float = 1.0
    """Use nucleus sampling: choose among the likeliest tokens that together have this
    probability."""
    min_p: float = 0.0
    """Leave out tokens under this fraction of the likeliest one's probability."""
    repetition_penalty: float = 1.0
    """A value above 1 makes the tokens that are already in the text less likely."""
    seed: int | None = None
    """The same seed gives the same samples. By default they differ every time."""

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "temperature", "top_k"):
            if not getattr(self, name) >= 0:
                raise ModelError(f"{name} must be 0 or more, not {getattr(self, name)}")
        if not 0 < self.top_p <= 1:
            raise ModelError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if not 0 <= self.min_p <= 1:
            raise ModelError(f"min_p must be from 0 to 1, not {self.min_p}")
        if not self.repetition_penalty > 0:
            raise ModelError(f"repetition_penalty must be above 0, not {self.repetition_penalty}")
