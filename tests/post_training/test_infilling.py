"""Fill-in-the-middle, and tool calls: in slmkit and through llama-server."""

import functools
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import slmkit
from helpers import (
    call,
    needs_llama,
    served,
    stories,
    train,
    tune,
    write_documents,
    write_lines,
)
from slmkit import data, tokenizer
from slmkit.common.errors import UserError
from slmkit.inference.infilling import encode_gap
from slmkit.inference.tool_calls import parse_reply
from slmkit.preparation.recorded import as_recorded, recorded_rows
from slmkit.tokenizer.reserved import FIM_TOKENS

GAP = re.compile(r"(?s)<\|bos\|><\|fim_prefix\|>(.*)<\|fim_suffix\|>(.*)<\|fim_middle\|>(.*)")


@functools.cache
def with_markers():
    t = tokenizer.train(stories(50), 330)
    t.add_special(FIM_TOKENS)
    return t


@given(seed=st.integers(0, 999), start=st.integers(0, 40), more=st.text("é字<|>\n a", max_size=30))
def test_the_three_parts_are_a_stretch_of_their_document(seed, start, more):
    t, texts = with_markers(), [more + text for text in stories(3, seed)]
    row = np.concatenate(t.encode(texts, True))[start:]
    ends = row == t.eos_token_id
    data.Infilling(t, FIM_TOKENS, {"code": 1.0}).rearrange(row, "code", [seed])
    assert np.array_equal(ends, row == t.eos_token_id)
    for piece, text in zip(t.decode(row).split("<|endoftext|>")[-2::-1], texts[::-1], strict=False):
        if parts := GAP.fullmatch(piece):
            assert (parts[1] + parts[3] + parts[2]).strip("\ufffd") in text


def test_only_the_asked_share_of_one_sources_rows_changes():
    paths = [str(write_documents(f"{n}.txt", stories(200, n))) for n in range(2)]
    sources = [
        dict(name="code", paths=paths[:1], fim_rate=0.5),
        dict(name="prose", paths=paths[1:]),
    ]
    shape = dict(n_layer=1, n_embd=32, block_size=64, max_iters=1, vocab_size=330)
    run = slmkit.train("tiny", sources=sources, **shape)._run
    prepared = as_recorded(run, run.shards())
    loader = prepared.loader(recorded_rows(run))
    batch = loader.batch(0, 400)
    changed = (batch.ids == run.tokenizer.ids[FIM_TOKENS[0]]).any(axis=1)
    code, prose = (slots for _, slots, *_ in loader.order.draw(0, 400))
    assert 0.35 < changed[code].mean() < 0.6 and not changed[prose].any()
    assert np.array_equal(loader.batch(100, 50).ids, batch.ids[100:150])  # so resuming is exact
    assert not run.token_counts()[run.tokenizer.ids[FIM_TOKENS[0]]]  # held-out text is in order


@needs_llama
def test_llama_server_is_asked_and_answers_as_sample_py(stories_file):
    run = train(stories_file, "run", fim_rate=0.9, max_iters=80, block_size=64)
    prefix, suffix = "Ada found the ti", " boat."
    flags = dict(start=prefix, suffix=suffix, temperature=0, max_new_tokens=8)
    printed = call("sample", out_dir="run", **flags)
    call("export", out_dir="run", to="a.gguf")
    with served("a.gguf") as post:
        answer = post(
            "infill", input_prefix=prefix, input_suffix=suffix, temperature=0, n_predict=8
        )
    assert answer["prompt"] == run.tokenizer.decode(
        encode_gap(run.tokenizer, prefix, suffix, 64, 8)
    )
    assert printed == f"{prefix}{answer['content']}{suffix}\n"


def test_a_long_gap_keeps_what_is_nearest_and_a_plain_model_is_refused(trained):
    t = with_markers()
    ids = encode_gap(t, "x " * 99 + "Ada", "Ben" + " y" * 99, 64, 100)
    assert len(ids) == 48 and "Ada<|fim_suffix|>Ben" in t.decode(ids)
    with pytest.raises(UserError, match="trained with fim_rate"):
        call("sample", out_dir=trained.folder, suffix="a")


SCHEMA = {"type": "object", "properties": {"what": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": SCHEMA}}]
CALL = {"type": "function", "function": {"name": "find", "arguments": {"what": "kite"}}}


def test_a_model_that_was_tuned_on_calls_returns_them_parsed(trained):
    messages = [
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "up"},
        {"role": "assistant", "content": "It is up."},
    ]
    flags = dict(max_iters=150, batch_size=1, learning_rate=0.02, val_fraction=0, test_fraction=0)
    records = write_lines("a.jsonl", [{"messages": messages, "tools": TOOLS}])
    tune(trained, records, "run", block_size=320, **flags)
    lm = slmkit.load("run")
    assert lm.chat("Where?", tools=TOOLS, temperature=0) == messages[1]
    assert lm.chat([messages[:1], messages[:3]], tools=TOOLS, temperature=0) == messages[1::2]
    with pytest.raises(UserError, match="stream or tools"):
        lm.chat("Where?", tools=TOOLS, stream=True)
    if needs_llama.args[0]:
        return
    with served(str(lm.export("a.gguf"))) as post:
        answer = post("v1/chat/completions", messages=messages[:1], tools=TOOLS, temperature=0)
    (function,) = (each["function"] for each in answer["choices"][0]["message"]["tool_calls"])
    assert (function["name"], json.loads(function["arguments"])) == ("find", {"what": "kite"})


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "find", "arguments": {"what": "ki',
        '<tool_call>{"name": "delete", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "find", "arguments": "kite"}</tool_call>',
        '{"name": "Ada", "age": 7}',
        "{" * 100_000,
    ],
    ids=["cut off", "not offered", "no object", "plain JSON", "deep"],
)
def test_what_is_no_call_stays_text(text):
    assert parse_reply(text, TOOLS) == {"role": "assistant", "content": text}
