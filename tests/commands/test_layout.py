"""The shape of the code, where import-linter does not look."""

import ast
import graphlib
from collections import Counter

from helpers import ROOT

PACKAGES = [path.parent for path in ROOT.glob("*/__init__.py") if path.parent.name != "bench"]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in PACKAGES
    for path in package.rglob("*.py")
}


def imported_by(path):
    """Anywhere in the file: in functions, and for type checking, too."""
    folder = path.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            above = folder[: len(folder) - node.level + 1] if node.level else ()
            module = ".".join([*above, *filter(None, [node.module])]).removeprefix("slmkit")
            for alias in node.names:
                name = f"{module}.{alias.name}".strip(".")
                yield name if name in FILES else module.strip(".")


def test_no_files_import_each_other_even_by_way_of_others():
    graph = {name: set(imported_by(path)) & FILES.keys() for name, path in FILES.items()}
    assert "training.step" in graph["training.loop"] and "model.gpt" in graph["model"]
    graphlib.TopologicalSorter(graph).prepare()


def test_no_folder_is_a_long_flat_list():
    sizes = Counter(path.parent for path in FILES.values() if path.stem != "__init__")
    assert max(sizes.values()) <= 16, sizes.most_common(1)


def test_the_reading_path_is_short_and_free_of_tricks():
    names = "train.py training/loop.py training/step.py model/gpt.py model/attention.py".split()
    text = "".join((ROOT / name).read_text("utf-8") for name in names).lower()
    assert text.count("\n") < 600
    assert not [word for word in ("drill", "shortlist", "sampled", "is_cpu") if word in text]
