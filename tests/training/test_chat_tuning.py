import io
import json
import os
import select
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import (
    call,
    chats,
    command_line,
    random_model,
    spawn,
    summed_loss,
    train,
    tune,
    write_lines,
)
from slmkit.common.errors import UserError
from slmkit.data import Example, fill_rows
from slmkit.model import Sampling, generate
from slmkit.runs.run import Run
from slmkit.training.step import to_micro_batches

EXAMPLES = [
    Example(np.arange(length) * 7 % 69 + 1, 0, np.arange(length) % 5 > 1) for length in (4, 11, 7)
]


def tensors(batch):
    return to_micro_batches(batch, 99, torch.device("cpu"))[0]


@pytest.mark.parametrize("positions", ["rotary", "learned", "sinusoidal"])
def test_padded_and_packed_rows_give_the_loss_and_gradient_of_examples_alone(positions):
    def result(*batches):
        model = random_model(positions=positions, n_kv_head=2)
        loss = sum(summed_loss(model, *tensors(batch)) for batch in batches)
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    each = [[example] for example in EXAMPLES]
    alone = result(*(fill_rows([row], 0)._replace(positions=None, segments=None) for row in each))
    layouts = [fill_rows(each, 0), fill_rows(each, 0, left=True), fill_rows([EXAMPLES], 0, 24)]
    for batch in [*layouts, fill_rows([EXAMPLES], 0, 24, multiple=4)]:
        torch.testing.assert_close(result(batch), alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("compiling", [False, True])
def test_a_packed_example_cannot_see_the_one_before(compiling, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: compiling)
    model, batch = random_model(), tensors(fill_rows([EXAMPLES[:2]], 0))
    changed = batch._replace(ids=batch.ids.clone())
    changed.ids[0, :3] = 5
    second = model(**batch.inputs)[:, 3:]
    assert torch.equal(second, model(**changed.inputs)[:, 3:])
    torch.testing.assert_close(second, model(batch.ids[:, 3:]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("positions", ["rotary", "learned"])
@pytest.mark.parametrize("options", [dict(temperature=0, repetition_penalty=1.3), dict(seed=1)])
def test_prompts_of_different_lengths_get_what_they_get_alone(positions, options):
    model, sampling = random_model(positions=positions), Sampling(max_new_tokens=40, **options)
    prompts = [[3], list(range(9)), list(range(50))]
    together = np.array(list(generate(model, prompts, sampling))).T.tolist()
    assert together == [[step[0] for step in generate(model, [p], sampling)] for p in prompts]


def test_five_chats_that_were_overfitted_come_back_and_stop(tuned):
    for prompt, reply in tuned.pairs.items():
        assert (
            call("sample", out_dir=tuned.folder, chat=True, start=prompt, temperature=0)
            == reply + "\n"
        )


def test_without_a_terminal_one_reply_is_all_that_is_printed(tuned):
    done = spawn("sample", "--chat", out_dir=tuned.folder, start="Who?", temperature=0)
    assert (done.stdout, done.stderr) == (tuned.pairs["Who?"] + "\n", "")


def test_a_conversation_keeps_its_system_prompt_and_forgets_its_oldest_turns(tuned, monkeypatch):
    from slmkit.inference import completion

    prompts, real = [], completion.generate

    def spy(model, rows, *options, **named):
        prompts.append(tuned.tokenizer.decode(rows[0]))
        return real(model, rows, *options, **named)

    monkeypatch.setattr(completion, "generate", spy)
    monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"Q{n}\n" for n in range(6))))
    call("sample", out_dir=tuned.folder, chat=True, system="S", max_new_tokens=3)
    assert len(prompts) == 6 and all(p.startswith("<|bos|><|im_start|>system\nS") for p in prompts)
    assert "Q0" in prompts[1] and "Q0" not in prompts[5] and "Q4" in prompts[5]


def test_the_newest_base_run_is_the_default_and_a_config_can_format_records(stories_file):
    train(stories_file, "out/base", max_iters=2, block_size=128)
    for _ in "ab":
        call("train", "story_words", data=stories_file, max_iters=2, batch_size=2)
    assert Run("out/story_words-002").config["base"] == "base"
    card = json.loads(call("evaluate", samples=3, max_new_tokens=5, json=True))
    assert card["samples"]["instructions_followed"] == 0 and card["samples"]["count"] == 3


@pytest.mark.parametrize("kind", ["word", "char", "sp-bpe"])
def test_other_tokenizers_gain_the_markers_that_they_lack(kind, stories_file):
    base = train(stories_file, "base", max_iters=1, tokenizer=kind)
    Path("t.jinja").write_text("{% for m in messages %}{{ m.content }}<|end|>{% endfor %}")
    for number, flags in enumerate(
        [{}, dict(chat_template="t.jinja"), dict(response_marker="A: ")]
    ):
        run = tune(base, write_lines("a.jsonl", chats(20)), f"run{number}", max_iters=1, **flags)
        assert call("sample", out_dir=run.folder, chat=True, start="Hi", max_new_tokens=2)


def test_a_tuned_model_is_scored_on_all_of_a_plain_text_and_on_a_chats_replies(tuned):
    def size(path):
        return json.loads(
            call("evaluate", out_dir=tuned.folder, data=path, max_new_tokens=2, json=True)
        )["bytes"]

    Path("a.txt").write_text("Ada hid. " * 200)
    assert size("a.txt") == 1800
    assert size(write_lines("a.jsonl", [{"prompt": "Who?", "completion": "Ada"}])) == 3
    with pytest.raises(UserError, match="nothing to score.*longer than the context"):
        size(write_lines("a.jsonl", [{"prompt": "? " * 300, "completion": "Ada"}]))


def test_chat_settings_without_chat_are_refused():
    with pytest.raises(UserError, match="loss_on is for conversations"):
        call("train", "tiny", loss_on="last")


def test_a_time_limit_does_not_lift_the_limit_on_epochs(trained, monkeypatch):
    monkeypatch.setattr("slmkit.training.building.seconds_per_step", lambda *_: [(0, 1e-4)])
    records = write_lines("a.jsonl", [*chats(60), {"prompt": "Unanswered?", "completion": " "}])
    flags = dict(init_from=trained.folder, block_size=128, batch_size=2, compile=False)
    call("train", "chat", data=records, max_minutes=1, out_dir="run", **flags)
    prepared, last = Run("run").config["prepared"], Run("run").read_metrics()[-1]
    assert 2.8 < last["tokens"] / prepared["tokens"]["train"] <= 3.01
    assert prepared["dropped"] == {"empty reply": 1}


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU readline")
def test_on_a_terminal_a_line_can_be_edited_and_pasted_lines_are_one_message(tuned):
    import pty

    ours, theirs = pty.openpty()
    line = command_line("sample", out_dir=tuned.folder, chat=True, temperature=0, max_new_tokens=20)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(line, env=os.environ | {"TERM": "xterm"}, **streams)

    def up_to_the_prompt(keys):
        os.write(ours, keys)
        shown = b""
        while b"you> " not in shown:
            assert select.select([ours], [], [], 60)[0], shown
            shown += os.read(ours, 4096)
        return shown

    try:
        assert b"Ctrl-D" in up_to_the_prompt(b"")
        assert b"Ada hid the boat." in up_to_the_prompt(b"Wh?\x1b[Do\r")  # with the left arrow
        up_to_the_prompt(b"\x1b[200~one\ntwo\x1b[201~\r")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0 and b"you> " not in os.read(ours, 4096)
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
