"""Token healing, and `sample.py --prompts`."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import slmkit
from helpers import KINDS, THINGS, call, random_run, train

GREEDY = dict(temperature=0, max_new_tokens=6)


@pytest.fixture(scope="module", params=["bpe", "sp-bpe"])
def lm(request, stories_file, tmp_path_factory):
    flags = dict(tokenizer=request.param, vocab_size=512, max_iters=150)
    return slmkit.load(train(stories_file, tmp_path_factory.mktemp("run"), **flags).folder)


def test_a_word_cut_anywhere_is_finished(lm):
    cuts = [word[:end] for word in THINGS for end in range(len(word))]

    def finished(healing):
        texts = lm.generate(
            [f"Ada hid the red {cut}" for cut in cuts], token_healing=healing, **GREEDY
        )
        return sum(
            (cut + text).partition(".")[0] in THINGS for cut, text in zip(cuts, texts, strict=True)
        )

    assert finished(True) == len(cuts) > 2 * finished(False)


def test_a_prompt_that_ends_with_a_word_is_left_alone(lm):
    prompts = [
        "",
        "Ada",
        "Ada hid the",
        "Ada hid the red boat.",
        *(f"Gus hid the {k}" for k in KINDS),
    ]
    assert lm.generate(prompts, seed=1) == lm.generate(prompts, seed=1, token_healing=False)


def test_a_stop_string_is_not_found_in_the_prompt(lm):
    assert lm.generate("Ada hid the red lant", stop=["lant", "."], **GREEDY) == "ern"


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    return slmkit.load(random_run(tmp_path_factory.mktemp("random"), block_size=64).folder)


@given(st.text("Ada hidtheb \né汉<|", max_size=12))
def test_whatever_is_taken_back_is_written_again(untrained, prompt):
    tokenizer = untrained.tokenizer
    for way in untrained._healer._ways_back(tokenizer.encode_prompt(prompt), 8):
        for first in way.first_ids:
            assert tokenizer.decode([*way.ids[1:], first]).startswith(prompt)
            assert first not in tokenizer.special_ids


def test_a_word_tokenizer_does_not_double_the_last_space():
    lm = slmkit.load(random_run("run", kind="word").folder)
    after_word, after_space = (lm.generate(prompt, **GREEDY) for prompt in ("Ada", "Ada "))
    assert after_word == " " + after_space


def sampled(run, name, content, **flags):
    Path(name).write_bytes(content.encode())
    lines = call("sample", out_dir=run.folder, prompts=name, **GREEDY | flags).splitlines()
    return [json.loads(line) for line in lines]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "Ada hid \n12\n"),
        ("p.txt", "\ufeffAda hid \r\n\r\n12"),
        ("p.jsonl", '{"prompt": "Ada hid "}\n\n"12"\n'),
        ("p.txt", '{"prompt": "Ada hid "}\n{"Prompt": "12"}\n'),
        ("p.txt", '["Ada hid ", "12"]'),
        ("p.JSON", '[\n"Ada hid ",\n{"prompt": "12"}]'),
    ],
)
def test_a_file_gives_a_line_for_each_prompt_in_order(trained, name, content):
    lm = slmkit.load(trained.folder)
    expected = [{"prompt": p, "completion": lm.generate(p, **GREEDY)} for p in ("Ada hid ", "12")]
    assert sampled(trained, name, content) == expected


def test_other_fields_are_kept_and_samples_numbered(trained):
    rows = sampled(
        trained, "p.jsonl", '{"id": 7, "prompt": "Ada"}', num_samples=2, temperature=2, seed=1
    )
    assert [(row["id"], row["sample"]) for row in rows] == [(7, 0), (7, 1)]
    assert rows[0]["completion"] != rows[1]["completion"]


def test_a_file_of_requests_is_answered(tuned):
    content = '"Who?"\n{"messages": [{"role": "user", "content": "Count"}]}'
    rows = sampled(tuned, "p.jsonl", content, chat=True, max_new_tokens=30)
    assert [row["completion"] for row in rows] == [tuned.pairs["Who?"], tuned.pairs["Count"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", "\n", "has no prompts"),
        ("p.jsonl", '"a"\n{"prompt": "b"', "line 2 must be JSON"),
        ("p.txt", '{"prompt": "a"}\n{"prompt": "b"', "line 2 must be JSON"),
        ("p.jsonl", '{"text": "a"}', "must have one prompt; it has text"),
        ("p.jsonl", '{"prompt": "a", "completion": "b"}', "would overwrite"),
        ("p.txt", "{'prompt': 'a'}", "line 1 must be JSON"),
        ("p.json", '[\n"a",\n]', "line [23] must be JSON"),
        ("p.csv", "prompt\na", "is a table"),
    ],
)
def test_a_doubtful_file_is_refused(trained, name, content, message):
    with pytest.raises(slmkit.Error, match=message):
        sampled(trained, name, content)
