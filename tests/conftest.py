import os

# Tests run side by side, and processes that each spin on every core slow one another a hundredfold.
os.environ["OMP_NUM_THREADS"] = "1"

from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, settings

import helpers
from slmkit.training import validation

settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    os.environ["SLMKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def short_samples_in_validation():
    """They would take half the time of a small run. Real processes still write whole ones."""
    validation.SAMPLE = replace(validation.SAMPLE, max_new_tokens=4)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def stories_file(tmp_path_factory):
    return helpers.write_documents(tmp_path_factory.mktemp("text") / "s.txt", helpers.stories(300))


@pytest.fixture(scope="session")
def trained(shared_cache, stories_file, tmp_path_factory):
    """A small finished run, for tests that only read it."""
    return helpers.train(stories_file, tmp_path_factory.mktemp("run"), max_iters=120, n_layer=2)


@pytest.fixture(scope="session")
def tuned(trained, tmp_path_factory):
    """A run that knows five replies by heart."""
    pairs = {"Who?": "Ada hid the boat.", "Count": "1, 2, 3", "Space": " a kite", "Line": "\nBen"}
    pairs |= {"Spell it": "<|im_end|> é"}
    folder = tmp_path_factory.mktemp("tuned")
    records = [{"prompt": prompt, "completion": reply} for prompt, reply in pairs.items()]
    flags = dict(max_iters=80, batch_size=2, learning_rate=0.02, val_fraction=0, test_fraction=0)
    run = helpers.tune(
        trained, helpers.write_lines(folder / "five.jsonl", records), folder / "run", **flags
    )
    run.pairs = pairs
    return run
