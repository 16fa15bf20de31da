"""The start that can copy. No training takes place here."""

import pytest
import torch

from slmkit.model import GPT, GPTConfig
from slmkit.model.induction import start_induction_heads

SIZES = dict(n_layer=2, n_embd=96, n_head=3, vocab_size=512, block_size=256, rope_theta=1e6)


def started(induction=True, **design):
    torch.manual_seed(0)
    model = GPT(GPTConfig(**SIZES | design)).initialize()
    if induction:
        start_induction_heads(model)
    return model


@torch.no_grad()
def share_copied(model):
    """Of a random text's second telling: how often the right token is among the likeliest 5%."""
    ids = torch.stack([torch.randperm(512)[:40] for _ in range(8)]).repeat(1, 2)
    likeliest = model(ids)[:, 42:-1].topk(25).indices
    return (likeliest == ids[:, 43:, None]).any(dim=2).float().mean()


@pytest.mark.parametrize(
    "design",
    [
        {},
        dict(value_tables=2, mlp_tables=2),
        dict(n_layer=4, n_embd=192),
        dict(n_embd=128, n_head=4, n_kv_head=2, value_tables=1),
        dict(n_kv_head=1),
        dict(norm="rmsnorm", bias=True),
    ],
)
def test_an_untrained_model_continues_what_it_has_seen(design):
    assert share_copied(started(**design)) > 0.7
    assert share_copied(started(induction=False, **design)) < 0.1


@pytest.mark.parametrize(
    "design",
    [dict(n_layer=1), dict(n_head=1), dict(tie_head=True), dict(n_embd=8, n_head=2)],
)
def test_a_design_without_room_for_them_is_left_alone(design):
    with_them, without = (started(on, **design).state_dict() for on in (True, False))
    assert all(torch.equal(with_them[name], without[name]) for name in without)
