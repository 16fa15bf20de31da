"""Looking at how tokenizers divide text."""

import re
from collections.abc import Iterable, Sequence
from itertools import cycle, groupby

import numpy as np

from slmkit.tokenizer import Tokenizer

BACKGROUNDS = (153, 222, 157, 218, 189)  # pale colours of the 256-colour palette


def printable(text: str) -> str:
    """Control characters spelled out, so that text cannot command the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def paint(tokenizer: Tokenizer, ids: list[int], colour: bool) -> str:
    """Tokens on alternating colours, or between bars. Those that share a character are joined."""
    decoder = tokenizer.stream()
    pieces = [printable(piece) for piece in (*map(decoder.step, ids), decoder.finish()) if piece]
    if not colour:
        return "|".join(pieces)
    return "".join(
        "\n".join(f"\033[30;48;5;{background}m{line}\033[0m" for line in piece.split("\n"))
        for piece, background in zip(pieces, cycle(BACKGROUNDS))
    )


def _spell(tokenizer: Tokenizer, ids: list[int], colour: bool) -> str:
    """Special tokens are inverted in colour, and text that only looks like one says so."""
    names = sorted(tokenizer.special_tokens, key=len, reverse=True)
    lookalike = re.compile("|".join([*map(re.escape, names), r"<\|\w+\|>"]))
    pieces = []
    for is_special, run in groupby(ids, tokenizer.special_ids.__contains__):
        text = printable(tokenizer.decode(list(run)))
        if is_special:
            pieces.append(f"\033[7m{text}\033[27m" if colour else text)
        else:
            pieces.append(lookalike.sub(r"⟨text \g<0>⟩", text))
    return "".join(pieces)


def highlight(tokenizer: Tokenizer, ids: np.ndarray, mask: np.ndarray | None, colour: bool) -> str:
    """The scored tokens in green, or between double brackets."""
    mask = np.arange(len(ids)) > 0 if mask is None else mask
    marked = "\033[1;32m{}\033[0m" if colour else "⟦{}⟧"
    stretches = np.split(ids, np.flatnonzero(np.diff(mask)) + 1)  # the first id is never scored
    texts = (_spell(tokenizer, stretch.tolist(), colour) for stretch in stretches)
    return "".join(marked.format(text) if n % 2 else text for n, text in enumerate(texts))


def bytes_per_token(tokenizers: Sequence[Tokenizer], texts: Iterable[str]) -> list[str]:
    """For each tokenizer. The unknown share is given too: dropping text also makes few tokens."""
    size, tokens, unknown = 0, np.zeros(len(tokenizers)), np.zeros(len(tokenizers))
    for text in texts:
        size += len(text.encode())
        for number, tokenizer in enumerate(tokenizers):
            ids = tokenizer.encode_array(text)
            tokens[number] += len(ids)
            unknown[number] += np.count_nonzero(ids == tokenizer.unk_token_id)
    return [
        f"{size / count:.2f}" + (f" ({missed / count:.1%} unknown)" if missed else "")
        for count, missed in zip(tokens.clip(1), unknown, strict=True)
    ]
