"""Text from ids that come one at a time."""

from collections.abc import Callable


class StreamDecoder:
    """Decodes one id at a time. The pieces, with `finish()`, join to the one-shot decode."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        # How a token reads can depend on the one before it (a word gains a space), so ids are
        # decoded behind some that were already shown.
        self._shown: list[int] = []
        self._pending: list[int] = []

    def step(self, index: int) -> str:
        self._pending.append(index)
        unfinished_character = self._decode(self._shown + self._pending).endswith("\ufffd")
        return "" if unfinished_character else self.finish()

    def finish(self) -> str:
        both = self._shown + self._pending
        text = self._decode(both)[len(self._decode(self._shown)) :]
        self._shown = self._pending if self._decode(self._pending).strip() else both
        self._pending = []
        return text
