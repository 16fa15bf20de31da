import math
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.torch import load_file

from helpers import SMALL, call, stories, train, write_documents
from slmkit.common.errors import UserError
from slmkit.model import ModelError
from slmkit.runs.run import Run
from slmkit.settings.config_file import read_settings
from slmkit.settings.request import Settings
from slmkit.training.planning import sizing
from slmkit.training.validation import overfitting_notice


def settings(*flags, config="tiny"):
    return read_settings([config, *flags], "")[1]


def test_flags_lie_over_the_config_however_they_are_typed():
    s = settings(
        "--n-layer", "5", "--bias", "--compile=false", "--max_iters=1e3", "--dtype=Float16"
    )
    assert (s.n_layer, s.bias, s.compile, s.max_iters, s.dtype) == (5, True, False, 1000, "float16")
    assert settings("--max_minutes=2").max_iters is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--n_layers=2", "unknown setting n_layers; did you mean n_layer"),
        ("--n_layer=2.5", "n_layer must be an integer"),
        ("--n_layer=0", "n_layer must be above 0"),
        ("--learning_rate=nan", "learning_rate must be a number"),
        ("--dropout=1", "dropout is a share"),
        ("--optimizer=sgd", "optimizer must be adamw, muon or the path"),
        ("--n_embd=50 --n_head=4", "n_embd=50 must be a multiple of n_head=4"),
        ("--learning_rate=0.001 --min_lr=0.01", "min_lr=0.01 is above learning_rate"),
        ("--min_lr=5", "min_lr=5.0 is above learning_rate"),
        ("--vocab_size=1048577", "at most 1,048,576"),
        ("--max_iters=5 --max_minutes=1", "not both"),
        ("--tokenizer=bep", "tokenizer must be bpe"),
        ("--activation=tanh", "activation must be one of"),
        ("--device=cuda:99", "not available"),
    ],
)
def test_a_mistake_names_its_setting_and_leaves_no_run(flags, message, stories_file):
    with pytest.raises((UserError, ModelError), match=message):
        call("train", "tiny", *flags.split(), data=stories_file)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [("n_layer = 2\nn_head = two", "line 2: NameError"), ("batchsize = 2", "mean batch_size")],
)
def test_a_mistake_in_a_config_names_the_file(text, message):
    Path("mine.py").write_text(text)
    with pytest.raises(UserError, match=f"mine.py.*{message}"):
        settings(config="mine.py")


def test_training_learns_and_logs_every_step(trained):
    rows = trained.read_metrics()
    assert [row["step"] for row in rows] == list(range(1, 121))
    # A sentence is one of 6,400, in about six tokens.
    assert rows[0]["loss"] > 5.5 and math.log(6400) / 8 < rows[-1]["val_loss"] < 2.0
    assert trained.best_loss() == min(row["val_loss"] for row in rows if "val_loss" in row)


def test_micro_batches_and_accumulation_change_neither_the_losses_nor_the_warmup(stories_file):
    layouts = [{}, dict(micro_batch_size=3), dict(batch_size=2, gradient_accumulation_steps=4)]
    runs = [
        train(stories_file, f"run{number}", max_iters=8, warmup_iters=4, **flags).read_metrics()
        for number, flags in enumerate(layouts)
    ]
    for rows in runs:
        assert [r["loss"] for r in rows] == pytest.approx([r["loss"] for r in runs[0]], abs=2e-3)
        assert [round(r["lr"] / rows[3]["lr"], 6) for r in rows[:4]] == [0.25, 0.5, 0.75, 1]


def test_an_open_length_is_capped_in_epochs_and_an_explicit_one_is_not(capsys):
    path = write_documents("a.txt", stories(20))
    run = train(path, "capped", max_iters="none", max_passes=4, vocab_size=8000)
    tokens = run.config["prepared"]["tokens"]["train"]
    assert run.settings.max_iters == 4 * tokens // 256
    assert run.settings.vocab_size == len(run.tokenizer) < 500
    assert "too small for vocab_size=8,000" in capsys.readouterr().err
    assert train(path, "explicit", max_iters=30, max_passes=1).settings.max_iters == 30


def test_an_open_length_follows_the_parameters(stories_file):
    run = train(stories_file, "run", max_iters="none", tokens_per_parameter=0.1)
    assert run.settings.max_iters == run.model_config.matrix_parameters // 2560
    assert Settings().tokens_per_parameter == 20


def test_without_a_compiler_training_says_so_and_runs(stories_file, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr("slmkit.training.planning.machine.COMPILE_FROM_SECONDS", 0)
    assert not train(stories_file, "run", max_iters=2).settings.compile
    assert "cpu, float32, not compiled" in capsys.readouterr().err
    with pytest.raises(UserError, match="no compiler"):
        train(stories_file, "other", compile=True)


def test_init_from_takes_the_shape_tokenizer_and_weights(trained):
    path = write_documents("a.txt", stories(50, seed=9))
    call("train", "tiny", init_from=trained.folder, data=path, max_iters=2, out_dir="run")
    run = Run("run")
    assert (run.model_config, run.tokenizer.digest) == (
        trained.model_config,
        trained.tokenizer.digest,
    )
    assert run.read_metrics()[0]["loss"] < 2.2


def test_a_larger_budget_never_gets_a_smaller_model_and_explicit_settings_win():
    budgets = [1e11 * 30 * 2**n for n in range(14)]
    sizes = [sizing.choose_model(Settings(), b, sizing.Text()) for b in budgets]
    counts = [config.matrix_parameters for config in sizes]
    assert counts == sorted(counts) and counts[-1] > 20 * counts[0]
    assert all(config.n_embd % 32 == 0 for config in sizes)
    assert sizing.choose_model(Settings(), budgets[-1], sizing.Text(500_000)).n_embd <= 128
    chosen = sizing.choose_model(
        replace(Settings(), n_layer=9, n_head=5), budgets[5], sizing.Text()
    )
    assert (chosen.n_layer, chosen.n_head, chosen.n_embd % 5) == (9, 5, 0)


def test_mlp_ratio_scales_with_the_width_and_yields_to_n_hidden():
    def get_hidden_size(*flags):
        return sizing.choose_model(settings(*flags, config="slm"), 0, sizing.Text()).hidden_size

    assert get_hidden_size() == 768
    assert get_hidden_size("--n_embd=128") == 192
    assert get_hidden_size("--n_hidden=1000") == 1000


def test_mlp_ratio_cannot_contradict_a_base(trained, stories_file):
    flags = dict(data=stories_file, init_from=trained.folder, max_iters=1, mlp_ratio=1.5)
    with pytest.raises(UserError, match="mlp_ratio must stay 3"):
        call("train", "slm", **flags)


@pytest.mark.parametrize("width", [32, 48, 80, 512])
def test_the_chosen_heads_leave_room_for_induction_heads(width):
    model = sizing.choose_model(settings(f"--n_embd={width}", config="slm"), 0, sizing.Text())
    assert model.n_head >= 2


def test_fixed_prenorm_gains_stay_one_while_the_other_gains_learn(stories_file):
    weights = load_file(train(stories_file, "run", train_prenorm_gains=False).final)
    gains = {name: weight for name, weight in weights.items() if name.endswith("norm.weight")}
    fixed = {name for name, weight in gains.items() if weight.unique().numel() == 1}
    assert fixed == {"blocks.0.attention_norm.weight", "blocks.0.mlp_norm.weight"}


def test_long_documents_get_long_rows_if_the_model_can_copy():
    def context(document_size, flops=5e13, **flags):
        text = sizing.Text(1e8, document_size)
        return sizing.choose_model(Settings(**flags), flops, text).block_size

    assert context(9000, induction_heads=True) == 512
    assert [context(9000, flops, induction_heads=True) for flops in (4e12, 1.3e13)] == [256, 512]
    assert context(800, induction_heads=True) == context(9000) == 256


def test_a_preset_with_tables_goes_on_from_a_base_without(trained, stories_file):
    flags = dict(data=stories_file, init_from=trained.folder, max_iters=2, device="cpu")
    call("train", "laptop", out_dir="run", **flags)
    assert Run("run").model_config == trained.model_config
    with pytest.raises(UserError, match="value_tables must stay 0"):
        call("train", "laptop", out_dir="other", value_tables=3, **flags)


def test_a_timed_run_sizes_itself(stories_file):
    call(
        "train",
        "laptop",
        data=stories_file,
        max_minutes=0.01,
        out_dir="run",
        device=SMALL["device"],
    )
    assert len(Run("run").read_metrics()) == Run("run").settings.max_iters > 0


def test_the_notice_when_validation_parts_from_training():
    assert overfitting_notice(2.0, 2.1, 2.2) is None
    assert "risen from 2.200 to 2.400" in overfitting_notice(2.0, 2.4, 2.2)
    assert "overfitting" in overfitting_notice(1.0, 2.19, 2.2)
    assert (
        overfitting_notice(7.0, 10.2, 11.4) is overfitting_notice(7.0, 11.4, float("inf")) is None
    )


@pytest.mark.parametrize(
    "typed, meant",
    dict(
        learnig_rate="learning_rate", BatchSize="batch_size", dropuot="dropout", sead="seed",
        epochs="max_passes", gradient_checkpointing="recompute", n_embed="n_embd",
        colour=None, model=None, verbose=None, lr_decay_iters=None, eval_iters=None, beta2=None,
        log_interval=None, max_samples=None, prompt=None,
    ).items(),
)  # fmt: skip
def test_only_a_near_miss_gets_a_guess(typed, meant):
    with pytest.raises(UserError, match=f"did you mean {meant}[?]" if meant else "list them all"):
        read_settings(["tiny", f"--{typed}=1"], "")
