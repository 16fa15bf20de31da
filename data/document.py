from typing import Literal, NamedTuple

Kind = Literal["prose", "python", "code", "chat", "formatted", "ids"]
# What a chat source's records are: conversations, preference pairs, or prompts to sample from.
Records = Literal["chats", "pairs", "prompts"]
CHAT_KINDS = ("chat", "formatted", "ids")  # see chats.py


class Document(NamedTuple):
    """A text, or one part of a very long one: only the first starts, and only the last ends."""

    text: str
    kind: Kind = "prose"
    starts: bool = True
    ends: bool = True
    score: float | None = None  # from the source's score column
    drop_reason: str | None = None  # its record says that it is not to be trained on
    file: str = ""  # where it was read

    @property
    def whole(self) -> bool:
        return self.starts and self.ends
