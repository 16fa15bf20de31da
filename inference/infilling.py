"""Asking a model for the text between a prefix and a suffix (fill-in-the-middle)."""

from slmkit.common.errors import UserError
from slmkit.common.messages import say
from slmkit.tokenizer import Tokenizer
from slmkit.tokenizer.reserved import FIM_TOKENS


def check_can_infill(tokenizer: Tokenizer) -> None:
    if not all(token in tokenizer.ids for token in FIM_TOKENS):
        raise UserError("suffix needs a model that was trained with fim_rate, and this one was not")


def encode_gap(
    tokenizer: Tokenizer, prefix: str, suffix: str, context: int, max_new_tokens: int
) -> list[int]:
    """The ids after which the middle begins. Where room is short, what is near the gap is kept."""
    check_can_infill(tokenizer)
    opening, (before, after) = tokenizer.document_frame()[0], tokenizer.encode([prefix, suffix])
    room = max(0, context - min(max_new_tokens, context // 4) - len(opening) - len(FIM_TOKENS))
    if len(before) + len(after) > room:
        say(f"(only the {room} tokens nearest to the gap fit the context)")
        after = after[: max(room // 4, room - len(before))]
        before = before[max(0, len(before) + len(after) - room) :]
    first, second, third = (tokenizer.ids[token] for token in FIM_TOKENS)
    return [*opening, first, *before, second, *after, third]
