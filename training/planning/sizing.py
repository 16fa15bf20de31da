"""The rule for the size of a model and of its batch. Anything that was asked for is kept.

docs/training.md states the rule, and docs/performance.md what it was tuned on.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from slmkit.model import GPTConfig
from slmkit.settings.request import Settings
from slmkit.tokenizer import MAX_VOCAB_SIZE

SHAPES = [(2, 64), (2, 96), (2, 128), (3, 128), (4, 160), (4, 192), (5, 256), (6, 320), (6, 384)]
SHAPES += [(7, 512), (10, 640), (12, 768)]  # layers and width, each about twice the one before
TOKENS_IN_TIME, TOKENS_IN_TEXT = 8, 3  # that a shape needs, for each parameter of its blocks
TOKENS_WITH_TABLES = 14  # in time: tables keep a small shape improving for longer
BYTES_PER_TOKEN = 4
DEFAULT_MINUTES = 10  # sizes a model that was given neither a shape nor a time
LONG_DOCUMENT = 2048  # bytes: two rows of 256 tokens
LONG_RUN = 1.2e13  # FLOPs: about two minutes of two cores in float32
FULL_STEP = 2048  # tokens: in a smaller step, the optimizer takes too much of the time
ENOUGH_STEPS = 150  # a run gets full steps if it can still take this many
NARROW = 128  # up to this width, a model with token tables does best with small heads


class Text(NamedTuple):
    """What the rule knows of the training text. By default, there is no end of it."""

    size: float = math.inf  # in bytes
    document_size: float = 0.0  # on average


def shape_is_open(asked: Settings) -> bool:
    return None in (asked.n_layer, asked.n_embd) and not asked.init_from


def _heads(asked: Settings, width: int) -> int:
    sizes = (32,) if asked.value_tables and width <= NARROW else (64, 48, 32)
    min_heads = 2 if asked.induction_heads and width % 4 == 0 else 1  # the circuit needs two heads
    heads = next((width // n for n in sizes if width % n == 0 and width > n), min_heads)
    if asked.head_dim:
        heads = max(1, width // asked.head_dim)
    return asked.n_kv_head if asked.n_kv_head and heads % asked.n_kv_head else heads


def _choose_mlp_width(settings: Settings, width: int) -> int | None:
    """Return n_hidden, or None for the activation's default."""
    if settings.n_hidden:
        return settings.n_hidden
    if settings.mlp_ratio:
        return math.ceil(settings.mlp_ratio * width)
    return 2 * width if settings.mlp_tables else None


def _model_near(asked: Settings, layers: int, width: int, flops: float, text: Text) -> GPTConfig:
    if asked.n_head:  # widen until the heads that were asked for fit
        width += -width % math.lcm(32, 2 * asked.n_head)
    width = asked.n_embd or width
    # Tables make a token's own parameters cheap, and do a part of the MLP's work.
    tokens_for_width = max(32 * width, 4096 if asked.value_tables else 0)
    vocab_size = max(512, min(tokens_for_width, 16384, text.size / 200) // 256 * 256)
    # A long row is of use only within a document, and only to a model that can copy from it.
    learns_enough = width >= NARROW or flops >= LONG_RUN
    copies_far = asked.induction_heads and text.document_size > LONG_DOCUMENT and learns_enough
    return asked.model_config(
        n_layer=asked.n_layer or layers,
        n_embd=width,
        n_head=asked.n_head or _heads(asked, width),
        n_hidden=_choose_mlp_width(asked, width),
        vocab_size=asked.vocab_size or int(vocab_size),
        block_size=asked.block_size or (512 if width > 256 or copies_far else 256),
    )


def choose_model(asked: Settings, flops: float, text: Text) -> GPTConfig:
    """The largest model for which `flops` in all, and the text, give enough tokens."""
    chosen = _model_near(asked, *SHAPES[0], flops, text)
    needed = TOKENS_WITH_TABLES if asked.value_tables else TOKENS_IN_TIME
    for layers, width in SHAPES[1:]:
        candidate = _model_near(asked, layers, width, flops, text)
        in_time = flops / candidate.flops_per_token / needed
        if (layers, width) == SHAPES[1]:  # below it, overhead keeps a step from getting faster
            in_time = math.inf
        in_text = asked.max_passes * text.size / BYTES_PER_TOKEN / TOKENS_IN_TEXT
        if min(in_time, in_text) >= candidate.block_parameters:
            chosen = candidate
    return chosen


def vocabulary_is_open(asked: Settings) -> bool:
    """A config's size is not meant for a tokenizer that a flag has put in its own one's place."""
    by_flag = {"tokenizer", "vocab_size"}.intersection(asked.given)
    return not asked.vocab_size or (asked.tokenizer == "char" and by_flag == {"tokenizer"})


def with_room_for_characters(model: GPTConfig, tokenizer: str, wide_characters: int) -> GPTConfig:
    """A script such as Chinese needs a token for each character before it can have any words."""
    if tokenizer == "char":
        return replace(model, vocab_size=MAX_VOCAB_SIZE)  # it takes only what it needs
    # Byte-level BPE also spends tokens on the first two bytes of characters.
    more = math.ceil(1.5 * wide_characters / 256) * 256 if wide_characters > 256 else 0
    return replace(model, vocab_size=min(2**16, model.vocab_size + more))


def planned_tokens(asked: Settings, model: GPTConfig, flops: float) -> float:
    """About how many tokens the run will train on, if the data allows."""
    if asked.max_iters and asked.batch_size:
        rows = asked.max_iters * asked.batch_size * asked.gradient_accumulation_steps
        return rows * model.block_size
    if asked.max_minutes or asked.max_flops:
        return flops / model.flops_per_token
    return asked.tokens_per_parameter * model.matrix_parameters


def choose_download_mb(tokens: float) -> int:
    """A power of two, so that runs of about the same length share their data."""
    return 2 ** math.ceil(math.log2(max(8, 1.1 * BYTES_PER_TOKEN * tokens / 1e6)))


def choose_batch_size(asked: Settings, row_length: int, tokens: float) -> int:
    """A step of 1.3 times the square root of the run's tokens, as a power of two.

    >>> [choose_batch_size(Settings(max_minutes=1), 256, tokens) for tokens in (1e4, 5e5, 1e8)]
    [1, 8, 64]
    >>> choose_batch_size(Settings(), 256, 5e5)
    4
    """
    per_step = 1.3 * math.sqrt(tokens)
    if asked.max_minutes and not asked.init_from:
        per_step = max(per_step, min(FULL_STEP, tokens / ENOUGH_STEPS))
    rows = per_step / row_length / asked.gradient_accumulation_steps
    return asked.batch_size or 2 ** max(0, round(math.log2(rows)))
