"""Every field of a chat record is read, or counted as unused."""

import json
from collections import Counter

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slmkit.data.curation import privacy
from slmkit.data.formats.chat_text import as_document, messages_of, tools_of
from slmkit.data.formats.chats import NotAChat, chat_document


def read(record, **columns):
    unused = Counter()
    text = chat_document(record, columns, unused).text
    return messages_of(text), tools_of(text), unused


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def sharegpt(*turns):
    return [{"from": who, "value": text} for who, text in turns]


ASK, GOOD, BAD = turn("user", "Legs?"), turn("assistant", "Four."), turn("assistant", "None.")
SYSTEM, EARLIER = turn("system", "Be kind."), [turn("user", "Hi"), turn("assistant", "Hello")]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Legs?", "chosen": "Four."},
        {"input": "Legs?", "chosen": GOOD},
        {"prompt": [ASK], "chosen": [GOOD]},
        {"prompt": "Legs?", "chosen": json.dumps([GOOD])},
        {"prompt": "Legs?", "chosen": [ASK, GOOD], "messages": [ASK, GOOD]},
        {"messages": [ASK, GOOD], "chosen": "Four."},
        {"chosen": [ASK, GOOD]},
        {"chosen": "\n\nHuman: Legs?\n\nAssistant: Four."},
        {"conversations": sharegpt(("human", "Legs?")), "chosen": sharegpt(("gpt", "Four."))[0]},
    ],
    ids=str,
)
def test_chosen_is_the_last_turn_and_rejected_is_unused(record):
    assert read(record | {"rejected": [BAD]}) == ([ASK, GOOD], [], {"rejected": 1})


def test_chosen_replaces_another_reply_and_needs_a_prompt():
    assert read({"messages": [ASK, BAD], "chosen": "Four."}) == ([ASK, GOOD], [], {"messages": 1})
    with pytest.raises(NotAChat, match="chosen has no prompt.*--columns"):
        read({"question": "Legs?", "chosen": "Four."})


@pytest.mark.parametrize("history", [[["Hi", "Hello"]], '[["Hi", "Hello"]]', EARLIER], ids=str)
def test_history_comes_after_the_system_prompt(history):
    record = {"instruction": "Legs?", "output": "Four.", "history": history, "system": "Be kind."}
    assert read(record) == ([SYSTEM, *EARLIER, ASK, GOOD], [], {})


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_kept(key):
    expected = [ASK, GOOD | {"reasoning_content": "Count."}], [], {}
    assert read({"messages": [ASK, GOOD | {key: "Count."}]}) == expected
    assert read({"prompt": "Legs?", "response": "Four.", key: "Count."}) == expected


TIMER = {"name": "timer", "parameters": {"type": "object", "properties": {"s": {"type": "number"}}}}
TOOLS = [{"type": "function", "function": TIMER}]
CALL = {"name": "timer", "arguments": {"s": 2}}
SPELLED = {"name": "timer", "arguments": '{"s":2}'}
CALLS = turn("assistant", "On it.", tool_calls=[{"type": "function", "function": CALL}])
USING = [SYSTEM, ASK, CALLS, turn("tool", '{"ok": 1}'), GOOD]
HERMES = sharegpt(
    ("system", f"Be kind.\n<tools>\n{json.dumps(TOOLS)}\n</tools>"),
    ("human", "Legs?"),
    ("gpt", f"On it.\n<tool_call>\n{json.dumps(CALL)}\n</tool_call>\n"),
    ("tool", '<tool_response>\n{"ok": 1}\n</tool_response>'),
    ("gpt", "Four."),
)
LAYOUTS = {
    "openai": {
        "messages": [SYSTEM, ASK, CALLS | {"tool_calls": [{"function": SPELLED}]}, *USING[3:]],
        "tools": TOOLS,
    },
    "legacy": {
        "messages": [
            *USING[:2],
            turn("assistant", "On it.", function_call=SPELLED),
            turn("function", '{"ok": 1}'),
            GOOD,
        ],
        "functions": [TIMER],
    },
    "sharegpt": {
        "conversations": sharegpt(
            ("human", "Legs?"),
            ("gpt", "On it."),
            ("function_call", json.dumps(CALL)),
            ("observation", '{"ok": 1}'),
            ("gpt", "Four."),
        ),
        "system": "Be kind.",
        "tools": json.dumps([TIMER]),
    },
    "hermes": {"conversations": HERMES, "tools": json.dumps(TOOLS)},
    "hermes without a column": {"conversations": HERMES},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_tools_gives_the_same_conversation(layout):
    assert read(LAYOUTS[layout]) == (USING, TOOLS, {})


def test_arrow_adds_no_keys_from_other_rows():
    call = {"id": "c1", "function": {"name": "sum", "arguments": {"a": 1}}}
    tool = {"name": "sum", "description": "Add.", "parameters": {"properties": {"a": {"x": 1}}}}
    other = {"messages": [ASK, BAD | {"weight": 0, "tool_calls": [call]}]}
    rows = [{"messages": USING, "tools": TOOLS}, other | {"tools": [{"function": tool}]}]
    assert read(pyarrow.Table.from_pylist(rows).to_pylist()[0]) == (USING, TOOLS, {})


def test_each_unused_field_is_counted_once():
    record = {
        "messages": [ASK | {"name": "Ann"}, GOOD | {"name": "Bot", "weight": 0.5, "note": " "}],
        "meta": {"topics": ["hens"]},
        "tools": [TIMER | {"returns": "Nothing."}],
        "history": "of Rome",
        "year": 1999,
    }
    names = ["messages.name", "messages.weight", "meta", "tools.returns", "history"]
    assert read(record)[2] == dict.fromkeys(names, 1)
    record = {"q": "Legs?", "label": "0", "prompt": "Other."}
    assert read(record, prompt="q", completion="label")[2] == {"prompt": 1}


PIECES = ['"', "\\", "\n", "\0", "parts", "password", "=", "12345678", "ann@b.org", "x" * 32]
PIECES += ["-----BEGIN PRIVATE KEY-----", "-----END PRIVATE KEY-----"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)


@given(TEXTS, st.dictionaries(TEXTS, TEXTS | st.lists(TEXTS) | st.just(123456789.5), max_size=4))
def test_redaction_keeps_the_outline_of_a_chat(text, arguments):
    call = {"function": {"name": text, "arguments": arguments}}
    reply = turn("assistant", text, reasoning_content=text, tool_calls=[call, call])
    document = as_document([ASK, reply, turn("tool", text, name=text), GOOD], [arguments])
    redacted = privacy.redact(document.text, "chat", privacy.FINDERS, Counter())
    first, calling, result, last = messages_of(redacted)
    assert (first, len(calling["tool_calls"]), result["role"], last) == (ASK, 2, "tool", GOOD)
    assert len(tools_of(redacted)) == 1
