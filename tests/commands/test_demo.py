"""The demo's data, and the walkthrough, whose run is the demo's."""

import os
import re

import nbformat
from nbclient import NotebookClient

import slmkit
from bench.demo import judge, words_of
from helpers import ROOT
from slmkit.data import builtin
from slmkit.data.curation.filters import parses_as_python
from slmkit.data.story_generator import generate_stories

WALKTHROUGH = ROOT / "docs/walkthrough.ipynb"


def test_the_walkthrough_runs_and_its_model_writes_english_and_python(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(WALKTHROUGH, 4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": os.getcwd()}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 4
    before, after = re.search(r"fell from (\S+) to (\S+)\.", str(outputs)).groups()
    assert float(after) < float(before)

    story_words = set(words_of(" ".join(generate_stories(2000))))
    scores = judge(slmkit.load("out/walkthrough"), story_words, temperature=0.5)
    assert scores["real words"] > 0.97 and scores["whole sentences"] > 0.97
    assert scores["functions that parse"] > 0.5


def test_the_files_that_the_walkthrough_names_exist():
    named = re.findall(r"`(\w+/[\w/]+\.py)`", WALKTHROUGH.read_text("utf-8"))
    assert len(named) > 10 and [name for name in named if not (ROOT / name).exists()] == []


def test_generated_stories_follow_their_seed_and_are_well_formed():
    stories = list(generate_stories(500, seed=1))
    assert stories == list(generate_stories(500, seed=1)) != list(generate_stories(500, seed=2))
    assert len(set(stories)) == 500
    for story in stories:
        assert re.fullmatch(r'[A-Z][A-Za-z ,.!?"\n]+[.!]', story) and story.count('"') % 2 == 0
        assert not re.search(r'  |\ba [aeiou]|[.!?]\s[a-z]|\."\s[a-z]', story), story
        assert not {"he", "she"} <= set(words_of(story))


def test_the_built_in_functions_are_whole_and_bare():
    texts = [document.text for document in builtin.documents("builtin:functions")]
    assert len(texts) > 3000 and all(text.startswith("def ") for text in texts)
    assert all(map(parses_as_python, texts)) and not any("#" in text for text in texts)
