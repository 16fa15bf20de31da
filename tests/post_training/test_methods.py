"""LoRA, preferences, rewards and distillation on the one loop."""

import json
import shutil
import signal
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import slmkit
from helpers import (
    call,
    chats,
    post_train,
    preference_pairs,
    random_model,
    random_run,
    same_weights,
    stories,
    summed_loss,
    train,
    write_documents,
    write_lines,
    write_rewards_config,
)
from slmkit.common.errors import Stopped, UserError
from slmkit.data import IGNORE_INDEX, Batch, Example, fill_rows
from slmkit.model import Sampling, generate
from slmkit.runs.run import Run
from slmkit.training.methods import preferences
from slmkit.training.methods.logprobs import loss_of_examples, token_logprobs
from slmkit.training.step import Trainer

PROMPTS = [{"prompt": f"Say {number}", "answer": number} for number in range(60)]
METHODS = {
    "lora": ("chat", chats(60), dict(lora_rank=2, dropout=0.1, average_over=0.3)),
    "qlora": ("chat", chats(60), dict(lora_rank=2, qlora=True)),
    "dpo": ("dpo", preference_pairs(14), {}),
    "dpo with lora": ("dpo", preference_pairs(14), dict(lora_rank=2, dtype="bfloat16")),
    "grpo": ("rewards.py", PROMPTS, {}),
    "grpo with lora": ("rewards.py", PROMPTS, dict(lora_rank=2, dtype="float16", recompute=True)),
    "distill": ("chat", chats(60), dict(teacher="teacher")),
}


def stop_in_step(patch, number):
    real, calls = Trainer.step, count(1)

    def step(*arguments):
        if next(calls) == number:
            signal.raise_signal(signal.SIGINT)
        return real(*arguments)

    patch.setattr(Trainer, "step", step)


def course(run):
    return [(row["tokens"], row["loss"], row.get("reward")) for row in run.read_metrics()]


@pytest.mark.parametrize("name", METHODS)
def test_a_stopped_run_ends_with_the_same_weights_even_without_its_base(name, tuned, monkeypatch):
    config, records, flags = METHODS[name]
    write_rewards_config()
    shutil.copytree(tuned.folder, "teacher")
    base, records = Run(shutil.copytree(tuned.folder, "base")), write_lines("a.jsonl", records)
    whole = post_train(config, base, records, "whole", **flags)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_in_step(patch, 4)
        post_train(config, base, records, "parts", **flags)
    assert call("sample", out_dir="parts", max_new_tokens=2)  # from its checkpoint
    shutil.rmtree("base")
    parts = post_train(config, base, records, "parts", **flags)
    assert same_weights(whole, parts) and course(whole) == course(parts)
    moved = parts.load_model().blocks[0].mlp.up.weight - tuned.load_model().blocks[0].mlp.up.weight
    assert moved.any()

    longer = post_train(config, base, records, "parts", **flags | dict(max_iters=8))
    assert len(course(longer)) == 8 and course(longer)[:6] == course(whole)
    ids = torch.tensor([[0, 20, 30]])
    assert torch.equal(Run("parts", 6).load_model()(ids), whole.load_model()(ids))
    assert torch.equal(Run("parts/stages/1").load_model()(ids), whole.load_model()(ids))
    call("evaluate", out_dir="parts", samples=2, max_new_tokens=4, report="report.html")


@given(seed=st.integers(0, 2**16), rows=st.integers(1, 5), length=st.integers(2, 7))
def test_sharing_prompts_and_leaving_out_padding_changes_nothing(seed, rows, length):
    model = random_model(n_layer=1, n_kv_head=2, value_tables=1)
    rng = np.random.default_rng(seed)
    ids = torch.from_numpy(rng.integers(2, size=(rows, length)))  # so that rows often begin alike
    targets = torch.from_numpy(rng.choice([IGNORE_INDEX, 3, 4], (rows, length)))
    targets[0, 0] = 5
    weights, found = torch.from_numpy(rng.normal(size=(rows, length))), []
    plain = -torch.nn.functional.cross_entropy(model(ids).mT, targets, reduction="none")
    for logprobs in (plain, token_logprobs(model, Batch(ids, targets))):
        found.append(
            [logprobs, *torch.autograd.grad((logprobs * weights).sum(), model.parameters())]
        )
    torch.testing.assert_close(*found, atol=2e-4, rtol=1e-3)


def test_packed_examples_have_the_same_loss_without_their_padding():
    model = random_model()
    examples = [Example(np.array([1, 2, 3, *range(n, 2 * n)]), 0) for n in range(1, 6)]
    for left in (False, True):
        rows = fill_rows([examples[:3], examples[3:]], 0, 20, multiple=2, left=left)
        batch = rows.map(torch.from_numpy)
        torch.testing.assert_close(loss_of_examples(model, batch), summed_loss(model, *batch))


def test_rows_that_share_a_prompt_or_end_early_write_what_they_would_alone():
    model, ends = random_model(), range(12)
    prompts, sampling = [[20, 21]] * 6 + [[30]] * 4, Sampling(max_new_tokens=30, top_k=0, seed=0)
    together = list(
        zip(*generate(model, prompts, sampling, ends=ends, repeats=range(10)), strict=True)
    )
    lengths = set()
    for number, (prompt, ids) in enumerate(zip(prompts, together, strict=True)):
        alone = [step[0] for step in generate(model, [prompt], sampling, repeats=[number])]
        lengths.add(end := next((n for n, index in enumerate(alone, 1) if index in ends), 30))
        assert list(ids[:end]) == alone[:end]
    assert len(lengths) > 3


def test_a_lora_run_stores_its_base_once_and_teaches_a_base_model_to_stop(trained):
    records = [{"prompt": f"Who {n}?", "completion": "Ada"} for n in range(50)]
    flags = dict(lora_rank=4, max_iters=60, learning_rate=0.02, keep_checkpoints=True)
    run = post_train("chat", trained, records, "run", checkpoint_interval=30, **flags)
    for path in Path("run/checkpoints").rglob("*.safetensors"):
        assert all("lora_" in name or "token_updates" in name for name in load_file(path))
    assert torch.equal(
        run.load_base().blocks[0].mlp.up.weight, trained.load_model().blocks[0].mlp.up.weight
    )
    lm = slmkit.load("run")
    assert lm.chat("Who 77?", temperature=0) == "Ada"
    assert post_train("chat", run, chats(40), "more").settings.learning_rate == 1e-4
    call("vocab", "extend", out_dir="run", words="zyzzyva", to="wider")
    assert slmkit.load("wider").chat("Who 77?", temperature=0) == "Ada"
    run.base.unlink()
    with pytest.raises(UserError, match="base.safetensors is missing"):
        slmkit.load("run")


def test_a_large_checkpoint_is_written_directly_and_resumes_exactly(stories_file, monkeypatch):
    flags = dict(n_layer=2, value_tables=1, average_over=0.5, tie_head=True, max_iters=8)
    whole = train(stories_file, "whole", **flags)
    monkeypatch.setattr("slmkit.runs.checkpoint.LARGE_BYTES", 0)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_in_step(patch, 4)
        train(stories_file, "parts", **flags)
    assert (Run("parts").latest / "all.safetensors").exists()
    assert same_weights(whole, train(stories_file, "parts", **flags))


def test_frozen_roles_stay_as_they_are(tuned):
    after = post_train("dpo", tuned, preference_pairs(20), "run", freeze="lookup,head").load_model()
    before = tuned.load_model().state_dict()
    same = {
        name for name, weight in after.state_dict().items() if torch.equal(weight, before[name])
    }
    assert same == {"embedding.weight", "head.logits.weight"}


def test_dpo_learns_the_preference_and_scores_the_reference_once(tuned, monkeypatch, capsys):
    scored, real = [], preferences.frozen_logprobs
    monkeypatch.setattr(preferences, "frozen_logprobs", lambda *a: scored.append(a[1]) or real(*a))
    flags = dict(
        max_iters=30, batch_size=8, learning_rate=0.003, val_fraction=0.1, test_fraction=0.1
    )
    run = post_train("dpo", tuned, preference_pairs(100), "run", eval_tokens=5000, **flags)
    pairs = run.shards().sources["records.jsonl"]["splits"]["train"]["documents"] // 2
    assert sum(len(batch.ids) for batch in scored) == pairs < 30 * 8 / 2
    first, *_, last = run.read_metrics()
    assert first["loss"] == pytest.approx(np.log(2), abs=1e-4)
    assert (
        last["val_preference_accuracy"] > 0.9 and "preference accuracy" in capsys.readouterr().err
    )
    assert (
        json.loads(call("evaluate", out_dir="run", json=True, samples=0))["preferences"]["accuracy"]
        > 0.9
    )
    assert "held-out preference accuracy" in Path("run/report.html").read_text()


def test_grpo_raises_the_reward_and_hands_over_the_record(trained, capsys):
    def reward(prompt, reply, record):
        assert prompt == f"Say {record.pop('answer')}" == record["prompt"]
        return reply.count("the")

    Path("plain.py").write_text("chat = True\ngroup_size = 8\nmax_new_tokens = 10\n")
    flags = dict(max_iters=25, batch_size=4, learning_rate=0.01, beta=0.01, block_size=64)
    data = write_lines("a.jsonl", PROMPTS)
    lm = slmkit.train("plain.py", init_from=trained.folder, data=data, reward=reward, **flags)
    first, *_, last = lm.metrics
    assert last["reward"] > first["reward"] + 1 and last["val_reward"] > first["reward"] + 1
    assert first["kl"] < 1e-6 < last["kl"] and 0 < last["reply_length"] <= 10
    assert "Reward" in (lm.folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("1 / 0", r"raised ZeroDivisionError.* at rewards.py, line 5, for the prompt 'Say \d+'"),
        ("None", "returned None, which is not a finite number"),
        ("'1'", "returned '1', which"),
        ("float('nan')", "returned nan, which"),
    ],
)
def test_a_reward_that_fails_is_named_and_the_run_goes_on_once_it_is_mended(
    failure, message, tuned
):
    data = write_lines("a.jsonl", PROMPTS)
    whole = post_train(write_rewards_config(), tuned, data, "whole")
    late = "reward.n = getattr(reward, 'n', 0) + 1; return len(reply) % 7 if reward.n < 50 else "
    with pytest.raises(UserError, match=message):
        post_train(write_rewards_config(late + failure), tuned, data, "run")
    assert Run("run").step == len(Run("run").read_metrics()) == 3
    assert same_weights(whole, post_train(write_rewards_config(), tuned, data, "run"))
    with pytest.raises(UserError, match="the reward's file has changed"):
        post_train(write_rewards_config("return 1"), tuned, data, "run")


def test_a_student_takes_its_teachers_tokenizer_and_splits_and_learns_from_it(
    trained, stories_file
):
    flags = dict(teacher=trained.folder, teacher_share=1, vocab_size=len(trained.tokenizer))
    student = train(stories_file, "student", max_iters=60, val_fraction=0.2, **flags)
    assert student.tokenizer.digest == trained.tokenizer.digest
    held_out = [run.shards().tokens("val") for run in (student, trained)]
    assert held_out[0] == held_out[1]  # all else is text that the teacher trained on
    first, *_, last = student.read_metrics()
    assert last["loss"] < first["loss"] / 3 and last["val_loss"] < 0.6 * np.log(
        len(student.tokenizer)
    )


def test_a_teacher_that_has_changed_is_noticed(trained, stories_file, monkeypatch):
    teacher = Run(shutil.copytree(trained.folder, "teacher"))
    flags = dict(teacher="teacher", vocab_size=len(trained.tokenizer))
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_in_step(patch, 2)
        train(stories_file, "student", **flags)
    shutil.copy(train(stories_file, "other", n_layer=2, max_iters=1).final, teacher.final)
    with pytest.raises(UserError, match="the teacher has changed"):
        train(stories_file, "student", **flags)


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ("tiny", dict(lora_rank=4, init_from="scratch"), "lora_rank needs init_from"),
        ("chat", dict(qlora=True), "qlora needs lora_rank"),
        ("chat", dict(lora_rank=4, n_layer=3), "cannot grow"),
        ("chat", dict(objective="dpo"), "objective=dpo needs preferences"),
        ("chat", dict(group_size=4), "group_size needs reward"),
        ("chat", dict(fim_rate=0.5), "not for conversations"),
        ("dpo", dict(packing="packed"), "packing cannot be set with preferences"),
        ("dpo", dict(teacher="base"), "give preferences or teacher, not both"),
        ("grpo", dict(group_size=1), "at least 2"),
        ("grpo", dict(max_new_tokens=64), "leaves no room for a prompt"),
        ("chat", dict(teacher="base"), "base does not fit: it was not tuned on conversations"),
        (
            "tiny",
            dict(teacher="letters"),
            "letters does not fit: its tokenizer is not that of base",
        ),
        ("tiny", dict(teacher="base"), "its context is 24 tokens, so give --block_size=24"),
        ("tiny", dict(teacher="base", block_size=24, fim_rate=1), "does not know <|fim_prefix|>"),
    ],
)
def test_what_cannot_work_is_refused_by_name_before_a_run_is_made(config, flags, message):
    base, _ = random_run("base"), random_run("letters", kind="char")
    with pytest.raises(UserError, match=message.replace("|", r"\|")):
        post_train(config, base, write_documents("a.txt", stories(20)), "run", **flags)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(lora_rank=2, parallel="tensor"), "lora_rank cannot be used with parallel=tensor"),
        (dict(parallel="pipeline"), "preferences cannot be used with parallel=pipeline"),
        (dict(parallel="context"), "preferences cannot be used with parallel=context"),
        (dict(lora_rank=2, qlora=True, parallel="fsdp"), "qlora cannot be used with parallel=fsdp"),
    ],
)
def test_a_layout_that_a_method_cannot_use_is_refused(flags, message, trained, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match=message):
        post_train("dpo", trained, [], "run", **flags)


@pytest.mark.slow
def test_a_sweep_of_dpo_is_ranked_by_held_out_pairs(tuned):
    flags = dict(init_from=tuned.folder, data=write_lines("a.jsonl", preference_pairs(100)))
    flags |= dict(max_iters=4, val_fraction=0.2, learning_rate=0.003, out_dir="sweep", jobs=1)
    assert "pairs wrong" in call("sweep", "dpo", vary="beta=0.1,0.2", **flags)
