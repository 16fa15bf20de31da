import copy
import math

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import SDPBackend, sdpa_kernel

from helpers import plan_for, random_model, summed_loss
from slmkit.common import device
from slmkit.data import IGNORE_INDEX, Batch
from slmkit.model import GPT, GPTConfig
from slmkit.settings.config_file import read_settings
from slmkit.training.curriculum.drills import with_drills
from slmkit.training.curriculum.sampled_softmax import sample_vocab
from slmkit.training.curriculum.short_rows import short_rows
from slmkit.training.optimizers import Sharing
from slmkit.training.optimizers.muon import Muon, orthogonalize
from slmkit.training.planning import memory, sizing
from slmkit.training.schedule import lr_multiplier
from slmkit.training.step import Trainer, to_micro_batches

CPU = torch.device("cpu")


def trainer(**settings):
    model = random_model(block_size=96).train()
    return Trainer(model, plan_for(model.config, **settings))


def batch(*scored):
    """A row for each number, with that many scored tokens."""
    ids = torch.stack([(torch.arange(96) * (count + 1)) % 70 for count in scored])
    unscored = torch.arange(96) >= torch.tensor(scored)[:, None]
    return Batch(ids, ids.roll(-1, 1).masked_fill(unscored, IGNORE_INDEX))


def snapshot(trainer):
    return {name: tensor.detach().clone() for name, tensor in trainer.tensors().items()}


def test_targets_are_the_inputs_shifted_by_one_also_in_short_rows():
    rows = np.arange(4 * 9).reshape(4, 9)
    plan = plan_for(random_model(block_size=8).config, short_rows_until=0.5)
    for step, length in ((50, 8), (49, 2)):
        batches = to_micro_batches(short_rows(Batch(rows[:, :-1], rows[:, 1:]), step, plan), 3, CPU)
        ids, targets = (torch.cat([batch[n] for batch in batches]) for n in (0, 1))
        assert ids.shape == (32 // length, length) and torch.equal(targets, ids + 1)


def test_accumulating_uneven_and_empty_micro_batches_gives_one_batchs_gradient():
    whole, split = trainer(), trainer()
    loss = whole.accumulate([batch(3, 90)])
    torch.testing.assert_close(split.accumulate([batch(3), batch(0), batch(90)]), loss)
    torch.testing.assert_close(loss, summed_loss(whole.model, *batch(3, 90)) / 93)
    for a, b in zip(whole.model.parameters(), split.model.parameters(), strict=True):
        torch.testing.assert_close(a.grad, b.grad)


def test_a_sampled_vocab_keeps_the_targets_and_on_average_the_loss():
    model, (ids, targets, *_) = random_model(block_size=96, vocab_size=2000), batch(90, 30)
    losses = []
    for _ in range(30):
        sampled = sample_vocab(targets.numpy(), 2000)
        places = sampled.renumber(targets)
        assert torch.equal(sampled.ids[places[targets >= 0]], targets[targets >= 0])
        assert len(sampled.ids) < 600 and len(sampled.ids) % 64 == 0
        loss = summed_loss(model, ids, targets, extras={"sampled_vocab": sampled})
        losses.append(loss.item() / 120)
    assert len(set(losses)) > 1, "the sample was not used"
    assert np.mean(losses) == pytest.approx(summed_loss(model, ids, targets).item() / 120, abs=0.02)


def test_a_target_too_unlikely_for_float32_has_its_true_loss():
    model, (ids, targets, *_) = random_model(block_size=96), batch(96)
    model.head.logits.weight.data *= 300
    expected = torch.nn.functional.cross_entropy(model(ids)[0], targets[0], reduction="none")
    assert expected.max() > 200
    torch.testing.assert_close(summed_loss(model, ids, targets), expected.sum())


def test_a_step_with_nothing_scored_makes_no_nan():
    t = trainer()
    assert t.step([batch(0)], 1.0).tolist() == [0, 0]
    assert all(tensor.isfinite().all() for tensor in t.tensors().values())


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_infinite_gradient_changes_nothing(optimizer, dtype):
    t = trainer(optimizer=optimizer, dtype=dtype)
    while not t.step([batch(90)], 1.0)[1].isfinite():  # float16's scale starts too high
        pass
    before, scale = snapshot(t), t.scaler.get_scale()
    hook = t.model.head.norm.weight.register_hook(lambda gradient: gradient + math.inf)
    assert not t.step([batch(90)], 1.0)[1].isfinite()
    torch.testing.assert_close(snapshot(t), before, rtol=0, atol=0)
    assert t.scaler.get_scale() == (scale / 2 if dtype == "float16" else 1)
    hook.remove()
    t.step([batch(90)], 1.0)
    assert all(not torch.equal(p, before[name]) for name, p in t.model.named_parameters())


def test_a_step_is_skipped_where_fused_adamw_ignores_found_inf(monkeypatch):
    real = torch._fused_adamw_
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *a, found_inf, **k: real(*a, **k))

    def survives():
        t = trainer()
        t.model.head.norm.weight.register_hook(lambda gradient: gradient + math.inf)
        before = snapshot(t)
        t.step([batch(90)], 1.0)
        return all(torch.equal(tensor, before[name]) for name, tensor in t.tensors().items())

    assert not survives()
    monkeypatch.setattr("slmkit.training.updates.IGNORES_FOUND_INF", ("cpu",))
    assert survives()


def test_float16_gradients_are_unscaled_before_clipping():
    half = trainer(dtype="float16")
    while not (result := half.step([batch(90)], 1.0))[1].isfinite():
        pass
    torch.testing.assert_close(result, trainer().step([batch(90)], 1.0), rtol=0.02, atol=0)


def test_adamw_follows_a_plain_loop_with_clipping_and_decay_on_matrices_only():
    t = trainer(optimizer="adamw", learning_rate=0.01, weight_decay=0.5, grad_clip=0.1)
    model = random_model(block_size=96)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == size], "weight_decay": decay}
        for size, decay in ((2, 0.5), (1, 0.0))
    ]
    plain = torch.optim.AdamW(groups, 0.005, (0.9, 0.95), 1e-10)
    for count in (90, 5, 40):
        t.step([batch(count)], 0.5)
        (summed_loss(model, *batch(count)) / count).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        plain.step()
        plain.zero_grad()
    torch.testing.assert_close(t.model.state_dict(), model.state_dict(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("shape", [(32, 96), (96, 32)])
def test_muon_moves_the_way_torchs_does(shape):
    torch.manual_seed(0)
    ours, theirs = ([torch.zeros(shape, requires_grad=True) for _ in "ab"] for _ in "ab")
    muons = [
        Muon(ours, 0.02, 0.9, 0.0, torch.float32, Sharing()),
        torch.optim.Muon(theirs, 0.02, weight_decay=0.0, momentum=0.9),
    ]
    for _ in range(5):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn(shape)
            b.grad = a.grad.clone()
        for muon in muons:
            muon.step()
    for a, b in zip(ours, theirs, strict=True):
        assert torch.cosine_similarity(a.flatten(), b.flatten(), dim=0) > 0.97
        assert 0.9 < a.norm() / b.norm() < 1.25


def test_orthogonalize_is_near_the_exact_polar_factor():
    torch.manual_seed(0)
    matrices = torch.randn(3, 40, 16) * torch.logspace(0, -1.5, 16)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    error = orthogonalize(matrices, torch.float32) - left @ right
    assert torch.linalg.matrix_norm(error, 2).max() < 0.16


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_model_compiles_as_one_graph_and_only_once(dtype):
    torch.compiler.reset()
    t, backend = trainer(dtype=dtype), CompileCounterWithBackend("eager")
    t.objective.compile(backend=backend, fullgraph=True, dynamic=False)
    for step in range(4):
        t.step([batch(10 + step, 90), batch(5, step)], 1 / (step + 1))
    assert backend.frame_count == 1


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_step_never_reads_a_value_back_from_the_device(optimizer, monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    # Only on a CPU does the loss look at which tokens are scored.
    monkeypatch.setattr("slmkit.training.cross_entropy.is_compiling", lambda: True)
    t, called, batches = trainer(optimizer=optimizer), set(), [batch(9), batch(90)]
    with Recorder():
        t.step(batches, 1.0)
    assert "_fused_adamw_" in called
    assert called.isdisjoint({"_local_scalar_dense", "nonzero", "is_nonzero", "equal"})


def test_the_schedule_warms_up_holds_and_decays_to_its_floor():
    schedule = dict(learning_rate=1.0, min_lr=0.1, warmup_iters=4, hold_until=0.2)
    plan = plan_for(random_model().config, **schedule)
    factors = [lr_multiplier(step, plan) for step in range(101)]
    assert factors[:5] == [0.25, 0.5, 0.75, 1, 1] and factors[20] == 1 > factors[21]
    assert factors[60] == pytest.approx(0.55) and factors[100] == pytest.approx(0.1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("design", "packed", "kernel", "device_type"),
    [
        ({}, False, SDPBackend.FLASH_ATTENTION, "cpu"),
        (dict(block_size=1024, n_kv_head=1), True, SDPBackend.FLASH_ATTENTION, "cuda"),
        (dict(block_size=512, dropout=0.1), False, SDPBackend.MATH, "cpu"),
        (dict(block_size=512, dropout=0.1, n_kv_head=1), True, SDPBackend.MATH, "mps"),
        (dict(block_size=512, dropout=0.1, n_embd=120), False, SDPBackend.MATH, "cuda"),
    ],
    ids=str,
)
def test_the_estimate_of_activation_memory_is_an_upper_bound(
    dtype, design, packed, kernel, device_type
):
    sizes = dict(n_embd=128, n_head=2, n_layer=4, block_size=128, vocab_size=2048)
    model = random_model(**sizes | design).train()
    weights, held = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

    def note(tensor):
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    ids = torch.zeros(4, model.config.block_size, dtype=torch.long)
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16")
    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with hooks, autocast, sdpa_kernel(kernel):
        summed_loss(model, ids, ids, segments=ids if packed else None)
    used = sum(size for address, size in held.items() if address not in weights)
    assert used < 4 * memory.activation_bytes_per_row(model.config, dtype, device_type) < 2 * used


def test_the_main_preset_fits_small_and_large_gpus():
    config = sizing.choose_model(read_settings(["slm"], "")[1], 0, sizing.Text())
    small, large = (
        memory.rows_that_fit(config, "bfloat16", "cuda", 256, gb * 1e9) for gb in (7, 80)
    )
    assert 8 <= small <= 32 and 256 % small == 0 and large == 256


@pytest.mark.parametrize(("major", "dtype"), [(7, "float16"), (8, "bfloat16")])
def test_older_gpus_get_float16(major, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 5))
    assert device.fastest_dtype(torch.device("cuda")) == dtype
    assert device.fastest_dtype(torch.device("mps")) == "float32"


def test_a_cpu_without_bfloat16_gets_float32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True}, raising=False)
    assert device.fastest_dtype(torch.device("cpu")) == "float32"


@pytest.mark.parametrize("length", [1, 8, 64])
def test_a_drill_repeats_the_start_of_its_row_and_other_rows_stay(length):
    text = np.arange(4 * 129).reshape(4, 129)
    batch = Batch(text[:, :-1], text[:, 1:]).map(lambda array: array.reshape(-1, length))
    drilled, half = with_drills(batch, 0.5), len(batch.ids) // 2
    assert (drilled.ids[half:] == batch.ids[half:]).all()
    assert (drilled.targets[half:] == batch.targets[half:]).all()
    rows = (array[:half].tolist() for array in (drilled.ids, drilled.targets, batch.ids))
    for ids, targets, before in zip(*rows, strict=True):
        period = len(set(ids))
        assert (
            ids + targets[-1:] == (before[:period] * 99)[: length + 1] and targets[:-1] == ids[1:]
        )


@pytest.mark.slow
def test_drills_teach_a_model_to_copy_what_plain_text_does_not():
    def saved_by_copying(until):
        """Nats a token, on the second of two equal stretches of random ids."""
        config = GPTConfig(n_layer=2, n_embd=64, n_head=1, block_size=32, vocab_size=64)
        plan = plan_for(config, 500, batch_size=32, copy_drills_until=until)
        torch.manual_seed(0)
        trainer = Trainer(GPT(config).initialize(), plan)
        for step in range(100):
            text = torch.randint(64, (32, 33)).numpy()
            trainer.step_on(Batch(text[:, :-1], text[:, 1:]), step, min(1, (step + 1) / 10))
        twice = torch.randint(64, (16, 11)).repeat(1, 2)
        logits = trainer.model(twice[:, :-1])[:, 12:]
        return math.log(64) - torch.nn.functional.cross_entropy(logits.mT, twice[:, 13:]).item()

    assert saved_by_copying(0) < 0.1 and saved_by_copying(0.5) > 2


def test_under_muon_tokens_rows_shrink_twice_as_fast_as_the_blocks_and_gains_never():
    model = random_model()
    plan = plan_for(model.config)
    trainer, before = Trainer(model, plan), copy.deepcopy(model.state_dict())
    trainer.step([Batch(torch.zeros(1, 4, dtype=torch.long), torch.full((1, 4), -100))], 1.0)
    for name, weight in model.named_parameters():
        pace = 0 if weight.dim() == 1 else 1 if name.startswith("blocks.") else 2
        kept = 1 - pace * plan.learning_rate * plan.weight_decay
        torch.testing.assert_close(weight, kept * before[name])
