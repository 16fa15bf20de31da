import pytest
import torch
from transformers import generation

from helpers import random_model
from slmkit.model import ModelError, Sampling, generate, kernels
from slmkit.model.generation import choose


@pytest.mark.parametrize("length", [1, 23, 24, 11 * 24])
def test_greedy_generation_past_the_context_equals_an_uncached_model(length):
    model, ids = random_model(), [n * 7 % 70 for n in range(length)]
    seen = ids[-24:]
    steps = list(generate(model, [ids, ids], Sampling(max_new_tokens=40, temperature=0)))
    assert len(steps) == 40
    for chosen in steps:
        seen = seen if len(seen) <= 24 else seen[-12:]
        assert chosen == [model(torch.tensor([seen]))[0, -1].argmax().item()] * 2
        seen = [*seen, chosen[0]]


def test_padding_rows_and_banned_ids_are_never_sampled():
    sampling = Sampling(max_new_tokens=20, temperature=100, top_k=10_000, seed=0)
    drawn = {
        index for step in generate(random_model(), [[1]] * 64, sampling, [2]) for index in step
    }
    assert drawn == set(range(70)) - {2}


def test_a_seed_repeats_and_rows_differ():
    def draw(seed):
        return list(generate(random_model(), [[1], [1]], Sampling(max_new_tokens=20, seed=seed)))

    assert draw(1) == draw(1) != draw(2)
    assert any(first != second for first, second in draw(1))


@pytest.mark.parametrize(
    ("options", "theirs"),
    [
        (dict(temperature=0.5), generation.TemperatureLogitsWarper(0.5)),
        (dict(top_k=3), generation.TopKLogitsWarper(3)),
        (dict(top_p=0.7), generation.TopPLogitsWarper(0.7)),
        (dict(min_p=0.3), generation.MinPLogitsWarper(0.3)),
        (dict(repetition_penalty=2.0), generation.RepetitionPenaltyLogitsProcessor(2.0)),
    ],
)
def test_each_filter_draws_as_transformers_would(options, theirs):
    logits, history = torch.tensor([[1.5, -0.5, 2.0, 0.3, 1.0, 0.0]]), torch.tensor([[1, 2, 2]])
    sampling, uniform = (
        Sampling(**dict(temperature=1, top_k=0) | options),
        torch.arange(20_000)[:, None] / 20_000,
    )
    drawn = choose(logits.repeat(20_000, 1), history.repeat(20_000, 1), sampling, uniform)
    shares, expected = drawn[:, 0].bincount(minlength=6) / 20_000, theirs(history, logits)
    torch.testing.assert_close(shares, expected[0].softmax(0), atol=1e-3, rtol=0)
    assert torch.equal(shares == 0, expected[0].isinf())


@pytest.mark.parametrize("name", "temperature top_k top_p min_p max_new_tokens".split())
def test_negative_values_are_refused(name):
    with pytest.raises(ModelError, match=name):
        Sampling(**{name: -1})


@pytest.mark.parametrize("rows", [1, 2, 32, 33])
def test_each_way_to_multiply_a_decoding_step_is_the_plain_product(rows):
    x, weight = torch.randn(rows, 1, 256), torch.randn(512, 256)
    expected = (x.double() @ weight.double().T).float()
    torch.testing.assert_close(kernels.linear(x, weight, None), expected, atol=1e-4, rtol=1e-5)
