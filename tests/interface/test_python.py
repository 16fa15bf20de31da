"""`import slmkit`, against the scripts and against transformers."""

import json
import math
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import slmkit
from helpers import (
    ROOT,
    SMALL,
    call,
    copy_benchmarks,
    random_run,
    same_weights,
    stories,
    train,
    write_documents,
)
from slmkit.runs.run import Run
from slmkit.training import loop


@pytest.fixture
def lm(trained):
    return slmkit.load(trained.folder)


def test_importing_it_imports_no_torch_and_changes_no_path():
    code = (
        "import sys; before = sys.path[:]; import slmkit; slmkit.Error; import slmkit.training.job;"
        "assert 'torch' not in sys.modules and sys.path == before"
    )
    subprocess.run(
        [sys.executable, "-c", code], check=True, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )


def test_train_gives_the_weights_of_the_script_and_load_finds_the_newest(stories_file):
    lm = slmkit.train("config/tiny.py", data=stories_file, **SMALL | {"seed": np.int64(3)})
    assert lm.folder == Path("out/tiny-001").absolute() == slmkit.load().folder
    assert same_weights(Run(lm.folder), train(stories_file, "script", seed=3))
    assert [row["step"] for row in lm.metrics] == list(range(1, 21))
    assert lm.metrics[-1]["val_loss"] < lm.metrics[0]["loss"]


def test_two_threads_train_as_each_would_alone_and_leave_torch_as_it_was(stories_file):
    def job(name):
        lm = slmkit.train("tiny", data=str(stories_file), out_dir=name, dropout=0.1, **SMALL)
        return lm.generate("Ada", seed=1, max_new_tokens=9)

    chance = torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        texts = list(pool.map(job, "ab"))
    with torch.no_grad():
        assert texts == [job("c")] * 2
    assert same_weights(Run("a"), Run("c")) and same_weights(Run("b"), Run("c"))
    assert torch.equal(chance, torch.get_rng_state())


def test_loading_and_changing_folder_do_not_disturb_a_run_in_another_thread(stories_file, trained):
    flags = SMALL | dict(data=stories_file, dropout=0.1, max_iters=40)
    alone, home = slmkit.train("tiny", out_dir="alone", **flags), Path.cwd()
    Path("elsewhere").mkdir()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(slmkit.train, "tiny", **flags)
        while not job.done():
            slmkit.load(trained.folder, dtype=torch.float32)
            if (home / "out").exists():
                os.chdir(home / "elsewhere")
    assert job.result().folder == home / "out/tiny-001"
    assert same_weights(Run(job.result().folder), Run(alone.folder))


def test_an_interrupt_is_raised_after_a_checkpoint_and_the_same_call_resumes(
    stories_file, monkeypatch
):
    def interrupting(step, plan):
        if step == 7:
            signal.raise_signal(signal.SIGINT)
        return real(step, plan)

    real = loop.lr_multiplier
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as _kept:
        patch.setattr(loop, "lr_multiplier", interrupting)
        slmkit.train("tiny", data=stories_file, **SMALL)
    assert Run("out/tiny-001").latest.name == "step-0000008"
    lm = slmkit.train("tiny", data=stories_file, **SMALL)
    assert lm.folder.name == "tiny-001" and same_weights(
        Run(lm.folder), train(stories_file, "whole")
    )


def test_a_function_is_known_by_its_variables_as_well_as_its_code(trained, stories_file):
    def tuned_to_say(word):
        def format_record(record):
            return {"prompt": record["text"][:20], "completion": word}

        flags = dict(max_iters=30, batch_size=4, learning_rate=0.03, dtype="float32")
        lm = slmkit.train(
            "chat",
            init_from=trained.folder,
            data=stories_file,
            format_record=format_record,
            **flags,
        )
        return lm.chat("Ada hid the red boat", temperature=0)

    assert [tuned_to_say("kite"), tuned_to_say("drum")] == ["kite", "drum"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda lm: slmkit.train("nope.py"), "no config file nope.py"),
        (lambda lm: slmkit.train("tiny", max_iter=3), "did you mean max_iters"),
        (lambda lm: slmkit.train("tiny", data="nope"), "nope: no such file"),
        (lambda lm: slmkit.train("tiny", n_head=3), "must be a multiple of n_head"),
        (lambda lm: slmkit.train("tiny", sources=[{"name": "a"}]), "needs a name and paths"),
        (lambda lm: slmkit.train("tiny", out_dir=lm.folder / "config.json"), "config.json"),
        (lambda lm: slmkit.load(), "there is no trained run in out"),
        (lambda lm: slmkit.load(lm.folder, dtype="int8"), "dtype must be"),
        (lambda lm: lm.generate("a", temperature=-1), "temperature must be 0 or more"),
        (lambda lm: lm.generate("a", max_tokens=1, stream=True), "did you mean max_new_tokens"),
        (lambda lm: lm.generate([1, 2]), "prompt must be a text"),
        (lambda lm: lm.generate(None), "prompt must be a text"),
        (lambda lm: lm.chat("Hello"), "no chat template"),
        (lambda lm: lm.score({"text": "a"}), "not dict"),
        (lambda lm: slmkit.train("tiny", lr=1), "did you mean learning_rate"),
        (lambda lm: lm.score([]), "no text to score"),
        (lambda lm: lm.hidden_states("Ada hid. " * 99), "do not fit block_size=32"),
        (lambda lm: lm.export(lm.folder), "would be overwritten"),
        (lambda lm: lm.export("a.gguf", precision="q4"), "precision must be"),
    ],
)
def test_every_mistake_is_the_one_error(lm, mistake, message):
    with pytest.raises(slmkit.Error, match=message):
        mistake(lm)


def test_a_list_a_stream_and_the_script_give_what_one_prompt_does(lm):
    prompts, flags = ["Ada hid", "", "Ben found the ", "Cleo pain"], dict(seed=2, max_new_tokens=40)
    alone = [lm.generate(prompt, **flags) for prompt in prompts]
    assert lm.generate(prompts, **flags) == alone and lm.generate([]) == []
    pieces = list(lm.generate(prompts[0], stream=True, **flags))
    assert len(pieces) > 5 and "".join(pieces) == alone[0]
    numbered = list(lm.generate(prompts, stream=True, **flags))
    assert "".join(text for number, text in numbered if number == 2) == alone[2]
    assert (
        call("sample", out_dir=lm.folder, start=prompts[3], **flags) == prompts[3] + alone[3] + "\n"
    )
    assert lm.generate(prompts[0], stop=".", **flags) == alone[0].partition(".")[0]


def test_equal_prompts_differ_across_batches_too(lm):
    texts = lm.generate(["Ada"] * 130, seed=0, max_new_tokens=25)
    assert len(set(texts)) > 125 and texts[:3] == lm.generate(
        ["Ada"] * 3, seed=0, max_new_tokens=25
    )


def test_chat_gives_the_replies_that_were_taught(tuned):
    lm = slmkit.load(tuned.folder)
    assert lm.chat([{"role": "user", "content": "Who?"}], temperature=0) == tuned.pairs["Who?"]
    assert lm.chat(list(tuned.pairs), temperature=0) == list(tuned.pairs.values())
    assert "".join(lm.chat("Count", temperature=0, stream=True)) == tuned.pairs["Count"]
    for messages, message in [
        ([], "must be the user's"),
        ([{"role": "usr", "content": "a"}], "unknown role"),
        ([{"role": "user", "contents": "Who is it?"}], "content"),
        ({"role": "user", "content": "a"}, "must be a list"),
    ]:
        with pytest.raises(slmkit.Error, match=message):
            lm.chat(messages)


def test_score_equals_evaluate_and_the_sum_of_the_logprobs(lm):
    texts = stories(3, seed=9)  # each longer than the context
    card = json.loads(
        call("evaluate", out_dir=lm.folder, data=write_documents("t.txt", texts), json=1)
    )
    score = lm.score(texts)
    assert score == pytest.approx({name: card[name] for name in score})
    rows = lm.logprobs(texts)
    assert ["".join(token for token, _, _ in row) for row in rows] == texts
    assert lm.logprobs("") == [] and sum(map(len, rows)) + 3 == score["tokens"]
    nats = -sum(entry.logprob for row in rows for entry in row)
    assert 0 < score["loss"] * score["tokens"] - nats < 3 * math.log(len(lm.tokenizer))  # three EOS


def test_the_inside_is_what_transformers_shows_of_the_export():
    lm = slmkit.load(random_run("run", norm="rmsnorm", n_kv_head=2).folder)
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        lm.export("hf"), attn_implementation="eager"
    )
    text = "Ada hid é the boat"
    ids = torch.tensor([lm.tokenizer.encode_prompt(text)])
    theirs = stock(ids, output_hidden_states=True, output_attentions=True)
    hidden = lm.hidden_states(text)
    assert "".join(lm.tokens(text)[1:]) == text and len(lm.tokens(text)) == hidden.size(1)
    torch.testing.assert_close(hidden[:-1], torch.cat(theirs.hidden_states[:-1]))
    torch.testing.assert_close(lm.model.logits(hidden[-1]), theirs.logits[0], atol=1e-4, rtol=0)
    torch.testing.assert_close(lm.attention_weights(text), torch.cat(theirs.attentions))
    expected = theirs.logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
    assert [entry.logprob for entry in lm.logprobs(text)] == pytest.approx(
        expected.tolist(), abs=1e-4
    )


def test_an_export_has_changes_to_the_model_but_not_the_rounding_of_its_dtype(trained):
    whole, half = slmkit.load(trained.folder), slmkit.load(trained.folder, dtype="bfloat16")
    first = whole.export("whole.gguf").read_bytes()
    assert half.export("half.gguf").read_bytes() == first
    whole.model.head.norm.weight.data *= 2
    assert whole.export("changed.gguf").read_bytes() != first


def test_evaluate_gives_what_the_script_does_for_the_model_in_memory(trained):
    hub_dir, lm = copy_benchmarks(Path("hub")), slmkit.load(trained.folder)
    for settings in [{}, dict(tasks="piqa,lambada", hub_dir=hub_dir, shots=0, limit=4)]:
        printed = call("evaluate", out_dir=trained.folder, json=True, **settings)
        assert json.loads(json.dumps(lm.evaluate(**settings))) == json.loads(printed)
    lm.model.head.logits.weight.data.zero_()
    assert lm.evaluate()["perplexity"] == pytest.approx(len(lm.tokenizer), rel=1e-4)
    with pytest.raises(slmkit.Error, match="best is only for evaluate.py"):
        lm.evaluate(best=True)
