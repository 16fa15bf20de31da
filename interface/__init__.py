"""What `import slmkit` offers. docs/python.md describes it."""

from .functions import load, train
from .language_model import LanguageModel

__all__ = ["LanguageModel", "load", "train"]
