"""Preference pairs and prompts, as people really save them."""

from pathlib import Path

import pytest

from helpers import (
    MISTAKES,
    call,
    parquet,
    post_train,
    preference_pairs,
    stories,
    write_lines,
    write_rewards_config,
)
from slmkit.data.loading.record_loaders import PromptFile

ASK, GOOD, BAD = (
    {"role": r, "content": c}
    for r, c in [("user", "Who?"), ("assistant", "Ada"), ("assistant", "Ben")]
)
PLAIN = dict(prompt="Who?", chosen="Ada", rejected="Ben")
LAYOUTS = {
    "turns": dict(prompt=[ASK], chosen=[GOOD], rejected=[BAD]),
    "whole conversations": dict(chosen=[ASK, GOOD], rejected=[ASK, BAD]),
    "UltraFeedback": dict(
        prompt="Who?", chosen=[ASK, GOOD], rejected=[ASK, BAD], messages=[ASK, GOOD]
    ),
    "HH-RLHF": {s: f"\n\nHuman: Who?\n\nAssistant: {PLAIN[s]}" for s in ("chosen", "rejected")},
    "Orca": dict(system="", question="Who?", chosen="Ada", rejected="Ben"),
    "Alpaca": dict(Instruction="Who?", input="", chosen_response="Ada", rejected_response="Ben"),
    "ShareGPT": dict(
        conversations=[{"from": "human", "value": "Who?"}],
        chosen={"from": "gpt", "value": "Ada"},
        rejected={"from": "gpt", "value": "Ben"},
    ),
    "OpenAI": dict(input={"messages": [ASK]}, preferred_output=[GOOD], non_preferred_output=[BAD]),
}


def shown(trained, data, config="dpo", **flags):
    flags = dict(init_from=trained.folder, block_size=64, val_fraction=0, test_fraction=0) | flags
    return call("prepare", config, data=data, show=5, **flags).replace(Path(data).name, "")


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_pair(name, trained, capsys):
    text = shown(trained, write_lines("a.jsonl", [LAYOUTS[name]]))
    assert text == shown(trained, write_lines("b.jsonl", [PLAIN]))
    assert "⟦Ada<|im_end|>⟧\n--- , rejected" in text and text.endswith("⟦Ben<|im_end|>⟧\n")
    assert "left out" not in capsys.readouterr().err


def test_a_spreadsheet_and_parquet_give_it_too(trained):
    Path("a.csv").write_bytes("\ufeffMy pairs\r\nPrompt;Good;Bad\r\n\r\nWho?;Ada;Ben\r\n".encode())
    Path("a.parquet").write_bytes(parquet([LAYOUTS["turns"]]))
    expected = shown(trained, write_lines("b.jsonl", [PLAIN]))
    assert shown(trained, "a.csv", columns="chosen=good,rejected=bad") == expected
    assert shown(trained, "a.parquet") == expected


def test_only_the_turns_after_the_shared_ones_are_scored(trained):
    record = dict(chosen=[ASK, GOOD, ASK, GOOD], rejected=[ASK, GOOD, ASK, BAD])
    assert shown(trained, write_lines("a.jsonl", [record])).count("⟦") == 2


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (PLAIN | dict(rejected="Ada"), "chosen and rejected are the same"),
        (PLAIN | dict(prompt=" "), "the prompt is empty"),
        (dict(prompt="Who?", chosen="Ada"), "has no rejected"),
        (dict(chosen="The sky is blue.", rejected="The sky is green."), "has no prompt"),
        (dict(chosen=[ASK, GOOD], rejected=[ASK | {"content": "?"}, BAD]), "the same prompt"),
        (dict(chosen=[ASK, GOOD], rejected=[ASK]), "the same prompt"),
        (PLAIN | dict(rejected=[1, {}]), "in rejected"),
    ],
)
def test_a_bad_pair_is_named_with_its_line(record, message, trained):
    with pytest.raises(MISTAKES, match=f"a.jsonl, line 2: .*{message}"):
        shown(trained, write_lines("a.jsonl", [PLAIN, record]))
    assert shown(trained, "a.jsonl", skip_bad_records=True).count("⟦") == 2


def test_pairs_that_cannot_be_used_are_counted(trained, capsys):
    addresses = dict(prompt="To?", chosen="ada@mail.org", rejected="ben@mail.org")
    shown(trained, write_lines("a.jsonl", [PLAIN, addresses, PLAIN | dict(rejected="no " * 99)]))
    said = capsys.readouterr().err
    assert "1 chosen and rejected are the same" in said and "1 longer than the context" in said


def test_pairs_with_one_prompt_share_a_split(trained):
    pairs = [pair | dict(prompt=f"Who {n % 30}?") for n, pair in enumerate(preference_pairs(200))]
    run = post_train("dpo", trained, pairs, "run", max_iters=1, val_fraction=0.2, test_fraction=0.2)
    prompts = [
        {tuple(example.prompt_ids) for example in run.shards().documents("records.jsonl", split)}
        for split in ("train", "val", "test")
    ]
    assert all(prompts) and sum(map(len, prompts)) == 30


def test_a_prompt_keeps_every_field_of_its_record(trained):
    records = [
        {"Question": "One?", "answer": "1", "tests": [{"a": None, "b": 1.5}], "note": "é\n\u2028"},
        {"messages": [{"role": "system", "content": "Hm"}, ASK, GOOD], "label": False},
        {"prompt": "Too long " * 30},
    ]
    flags = dict(max_iters=1, val_fraction=0, test_fraction=0)
    run = post_train(write_rewards_config(), trained, records, "run", **flags)
    first, second = (PromptFile(run.shards(), "records.jsonl", "train")[n] for n in range(2))
    assert [first[1:], second[1:]] == [("One?", records[0]), ("Who?", records[1])]
    assert run.tokenizer.decode(second.ids).endswith("Who?<|im_end|>\n<|im_start|>assistant\n")
    assert run.config["prepared"]["dropped"] == {"no room for a reply of 12 tokens": 1}


def test_a_held_out_story_that_is_told_over_many_turns_stays_held_out(trained):
    t, shards = trained.tokenizer, trained.shards()
    held_out = [t.decode(e.ids, True) for e in shards.documents("s.txt", "test")]
    go_on = {"role": "user", "content": "Go on, please, and tell me a little more of it."}
    records = [
        [turn for line in story.split(".")[:-1] for turn in (go_on, GOOD | {"content": line})]
        for story in held_out + stories(40, seed=5)
    ]
    run = post_train("chat", trained, records, "run", max_iters=1, block_size=800, batch_size=1)
    reason = "documents held out (an earlier run held it out)"
    assert run.config["prepared"]["changed"][reason] == len(held_out) > 3
