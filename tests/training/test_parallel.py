"""Real processes on gloo over loopback, against one process."""

import itertools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from helpers import (
    ROOT,
    SMALL,
    arguments,
    call,
    chats,
    preference_pairs,
    same_weights,
    train,
    wait_for,
    write_lines,
    write_rewards_config,
)
from slmkit.common.errors import UserError
from slmkit.runs.run import Run
from slmkit.training.parallel.layout import read_layout

FLAGS = SMALL | dict(n_layer=2, max_iters=6, micro_batch_size=2, eval_interval=3, vocab_size=350)
LOOPBACK = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
MARKED = "{% for m in messages %}{{ m.content }}<|over|>{% endfor %}"  # with a token that is new
# Starting processes takes most of the time, so each start trains several runs in turn.
SEVERAL = f"""
import json, sys
sys.path.insert(0, {str(ROOT)!r})
import torch.distributed as dist
import train
from slmkit.training.parallel.mesh import MeshRanks

join, MeshRanks.leave = dist.init_process_group, lambda self: dist.barrier()
dist.init_process_group = lambda *a, **k: dist.is_initialized() or join(*a, **k)
for argv in json.loads(sys.argv[1]):
    train.main(argv)
dist.destroy_process_group()
"""


def torchrun(processes, *line, **options):
    if "master_port" not in options:
        with socket.create_server(("127.0.0.1", 0)) as free:
            options["master_port"] = free.getsockname()[1]
    options |= dict(nproc_per_node=processes, master_addr="127.0.0.1", local_addr="127.0.0.1")
    line = [sys.executable, "-m", "torch.distributed.run", *arguments([], options), *map(str, line)]
    return subprocess.Popen(line, env=LOOPBACK, stderr=subprocess.PIPE, encoding="utf-8")


def finish(process):
    said = process.communicate(timeout=280)[1]
    assert process.returncode == 0, said
    return said


def assert_alike(run, expected):
    for key in ("loss", "grad_norm", "val_loss"):
        ours, theirs = (
            [r[key] for r in each.read_metrics() if key in r] for each in (run, expected)
        )
        assert ours == pytest.approx(theirs, rel=1e-3) and ours, (run.name, key)
    # Adam turns the rounding error of a gradient that is nearly zero into a whole step.
    ours, theirs = load_file(run.final), load_file(expected.final)
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert (ours[name] - theirs[name]).norm() < 0.02 * theirs[name].norm(), (run.name, name)


ON_TWO = ["ddp", "fsdp", "tensor", "pipeline", "context"]
ON_FOUR = [f"{a}:2,{b}:2" for a in ("ddp", "fsdp") for b in ("tensor", "pipeline", "context")]


@pytest.mark.parametrize(
    ("processes", "layouts", "names"),
    [
        (2, ON_TWO, ["text"]),
        pytest.param(2, ON_TWO, ["tables", "chat"], marks=pytest.mark.slow),
        pytest.param(4, ON_FOUR, ["text", "tables", "chat"], marks=pytest.mark.slow),
    ],
)
def test_every_layout_follows_one_process(processes, layouts, names, stories_file, trained):
    # Long prompts and short replies leave some processes with no scored token.
    talk = dict(init_from=trained.folder, data=write_lines("a.jsonl", chats(200)), block_size=128)
    talk |= dict(max_iters=4, batch_size=8, micro_batch_size=2, pack_multiple=2, loss_on="last")
    tables = dict(value_tables=2, mlp_tables=1, average_over=0.4)
    jobs = {
        "text": arguments(["tiny"], FLAGS | dict(data=stories_file, short_rows_until=0.5)),
        "tables": arguments(["tiny"], FLAGS | tables | dict(data=stories_file)),
        "chat": arguments(["chat"], talk | dict(recompute=True, device="cpu", dtype="float32")),
    }
    jobs, lines = {name: jobs[name] for name in names}, []
    for name, argv in jobs.items():
        call("train", *argv, out_dir=name)
        lines += [
            [*argv, f"--parallel={way}", f"--out_dir={name}{n}"] for n, way in enumerate(layouts)
        ]
    Path("several.py").write_text(SEVERAL)
    finish(torchrun(processes, "several.py", json.dumps(lines)))
    for name in jobs:
        for number, layout in enumerate(layouts):
            run = Run(f"{name}{number}")
            assert (run.config["parallel"], run.config["world_size"]) == (layout, processes)
            assert_alike(run, Run(name))


@pytest.mark.slow
def test_post_training_follows_one_process(tuned):
    common = dict(init_from=tuned.folder, max_iters=4, batch_size=4, micro_batch_size=1)
    common |= dict(block_size=64, device="cpu", dtype="float32", eval_interval=4, eval_tokens=200)
    talks, pairs = write_lines("a.jsonl", chats(60)), write_lines("b.jsonl", preference_pairs(10))
    rewards, adapters = write_rewards_config(), dict(lora_rank=2, learning_rate=0.01)
    jobs = {
        "lora": arguments(["chat"], common | adapters | dict(data=talks, chat_template=MARKED)),
        "dpo": arguments(["dpo"], common | dict(data=pairs, learning_rate=0.003)),
        "grpo": arguments([rewards], common | adapters | dict(data=talks)),
        "distill": arguments(["chat"], common | dict(data=talks, teacher=tuned.folder)),
    }
    lines = []
    for name, argv in jobs.items():
        call("train", *argv, out_dir=name)
        lines += [
            [*argv, f"--parallel={way}", f"--out_dir={name}-{way}"] for way in ("ddp", "fsdp")
        ]
    Path("several.py").write_text(SEVERAL)
    finish(torchrun(2, "several.py", json.dumps(lines)))
    for name, way in itertools.product(jobs, ("ddp", "fsdp")):
        assert_alike(Run(f"{name}-{way}"), Run(name))
        ours, theirs = (Run(run).read_metrics()[-1] for run in (f"{name}-{way}", name))
        for key in theirs.keys() & {"tokens", "reward", "kl", "margin", "val_criterion"}:
            assert ours[key] == pytest.approx(theirs[key], rel=1e-2), (name, way, key)


@pytest.mark.slow
def test_a_tied_head_float16_and_a_timed_run(stories_file):
    tied = dict(data=stories_file, tie_head=True, bias=True, positions="learned", optimizer="adamw")
    half = dict(data=stories_file, dtype="float16", max_iters=12)
    timed = {k: v for k, v in FLAGS.items() if k != "max_iters"} | dict(data=stories_file)
    lines = [FLAGS | tied | dict(parallel=way, out_dir=way) for way in ("fsdp", "tensor")]
    lines += [
        FLAGS | half | dict(parallel=way, out_dir=f"half-{way}") for way in ("fsdp", "pipeline")
    ]
    lines += [timed | dict(max_minutes=0.01, out_dir="timed")]
    Path("several.py").write_text(SEVERAL)
    finish(torchrun(2, "several.py", json.dumps([arguments(["tiny"], flags) for flags in lines])))
    for name, flags in {"tied": tied, "half": half}.items():
        call("train", "tiny", **FLAGS | flags, out_dir=name)
    for way in ("fsdp", "tensor"):
        assert_alike(Run(way), Run("tied"))
    assert "head.logits.weight" not in load_file(Run("fsdp").final)
    for way in ("fsdp", "pipeline"):
        losses = [Run(name).read_metrics()[-1]["loss"] for name in (f"half-{way}", "half")]
        assert losses[0] == pytest.approx(losses[1], abs=0.1)
    assert Run("timed").final.exists()


SHORT_OF_MEMORY = """
import torch
from slmkit.model import GPT
real = GPT.hidden_states

def hidden_states(self, ids, *rest, **named):
    if self.training and len(ids) > 2:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return real(self, ids, *rest, **named)

GPT.hidden_states = hidden_states
"""


@pytest.mark.slow
def test_ranks_that_run_out_of_memory_halve_their_micro_batch_together(stories_file):
    flags = FLAGS | dict(data=stories_file, micro_batch_size=None)
    lines = [arguments(["tiny"], flags | dict(parallel=w, out_dir=w)) for w in ("ddp", "fsdp")]
    Path("several.py").write_text(
        SEVERAL.replace("import train\n", f"import train{SHORT_OF_MEMORY}")
    )
    assert finish(torchrun(2, "several.py", json.dumps(lines))).count("micro_batch_size=2") == 2
    for way in ("ddp", "fsdp"):
        assert_alike(Run(way), train(stories_file, "alone", **FLAGS))


def stop_after(process, run, step):
    wait_for(lambda: process.poll() is not None or run.latest and int(run.latest.name[5:]) >= step)
    process.terminate()
    return process.communicate(timeout=60)[1]


@pytest.mark.slow
def test_a_run_saved_on_two_goes_on_with_four_and_with_one(stories_file, capsys):
    # A low rate, so that rounding errors do not grow over the steps.
    flags = FLAGS | dict(max_iters=40, learning_rate=0.002, eval_interval=40)
    line, run = (
        arguments([ROOT / "train.py", "tiny"], flags | dict(data=stories_file, out_dir="run")),
        Run("run"),
    )
    assert "stopped at step" in stop_after(
        torchrun(2, *line, "--parallel=fsdp", "--checkpoint_interval=1"), run, 2
    )
    step = int(run.latest.name[5:])
    four = torchrun(4, *line, "--parallel=fsdp:2,tensor:2", "--checkpoint_interval=1")
    assert f"resuming from step {step}" in stop_after(four, run, step + 2)
    call("train", *line[1:])
    assert "resuming from step" in capsys.readouterr().err and Run("run").config["world_size"] == 1
    assert_alike(run, train(stories_file, "alone", **flags))


@pytest.mark.slow
def test_two_nodes_join_one_run_and_one_of_them_speaks(stories_file):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = arguments([ROOT / "train.py", "tiny"], FLAGS | dict(data=stories_file))
    nodes = [torchrun(1, *line, nnodes=2, node_rank=rank, master_port=port) for rank in (0, 1)]
    assert ["validation loss" in finish(node) for node in nodes] == [True, False]
    assert os.listdir("out") == ["tiny-001"]
    assert_alike(Run("out/tiny-001"), train(stories_file, "alone", **FLAGS))


@pytest.mark.slow
def test_torchrun_restarts_after_a_killed_rank_with_the_same_result(stories_file):
    flags = FLAGS | dict(
        data=stories_file, max_iters=60, checkpoint_interval=2, dropout=0.1, eval_interval=60
    )
    line = arguments([ROOT / "train.py", "tiny"], flags)
    process = torchrun(2, *line, "--out_dir=killed", max_restarts=1)
    wait_for(lambda: Run("killed").latest)
    psutil.Process(process.pid).children()[-1].kill()
    assert "resuming from step" in finish(process)
    finish(torchrun(2, *line, "--out_dir=straight"))
    assert same_weights(Run("killed"), Run("straight"))


@pytest.mark.slow
def test_a_layout_that_does_not_divide_the_model_is_refused_by_name(stories_file):
    flags = FLAGS | dict(data=stories_file, n_layer=3, parallel="pipeline")
    process = torchrun(2, *arguments([ROOT / "train.py", "tiny"], flags))
    assert process.communicate(timeout=120)[1].count("needs n_layer (3) to divide by 2") == 1
    assert process.returncode and not Path("out").exists()


@pytest.mark.parametrize("parallel", ["ddp,fsdp", "tensor:2,context:2", "fsdp:3", "zero", "ddp:0"])
def test_other_layouts_are_refused(parallel):
    with pytest.raises(UserError, match="parallel"):
        read_layout(parallel, 4)


def test_recomputing_changes_no_bit_and_keeps_less(stories_file):
    kept = []
    for recompute in (False, True):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, s=sizes: s.append(t.numel()) or t, lambda t: t
        ):
            train(
                stories_file,
                f"run{recompute}",
                n_layer=4,
                max_iters=3,
                dropout=0.1,
                recompute=recompute,
            )
        kept.append(sum(sizes))
    assert same_weights(Run("runFalse"), Run("runTrue")) and kept[1] < kept[0] / 2
