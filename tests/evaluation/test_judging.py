import json
from difflib import SequenceMatcher
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import call, stories, train, write_documents, write_lines
from slmkit.common.errors import UserError
from slmkit.evaluation import instructions, report, samples
from slmkit.evaluation.choices import log_likelihoods
from slmkit.evaluation.questions import Question


@given(seed=st.integers(0, 999))
def test_the_longest_copy_is_difflibs(seed):
    rng = np.random.default_rng(seed)
    corpus, written = (
        rng.integers(2, size=300),
        [rng.integers(2, size=n).tolist() for n in (3, 20, 30)],
    )
    matchers = (SequenceMatcher(None, corpus.tolist(), ids, autojunk=False) for ids in written)
    longest = max(matcher.find_longest_match().size for matcher in matchers)
    found = samples.longest_copy(written, [corpus[:200], corpus[170:], corpus[:2]])
    assert len(found) == (longest if longest >= 8 else 0) and bytes(found) in bytes(corpus.tolist())


def test_python_is_parsed_and_never_run(trained, monkeypatch):
    written = [
        (" os\nopen('ran', 'w')", True),
        (" f(:", True),
        (" A: pass\nx = (", False),
        (" a", False),
    ]
    monkeypatch.setattr(samples, "write", lambda *_: written)
    assert samples.python_that_parses(None, trained.tokenizer, 4, 9) == 0.5
    assert not Path("ran").exists()


def test_choices_are_scored_by_the_sum_of_their_tokens_log_probabilities(trained):
    t, model = trained.tokenizer, trained.load_model()
    questions = [
        Question("Ada hid", ["the red boat.", "Ben"], 0),
        Question("", ["Ada hid", "hid"], 0),
    ]
    for question, scores, *_ in log_likelihoods(model, t, questions):
        for choice, score in zip(question.choices, scores, strict=True):
            ids = torch.tensor(t.encode_prompt(f"{question.context} {choice}".strip()))
            each = model(ids[None, :-1])[0].log_softmax(1).gather(1, ids[1:, None])
            assert score == pytest.approx(
                each[len(t.encode(question.context)) :].sum().item(), abs=1e-3
            )


def test_accuracy_on_files_for_two_runs_side_by_side(trained, stories_file):
    pairs = [
        {"sentence_good": f"{n} hid the red boat.", "sentence_bad": f"{n} the hid boat red."}
        for n in ("Ada", "Ben")
    ]
    choices = [
        {"question": "Ada hid", "choices": ["Ben", "the"], "answer": a} for a in (1, "B", "the", 0)
    ]
    files = f"{write_lines('p.jsonl', pairs)},{write_lines('c.jsonl', choices)}"
    flags = dict(
        out_dir=f"{trained.folder},{train(stories_file, 'raw', max_iters=1).folder}", choices=files
    )
    good, raw = json.loads(
        call("evaluate", **flags, data=stories_file, samples=4, max_new_tokens=300, json=True)
    )
    assert [score["accuracy"] for score in good["choices"].values()] == [1.0, 0.75]
    assert good["bits_per_byte"] < raw["bits_per_byte"]
    assert good["samples"]["longest_copy_tokens"] >= 8 > raw["samples"]["longest_copy_tokens"]
    assert "75.0% (30.1% to 95.4%)" in call("evaluate", **flags)


def test_an_answer_that_could_be_two_choices_is_named(trained):
    path = write_lines("c.jsonl", [{"question": "1 + 0?", "choices": ["1", "0"], "answer": "1"}])
    with pytest.raises(UserError, match="line 1: the answer '1' must name one choice"):
        call("evaluate", out_dir=trained.folder, choices=path)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, text):
        self.text += text


def test_the_report_stands_alone_and_text_stays_text(trained):
    path = write_documents("a&lt;.txt", [f"<script>{text}" for text in stories(200)] + [""])
    run = train(path, "run")
    page, last = Page("run/report.html"), run.read_metrics()[-1]
    assert "script" not in page.tags and page.attributes.isdisjoint({"src", "href"})
    assert (
        page.tags.count("svg") == 7 and "a&lt;.txt" in page.text and "dropped 1 empty" in page.text
    )
    assert last["samples"][0]["prompt"].startswith("<script>")
    assert last["samples"][0]["prompt"] in page.text and f"{last['val_loss']:.3f}" in page.text
    assert str(Path.cwd()) not in page.text

    call("evaluate", out_dir=f"run,{trained.folder}", report="both.html")
    assert Page("both.html").tags.count("polyline") == 2 * page.tags.count("polyline")


def test_the_report_draws_the_drills_apart(stories_file):
    flags = dict(copy_drills_until=0.9, warmup_iters=10, batch_size=1, eval_interval=999)
    train(stories_file, "run", max_iters=500, **flags)
    run = train(stories_file, "run", max_iters=505, **flags)  # a later stage has no drills

    def drawn(title):
        (found,) = (c for c in report._charts([report.facts(run)]) if c and c["title"] == title)
        return [y for _, y in found["lines"][0][0].points]

    losses = [row["loss"] for row in run.read_metrics()]
    assert drawn("Loss on the first steps' copying drills") == losses[:110]
    assert drawn("Loss") == losses[110:]


def test_variety_sees_the_words_of_text_without_spaces():
    looping = samples.variety(["小猫跑到河边去" * 20])
    story = samples.variety(["小猫跑到河边去，看见一条鱼在水里慢慢地游。"])
    assert looping["repetition"] > 0.8 and looping["diversity"] < 0.2
    assert story == {"repetition": 0, "diversity": 1}


def test_asked_words_are_found_in_text_without_spaces():
    asked = instructions.words_asked(instructions.ask_for_story(["小猫", "月亮", "jump", "cat"]))
    assert instructions.words_used(asked, "那只小猫jumped到catalog上") == [True, False, True, False]
