"""A run that somebody else made, or that was made before model/ was edited."""

import json
import os
import pickle
import shutil
import signal
from pathlib import Path

import pytest
import torch

from helpers import SMALL, call, same_weights, train
from slmkit import tokenizer
from slmkit.common.errors import Stopped, UserError
from slmkit.model import gpt
from slmkit.runs.run import Run
from slmkit.training.step import Trainer


class Trap:
    def __reduce__(self):
        return os.mkdir, (os.path.abspath("ran"),)


def copy_of(run, **changes):
    shutil.copytree(run.folder, "theirs", dirs_exist_ok=True)
    Path("theirs/config.json").write_text(json.dumps(run.config | changes))
    return Run("theirs")


def test_no_code_or_pickle_in_a_run_is_run(trained):
    run = copy_of(trained, format_record="os.system", auto_map={"AutoModel": "model.GPT"})
    for folder in (run.folder, run.latest, run.folder / "tokenizer"):
        for name in (".metadata", "ckpt.pt", "pytorch_model.bin", "__0_0.distcp", "meta.pkl"):
            (folder / name).write_bytes(pickle.dumps(Trap()))
        for name in ("model.py", "config.py", "__init__.py"):
            (folder / name).write_text(f"open({os.path.abspath('ran')!r}, 'w')")
    for stage in ("final", "checkpoint"):
        assert call("sample", out_dir="theirs", start="Ada", max_new_tokens=3).startswith("Ada")
        assert "loss" in call("evaluate", out_dir="theirs")
        train(trained.settings.data[0], stage, init_from="theirs", n_layer=2, max_iters=1)
        run.final.unlink(missing_ok=True)
    run.final.write_bytes(pickle.dumps(Trap()) + bytes(10**6))
    with pytest.raises(UserError, match="damaged"):
        run.load_model()
    assert not Path("ran").exists()


def test_its_chat_template_cannot_leave_the_sandbox(trained):
    t = tokenizer.load(trained.folder)
    t.chat_template = "{{ cycler.__init__.__globals__.os.mkdir('ran') }}"
    copy_of(trained, tokenizer_digest=t.digest)
    t.save("theirs/tokenizer")
    with pytest.raises(UserError, match="unsafe"):
        call("sample", out_dir="theirs", chat=True, start="Hello")
    assert not Path("ran").exists()


def test_it_does_not_choose_where_to_write_or_what_to_connect_to(trained):
    gone = trained.config["prepared"] | {"shards": "gone"}
    copy_of(trained, prepared=gone, cache_dir="planted", scheduler="no address")
    assert "bits per byte" in call("evaluate", out_dir="theirs")
    assert os.listdir() == ["theirs"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_layer": 10**9}, "too small for the model in config.json"),
        ({"n_layer": "two"}, "config.json is damaged: n_layer must be"),
        ({"sources": 3}, "config.json is damaged"),
        ({"rope_theta": 50}, "no longer gives the logits"),
    ],
)
def test_an_altered_config_is_refused(trained, change, message):
    with pytest.raises(UserError, match=message):
        copy_of(trained, **change).load_model()


def test_weights_are_not_used_under_an_edited_model(stories_file, monkeypatch):
    run = train(stories_file, "run")
    monkeypatch.setitem(gpt.ACTIVATIONS, "swiglu", lambda x: x * x.sigmoid())  # the same function
    run.load_model()
    monkeypatch.setitem(gpt.ACTIVATIONS, "swiglu", torch.relu)
    with pytest.raises(UserError, match="model.safetensors no longer gives.*model/ was edited"):
        call("evaluate", out_dir="run")
    run.final.unlink()
    with pytest.raises(UserError, match="step-0000020 no longer gives"):
        run.load_model()
    with pytest.raises(UserError, match="the code in model/ has changed"):
        train(stories_file, "run")


def test_added_parameters_keep_their_first_values_and_start_a_new_run(stories_file, monkeypatch):
    build, forward = gpt.MLP.__init__, gpt.MLP.forward

    def with_more(self, config):
        build(self, config)
        self.gain = torch.nn.Parameter(torch.full([config.n_embd], 3.0))
        self.share = torch.nn.Parameter(torch.tensor(0.5))
        self.unused = gpt.Linear(config.n_embd, config.n_embd)

    flags = SMALL | dict(data=stories_file, max_iters=2)
    call("train", "tiny", **flags)
    Run("out/tiny-001").final.unlink()
    monkeypatch.setattr(gpt.MLP, "__init__", with_more)
    monkeypatch.setattr(gpt.MLP, "forward", lambda s, *x: s.gain * s.share * forward(s, *x))
    assert "tiny-002" in call("train", "tiny", **flags)
    mlp = Run("out/tiny-002").load_model().blocks[0].mlp
    assert (mlp.gain - 3).abs().max() < 0.1 and 0 < abs(mlp.share - 0.5) < 0.1


def test_a_buffer_that_an_edit_adds_is_saved_and_resumed(stories_file, monkeypatch):
    build, forward, step_on = gpt.MLP.__init__, gpt.MLP.forward, Trainer.step_on

    def with_norm(self, config):
        build(self, config)
        self.norm = torch.nn.BatchNorm1d(config.n_embd)

    def stopping(self, batch, step, factor):
        if step == 9:
            signal.raise_signal(signal.SIGINT)
        return step_on(self, batch, step, factor)

    monkeypatch.setattr(gpt.MLP, "__init__", with_norm)
    monkeypatch.setattr(gpt.MLP, "forward", lambda s, x, rows: forward(s, s.norm(x.mT).mT, rows))
    straight = train(stories_file, "straight")
    assert straight.load_model().blocks[0].mlp.norm.num_batches_tracked == 20
    monkeypatch.setattr(Trainer, "step_on", stopping)
    with pytest.raises(Stopped):
        train(stories_file, "resumed")
    assert same_weights(straight, train(stories_file, "resumed"))


def test_a_model_that_draws_random_numbers_still_loads(stories_file, monkeypatch):
    forward = gpt.MLP.forward
    monkeypatch.setattr(gpt.MLP, "forward", lambda s, x, _: forward(s, x) + torch.randn_like(x))
    assert "bits per byte" in call("evaluate", out_dir=train(stories_file, "run").folder)
