"""With the real llama.cpp, where it is installed."""

from datetime import date

import gguf
import numpy as np
import pytest
import torch
import transformers

from helpers import call, needs_llama, random_run, served, stories, tune, write_lines
from slmkit.model import Sampling, generate
from slmkit.tokenizer import Chat
from slmkit.tokenizer.chat import templates

DESIGNS = [
    {},
    dict(n_kv_head=2, tie_head=True, rope_theta=500.0),
    dict(qk_norm=False, n_kv_head=2),
    dict(qk_norm=False, norm="rmsnorm", bias=True),
    dict(qk_norm=False, activation="relu2"),
    dict(
        qk_norm=False, qkv_bias=True, rope_scaling="yarn", rope_factor=4.0, rope_original_context=64
    ),
    dict(qk_norm=False, rope_scaling="llama3", rope_factor=8.0, rope_original_context=128),
    dict(value_tables=2, mlp_tables=1, n_kv_head=2),
    dict(qk_norm=False, value_tables=1),
    dict(activation="gelu", positions="learned", qk_norm=False, bias=True, tie_head=True),
    dict(activation="gelu", positions="sinusoidal", qk_norm=False),
]


@needs_llama
@pytest.mark.parametrize("design", DESIGNS, ids=str)
def test_llama_cpp_gives_the_same_ids_and_greedy_text_over_a_full_context(design):
    run = random_run("run", block_size=256, **design)
    t, model = run.tokenizer, run.load_model()
    call("export", out_dir="run", format="gguf", to="a.gguf")
    texts = [*stories(2), "def f():\n\treturn 12345  # It'S é 🧪\r\n  "]
    prompt = t.encode_prompt(" ".join(stories(20)))[:230]
    # Random bytes are not text, which its server would reject.
    banned = [i for i in range(len(t)) if i in t.special_ids or not t.decode([i]).isascii()]
    greedy = generate(model, [prompt], Sampling(max_new_tokens=24, temperature=0), banned)
    with served("a.gguf") as post:
        for text in texts:
            assert post("tokenize", content=text, add_special=True)["tokens"] == t.encode_prompt(
                text
            )
        special = post("tokenize", content="<|im_end|>", parse_special=True)["tokens"]
        options = dict(temperature=0, n_predict=24, logit_bias=[[index, False] for index in banned])
        theirs = post("completion", prompt=prompt, return_tokens=True, **options)["tokens"]
    assert special == [t.ids["<|im_end|>"]] and theirs == [step[0] for step in greedy]


@needs_llama
@pytest.mark.parametrize("precision", ["f16", "Q8_0"])
def test_a_tuned_model_answers_and_stops_at_the_chat_endpoint(precision, tuned):
    call("export", out_dir=tuned.folder, to="a.gguf", precision=precision)
    messages = [{"role": "user", "content": "Who?"}]
    with served("a.gguf") as post:
        answer = post("v1/chat/completions", messages=messages, temperature=0, max_tokens=30)
    assert answer["choices"][0]["message"]["content"] == tuned.pairs["Who?"]
    assert answer["choices"][0]["finish_reason"] == "stop"
    assert answer["usage"]["prompt_tokens"] == len(Chat(tuned.tokenizer).encode_prompt(messages))


@pytest.mark.parametrize(("precision", "error"), [("f32", 0), ("f16", 1e-3), ("q8_0", 1e-2)])
def test_rows_and_the_token_list_agree(precision, error):
    run = random_run("run")
    call("export", out_dir="run", to="a.gguf", precision=precision)
    file = gguf.GGUFReader("a.gguf")
    (head,) = (tensor for tensor in file.tensors if tensor.name == "output.weight")
    assert file.fields["tokenizer.ggml.tokens"].contents() == run.tokenizer.tokens
    with torch.no_grad():
        ours = run.load_model().head.logits.weight[: len(run.tokenizer)].numpy()
    assert head.tensor_type.name.lower() == precision
    np.testing.assert_allclose(
        gguf.dequantize(head.data, head.tensor_type), ours, atol=error, rtol=0
    )


def _call(number, arguments):
    function = {"name": "find", "arguments": arguments}
    return {"id": f"call{number}", "type": "function", "function": function}


SCHEMA = {"type": "object", "properties": {"what": {"type": "string", "description": 'A "é" <b>'}}}
TOOLS = [
    {"type": "function", "function": {"parameters": SCHEMA, "name": "find", "description": "Go."}},
    {"type": "function", "function": {"name": "rest"}},
]
CALLS = [_call(1, {"what": "é's\n<kite>", "at": [1.5, True]}), _call(2, {})]
WITH_TOOLS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Where?"},
    {"role": "assistant", "content": None, "reasoning_content": "Look.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call1", "content": "here"},
    {"role": "tool", "tool_call_id": "call2", "content": '{"a": 1}'},
    {"role": "assistant", "content": "Again.", "tool_calls": CALLS[:1]},
    {"role": "tool", "tool_call_id": "call1", "content": "there"},
    {"role": "assistant", "content": "There."},
]
DATED = (
    "{% if date_string is not defined and strftime_now is defined %}"
    "{% set date_string = strftime_now('%d %b %Y') %}{% endif %}{{ 'On ' + date_string }}"
    "{% for m in messages %}<turn>{{ m.role }}: "
    "{% generation %}{{ m.content }}<over>{% endgeneration %}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant: {% endif %}"
)


@needs_llama
@pytest.mark.parametrize(
    ("messages", "tools", "flags", "sign"),
    [
        (WITH_TOOLS, TOOLS, {}, '{"name": "rest"}'),
        (WITH_TOOLS[1:], TOOLS[:1], {}, "<think>"),
        ([*WITH_TOOLS[:2], WITH_TOOLS[-1]], None, {"chat_template": DATED}, "On 03 Feb 2001"),
    ],
    ids=["tools", "no system turn", "date"],
)
def test_exports_prompt_as_training_did(trained, monkeypatch, messages, tools, flags, sign):
    class Then(date):
        today = staticmethod(lambda: date(2001, 2, 3))

    monkeypatch.setattr(templates, "date", Then)
    records = write_lines("a.jsonl", [{"messages": messages, "tools": tools}])
    flags = flags | dict(block_size=800, val_fraction=0, test_fraction=0, max_iters=1, batch_size=1)
    run = tune(trained, records, "run", **flags)
    shown = call("prepare", "chat", init_from=trained.folder, data=records, show=1, **flags)
    before_replies = shown.partition("\n")[2].replace("⟧", "").split("⟦")[:-1]
    prompts = ["".join(before_replies[: n + 1]) for n in range(len(before_replies))]
    assert sign in prompts[-1]
    call("export", out_dir=run.folder, to="a.gguf")
    call("export", out_dir=run.folder, to="hf")
    stock = transformers.AutoTokenizer.from_pretrained("hf")
    replies = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    with served("a.gguf") as post:
        for number, prompt in zip(replies, prompts, strict=True):
            options = dict(tools=tools, add_generation_prompt=True, tokenize=False)
            assert stock.apply_chat_template(messages[:number], **options) == prompt
            served_prompt = post("apply-template", messages=messages[:number], tools=tools or [])
            assert "<|bos|>" + served_prompt["prompt"] == prompt
