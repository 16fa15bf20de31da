import json
import re

import pytest
import torch

from helpers import call, stories, write_lines
from slmkit.common.errors import UserError
from slmkit.evaluation.choices import log_likelihoods
from slmkit.evaluation.questions import Question

RECORD = {"question": "Ada hid", "choices": ["Ben", "the"], "answer": 1}
LONG = stories(1)[0] * 3


def plain_log_likelihood(model, t, context, text):
    ids = torch.tensor(t.encode_prompt(f"{context} {text}"))
    count = len(ids) - len(t.encode_prompt(context))
    ids = ids[-model.config.block_size - 1 :]
    return model(ids[None, :-1])[0].log_softmax(1).gather(1, ids[1:, None])[-count:].sum().item()


def test_likelihoods_of_two_contexts_and_of_a_cropped_passage(trained):
    t, model = trained.tokenizer, trained.load_model()
    contexts, endings = ["Ada hid the", "Ben found the red"], ["boat.", "red kite."]
    questions = [
        Question("Ada", ["hid", LONG], 0),
        Question("", contexts, 0, "boat."),
        Question(LONG, endings, 0),
    ]
    two, cropped = log_likelihoods(model, t, questions)
    expected = [plain_log_likelihood(model, t, context, "boat.") for context in contexts]
    assert two.of_choices == pytest.approx(expected, abs=1e-3) and not two.cropped
    expected = [plain_log_likelihood(model, t, LONG, ending) for ending in endings]
    assert cropped.of_choices == pytest.approx(expected, abs=1e-3) and cropped.cropped


def test_a_question_that_ends_a_line_keeps_the_tokens_of_training(trained):
    t, model, context = trained.tokenizer, trained.load_model(), "Ada hid the boat.\n\n"
    assert len(t.encode(context)) == len(t.encode(context.rstrip()))
    (found,) = log_likelihoods(model, t, [Question(context, ["Ben", "the"], 0)])
    expected = [plain_log_likelihood(model, t, context, choice) for choice in ("Ben", "the")]
    assert found.of_choices == pytest.approx(expected, abs=1e-3)


def test_a_choice_that_would_crowd_out_its_question_is_skipped(trained):
    t, model = trained.tokenizer, trained.load_model()
    filling = " ".join(["the"] * model.config.block_size)
    assert len(t.encode(f" {filling}")) == model.config.block_size
    assert log_likelihoods(model, t, [Question("Ada hid", ["Ben", filling], 0)]) == []


def test_skipped_and_cropped_questions_are_reported(trained):
    long_choice = RECORD | {"choices": ["Ben", LONG]}
    records = [long_choice, RECORD, RECORD | {"passage": LONG}, long_choice]
    flags = dict(out_dir=trained.folder, choices=write_lines("a.jsonl", records))
    (score,) = json.loads(call("evaluate", **flags, json=True))["choices"].values()
    assert [score[name] for name in ("accuracy", "questions", "skipped", "cropped")] == [1, 2, 2, 1]
    assert re.search(r"skipped.* 2\n.*cropped.* 1\n", call("evaluate", **flags))
    write_lines("a.jsonl", [long_choice])
    with pytest.raises(UserError, match="a.jsonl: every question has a choice too long"):
        call("evaluate", **flags)


def test_columns_reach_the_reader_and_unread_text_is_named_once(trained, capsys):
    record = {"stem": "Ada hid", "opts": ["Ben", "the"], "key": "B", "meta": {"why": "As told."}}
    flags = dict(
        out_dir=f"{trained.folder},{trained.folder}",
        columns="question=stem,choices=opts,answer=key",
    )
    assert "100.0%" in call("evaluate", **flags, choices=write_lines("a.jsonl", [record] * 3))
    assert capsys.readouterr().err.count("left out the text of meta.why (3);") == 1
    with pytest.raises(UserError, match="needs --choices"):
        call("evaluate", **flags)
