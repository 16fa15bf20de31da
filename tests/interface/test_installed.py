"""The interface from the wheel, outside the checkout: in a program, a notebook and mypy."""

import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from helpers import ROOT, SMALL, stories

# It has no `if __name__ == "__main__"`, and enough text for worker processes to be started.
PROGRAM = f"""
import threading
import slmkit, slmkit.training.loop

print("started")

def job():
    lm = slmkit.train("config/tiny.py", data="notes", workers=2, **{SMALL})
    print(slmkit.__file__, len(lm.generate(["Ada", "Ben"], max_new_tokens=5)))

threading.Thread(target=job).start()
[thread.join() for thread in threading.enumerate()[1:]]
"""
CELLS = [
    f"import slmkit\nbase = slmkit.train('tiny', **{SMALL})\nbase",
    "def format_record(record):\n    return dict(prompt=record['text'][:9], completion='Yes')",
    "lm = slmkit.train('chat', data='builtin:stories', format_record=format_record, max_iters=3)",
    "for piece in lm.chat('Hello', stream=True, max_new_tokens=5):\n    print(piece, end='')",
    "try:\n    slmkit.load('nowhere')\nexcept slmkit.Error as error:\n    print(error)",
    "print(slmkit.__file__, base.score(['Some text.'])['bits_per_byte'] > 0)",
]


def run(*line, **options):
    return subprocess.run(line, capture_output=True, encoding="utf-8", timeout=200, **options)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    run(
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "-t",
        "wheel",
        "-d",
        folder,
        cwd=ROOT,
        check=True,
    )
    install = ["-m", "pip", "install", "--no-deps", "--no-index", f"--target={folder}"]
    run(sys.executable, *install, *folder.glob("*.whl"), check=True)
    return folder


@pytest.fixture(autouse=True)
def installed(site, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(site))


@pytest.mark.slow
def test_a_program_trains_in_a_thread_with_workers(site):
    Path("notes").mkdir()
    Path("notes/all.txt").write_text("\n<|endoftext|>\n".join(stories(3000, sentences=(99, 140))))
    Path("program.py").write_text(PROGRAM)
    done = run(sys.executable, "program.py")
    assert done.stdout == f"started\n{site / 'slmkit' / '__init__.py'} 2\n", done.stderr


@pytest.mark.slow
def test_a_notebook_trains_fine_tunes_and_chats(site):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": os.getcwd()}}).execute()
    printed = [str(cell.outputs) for cell in notebook.cells]
    assert "<slmkit.LanguageModel tiny-001" in printed[0] and "trained 3 steps" in printed[2]
    assert "no trained run in nowhere" in printed[4]
    assert site.name in printed[5] and "True" in printed[5]


@pytest.mark.slow
def test_a_type_checker_knows_the_results():
    lines = ["import slmkit", "lm = slmkit.load()", "reveal_type(lm.generate(['a']))"]
    Path("typed.py").write_text("\n".join([*lines, "lm.generate('a', temperature='hot')"]))
    report = run(sys.executable, "-m", "mypy", "typed.py").stdout
    assert "list[str]" in report.replace("builtins.", "") and "typed.py:4: error" in report
