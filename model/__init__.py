"""The GPT, and generating with it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .config import Design, GPTConfig, ModelError
from .sampling import Sampling

__all__ = ["GPT", "Design", "GPTConfig", "KVCache", "ModelError", "Sampling", "generate"]

if TYPE_CHECKING:
    from .attention import KVCache
    from .generation import generate
    from .gpt import GPT
else:

    def __getattr__(name: str) -> Any:
        """What needs torch is imported on first use, so that mistakes are found without waiting."""
        homes = {"GPT": ".gpt", "KVCache": ".attention", "generate": ".generation"}
        if name not in homes:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(homes[name], __name__), name)
