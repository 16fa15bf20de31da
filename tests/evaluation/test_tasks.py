import json
import random
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import slmkit
from helpers import call, copy_benchmarks, random_model, random_run, stories, train
from slmkit import data
from slmkit.common.errors import UserError
from slmkit.evaluation.choices import score_questions
from slmkit.evaluation.questions import Question
from slmkit.evaluation.tasks.reading import read_task
from slmkit.inference import prefix_trees
from slmkit.inference.prefix_trees import Continuation, can_share_rows, score_continuations
from slmkit.model.gpt import MLP

MODELS = [random_model(), random_model(positions="learned"), random_model(value_tables=1)]


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    return copy_benchmarks(tmp_path_factory.mktemp("hub"))


def read(copies, name, shots=0, limit=None):
    return read_task(name, data.Places(Path("cache"), copies), shots, limit)


@torch.no_grad()
def plain_score(model, ids, scored):
    logprobs = model(torch.tensor([ids[:-1]]))[0, -scored:].log_softmax(1)
    wanted = ids[-scored:]
    return logprobs[range(scored), wanted].sum().item(), logprobs.argmax(1).tolist() == wanted


@given(st.integers(0, 999), st.sampled_from(MODELS))
def test_shared_rows_score_as_each_sequence_does_alone(seed, model):
    rng, sequences = random.Random(seed), [[1, 2]]
    for _ in range(rng.choice([3, 30])):  # twins, and ones that begin others, too
        start = rng.choice(sequences)[: rng.randrange(2, 20)]
        sequences.append(start + rng.choices(range(70), k=rng.randrange(7)))
    rows = [Continuation(ids, rng.randrange(1, len(ids))) for ids in sequences]
    totals, greedy = zip(*(plain_score(model, *row) for row in rows), strict=True)
    found = score_continuations(model, rows)
    assert found[0] == pytest.approx(totals, abs=1e-3) and found[1].tolist() == list(greedy)


def test_a_shared_context_is_read_once(monkeypatch):
    sizes, model = [], random_model()
    model.embedding.register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel()))
    rows = [Continuation([*range(20), n, 5], 2) for n in range(4)]
    whole = score_continuations(model, rows)[0]
    assert sizes == [20 + 4]
    monkeypatch.setattr(prefix_trees, "SHORTEST_ROW", 0)
    monkeypatch.setattr(prefix_trees, "batch_tokens", lambda _: 2)
    more = [Continuation([*range(n, n + 22)], 3) for n in (1, 2)]
    assert score_continuations(model, more + rows)[0][2:] == pytest.approx(whole, abs=1e-4)


def test_a_model_that_mixes_neighbours_shares_no_rows(trained, monkeypatch):
    model, real = trained.load_model(), MLP.forward
    assert can_share_rows(model)

    def shifting(mlp, x, rows=None):
        return real(mlp, x + torch.nn.functional.pad(x, (0, 0, 1, -1)), rows)

    monkeypatch.setattr(MLP, "forward", shifting)
    assert not can_share_rows(model)


def test_prompts_are_worded_as_the_harness_words_them(copies):
    assert read(copies, "hellaswag")[0] == ("Boats: Ada 0 rows.  She", ["sinks. ", "sings"], 1, "")
    assert read(copies, "arc_easy")[0] == ("Question: Why 0?\nAnswer:", ["so", "no", "ok"], 2, "")
    assert read(copies, "piqa")[0] == ("Question: Open 0\nAnswer:", ["pull", "wait"], 0, "")
    assert read(copies, "winogrande")[0] == ("", ["So 0 Ada", "So 0 Ben"], 1, "won.")
    assert read(copies, "lambada")[0] == ("0: Ada hid the", ["boat"], 0, "")
    assert read(copies, "blimp", limit=1)[0] == ("", [" Ada hid 0.", " Hid Ada 0."], 0, "")
    assert len(read(copies, "blimp", shots=3, limit=2)) == 2 * 67
    first, second = read(copies, "mmlu", shots=1, limit=1)
    assert first.context == (
        "The following are multiple choice questions (with answers) about old art.\n\n"
        "dev 0?\nA. w\nB. x\nC. y\nD. z\nAnswer: D\n\ntest 0?\nA. w\nB. x\nC. y\nD. z\nAnswer:"
    )
    assert "about law.\n\ndev 1?" in second.context


def test_examples_are_solved_and_never_the_question_itself(copies):
    for question in read(copies, "lambada", shots=5):
        assert sorted(re.findall(r"\d", question.context)) == list("012345")
        assert question.context.count("the boat\n\n") == 5
    choices = read(copies, "winogrande", shots=1)[0].choices
    assert all(re.fullmatch(r"So \d Ben won.\n\nSo 0 \w+", choice) for choice in choices)
    with pytest.raises(UserError, match="at most 3 for cais/mmlu"):
        read(copies, "mmlu", shots=4)


def test_a_last_word_counts_only_if_it_is_written_whole(trained):
    lm, prompt = slmkit.load(trained.folder), "Ada hid"
    word = lm.generate(prompt, max_new_tokens=1, temperature=0, token_healing=False).strip()
    questions = [Question(prompt, [answer], 0) for answer in (word, word + "x", "Ben", word)]
    card = score_questions(lm.model, lm.tokenizer, questions, "")
    assert (card["accuracy"], card["chance"]) == (0.5, 0)


def test_scores_stand_beside_chance_with_a_centred_average(trained, copies):
    flags = dict(out_dir=trained.folder, tasks="ARC-Easy,lambada,winogrande", hub_dir=copies)
    card = json.loads(call("evaluate", **flags, json=True))
    arc, lambada, winogrande = card["tasks"].values()
    assert [arc["chance"], lambada["chance"], winogrande["chance"]] == pytest.approx(
        [1 / 3, 0, 0.5]
    )
    centred = [(arc["accuracy_norm"] - 1 / 3) * 1.5, lambada["score"], 2 * winogrande["score"] - 1]
    assert card["centred_average"] == pytest.approx(sum(centred) / 3) and "loss" not in card
    assert re.search(
        r"arc_easy: chance +33.3%(.|\n)*centred average .* to ", call("evaluate", **flags)
    )
    with pytest.raises(UserError, match="no task helaswag; there are hellaswag"):
        call("evaluate", tasks="helaswag")
    with pytest.raises(UserError, match="need --tasks"):
        call("evaluate", shots=5)


def test_a_pretrained_model_is_scored_on_a_runs_test_text(trained):
    call("export", out_dir=random_run("other").folder, to="hf")
    ours, theirs = json.loads(call("evaluate", out_dir=trained.folder, init_from="hf", json=True))
    examples = trained.shards().documents("s.txt", "test")
    texts = [trained.tokenizer.decode(example.ids[1:-1]) for example in examples]
    assert theirs["bytes"] == ours["bytes"] and theirs["test_split"] == ours["test_split"]
    assert theirs["bits_per_byte"] == pytest.approx(slmkit.load("hf").score(texts)["bits_per_byte"])


def test_python_is_judged_only_after_training_on_it(trained):
    Path("code").mkdir()
    for number, story in enumerate(stories(20)):
        Path(f"code/{number}.py").write_text(f"story = {story!r}\n")
    coder = train("code", "coder", max_iters=1)
    call(
        "train", "tiny", init_from="coder", data=trained.settings.data[0], out_dir="on", max_iters=1
    )
    runs = f"{trained.folder},{coder.folder},on"
    cards = json.loads(call("evaluate", out_dir=runs, samples=1, max_new_tokens=2, json=True))
    assert ["python_parses" in card["samples"] for card in cards] == [False, True, True]


def test_the_share_of_the_peak_is_logged(monkeypatch, stories_file):
    monkeypatch.setattr("slmkit.training.log.peak_flops", lambda *_: 1e10)
    run = train(stories_file, "run", max_iters=2)
    row = run.read_metrics()[-1]
    weights = 13 * 32 * 32 + 384 * 32
    flops = row["tokens_per_second"] * (6 * weights + 12 * 32 * 32)
    assert row["mfu"] == pytest.approx(flops / 1e10, abs=1e-4)
