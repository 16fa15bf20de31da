"""These need a CUDA device. `python -m bench.gpu_check` runs them."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from bench.common import read_preset
from helpers import (
    call,
    chats,
    plan_for,
    post_train,
    preference_pairs,
    random_model,
    train,
    write_lines,
    write_rewards_config,
)
from slmkit.data import Batch
from slmkit.model import GPT, Sampling, generate, generation
from slmkit.training.cross_entropy import LOGITS_AT_ONCE
from slmkit.training.step import Trainer, to_micro_batches

pytestmark = pytest.mark.gpu


def losses(run):
    return [row["loss"] for row in run.read_metrics()]


@pytest.mark.parametrize(
    "flags",
    [
        dict(dtype="float32"),
        dict(dtype="bfloat16"),
        dict(dtype="float16"),
        dict(dtype="float16", compile=True),
        dict(dtype="bfloat16", compile=True),
        dict(dtype="bfloat16", compile=True, micro_batch_size=4),
    ],
    ids=str,
)
def test_training_agrees_with_the_cpu(flags, stories_file):
    on_gpu = train(stories_file, "gpu", max_iters=80, device="cuda", **flags)
    on_cpu = train(stories_file, "cpu", max_iters=80)
    assert losses(on_gpu)[0] == pytest.approx(losses(on_cpu)[0], abs=0.01)
    assert np.mean(losses(on_gpu)[-10:]) == pytest.approx(np.mean(losses(on_cpu)[-10:]), abs=0.15)
    greedy = dict(out_dir="gpu", temperature=0, max_new_tokens=5, dtype="float32")
    assert call("sample", **greedy, device="cuda") == call("sample", **greedy, device="cpu")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_main_presets_compiled_step_has_the_gradients_of_plain_torch(dtype):
    """At its real shape, with enough logits for the chunked loss."""
    _, config, _ = read_preset("slm")
    batch_size = 2 * LOGITS_AT_ONCE // config.vocab_size // config.block_size
    torch.manual_seed(0)
    reference = GPT(config).initialize().cuda()
    for weight in reference.parameters():  # so that no path starts with a zero gradient
        weight.data += 0.01 * torch.randn_like(weight)
    model = copy.deepcopy(reference)
    ids = torch.randint(config.vocab_size, (batch_size, config.block_size + 1), device="cuda")

    expected_loss = 0.0
    for part in ids.split(8):
        logits = reference(part[:, :-1]).flatten(0, 1)
        loss = F.cross_entropy(logits, part[:, 1:].flatten()) * len(part) / batch_size
        loss.backward()
        expected_loss += loss.item()

    plan = plan_for(config, device="cuda", dtype=dtype, compile=True, batch_size=batch_size)
    trainer = Trainer(model, plan)
    loss = trainer.accumulate([Batch(ids[:, :-1].contiguous(), ids[:, 1:].contiguous())])
    assert loss.item() == pytest.approx(expected_loss, abs=0.005)
    for name, expected in reference.named_parameters():
        gradient = model.get_parameter(name).grad / trainer.scaler.get_scale()
        assert (gradient - expected.grad).norm() < 0.05 * expected.grad.norm(), name


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_gpu_run_resumes(device, stories_file, monkeypatch):
    straight, real, calls = train(stories_file, "straight", device="cuda"), Trainer.step, []
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "step", lambda *a: calls.append(1 / (12 - len(calls))) or real(*a))
        train(stories_file, "resumed", device="cuda", checkpoint_interval=10)
    resumed = train(stories_file, "resumed", device=device)
    assert losses(resumed) == pytest.approx(losses(straight), abs=0.05)


def test_a_step_does_not_wait_for_the_gpu():
    model, rows = random_model().cuda(), Batch(*np.ones((2, 4, 24), np.int64))
    trainer = Trainer(model, plan_for(model.config, device="cuda", dtype="bfloat16"))
    trainer.step(to_micro_batches(rows, 2, trainer.device), 1.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = trainer.step(to_micro_batches(rows, 2, trainer.device), 1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.isfinite().all()


@pytest.mark.parametrize("design", [{}, dict(n_kv_head=2, positions="learned")])
def test_a_recorded_decoding_step_writes_what_the_plain_one_does(design, monkeypatch):
    model, prompts = random_model(**design).cuda(), [[1, 2, 3], [4]]
    sampling = Sampling(max_new_tokens=100, temperature=0)
    assert generation.decodes_statically(torch.device("cuda"), sampling)
    replayed = [list(generate(model, prompts, sampling)) for _ in range(2)]
    monkeypatch.setattr(generation, "decodes_statically", lambda *_: False)
    assert replayed == [list(generate(model, prompts, sampling))] * 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("method", ["lora", "qlora", "dpo", "grpo", "distill"])
def test_post_training_agrees_with_the_cpu(method, dtype, tuned):
    if method == "qlora":
        pytest.importorskip("bitsandbytes")
    config, records, flags = {
        "lora": ("chat", chats(60), dict(lora_rank=2)),
        "qlora": ("chat", chats(60), dict(lora_rank=2, qlora=True)),
        "dpo": ("dpo", preference_pairs(60), {}),
        "grpo": (write_rewards_config(), chats(60), dict(max_new_tokens=64, block_size=128)),
        "distill": ("chat", chats(60), dict(teacher=tuned.folder)),
    }[method]
    records = write_lines("a.jsonl", records)
    on_gpu = post_train(config, tuned, records, "gpu", device="cuda", dtype=dtype, **flags)
    on_cpu = post_train(config, tuned, records, "cpu", **flags)
    assert "val_loss" in on_gpu.read_metrics()[-1]
    if method != "grpo" or dtype == "float32":  # rounding changes what is sampled
        assert losses(on_gpu)[0] == pytest.approx(losses(on_cpu)[0], rel=0.02, abs=0.02)
