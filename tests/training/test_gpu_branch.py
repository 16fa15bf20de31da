"""What runs only on a GPU, without one: traced on meta tensors, and worked out on the CPU."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.common import read_preset
from helpers import ROOT, plan_for, random_model, summed_loss
from slmkit.data import IGNORE_INDEX, Batch
from slmkit.model import GPT, KVCache, Sampling, generate, generation, kernels
from slmkit.model.config import LoRA
from slmkit.model.decoding import StaticDecoder
from slmkit.model.lora import add_adapters
from slmkit.model.roles import freeze, freeze_prenorm_gains
from slmkit.training import cross_entropy
from slmkit.training.methods.teacher import Teacher
from slmkit.training.optimizers.muon import Muon, muon_update
from slmkit.training.step import Trainer, to_micro_batches

META = torch.device("meta")
UNPACKED = ["slm", "laptop", "tiny", "classic"]
PACKED = ["chat", "story_words"]
DYNAMIC = ["dpo", "grpo"]
DESIGNS = [{}, dict(n_kv_head=2, bias=True, tie_head=True, positions="learned", activation="gelu")]


class Operations(TorchDispatchMode):
    """Notes each one, and refuses what CUDA would. Reading a value back fails by itself."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        assert {x.device for x in tensors if x.dim()} <= {META}, f"{function} uses the CPU"
        self.seen.append(
            (function, [x.shape if torch.is_tensor(x) else x for x in tree_leaves(args)])
        )
        return function(*args, **kwargs or {})


def trainer_for(model, **settings):
    return Trainer(model, plan_for(model.config, micro_batch_size=2, **settings))


@pytest.fixture
def on_meta(monkeypatch):
    """Meta tensors take the GPU's branches, but have no autocast, and fused AdamW refuses them."""
    adam = sys.modules[torch.optim.Adam.__module__]
    monkeypatch.setattr(adam, "_device_dtype_check_for_fused", lambda *_: None)
    monkeypatch.setattr(Trainer, "autocast", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(kernels, "product_dtype", lambda _: torch.bfloat16)
    monkeypatch.setattr(cross_entropy, "product_dtype", lambda _: torch.bfloat16)


@pytest.fixture
def small_chunks(monkeypatch):
    """A toy model then takes the chunked loss, as the presets do."""
    monkeypatch.setattr(cross_entropy, "LOGITS_AT_ONCE", 2000)


@pytest.fixture
def compiler(monkeypatch):
    """Stands behind every `compile`: it traces forward and backward, and allows no graph break."""
    torch.compiler.reset()
    counter, real = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, options=None, **k: real(f, backend=counter, fullgraph=True, **k)
    )
    yield counter
    torch.compiler.reset()


def count_expected_graphs(trainer):
    """One for the model, and one update for each shape of Muon's matrices and of the tables."""
    optimizers = trainer.updates.optimizers
    if not isinstance(optimizers[0], Muon):
        return 1
    table_widths = set(trainer.model.config.tables.values())
    return 1 + len(optimizers[0].param_groups) + len(table_widths)


def meta_batches(packed):
    return to_micro_batches(Batch(*np.ones((4 if packed else 2, 4, 24), np.int64)), 2, META)


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("packed", [False, True])
def test_a_step_mixes_no_devices_and_reads_nothing_back(design, packed, on_meta, small_chunks):
    model = random_model(dropout=0.1, **design).to(META).train()
    trainer, batches = trainer_for(model), meta_batches(packed)
    assert cross_entropy._probe_head(model.config)  # found out once, with a small head on the CPU
    with Operations() as operations:
        assert trainer.step(batches, 1.0).is_meta
    assert any("_fused_adamw" in str(function) for function, _ in operations.seen)
    with pytest.raises(AssertionError, match="uses the CPU"), Operations():
        summed_loss(model, *batches[0]._replace(positions=torch.arange(24)))


@pytest.mark.parametrize("packed", [False, True])
def test_a_compiled_step_is_one_graph(packed, on_meta, small_chunks, compiler):
    model = random_model(n_kv_head=2, value_tables=1).to(META).train()
    trainer = trainer_for(model, compile=True)
    for step in range(3):
        trainer.step(meta_batches(packed), 1 / (step + 1))
    assert compiler.frame_count == count_expected_graphs(trainer)
    calls = [node for node in compiler.graphs[0].graph.nodes if node.op.startswith("call")]
    assert sum(node.target is F.embedding for node in calls) == 1  # a table is indexed instead
    assert any(node.target == "bfloat16" for node in calls)


def build_preset_trainer(preset, **flags):
    """Return a trainer on the meta device, with the preset's real shape, and its batch's shape."""
    settings, config, batch_size = read_preset(preset)
    if settings.init_from:  # a fine-tuning preset, whose base is the main preset
        config = read_preset("slm")[1]
    model = GPT(config).to(META)
    freeze(model, settings.freeze)
    if not settings.train_prenorm_gains:
        freeze_prenorm_gains(model)
    flags |= dict(batch_size=batch_size, optimizer=settings.optimizer, compile=True)
    return Trainer(model, plan_for(config, **flags)), (batch_size, config.block_size)


def test_every_preset_is_traced():
    assert {path.stem for path in ROOT.glob("config/*.py")} == {*PACKED, *UNPACKED, *DYNAMIC}


@pytest.mark.slow  # CI runs it in `make test-presets`
@pytest.mark.parametrize("preset", [*UNPACKED, *PACKED])
def test_a_presets_step_traces_at_its_real_shape(preset, on_meta, compiler):
    trainer, shape = build_preset_trainer(preset)
    batch = Batch(*np.ones((4 if preset in PACKED else 2, *shape), np.int64))
    for step in range(2):
        trainer.step(to_micro_batches(batch, shape[0], META), 1 / (step + 1))
    assert compiler.frame_count == count_expected_graphs(trainer)
    if preset == "slm":
        assert "autograd_function_apply" in compiler.graphs[0].code  # the chunked loss


@pytest.mark.slow
@pytest.mark.parametrize("preset", DYNAMIC)
def test_a_presets_blocks_trace_once_for_all_lengths(preset, on_meta, compiler):
    """The rest of such a step depends on the tokens' values, and is not compiled."""
    method = dict(dpo=dict(preferences=True), grpo=dict(group_size=8))[preset]
    trainer, (batch_size, length) = build_preset_trainer(preset, chat=True, **method)
    frame_counts = []
    for token_count in (3 * length + 1, 5 * length + 3):
        ids = torch.ones(token_count, dtype=torch.long, device=META)
        sequences = kernels.Sequences(ids.new_ones(2 * batch_size, token_count // 9), ids)
        trainer.model.run_blocks(ids[None], ids[None], sequences, None).sum().backward()
        frame_counts.append(compiler.frame_count)
    assert 0 < frame_counts[0] == frame_counts[1]


@pytest.mark.parametrize("objective", ["next_token", "distill"])
def test_a_step_with_adapters_is_one_graph_too(objective, on_meta, small_chunks, compiler):
    model = add_adapters(random_model(n_layer=1), LoRA(2, 4, [3, 5])).to(META).train()
    trainer = trainer_for(model, compile=True, optimizer="adamw", objective=objective)
    extras = {"teacher": Teacher(random_model(n_layer=1).to(META), 0.5, 2.0)}
    for _ in range(2):
        trainer.step([batch._replace(extras=extras) for batch in meta_batches(True)], 1.0)
    assert compiler.frame_count == 1


def test_under_ddp_the_model_is_one_graph(compiler, monkeypatch):
    monkeypatch.setattr("slmkit.training.speed.compiles_whole", lambda *_: True)
    torch._dynamo.config.optimize_ddp = True  # as in a new process
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        model = random_model().train()
        trainer = trainer_for(model, compile=True, parallel="ddp")
        trainer.summed_loss = DistributedDataParallel(trainer.objective, bucket_cap_mb=0.001)
        batches = [Batch(*torch.ones(2, 2, 24, dtype=torch.long))]
        plain = trainer_for(random_model().train())
        for _ in range(2):
            torch.testing.assert_close(trainer.step(batches, 0.1), plain.step(batches, 0.1))
    finally:
        torch.distributed.destroy_process_group()
    assert compiler.frame_count == 1


def test_uncompiled_attention_avoids_cudnn_and_the_math_kernel(monkeypatch):
    def sdpa(q, k, v, *_, enable_gqa):
        asked.append((torch.backends.cuda.cudnn_sdp_enabled(), enable_gqa, k.size(1)))
        return q

    asked, ids = [], torch.ones(2, 9, dtype=torch.long, device=META)
    monkeypatch.setattr(F, "scaled_dot_product_attention", sdpa)
    random_model(n_kv_head=2, n_layer=1).to(META)(ids, segments=ids)
    assert asked == [(False, False, 4)] and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("design", DESIGNS)
@torch.no_grad()
def test_every_static_decoding_step_is_the_same_operations(design):
    model = random_model(**design).to(META)
    cache = KVCache(model.config, 2, 24, model.embedding.weight)
    decoder, steps = StaticDecoder(model, cache, 2), []
    for cache.length in (3, 17):
        decoder(decoder.ids, decoder.positions)
        with Operations() as operations:
            decoder.step()
        steps.append(operations.seen)
    assert steps[0] == steps[1] and len(steps[0]) > 50


@pytest.mark.parametrize("design", [*DESIGNS, dict(positions="sinusoidal")])
@pytest.mark.parametrize("lengths", [(1,), (3, 23, 9), (30, 2)])
def test_static_decoding_writes_the_same_tokens(design, lengths, monkeypatch):
    model, sampling = random_model(**design), Sampling(max_new_tokens=50, seed=1)
    prompts = [[n * 7 % 70 for n in range(length)] for length in lengths]
    expected, real, calls = list(generate(model, prompts, sampling)), StaticDecoder._logits, []
    monkeypatch.setattr(generation, "decodes_statically", lambda *_: True)
    monkeypatch.setattr(StaticDecoder, "_logits", lambda self: calls.append(1) or real(self))
    assert list(generate(model, prompts, sampling)) == expected and len(calls) > 30


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize(
    ("dtype", "error"), [("float32", 1e-5), ("bfloat16", 0.03), ("float16", 0.005)]
)
@pytest.mark.parametrize("as_compiled", [False, True])
def test_the_chunked_loss_has_torchs_gradients_and_keeps_no_logits(
    design, dtype, error, as_compiled, monkeypatch
):
    monkeypatch.setattr(cross_entropy, "is_compiling", lambda: as_compiled)

    def by_torch(model, ids, targets):
        return F.cross_entropy(model(ids).flatten(0, 1).float(), targets.flatten(), reduction="sum")

    def measure(summed_loss):
        model, sizes = random_model(vocab_size=1000, **design), []
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.numel()) or t, lambda t: t
        )
        with hooks, torch.autocast("cpu", getattr(torch, dtype), enabled=dtype != "float32"):
            loss = summed_loss(model, ids, ids.roll(1).masked_fill(ids % 3 == 0, IGNORE_INDEX))
        (loss / 7).backward()
        return [loss, *(p.grad for p in model.parameters() if p.dim() == 2)], max(sizes)

    ids = torch.randint(1000, (5, 24), generator=torch.Generator().manual_seed(0))
    expected, largest = measure(by_torch)
    monkeypatch.setattr(cross_entropy, "LOGITS_AT_ONCE", 50_000)
    found, largest_chunked = measure(summed_loss)
    assert largest >= 120 * 1000 > 3 * largest_chunked
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= error * theirs.norm()


def loss_curve(dtype, prepare=lambda trainer: None):
    torch.manual_seed(0)
    model = GPT(random_model().config).initialize()
    trainer = trainer_for(model, dtype=dtype, learning_rate=0.01)
    prepare(trainer)
    rng, losses = np.random.default_rng(0), []
    for step in range(40):
        rows = (rng.integers(70, size=(4, 1)) + np.arange(25) * rng.integers(1, 3, (4, 1))) % 70
        losses.append(trainer.step_on(Batch(rows[:, :-1], rows[:, 1:]), step, 1.0)[0].item())
    assert losses[-1] < losses[0] / 2
    return losses


@pytest.mark.slow
def test_the_fusions_leave_the_loss_curve_as_it_was(monkeypatch, compiler):
    def compile_muon(trainer):
        trainer.updates.optimizers[0].update = torch.compile(muon_update, dynamic=False)

    exact, mixed = loss_curve("float32"), loss_curve("bfloat16")
    compiled_muon = loss_curve("float32", compile_muon)
    assert compiled_muon == pytest.approx(exact, abs=1e-3) and compiler.frame_count
    monkeypatch.setattr(cross_entropy, "LOGITS_AT_ONCE", 2000)
    monkeypatch.setattr(kernels, "in_compiled_step", lambda: True)
    monkeypatch.setattr(kernels, "on_a_gpu", lambda _: True)
    assert loss_curve("float32") == pytest.approx(exact, abs=1e-3)
    halved = loss_curve("bfloat16")
    assert halved != mixed and halved == pytest.approx(mixed, abs=0.03)


FAKE_CUDA = """
import torch
from torch._subclasses import FakeTensorMode
from slmkit.data import Batch
from slmkit.model import GPT, GPTConfig, kernels
from slmkit.training import cross_entropy
from slmkit.training.objectives import next_token

torch.cuda.amp.common.amp_definitely_not_available = lambda: False
torch.cuda.is_bf16_supported = kernels.in_compiled_step = lambda *_: True
cross_entropy.LOGITS_AT_ONCE = 2000
config = GPTConfig(vocab_size=70, block_size=24, n_layer=2, n_head=4, n_embd=32)
assert cross_entropy._probe_head(config)  # found out once, which takes real numbers
with FakeTensorMode(), torch.device("cuda:0"):
    model = GPT(config)
    model.blocks[-1].register_forward_hook(lambda _, inputs, output: print(output.dtype))
    ids = torch.ones(2, 24, dtype=torch.long)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cuda", dtype):
            print(next_token.loss(model, Batch(ids, ids, ids, ids)).dtype)
"""


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build, but no GPU")
def test_under_cudas_own_autocast_only_bfloat16_enters_the_residual_stream():
    done = subprocess.run(
        [sys.executable, "-c", FAKE_CUDA], cwd=ROOT, capture_output=True, text=True
    )
    assert done.stdout.split() == ["torch.bfloat16", *["torch.float32"] * 3], done.stderr
