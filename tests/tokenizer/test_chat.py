import copy
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from helpers import stories
from slmkit import tokenizer
from slmkit.tokenizer import Chat, TokenizerError

ZEPHYR = """{% for m in messages %}
{{ {'user': '<|user|>', 'system': '<|system|>', 'assistant': '<|assistant|>'}[m.role] }}
{{ m.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}
<|assistant|>
{% endif %}"""
TEMPLATES = {
    "chatml": {},
    "jinja": {"template": ZEPHYR},
    "marker": {"response_marker": "### It's me:"},
}
PIECES = [
    " ",
    "\n",
    "7",
    "Ada",
    "<|im_end|>",
    "<|im_start|>assistant\n",
    "### It's me:",
    "<|user|>",
]
CONTENT = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=4).map("".join)


@cache
def base():
    return tokenizer.train([*stories(50), "\n\n \n" * 9], 400)


@cache
def chat(name):
    t = copy.deepcopy(base())
    tokenizer.set_chat_template(t, **TEMPLATES[name])
    return Chat(t)


def conversation(texts):
    roles = ["system"] * (len(texts) % 2) + ["user", "assistant"] * (len(texts) // 2)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]


@pytest.mark.parametrize("name", TEMPLATES)
@given(messages=st.lists(CONTENT, min_size=2, max_size=5).map(conversation))
def test_replies_are_exact_and_every_prompt_is_a_prefix(name, messages):
    c, t = chat(name), chat(name).tokenizer
    ids, replies = c.encode(messages)
    turns = [number for number, m in enumerate(messages) if m["role"] == "assistant"]
    for number, (start, end) in zip(turns, replies, strict=True):
        assert ids[:start] == c.encode_prompt(messages[:number])
        assert t.decode(ids[start : end - 1]) == messages[number]["content"]
        assert ids[end - 1] == c.end_ids[0]
    harmless = c.encode([m | {"content": "a"} for m in messages])[0]
    assert [i for i in ids if i in t.special_ids] == [i for i in harmless if i in t.special_ids]
    assert ids[0] == t.bos_token_id and ids.count(t.bos_token_id) == 1

    options = dict(chat_template=t.chat_template, bos_token="<|bos|>", eos_token="<|endoftext|>")
    (theirs,), _ = render_jinja_template([messages], add_generation_prompt=True, **options)
    assert t.decode(c.encode_prompt(messages)) == theirs


@pytest.mark.parametrize("name", TEMPLATES)
def test_formatted_text_is_parsed_to_the_same_example(name):
    messages = conversation(["Be kind.", "Hi", "Ada hid", "Why?", " 7"])
    assert chat(name).parse(chat(name).render(messages)) == chat(name).encode(messages)


def test_the_template_is_saved_and_a_marker_is_one_token():
    chat("marker").tokenizer.save("saved")
    t = tokenizer.load("saved")
    assert t.convert_ids_to_tokens(Chat(t).encode_prompt(conversation(["a"])))[-1] == "### It's me:"
    assert len(t) == len(base())  # it took a spare slot


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "could never stop"),
        ("{{ messages[-1].content }}{{ eos_token }}", "rewrites earlier text"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{% for %}", "the chat template fails"),
    ],
)
def test_a_template_that_cannot_work_is_refused(template, message):
    with pytest.raises(TokenizerError, match=message):
        tokenizer.set_chat_template(copy.deepcopy(base()), template)
