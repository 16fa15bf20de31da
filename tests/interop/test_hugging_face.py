import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from helpers import ROOT, call, hub_file, random_run, stories, train
from slmkit.common.errors import UserError
from slmkit.interop.lookup import chosen_run
from slmkit.model import GPT
from slmkit.runs.run import Run
from slmkit.settings.choice import RunChoice
from slmkit.tokenizer import Chat

GPT2 = dict(activation="gelu", positions="learned", qk_norm=False)
DESIGNS = [
    ("qwen3", {}),
    ("qwen3", dict(n_kv_head=2, tie_head=True, rope_theta=500.0, activation="geglu")),
    ("llama", dict(qk_norm=False, norm="rmsnorm", bias=True, tie_head=True, n_kv_head=1)),
    ("arcee", dict(qk_norm=False, activation="relu2")),
    ("qwen3", dict(value_tables=2, mlp_tables=1, n_kv_head=2, tie_head=True)),
    ("qwen3", dict(head_dim=16, n_head=3)),
    ("llama", dict(qk_norm=False, norm="rmsnorm", bias=True, value_tables=1, head_dim=6, n_head=3)),
    ("arcee", dict(qk_norm=False, activation="relu2", mlp_tables=2)),
    ("qwen3", dict(rope_scaling="yarn", rope_factor=3.0, rope_original_context=8)),
    (
        "llama",
        dict(qk_norm=False, rope_scaling="llama3", rope_factor=8.0, rope_original_context=12),
    ),
    ("gpt2", GPT2 | dict(bias=True, tie_head=True)),
    ("gpt2", GPT2 | dict(positions="sinusoidal", activation="relu", tie_head=True, n_kv_head=2)),
]
TEXTS = [*stories(2), "def f():\n\treturn 12345  # é 🧪\r\n  ", " zyzzyva, zyzzyvas", "<de"]


@pytest.mark.parametrize(("architecture", "design"), DESIGNS)
def test_a_full_context_has_the_same_logits_there_and_back(architecture, design):
    run = random_run("run", **design)
    call("export", out_dir="run", format="hf", to="hf")
    theirs, info = transformers.AutoModelForCausalLM.from_pretrained("hf", output_loading_info=True)
    assert theirs.config.model_type == architecture and not any(info.values())
    assert theirs.config.vocab_size == len(run.tokenizer) and len(run.tokenizer) % 64
    ids = torch.randint(len(run.tokenizer), (2, run.model_config.block_size))
    ours = run.load_model()(ids)
    torch.testing.assert_close(theirs(ids).logits, ours, atol=1e-4, rtol=0)
    theirs.save_pretrained("hf")  # so that what is read back was written by transformers
    back = chosen_run(RunChoice(init_from="hf"))
    torch.testing.assert_close(back.load_model()(ids), ours, atol=1e-4, rtol=0)
    assert back.tokenizer.encode(TEXTS, True) == run.tokenizer.encode(TEXTS, True)


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_the_tokenizer_gives_our_prompts_ids(kind):
    random_run("run", kind=kind)
    call("vocab", "extend", out_dir="run", words="zyzzyva" if kind == "bpe" else "é", to="more")
    call("export", out_dir="more", to="hf")
    theirs, ours = transformers.AutoTokenizer.from_pretrained("hf"), Run("more").tokenizer
    assert theirs(TEXTS).input_ids == [ours.encode_prompt(text) for text in TEXTS]
    assert (len(theirs), theirs.pad_token_id) == (len(ours), ours.pad_token_id)


def test_a_tuned_model_answers_and_stops_offline_in_a_fresh_process(tuned):
    call("export", out_dir=tuned.folder, format="hf", to="hf")
    program = """
import json, os
os.environ["HF_HUB_OFFLINE"] = "1"
from transformers import pipeline
write, chat = pipeline("text-generation", "hf"), [{"role": "user", "content": "Who?"}]
ids = write.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
print(json.dumps([ids, write(chat, do_sample=False, max_new_tokens=30)[0]["generated_text"]]))
"""
    ids, messages = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert ids == Chat(tuned.tokenizer).encode_prompt(messages[:1])
    assert messages[1]["content"] == tuned.pairs["Who?"]


def test_the_model_card_has_data_scores_and_settings_but_no_path(trained):
    call("export", out_dir=trained.folder, to="hf")
    card = Path("hf/README.md").read_text()
    assert "| s.txt | 100% |" in card and "| `n_layer` | 2 |" in card
    assert f"{trained.read_metrics()[-1]['val_bits_per_byte']:.3f}" in card
    assert str(trained.folder.parent) not in card
    with pytest.raises(UserError, match="would be overwritten"):
        call("export", out_dir=trained.folder, to="hf")


@pytest.mark.parametrize(
    ("design", "to", "setting"),
    [
        (dict(activation="relu2"), "hf", "activation=relu2"),
        (dict(bias=True), "hf", "bias=True"),
        (dict(positions="learned"), "hf", "qk_norm=True"),
        (dict(kind="word"), "hf", "tokenizer=word"),
        (dict(kind="unigram"), "a.gguf", "tokenizer=unigram"),
        (dict(kind="char"), "a.gguf", "tokenizer=char"),
        (dict(activation="geglu"), "a.gguf", "activation=geglu"),
    ],
)
def test_what_has_no_exact_match_is_refused_by_name(design, to, setting):
    random_run("run", **design)
    with pytest.raises(UserError, match=f"{setting} is in the way"):
        call("export", out_dir="run", to=to)
    assert [path.name for path in Path().iterdir()] == ["run"]


@pytest.mark.parametrize("to", ["hf", "model.gguf"])
def test_an_edited_model_is_caught_by_the_exports_own_check(monkeypatch, to):
    monkeypatch.setattr(GPT, "embed", lambda self, ids, _: 2 * self.embedding(ids))
    random_run("run")
    with pytest.raises(UserError, match="transformers' logits differ"):
        call("export", out_dir="run", to=to)
    assert not Path(to).exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "model_type is mamba"),
        ({"vocab_size": 2_000_000}, "2,000,000 is too large"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "rope scaling, dynamic"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 0.7}}, "mscale=0.7"),
        ({"num_hidden_layers": 3}, "weights lack model.layers.2"),
    ],
)
def test_a_model_that_ours_cannot_equal_is_refused(change, message):
    random_run("run")
    call("export", out_dir="run", to="hf")
    config = Path("hf/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=f"hf cannot be loaded.*{message}"):
        call("sample", init_from="hf")


def test_an_imported_model_trains_further(stories_file):
    base = train(stories_file, "base", max_iters=60, **GPT2)
    call("export", out_dir="base", to="hf")
    call(
        "train",
        "tiny",
        init_from="hf",
        data=stories_file,
        max_iters=5,
        block_size=16,
        out_dir="more",
    )
    assert Run("more").settings.optimizer == "adamw"
    assert Run("more").read_metrics()[-1]["loss"] < base.read_metrics()[-1]["loss"] + 0.4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_match_transformers(name):
    hub_file(name, "model.safetensors")
    run, text = chosen_run(RunChoice(init_from=name)), (ROOT / "LICENSE").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    assert run.tokenizer.encode_prompt(text) == ids[0].tolist()
    with torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")(
            ids
        ).logits
        ours = run.load_model()(ids)[..., : theirs.size(-1)]
    # Logits of up to 100 are themselves only good to about 1e-4 in float32.
    assert (ours - theirs).abs().max() < 3e-4
