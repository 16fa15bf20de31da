"""Qwen2.5, Qwen3 and Llama 3.2: large vocabularies, rope scaling and their chat templates."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import slmkit
from helpers import call, post_train, random_run, write_lines
from slmkit import data
from slmkit.tokenizer import Chat

LLAMA3 = dict(rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0)
FAMILIES = {
    "qwen2": {},
    "qwen3": dict(head_dim=32, rope_scaling=dict(rope_type="yarn", factor=4.0)),
    "llama": dict(head_dim=16, rope_scaling=LLAMA3, tie_word_embeddings=True),
    "mistral": dict(rope_scaling=dict(rope_type="linear", factor=2.0)),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_model_of_transformers_gives_the_same_logits(family):
    size = len(random_run("run").tokenizer)
    call("export", out_dir="run", to="hf")  # for its tokenizer
    spec = json.loads(Path("hf/tokenizer.json").read_bytes())
    spec["normalizer"] = {"type": "NFC"}  # as Qwen's has
    Path("hf/tokenizer.json").write_text(json.dumps(spec))
    own = copy.deepcopy(FAMILIES[family])
    if family in ("qwen3", "llama"):
        own["rope_scaling"]["original_max_position_embeddings"] = 64
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=size + 100,  # Qwen has spare rows
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        rope_theta=5000.0,
        **own,
    )
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in theirs.named_parameters():
        weight.data = (0.3 * torch.randn_like(weight) + ("norm" in name)).bfloat16().float()
    copy.deepcopy(theirs).bfloat16().save_pretrained("hf")
    ids = torch.randint(size, (1, 256))
    lm = slmkit.load("hf")
    torch.testing.assert_close(lm.model(ids), theirs(ids).logits[..., :size], atol=5e-4, rtol=0)
    back = transformers.AutoModelForCausalLM.from_pretrained(lm.export("back"))
    torch.testing.assert_close(back(ids).logits, lm.model(ids), atol=5e-4, rtol=0)


def test_ids_take_32_bits_only_past_65536_tokens():
    characters = "".join(map(chr, range(0x20000, 0x20000 + 66_000)))
    texts = [characters[start : start + 100] for start in range(0, len(characters), 100)]
    flags = dict(
        data=write_lines("a.jsonl", texts), tokenizer="char", val_fraction=0, test_fraction=0
    )
    for size, width in ((65_536, 2), (65_537, 4)):
        shape = dict(n_layer=1, n_embd=8, n_head=1, block_size=16, batch_size=1, max_iters=1)
        run = slmkit.train("tiny", vocab_size=size, **shape, **flags)._run
        shards, t = run.shards(), run.tokenizer
        assert shards.path("a.jsonl", "train").stat().st_size == width * 102 * len(texts)
        stored = np.concatenate([example.ids for example in shards.documents("a.jsonl", "train")])
        assert stored.tolist() == sum(t.encode(texts, True), []) and stored.max() == size - 1
        rows = data.Loader(shards, {"a.jsonl": 1}, 102, 0).batch(0, len(texts)).ids
        assert np.array_equal(np.sort(rows, axis=None), np.sort(stored))


# As Qwen3's does, it writes reasoning only in the last reply.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_a_template_that_forgets_reasoning_trains_each_reply_with_its_real_prompt(trained):
    messages = []
    for number in range(3):
        messages.append({"role": "user", "content": f"Q{number}"})
        messages.append(
            {"role": "assistant", "content": f"A{number}", "reasoning_content": f"R{number}"}
        )
    flags = dict(chat_template=FORGETFUL, max_iters=1, val_fraction=0, test_fraction=0)
    run = post_train("chat", trained, [{"messages": messages}], "run", block_size=128, **flags)
    t, examples = run.tokenizer, list(run.shards().documents("records.jsonl", "train"))
    assert len(examples) == 3
    for number, example in enumerate(examples):
        assert example.prompt_ids == Chat(t).encode_prompt(messages[: 2 * number + 1])
        assert "R" not in t.decode(example.prompt_ids)
        assert t.decode(example.ids[example.mask]) == f"<think>R{number}</think>A{number}<|im_end|>"
