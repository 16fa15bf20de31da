"""The one error that a user is shown, and turning other mistakes of theirs into it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from slmkit.data import DataError
from slmkit.model import ModelError
from slmkit.tokenizer import TokenizerError

from .messages import as_typed

_TORCH_OUT_OF_MEMORY = re.compile(
    "out of memory|can't allocate memory|not enough memory|ALLOC_FAILED|bad_alloc"
)


class UserError(ValueError):
    """A mistake that the user can put right; the message names its cause."""


class Diverged(UserError):
    """Training that would fail in the same way again."""


class Stopped(KeyboardInterrupt):
    """Work ended early, and why has been said. A command exits with `status`."""

    def __init__(self, status: int) -> None:
        self.status = status


def check_is_local(setting: str, path: str | None) -> None:
    if path and re.match(r"[A-Za-z][\w+.-]+://", path):
        raise UserError(f"{setting}={path} is an address, and slmkit writes only to local paths")


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU and on MPS, torch raises a plain RuntimeError."""
    from_torch = isinstance(error, RuntimeError) and _TORCH_OUT_OF_MEMORY.search(str(error))
    return isinstance(error, MemoryError) or bool(from_torch)


@contextmanager
def as_user_error() -> Iterator[None]:
    """The three libraries have error classes of their own, since they import nothing of ours."""
    try:
        yield
    except (DataError, ModelError, TokenizerError) as error:
        raise UserError(str(error)) from None
    except UserError as error:
        error.args = tuple(as_typed(str(part)) for part in error.args)
        raise
    except BrokenPipeError:  # nobody is left to tell
        raise
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        raise UserError(message) from error
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "In training, try a smaller model or micro_batch_size"
        raise UserError(f"out of memory. {advice}") from error
