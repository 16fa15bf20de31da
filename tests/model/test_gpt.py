import numpy as np
import pytest
import torch

import reference
from helpers import random_model, summed_loss
from slmkit.data import IGNORE_INDEX
from slmkit.model import GPT, GPTConfig, KVCache, ModelError
from slmkit.model.kernels import attend, linear

DESIGNS = [
    {},
    dict(activation="gelu", positions="learned", qk_norm=False, bias=True, tie_head=True),
    dict(norm="rmsnorm", activation="relu2", n_kv_head=2, rope_theta=500.0),
    dict(activation="geglu", positions="sinusoidal", n_kv_head=1, n_hidden=40, bias=True),
    dict(activation="relu", positions="sinusoidal", tie_head=True, dropout=0.5),
    dict(activation="silu", qk_norm=False),
]
IDS = torch.randint(70, (2, 24), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("design", DESIGNS)
def test_logits_and_loss_match_a_float64_reference(design):
    model, targets = random_model(**design), IDS[1:].clone()
    expected = reference.logits(model, IDS[0].numpy())
    np.testing.assert_allclose(model(IDS[:1])[0].detach(), expected, atol=1e-4)
    targets[0, :5] = IGNORE_INDEX
    nats = np.log(np.exp(expected).sum(axis=1)) - expected[np.arange(24), IDS[1]]
    assert summed_loss(model, IDS[:1], targets).item() == pytest.approx(nats[5:].sum(), rel=1e-5)


@pytest.mark.parametrize("design", DESIGNS)
def test_no_token_sees_a_later_one(design):
    model, changed = random_model(**design), IDS.clone()
    changed[:, 10] = (changed[:, 10] + 1) % 70
    assert torch.equal(model(IDS)[:, :10], model(changed)[:, :10])
    assert not torch.allclose(model(IDS)[:, 11], model(changed)[:, 11])


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("rows", [1, 2])
@torch.no_grad()
def test_cached_logits_equal_uncached(design, rows):
    model, ids = random_model(**design), IDS[:rows]
    cache, whole = KVCache(model.config, rows, 24, model.embedding.weight), model(ids)
    for start, end in [(0, 7), (7, 8), (8, 13), *((n, n + 1) for n in range(13, 24))]:
        cached = model.logits(model.hidden_states(ids[:, start:end], cache=cache))
        torch.testing.assert_close(cached, whole[:, start:end], atol=1e-4, rtol=0)


@pytest.mark.parametrize("threads", [1, 3, 7])
@pytest.mark.parametrize("by_columns", [False, True])
def test_one_tokens_product_is_the_same_however_it_is_shared(threads, by_columns, monkeypatch):
    torch.manual_seed(0)
    x, weight = torch.randn(1, 1, 400), torch.randn(300, 400)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    found = linear(x, weight.T.contiguous().T if by_columns else weight, None)
    np.testing.assert_allclose(found, x.numpy() @ weight.numpy().T, atol=1e-4)


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_the_compiled_cpu_attention_equals_the_fused_one(kv_heads, monkeypatch):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 300, 8) for heads in (4, kv_heads, kv_heads))
    fused = attend(q, k, v, None, 0.0)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    torch.testing.assert_close(attend(q, k, v, None, 0.0), fused)


def test_dropout_acts_only_in_training():
    model = random_model(dropout=0.5)
    assert torch.equal(model(IDS), model(IDS))
    assert not torch.equal(model.train()(IDS), model(IDS))


@pytest.mark.parametrize("design", DESIGNS)
def test_a_new_model_is_nearly_uniform_and_its_size_is_as_planned(design):
    model = GPT(random_model(**design).config).initialize()
    loss = summed_loss(model, IDS, IDS.flip(1))
    assert loss.item() / IDS.numel() == pytest.approx(np.log(70), abs=0.1)
    matrices = [
        p for name, p in model.named_parameters() if p.dim() == 2 and "position" not in name
    ]
    assert sum(p.numel() for p in matrices) == model.config.matrix_parameters


@pytest.mark.parametrize("width", [128, 512])
def test_new_heads_look_one_and_two_tokens_back(width, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "slmkit.model.attention.attend", lambda q, k, v, *_: seen.append(q @ k.mT) or v
    )
    torch.manual_seed(0)
    GPT(random_model(n_embd=width, n_head=width // 64).config).initialize()(IDS)
    favourite = seen[0][:, :2, -1].mean(dim=0).argmax(dim=1)
    assert favourite.tolist() == [22, 21]


def test_impossible_shapes_are_named():
    with pytest.raises(ModelError, match="n_embd=30 must be a multiple of n_head=4"):
        GPTConfig(vocab_size=9, block_size=9, n_layer=1, n_head=4, n_embd=30)
    with pytest.raises(ModelError, match="25 tokens do not fit block_size=24"):
        random_model()(torch.zeros(1, 25, dtype=torch.long))
