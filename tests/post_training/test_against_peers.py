"""Each loss and its gradient, in the middle of a real run, against TRL's or PEFT's."""

import copy
from types import SimpleNamespace

import datasets
import peft
import pytest
import torch
import transformers
import trl

from helpers import call, chats, post_train, preference_pairs, random_run, write_rewards_config
from slmkit.data import IGNORE_INDEX
from slmkit.interop.architectures import to_stock
from slmkit.model.lora import model_holding
from slmkit.runs.run import Run
from slmkit.training.step import Trainer

LLAMA = dict(qk_norm=False, norm="rmsnorm", n_kv_head=2, block_size=64)
FIVE_MARKERS = "{% for m in messages %}<|a|><|b|><|c|><|d|>{{ m.content }}<|e|>{% endfor %}"
QUIET = dict(use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[])


@pytest.fixture
def last_step(monkeypatch):
    """The weights, rows, loss and gradients of the step that was taken last."""
    seen, real = SimpleNamespace(), Trainer.accumulate

    def accumulate(trainer, batches):
        seen.loss = real(trainer, batches)
        seen.weights, seen.batches = copy.deepcopy(trainer.model.state_dict()), batches
        named = trainer.model.named_parameters()
        seen.gradients = {name: p.grad.clone() for name, p in named if p.grad is not None}
        return seen.loss

    monkeypatch.setattr(Trainer, "accumulate", accumulate)
    return seen


def joined(step, field):
    assert len(step.batches) > 1
    return torch.cat([getattr(batch, field) for batch in step.batches])


def stock(run, weights):
    config, tensors = to_stock(model_holding(run.model_config, dict(weights)))
    config = transformers.LlamaConfig(**config)
    return transformers.LlamaForCausalLM.from_pretrained(None, config=config, state_dict=tensors)


def whole_rows(ids, targets, pad_id):
    """Ours lack their last id. Also the masks of the real tokens and of the scored ones."""
    scored = torch.cat([torch.zeros(len(ids), 1, dtype=torch.bool), targets != IGNORE_INDEX], 1)
    rows = torch.cat([ids, torch.full((len(ids), 1), pad_id)], 1)
    rows[scored] = targets[targets != IGNORE_INDEX]
    return rows, (rows != pad_id).long(), scored.long()


def assert_same_step(run, step, loss, theirs):
    torch.testing.assert_close(step.loss, loss.detach(), rtol=1e-4, atol=1e-6)
    loss.backward()
    ours = to_stock(model_holding(run.model_config, step.gradients))[1]
    for name, weight in theirs.named_parameters():
        assert (ours[name] - weight.grad).norm() < 1e-3 * weight.grad.norm(), name


def saved(model, run, name):
    """TRL's trainers load what they are given by its path."""
    call("export", out_dir=run.folder, to=name)
    model.save_pretrained(name)
    return name


def test_dpo(last_step):
    flags = dict(max_iters=3, learning_rate=0.01, micro_batch_size=2, beta=0.3)
    run = post_train("dpo", random_run("base", **LLAMA), preference_pairs(40), "run", **flags)
    trainer = trl.DPOTrainer(
        saved(stock(run, last_step.weights), run, "hf"),
        stock(run, run.load_base().state_dict()),
        trl.DPOConfig("theirs", beta=0.3, **QUIET),
        train_dataset=datasets.Dataset.from_list(preference_pairs(1)),
    )
    sides = (joined(last_step, name).transpose(0, 1).flatten(0, 1) for name in ("ids", "targets"))
    rows, real, scored = whole_rows(*sides, run.tokenizer.pad_token_id)
    inputs = dict(input_ids=rows, attention_mask=real, completion_mask=scored)
    loss = trainer.compute_loss(trainer.model.train(), inputs)
    assert abs(loss - 0.693) > 0.01  # the model has moved
    assert_same_step(run, last_step, loss, trainer.model)
    margin = trainer._metrics["train"]["rewards/margins"][-1]
    assert run.read_metrics()[-1]["margin"] == pytest.approx(margin, rel=1e-3)


def test_grpo(last_step):
    prompts = [{"prompt": f"Say {number}"} for number in range(10, 60)]  # all of one length
    flags = dict(max_iters=3, learning_rate=0.01, micro_batch_size=8, beta=0.5, max_new_tokens=30)
    run = post_train(write_rewards_config(), random_run("base", **LLAMA), prompts, "run", **flags)
    t = run.tokenizer
    rows, real, scored = whole_rows(joined(last_step, "ids"), joined(last_step, "targets"), 2)
    start = int(scored[0].argmax())
    assert t.pad_token_id == 2 and scored[:, start].all() and not scored[:, start - 1].any()

    trainer = trl.GRPOTrainer(
        saved(stock(run, last_step.weights), run, "hf"),
        lambda completions, **_: [len(reply[0]["content"]) % 7 for reply in completions],
        trl.GRPOConfig(
            "theirs", beta=0.5, num_generations=4, per_device_train_batch_size=16, **QUIET
        ),
        train_dataset=datasets.Dataset.from_list(prompts),
    )
    trainer.ref_model.load_state_dict(stock(run, run.load_base().state_dict()).state_dict())
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    # It is handed our replies. The rewards, advantages and reference are its own.
    replies = [row[own.bool()].tolist() for row, own in zip(rows, scored, strict=True)]
    trainer._generate_single_turn = lambda *_, **__: (replies, None, None)
    asked = [t.decode(row[:start], skip_special_tokens=True).split("\n")[1] for row in rows]
    records = [{"prompt": [{"role": "user", "content": text}]} for text in asked]
    inputs = trainer._generate_and_score_completions(records)
    assert torch.equal(inputs["prompt_ids"], rows[:, :start]) and inputs["advantages"].any()
    assert_same_step(run, last_step, trainer.compute_loss(trainer.model, inputs), trainer.model)
    kl = trainer._metrics["train"]["kl"][-1]
    assert run.read_metrics()[-1]["kl"] == pytest.approx(kl, rel=1e-3) and kl > 1e-3


@pytest.mark.filterwarnings("ignore:You are importing")
def test_distillation(last_step, stories_file):
    from trl.experimental.gkd import GKDTrainer

    teacher, student = random_run("teacher", n_embd=64, **LLAMA), random_run("student", **LLAMA)
    flags = dict(teacher=teacher.folder, teacher_share=0.7, teacher_temperature=2.0, max_iters=1)
    run = post_train("tiny", student, stories_file, "run", micro_batch_size=2, **flags)
    ids, targets = joined(last_step, "ids"), joined(last_step, "targets")
    theirs = stock(run, last_step.weights)
    logits = theirs(ids).logits
    wanted = stock(teacher, teacher.load_model().state_dict())(ids).logits.detach()
    kl = GKDTrainer.generalized_jsd_loss(logits, wanted, targets, beta=0, temperature=2.0)
    usual = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    assert_same_step(run, last_step, 0.3 * usual + 0.7 * 4 * kl, theirs)


@pytest.mark.parametrize("tie_head", [False, True])
def test_lora(last_step, tie_head, monkeypatch):
    if tie_head:  # the way of a GPU and of plain text
        monkeypatch.setattr("slmkit.training.speed._skips_padding", lambda _: False)
    base = random_run("base", tie_head=tie_head, **LLAMA)
    flags = dict(lora_rank=4, lora_alpha=6, learning_rate=0.02, max_iters=3, packing="padded")
    run = post_train("chat", base, chats(40), "run", micro_batch_size=2, **flags)
    tokens = run.config["lora_token_ids"]
    assert run.tokenizer.ids["<|im_end|>"] in tokens
    tuned = dict.fromkeys(["embed_tokens"] if tie_head else ["embed_tokens", "lm_head"], tokens)
    config = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules="all-linear", trainable_token_indices=tuned
    )
    theirs = peft.get_peft_model(stock(run, run.load_base().state_dict()), config)

    def our_name(name):
        if "trainable_tokens" in name:
            return "head.logits.token_updates" if "lm_head" in name else "embedding.token_updates"
        *_, layer, part, matrix, factor, _, _ = name.split(".")
        kinds = dict(q="query", k="key", v="value", o="output", down="output", up="up", gate="gate")
        part = part.replace("self_attn", "attention")
        return f"blocks.{layer}.{part}.{kinds[matrix.removesuffix('_proj')]}.{factor.lower()}"

    trained = {
        our_name(n): weight for n, weight in theirs.named_parameters() if weight.requires_grad
    }
    assert trained.keys() == last_step.gradients.keys()
    for name, weight in trained.items():  # PEFT holds a token's whole row, and we its update
        weight.data = last_step.weights[name] + (weight.data if "token" in name else 0)
    rows, real, scored = whole_rows(joined(last_step, "ids"), joined(last_step, "targets"), 2)
    loss = theirs(rows, real, labels=rows.masked_fill(scored == 0, -100)).loss
    loss.backward()
    torch.testing.assert_close(last_step.loss, loss.detach())
    for name, weight in trained.items():
        assert (last_step.gradients[name] - weight.grad).norm() < 1e-3 * weight.grad.norm(), name


@pytest.mark.parametrize(
    ("design", "flags"),
    [
        ({}, {}),
        (dict(value_tables=2, mlp_tables=1, tie_head=True), {}),
        (dict(activation="gelu", positions="learned", qk_norm=False, bias=True, tie_head=True), {}),
        (
            LLAMA,
            dict(chat_template=FIVE_MARKERS),
        ),
        (LLAMA | dict(n_embd=64), dict(qlora=True)),
    ],
    ids=["default", "tables", "gpt2", "more tokens", "qlora"],
)
def test_peft_loads_the_adapter_and_it_equals_the_merged_export(design, flags):
    base = random_run("base", **design | dict(block_size=64))
    run = post_train("chat", base, chats(40), "run", lora_rank=2, learning_rate=0.02, **flags)
    call("export", out_dir="base", to="hf")
    call("export", out_dir="run", to="merged")
    call("export", out_dir="run", to="adapter", format="peft")
    load = transformers.AutoModelForCausalLM.from_pretrained
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = load(
        "hf", **dict(quantization_config=nf4, device_map="cpu") if run.settings.qlora else {}
    )
    theirs.resize_token_embeddings(len(transformers.AutoTokenizer.from_pretrained("adapter")))
    ids = torch.arange(60)[None] % 20 * 17 % len(run.tokenizer)
    ids[0, :8] = torch.arange(8)
    ours = Run("run").load_model()(ids)
    assert (theirs.train()(ids).logits - ours).abs().max() > 0.1
    # In training mode, or on some CPUs bitsandbytes would round to bfloat16.
    adapted = peft.PeftModel.from_pretrained(theirs, "adapter").train()
    for model in (adapted, load("merged")):
        torch.testing.assert_close(model(ids).logits, ours, atol=2e-4, rtol=0)
