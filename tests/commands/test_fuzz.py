"""Each parser of ours gives a result or a message for any input, and never a traceback."""

import json
import random
from collections import Counter
from dataclasses import fields
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import MISTAKES, stories
from slmkit import data, tokenizer
from slmkit.data import hub
from slmkit.data.curation import privacy
from slmkit.data.formats import chats
from slmkit.evaluation.questions import read_questions
from slmkit.settings.config_file import read_settings
from slmkit.settings.request import Settings
from slmkit.training.parallel.layout import read_layout

ROUNDS = 400
PIECES = [*'[]{}",:;|\t\n\r\\ \0-.', "\\ud800", "\ufeff", "null", "1e999", "9" * 5000, "é", "NaN"]
PIECES += ["[" * 400 + "]" * 400, "<|endoftext|>", "\n<|endoftext|>\n", "true", "{}", "[]"]
TURNS = [{"role": "user", "content": [{"text": "Hi"}]}, {"from": "gpt", "value": "Yes"}]
RECORDS = [
    {"text": "One", "score": 3, "meta": {"kind": "a"}, "prompt": "P", "completion": "C"},
    {"text": "Two", "score": 1, "meta": {"kind": "a"}, "messages": TURNS},
    {"text": "", "score": 2, "meta": {"kind": "b"}, "input_ids": [1, 2], "labels": [-100, 2]},
]
CHOICES = [{"question": "Q", "choices": ["a", "b"], "answer": 1}, {"good": "x", "bad": "y"}]
SAMPLES = {
    "a.json": json.dumps(RECORDS, indent=1),
    "wrapped.json": json.dumps({"data": RECORDS}),
    "a.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "a.csv": 'Title\n\ntext;score;messages\n"One\n""two""";3;[]\nThree;1;[]\n',
    "a.tsv": "prompt\tcompletion\ttext\nP\tC\tT\n",
    "a.txt": "One\n<|endoftext|>\nTwo\n",
}
ODD_VALUES = [None, True, -1, 10**400, 1.5, "", "x", [], [[]], {}, [{}], [None], {"role": []}]
ODD_VALUES += [json.loads("[" * 500 + "]" * 500)]


def mutated(text, rng):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(["", *PIECES]) + text[at + rng.choice([0, 0, 1, 1, 8]) :]
    return text


def with_an_odd_value(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(ODD_VALUES)
    changed, key = value.copy(), rng.choice([*value] if type(value) is dict else range(len(value)))
    changed[key] = with_an_odd_value(value[key], rng)
    return changed


def outcomes(attempt):
    """How many of its rounds gave a result, and how many a message."""
    rng, counts = random.Random(0), Counter()
    for _ in range(ROUNDS):
        try:
            attempt(rng)
            counts["result"] += 1
        except MISTAKES:
            counts["message"] += 1
    return counts


def read(name, rng):
    options = [{}, {"chat": True}, {"min_score": 2, "where": {"meta.kind": "a"}}]
    skips = rng.random() < 0.3
    source = data.Source(name=name, paths=(name,), skip_bad_records=skips, **rng.choice(options))
    files, skipped = data.list_files(source, data.Places(Path("cache")))
    for document in data.read_documents(source, files, skipped):
        document.text.encode()
        if document.kind == "chat":
            assert all(turn["role"] in chats.ROLES for turn in chats.messages_of(document.text))


@pytest.mark.parametrize("name", SAMPLES)
def test_files_with_typing_errors(name):
    def attempt(rng):
        Path(name).write_bytes(mutated(SAMPLES[name], rng).encode())
        read(name, rng)

    assert len(outcomes(attempt)) == 2


def test_records_with_values_of_the_wrong_type():
    def attempt(rng):
        Path("a.json").write_text(json.dumps([with_an_odd_value(rng.choice(RECORDS), rng)]))
        read("a.json", rng)

    assert len(outcomes(attempt)) == 2


def test_choice_files():
    def attempt(rng):
        odd, typed = with_an_odd_value(CHOICES, rng), mutated(json.dumps(CHOICES), rng)
        Path("a.json").write_bytes(rng.choice([json.dumps(odd), typed]).encode())
        for question in read_questions("a.json", data.Places(Path("cache"))):
            assert all(question.choices) and 0 <= question.answer < len(question.choices)

    assert len(outcomes(attempt)) == 2


def test_flags():
    names = [field.name for field in fields(Settings)]
    values = ["", "0", "1", "-1", "0.5", "1e400", "nan", "²", "9" * 400, "none", "a,b", "{{", "~x"]

    def attempt(rng):
        flags = [f"--{name}={rng.choice(values)}" for name in rng.sample(names, 2)]
        read_settings(["tiny", *flags, *rng.choice([[], [], ["--"], [f"--{names[0]}"]])], "")

    assert len(outcomes(attempt)) == 2


def test_layouts_and_hub_addresses():
    def attempt(rng):
        if rng.random() < 0.5:
            hub.HubFile.parse(mutated("hf://datasets/a/b@c/d.txt", rng))
        else:
            assert read_layout(mutated("fsdp:2,tensor", rng)[: rng.choice([6, 9999])], 2)

    assert len(outcomes(attempt)) == 2


@pytest.mark.parametrize("kind", ["bpe", "word"])
def test_saved_tokenizers(kind):
    tokenizer.train(stories(9), 280, kind).save("whole")
    state = json.loads(Path("whole/vocabulary.json").read_bytes())

    def attempt(rng):
        Path("vocabulary.json").write_text(json.dumps(with_an_odd_value(state, rng)))
        assert tokenizer.load(".").encode("Ada") == tokenizer.load("whole").encode("Ada")

    assert outcomes(attempt)["message"] > ROUNDS / 2


@pytest.mark.filterwarnings("ignore:invalid escape")
def test_templates_and_formatted_chats():
    trained = tokenizer.train(stories(9), 280)
    trained.save("t")

    def attempt(rng):
        t, choice = tokenizer.load("t"), rng.randrange(3)
        if choice == 0:
            t.set_templates(pair=mutated("<|bos|> A B <|endoftext|>", rng))
            assert t.encode("a", True, pair="b")
        tokenizer.set_chat_template(
            t, mutated(tokenizer.chat.conversation.CHATML, rng) if choice == 1 else None
        )
        chat = tokenizer.Chat(t)
        turns = [{"role": role, "content": "Ada"} for role in ("user", "assistant")]
        ids, replies = chat.parse(mutated(chat.render(turns), rng))
        assert all(0 <= start <= end <= len(ids) for start, end in replies)

    assert len(outcomes(attempt)) == 2


@given(st.lists(st.sampled_from([*"a@.:=\"'#\\\n 1+-", "key", "://", "b.org", "'''"]), max_size=60))
def test_redaction_adds_only_placeholders(pieces):
    text, counts = "".join(pieces), Counter()
    for kind in ("prose", "python"):
        redacted = privacy.redact(text, kind, privacy.FINDERS, counts)
        for name in privacy.FINDERS:
            redacted = redacted.replace(f"<{name.upper()}>", "")
        letters = iter(text)
        assert all(letter in letters for letter in redacted)
