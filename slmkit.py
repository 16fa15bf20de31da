"""Train a small language model, and use it from Python.

    lm = slmkit.train("config/tiny.py", data="my_notes/")
    lm.generate("Once upon a time")

In a checkout, this file makes the folders beside it the package `slmkit`, so that
`slmkit.model` is model/. In the wheel it is the package's `__init__.py`.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__path__ = [os.path.dirname(os.path.abspath(__file__))]
if __spec__:
    __spec__.submodule_search_locations = __path__

__all__ = ["Error", "LanguageModel", "load", "train"]

if TYPE_CHECKING:
    from slmkit.common.errors import UserError as Error
    from slmkit.interface import LanguageModel, load, train
else:

    def __getattr__(name: str) -> Any:
        """Imported on first use, so that `import slmkit.tokenizer` loads the tokenizer alone."""
        if name == "Error":  # which needs no torch
            return import_module("slmkit.common.errors").UserError
        if name not in __all__:
            raise AttributeError(f"module 'slmkit' has no attribute {name!r}")
        return getattr(import_module("slmkit.interface"), name)

    def __dir__() -> list[str]:
        return __all__
