import io
import re
import shlex
import sys
from pathlib import Path

from docs.reference import reference
from helpers import ROOT, call, chats, preference_pairs, stories, write_documents, write_lines

PAGES = [ROOT / "README.md"]
PAGES += [
    ROOT / f"docs/{name}.md"
    for name in "training data tokenizers evaluation chat export extending python".split()
]
PAGES += [ROOT / "docs/longer.md", ROOT / "docs/experiments.md", ROOT / "docs/post-training.md"]
PAGES += [ROOT / "docs/recipes.md"]


def test_the_settings_reference_is_current():
    assert (ROOT / "docs/settings.md").read_text("utf-8") == reference(), "run `make docs`"


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, heading in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
        ):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if heading:
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
                assert heading in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


def test_the_documented_commands_and_programs_run(monkeypatch):
    """In order, with training cut to a few steps."""
    Path("my_notes").mkdir()
    for number, text in enumerate(stories(60)):
        Path(f"my_notes/{number}.md").write_text(f"# This is what they did with it\n\n{text}")
    Path("my_repo").mkdir()
    for number, text in enumerate(stories(60, 3)):
        Path(f"my_repo/{number}.py").write_text(f"def story():\n    return {text!r}\n")
    Path("book.txt").write_text("Über München läuft ein Zug. " * 9 + "\n\n".join(stories(60, 1)))
    write_documents("stories.txt", stories(99, 2))
    write_lines("chats.jsonl", chats(50))
    write_lines("pairs.jsonl", [{"sentence_good": "Ada hid.", "sentence_bad": "Hid Ada."}])
    write_lines("preferences.jsonl", preference_pairs(60))
    write_lines("sums.jsonl", [{"prompt": f"{n} + 1?", "answer": f"{n + 1}"} for n in range(60)])
    Path("prompts.txt").write_text("Once upon a\nAda hid the \n")
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    ran = 0
    for page in PAGES:
        for language, code in re.findall(r"(?s)```(sh|python)\n(.*?)```", page.read_text("utf-8")):
            if file := re.match(r"# (\w+\.py)\n", code):
                Path(file[1]).write_text(code)
                continue
            if language == "python":
                exec(code, {})
                continue
            for line in code.splitlines():
                _, script, *argv = shlex.split(line, comments=True)
                if script in ("train.py", "sweep.py"):
                    steps = 3 if "--max_iters=1000" in argv else 2
                    argv = [a for a in argv if "max_minutes" not in a] + [f"--max_iters={steps}"]
                assert call(script.removesuffix(".py"), *argv), line
                ran += 1
    assert ran >= 30


def test_a_search_for_the_usual_terms_finds_them():
    terms = (
        "learning rate, fine-tune, SFT, epoch, overfitting, mixed precision, gradient clipping, "
    )
    terms += "KV cache, GQA, PII, activation checkpointing, quantization, multi-GPU"
    pages = {page.name: page.read_text("utf-8").lower() for page in ROOT.glob("docs/*.md")}
    help_text = pages.pop("settings.md")
    for term in terms.lower().split(", "):
        assert term in help_text and term in " ".join(pages.values()), term
