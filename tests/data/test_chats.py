"""Chat formats, masks and rows."""

import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from helpers import call, chats, stories, write_documents, write_lines
from slmkit import data
from slmkit.data import DataError
from slmkit.data.formats.chats import messages_of
from slmkit.evaluation.tokens import highlight
from slmkit.preparation.sources import read_files
from slmkit.settings.config_file import read_settings
from slmkit.training.planning.draft import draft_run

ASKED, REPLY = "Fix this.\n\nHe go.", " He goes."
MESSAGES = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": REPLY}]
RECORDS = [
    {"messages": MESSAGES},
    {"Messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]},
    {"messages": [m | {"content": [{"value": c} for c in m["content"]]} for m in MESSAGES]},
    {"prompt": ASKED, "completion": REPLY},
    {"Prompt": ASKED, "response": REPLY, "system": ""},
    {"prompt": MESSAGES[:1], "completion": MESSAGES[1:]},
    {"instruction": "Fix this.", "input": "He go.", "output": REPLY, "text": "ignored"},
    {"conversations": [{"from": "human", "value": ASKED}, {"from": "GPT", "value": REPLY}]},
]


def read(path, **options):
    return [
        messages_of(d.text) for d in read_files(str(path), data.Reading(), chat=True, **options)
    ]


@pytest.mark.parametrize("record", RECORDS, ids=range(len(RECORDS)))
def test_every_format_in_every_file_type(record):
    Path("a.json").write_text(json.dumps([record], indent=1))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), "a.parquet")
    for path in (write_lines("a.jsonl", [record]), "a.json", "a.parquet"):
        assert read(path) == [MESSAGES]


def test_other_column_names_and_a_formatting_function():
    Path("a.csv").write_text(f'Quiz\nQuestion;Answer\n"{ASKED}";{REPLY}\n')
    assert read("a.csv", columns=("prompt=question", "completion=ANSWER")) == [MESSAGES]
    path = write_lines("a.jsonl", [{"q": 0}, {"q": 1}])
    assert read(path, format_record=lambda record: MESSAGES if record["q"] else None) == [MESSAGES]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [{"role": "wizard", "content": "a"}]}, "unknown role 'wizard'"),
        ({"messages": [{"role": "user"}]}, "the content of turn 1 is missing"),
        ({"prompt": "a"}, "the completion, response or output is missing"),
        ({"question": "a", "answer": "b"}, "no chat format has the keys 'question'.*--columns"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "input_ids needs a loss_mask"),
    ],
)
def test_a_bad_record_is_named(record, message):
    with pytest.raises(DataError, match=f"a.jsonl, line 2: {message}"):
        read(write_lines("a.jsonl", [RECORDS[0], record]))


@pytest.fixture
def prepare(trained):
    def prepare(records, **flags):
        flags = (
            dict(init_from=trained.folder, val_fraction=0, test_fraction=0, block_size=96) | flags
        )
        argv = [
            f"--{k}={v}" for k, v in (flags | {"data": write_lines("a.jsonl", records)}).items()
        ]
        draft = draft_run(read_settings(["chat", *argv], "")[1])
        return draft.sizes.rows, draft.prepared

    return prepare


def scored(prepared):
    examples = prepared.shards.documents("a.jsonl", "train")
    return [prepared.tokenizer.decode(ids[mask]) for ids, _, mask in examples]


TWO_TURNS = [
    {"role": r, "content": c} for r, c in zip(["user", "assistant"] * 2, "abcd", strict=True)
]
FORMATTED = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in TWO_TURNS)


@pytest.mark.parametrize(
    ("record", "loss_on", "expected"),
    [
        ({"messages": TWO_TURNS}, "none", "b<|im_end|>d<|im_end|>"),
        ({"messages": TWO_TURNS}, "last", "d<|im_end|>"),
        ({"messages": TWO_TURNS}, "all", FORMATTED.rstrip()),
        ({"text": FORMATTED}, "none", FORMATTED.rstrip()),
        ({"text": FORMATTED}, "assistant", "b<|im_end|>d<|im_end|>"),
        ({"input_ids": [0, 74, 75, 1], "loss_mask": [1, 0, 1, 1]}, "none", "b<|endoftext|>"),
        ({"input_ids": [0, 74, 75, 1], "labels": [-100, 74, -100, 1]}, "none", "a<|endoftext|>"),
    ],
)
def test_what_is_scored(prepare, record, loss_on, expected):
    assert scored(prepare([record], loss_on=loss_on)[1]) == [expected]


def test_long_chats_are_cut_at_a_turn_or_dropped_and_counted(prepare):
    long = {"prompt": "? " * 200, "completion": "x"}
    late = {"messages": [*TWO_TURNS[:3], {"role": "assistant", "content": "! " * 200}]}
    _, prepared = prepare([long, late, late, {"messages": TWO_TURNS[:1]}])
    report = prepared.shards.sources["a.jsonl"]
    assert scored(prepared) == ["b<|im_end|>"] and report["documents_kept"] == 1
    assert report["dropped"] == {"duplicate": 1, "longer than the context": 1, "no reply": 1}
    assert report["changed"] == {"cut at a turn to fit the context": 1}
    with pytest.raises(DataError, match="nothing is left.*1 longer than the context"):
        prepare([long])


@pytest.mark.parametrize("packing", ["packed", "padded"])
def test_an_epoch_scores_every_reply_once_without_drifting_in_length(prepare, packing):
    records = chats(300)
    rows, prepared = prepare(records, packing=packing, block_size=256)
    loader, t = prepared.loader(rows), prepared.tokenizer
    batch = loader.batch(0, loader.order.rows[0])
    replies = t.decode(batch.targets[batch.targets >= 0]).split("<|im_end|>")[:-1]
    wanted = [m["content"] for r in records for m in r["messages"] if m["role"] == "assistant"]
    assert sorted(replies) == sorted(wanted)
    assert t.pad_token_id not in batch.targets and t.bos_token_id not in batch.targets
    assert ((batch.positions == 0) == np.isin(batch.ids, [t.bos_token_id, t.pad_token_id])).all()
    sizes = (batch.segments == 1).sum(axis=1)
    assert abs(np.corrcoef(sizes, np.arange(len(sizes)))[0, 1]) < 0.3


def test_concatenated_rows_keep_the_mask_and_can_be_isolated(prepare):
    flags = dict(packing="concatenated", isolate_documents=True, block_size=200)
    rows, prepared = prepare(chats(100), **flags)
    batch, t = prepared.loader(rows).batch(0, 20), prepared.tokenizer
    opens = batch.ids[:, 1:] == t.bos_token_id
    assert (np.diff(batch.segments) == opens).all() and (
        (batch.positions[:, 1:] == 0) == opens
    ).all()
    assert "Say" not in t.decode(batch.targets[batch.targets >= 0]) and (batch.targets >= 0).any()


def test_a_shared_system_prompt_does_not_make_chats_copies(prepare):
    system = {"role": "system", "content": " ".join(f"rule {n}" for n in range(200))}
    records = [{"messages": [system, *record["messages"]]} for record in chats(40)]
    _, prepared = prepare(records, block_size=2000, drop_near_duplicates=True)
    assert len(scored(prepared)) == 40


def test_show_marks_the_scored_tokens(trained):
    path = write_lines("a.jsonl", [{"messages": TWO_TURNS}])
    shown = call("prepare", "chat", init_from=trained.folder, data=path, block_size=96, show=1)
    assert "assistant\n⟦b<|im_end|>⟧\n<|im_start|>user\nc<|im_end|>" in shown


@pytest.mark.parametrize("colour", [False, True])
def test_show_tells_a_special_token_from_text_that_spells_it(trained, colour):
    t = trained.tokenizer
    ids = np.array([t.bos_token_id, *t.encode("a<|im_end|>"), t.ids["<|im_end|>"]])
    shown = highlight(t, ids, None, colour)
    real = "\033[7m<|im_end|>\033[27m" if colour else "<|im_end|>⟧"
    assert f"a⟨text <|im_end|>⟩{real}" in shown


@pytest.mark.parametrize("flag", [{"weight": 0}, {"loss": False}, {"Train": "false"}], ids=str)
def test_a_reply_without_weight_is_context(prepare, flag):
    first = {"messages": [TWO_TURNS[0], TWO_TURNS[1] | flag, *TWO_TURNS[2:]]}
    last = {"messages": [*TWO_TURNS[:3], TWO_TURNS[3] | flag]}
    only = {"messages": [TWO_TURNS[0], TWO_TURNS[1] | flag]}
    prepared = prepare([first, last, only], loss_on="last")[1]
    assert scored(prepared) == ["d<|im_end|>", "b<|im_end|>"]
    assert prepared.shards.sources["a.jsonl"]["dropped"] == {"no reply": 1}
    (everything,) = scored(prepare([first], loss_on="all")[1])
    assert everything == FORMATTED.rstrip().replace("b<|im_end|>", "")


def test_replies_labelled_bad_are_dropped_and_counted(prepare):
    labels = {"good": True, "bad": False, "worse": "False"}
    records = [{"prompt": "a", "completion": text, "label": v} for text, v in labels.items()]
    prepared = prepare(records)[1]
    assert scored(prepared) == ["good<|im_end|>"]
    assert prepared.shards.sources["a.jsonl"]["dropped"] == {"labelled as a bad reply": 2}


CALL = {"function": {"name": "f", "arguments": '{"to": "ann@b.org", "password": 12345678}'}}
CALLING = [TWO_TURNS[0], {"role": "assistant", "content": None, "tool_calls": [CALL]}]


def test_calls_and_reasoning_are_scored_and_results_are_not(prepare):
    answer = TWO_TURNS[3] | {"reasoning_content": "So."}
    record = {"messages": [*CALLING, {"role": "tool", "content": "ok"}, answer]}
    call = '{"name": "f", "arguments": {"to": "<EMAIL>", "password": "<KEY>"}}'
    assert scored(prepare([record], block_size=256)[1]) == [
        f"<tool_call>\n{call}\n</tool_call><|im_end|><think>\nSo.\n</think>\n\nd<|im_end|>"
    ]


def test_a_chat_that_the_template_would_cut_short_is_dropped_and_counted(prepare):
    prepared = prepare([{"messages": CALLING}, RECORDS[0]], response_marker="A:")[1]
    dropped = prepared.shards.sources["a.jsonl"]["dropped"]
    assert dropped == {"the chat template leaves out tool calls": 1}


def test_bytes_are_those_of_the_scored_text_in_every_split(prepare):
    def chat(n):
        turns = {"system": "Be kind.", "human": f"Say {n}.", "gpt": f"é{n}"}
        return {"conversations": [{"from": who, "value": text} for who, text in turns.items()]}

    prepared = prepare(map(chat, range(10, 99)), val_fraction=0.2, test_fraction=0.2)[1]
    for split in prepared.shards.sources["a.jsonl"]["splits"].values():
        assert split["bytes"] == 4 * split["documents"] > 0


@pytest.mark.parametrize("flags", [{}, {"block_size": 16}, {"loss_on": "assistant"}], ids=str)
def test_data_without_a_chat_turn_is_refused(prepare, trained, flags):
    with pytest.raises(DataError, match="no chat turn"):
        prepare([{"text": f"{story}<|endoftext|>"} for story in stories(9)], **flags)
    with pytest.raises(DataError, match="no chat turn"):
        path = write_documents("s.txt", stories(30))
        call("prepare", "chat", init_from=trained.folder, data=path, **flags)


def test_plain_text_among_chats_is_counted(prepare):
    report = prepare([{"text": "Ada hid."}, RECORDS[0]])[1].shards.sources["a.jsonl"]
    assert report["changed"] == {"plain texts with no chat turn": 1}
    assert report["documents_kept"] == 2
