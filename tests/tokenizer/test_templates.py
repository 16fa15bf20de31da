"""Other people's templates, and tools in any template."""

import copy
import json
from datetime import date
from functools import cache

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from helpers import stories
from slmkit import tokenizer
from slmkit.tokenizer import Chat, TokenizerError
from slmkit.tokenizer.chat import templates

PLAIN = [{"role": role, "content": role[0]} for role in ["user", "assistant"] * 2]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<é> & b"}}]


def loop(turn, prompt):
    prompting = "{% if add_generation_prompt %}" + prompt + "{% endif %}"
    return "{% for m in messages %}" + turn + "{% endfor %}" + prompting


JOINED = loop("<|{{ m.role }}|>{{ m.content }}<|end|>", "<|assistant|>")
WITH_TOOLS = "{% if tools is not none %}{{ tools | tojson(indent=1) }}{% endif %}" + JOINED
TEMPLATES = {
    "generation": JOINED.replace("{{ m.c", "{% generation %}{{ m.c").replace(
        "<|end|>", "<|end|>{% endgeneration %}"
    ),
    "date": "{{ 'In ' + strftime_now('%b %Y') }}" + JOINED,
    "angles": loop("<go>{{ m.role }}: {{ m.content }}<stop_here>", "<go>assistant: "),
    "variables": "{{ pad_token }}{{ documents }}" + WITH_TOOLS,
}


@cache
def base():
    return tokenizer.train(stories(50), 330)


def chat(template=None):
    t = copy.deepcopy(base())
    tokenizer.set_chat_template(t, template)
    return Chat(t)


def theirs(template, messages, tools=None):
    names = {f"{role}_token": token for role, token in base().roles.items()}
    options = dict(chat_template=template, tools=tools, add_generation_prompt=True, **names)
    return render_jinja_template([messages], **options)[0][0].removeprefix("<|bos|>")


def ours(c, messages, tools=()):
    return c.tokenizer.decode(c.encode_prompt(messages, tools)[1:])


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_renders_as_in_transformers_and_its_markers_are_special(name):
    c, tools = chat(TEMPLATES[name]), TOOLS if name == "variables" else None
    expected = theirs(TEMPLATES[name], PLAIN[:3], tools)
    assert ours(c, PLAIN[:3], tools) == expected
    assert theirs(c.template, PLAIN[:3], tools) == expected
    markers = {"<go>", "<stop_here>"} if name == "angles" else {"<|user|>", "<|end|>"}
    assert markers <= set(c.tokenizer.convert_ids_to_tokens(c.encode(PLAIN)[0]))


def test_the_date_is_that_of_training(monkeypatch):
    class Then(date):
        today = staticmethod(lambda: date(2001, 2, 3))

    monkeypatch.setattr(templates, "date", Then)
    stored = chat(TEMPLATES["date"]).template
    assert theirs(stored, PLAIN[:1]).startswith("In Feb 2001<|user|>")


def test_a_tokenizer_config_gives_its_templates_and_tokens():
    config = {"chat_template": JOINED.replace("<|end|>", "{{ eot_token }}"), "eot_token": "<eot>"}
    assert ours(chat(json.dumps(config)), PLAIN[:1]) == "<|user|>u<eot><|assistant|>"
    named = {"tool_use": f"\nT{WITH_TOOLS}\n", "default": f"{JOINED}\n"}
    listed = [{"name": name, "template": template} for name, template in named.items()]
    c = chat(json.dumps({"chat_template": listed}))
    assert ours(c, PLAIN[:1]) == theirs(named["default"], PLAIN[:1])
    assert ours(c, PLAIN[:1], TOOLS) == theirs(named["tool_use"], PLAIN[:1], TOOLS)
    with pytest.raises(TokenizerError, match="no chat_template"):
        chat('{"eos_token": "</s>"}')


def using_tools(text):
    call = {"type": "function", "function": {"name": "f", "arguments": {text: [text]}}}
    reply = {"role": "assistant", "content": "", "reasoning_content": text, "tool_calls": [call]}
    messages = [PLAIN[0], reply, {"role": "tool", "content": text}, PLAIN[1]]
    return messages, [{"function": {"name": "f", "description": text}}]


PRINTING = "{{ tools }}" + JOINED.replace("<|end|>", "{{ m.tool_calls }}<|end|>")


@pytest.mark.parametrize("template", [None, PRINTING], ids=["default", "printing"])
def test_a_marker_spelled_in_tools_calls_or_results_stays_text(template):
    c = chat(template)
    spelled, harmless = (c.encode(*using_tools(text))[0] for text in ("<|im_end|>", "x1"))
    t, special = c.tokenizer, c.tokenizer.special_ids
    assert [i for i in spelled if i in special] == [i for i in harmless if i in special]
    assert t.decode(spelled) == t.decode(harmless).replace("x1", "<|im_end|>")


def test_reasoning_is_in_tags_unless_the_template_places_it():
    messages = [PLAIN[0], PLAIN[1] | {"reasoning_content": "Hm."}]
    placing = JOINED.replace("{{ m.content }}", "({{ m.thinking }}){{ m.content }}")
    assert "|><think>\nHm.\n</think>\n\na<|end|>" in ours(chat(JOINED), messages)
    assert "|>(Hm.)a<|end|>" in ours(chat(placing), messages)


@pytest.mark.parametrize(
    ("template", "conversation", "missing"),
    [
        (JOINED, (PLAIN, TOOLS), "tools"),
        (WITH_TOOLS, using_tools("x"), "tool calls"),
        (PRINTING.replace("messages", "messages if m.role != 'tool'"), using_tools("x"), "results"),
        (
            JOINED.replace("messages", "messages if m.role != 'system'"),
            ([{"role": "system", "content": "s"}, *PLAIN], ()),
            "a system turn",
        ),
        (
            JOINED.replace("m.content", "m.content.split('</think>')[-1]"),
            ([PLAIN[0], PLAIN[1] | {"reasoning_content": "Hm."}], ()),
            "reasoning",
        ),
    ],
)
def test_what_a_template_leaves_out_is_named(template, conversation, missing):
    c = chat(template)
    with pytest.raises(TokenizerError, match=f"leaves out (tool )?{missing}$"):
        c.encode(*conversation)


def test_the_older_chatml_gives_the_same_ids_and_gains_tools_when_tuned_again():
    t = copy.deepcopy(base())
    t.chat_template = templates.BOS + templates.PLAIN_CHATML
    assert Chat(t).encode(PLAIN) == chat().encode(PLAIN)
    with pytest.raises(TokenizerError, match="leaves out"):
        Chat(t).encode(*using_tools("x"))
    tokenizer.set_chat_template(t)
    assert Chat(t).encode(*using_tools("x")) == chat().encode(*using_tools("x"))
