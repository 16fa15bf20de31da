"""Induction heads, built in: they find where the last tokens came before, and copy what followed.

Names, identifiers and phrases repeat, so this skill is worth much. Left to itself, a small model
takes thousands of steps to find it, because neither of its two halves is of use without the other
(Olsson and others, "In-context Learning and Induction Heads", 2022).

Shapes: C channels, V vocabulary, K channels in a token's code.
"""

import torch
from torch import Tensor, nn

from .gpt import GPT
from .initialization import can_look_back

LONGEST_CODE = 16
MATCH_GAIN = 2.0  # of the query's and the key's norms, on the channels that compare codes
COPY_GAIN = 0.2  # a match then adds about 1 to the logit of the token that followed it


def _free_directions(embedding: Tensor, count: int) -> Tensor:
    """(count, C), orthonormal, and clear of what LayerNorm removes and what all tokens share."""
    width = embedding.size(1)
    taken = torch.stack([torch.ones(width), embedding.mean(dim=0)])
    return torch.linalg.qr(torch.cat([taken, torch.randn(count, width)]).T).Q.T[2:]


def _carry(model: GPT, layer: int, head: int, source: Tensor, target: Tensor) -> None:
    """The head reads `source` (K, C) where it attends, and writes that to `target` (K, C)."""
    config, attention = model.config, model.get_submodule(f"blocks.{layer}.attention")
    code = torch.arange(len(source))
    values = head * config.kv_heads // config.n_head * config.head_size + code
    attention.get_parameter("value.weight")[values] = source
    attention.get_parameter("output.weight")[:, head * config.head_size + code] = target.T
    if f"value_{layer}" in model.tables:
        model.get_parameter(f"tables.value_{layer}.weight")[:, values] = 0


def _compare(attention: nn.Module, role: str, head: int, size: int, code: Tensor) -> None:
    """Put `code` (K, C) on the rotary pairs that turn slowest, so that distance hardly matters."""
    slowest = torch.arange(size // 2 - len(code) // 2, size // 2)
    channels = torch.cat([slowest, slowest + size // 2])
    weight = attention.get_parameter(f"{role}.weight")[head * size : (head + 1) * size]
    weight *= 0.3
    weight[channels] = 2 * code
    attention.get_parameter(f"{role}_norm.weight")[channels] = MATCH_GAIN


@torch.no_grad()
def start_induction_heads(model: GPT) -> None:
    """For a model whose first block looks back. A design with no room for them is left alone."""
    config, embedding = model.config, model.embedding.weight
    length = min(LONGEST_CODE, config.head_size // 2, (config.n_embd - 2) // 4) // 2 * 2
    if not (can_look_back(config) and config.n_layer > 1 and config.n_head > 1 and length):
        return
    # Four places in the residual stream, each (K, C), for a short code of a token.
    this, one_back, two_back, copied = _free_directions(embedding, 4 * length).split(length)
    for place in (one_back, two_back, copied):
        embedding -= embedding @ place.T @ place
    embedding += embedding @ this.T @ this

    # The first block notes at each position which tokens came before it.
    _carry(model, 0, 0, this, one_back)
    _carry(model, 0, 1, this, two_back)

    # The last block looks for positions that came after the last token, or after the last two.
    half, last = length // 2, config.n_layer - 1
    last_two = torch.cat([this[:half], one_back[:half]])
    two_before = torch.cat([one_back[:half], two_back[:half]])
    searches = [(this, one_back), (last_two, two_before)][: config.kv_heads]
    attention = model.get_submodule(f"blocks.{last}.attention")
    for kv_head, (query, key) in enumerate(searches):
        head = kv_head * config.n_head // config.kv_heads
        _compare(attention, "query", head, config.head_size, query)
        _compare(attention, "key", kv_head, config.head_size, key)
        _carry(model, last, head, this, copied)
    model.head.logits.weight += COPY_GAIN * embedding @ this.T @ copied  # (V, C)
