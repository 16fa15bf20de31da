"""A small corpus that needs no download: text that comes with Python, and generated stories."""

import ast
import importlib.metadata
import re
import sysconfig
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from .document import Document
from .errors import DataError
from .storage import fingerprint
from .story_generator import PLOTS, generate_stories

PREFIX = "builtin:"
STORIES = 3000  # about what config/tiny.py reads, so that it need not repeat them
PACKAGES = ". asyncio collections email http importlib logging multiprocessing unittest".split()
PACKAGES += "urllib xml/dom xml/etree xml/sax".split()
LONGEST_FUNCTION = 12  # lines
_HARD_TO_LEARN = re.compile(r"#|[A-Z]{4}|[\"'].{16,}[\"']")  # comments, constants and messages


def _stories() -> Iterator[Document]:
    return map(Document, generate_stories(STORIES))


def _python() -> Iterator[Document]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        if path.stat().st_size < 50_000 and not path.name.startswith("_sysconfigdata"):
            yield Document(path.read_text(encoding="utf-8", errors="replace"), "python")


def _library_files() -> list[Path]:
    library = Path(sysconfig.get_path("stdlib"))
    return [p for folder in PACKAGES for p in sorted(library.joinpath(folder).glob("*.py"))]


def _functions() -> Iterator[Document]:
    """The standard library's short functions and methods, without docstrings and comments."""
    for path in _library_files():
        source = path.read_text(encoding="utf-8", errors="replace")
        lines, top = source.split("\n"), ast.parse(source).body
        members = [member for node in top if isinstance(node, ast.ClassDef) for member in node.body]
        for function in (node for node in top + members if isinstance(node, ast.FunctionDef)):
            docstring = _line_numbers(function.body[0]) if ast.get_docstring(function) else ()
            own = (lines[number] for number in _line_numbers(function) if number not in docstring)
            code = [line for line in own if line.strip() and not line.lstrip().startswith("#")]
            text = textwrap.dedent("\n".join(code)) + "\n"
            dedented = text.startswith("def ")  # a string of several lines can prevent that
            if dedented and 2 <= len(code) <= LONGEST_FUNCTION and not _HARD_TO_LEARN.search(text):
                yield Document(text, "python")


def _line_numbers(node: ast.stmt) -> range:
    return range(node.lineno - 1, node.end_lineno or 0)


def _help() -> Iterator[Document]:
    from pydoc_data.topics import topics

    return map(Document, topics.values())


def _markdown() -> Iterator[Document]:
    """The descriptions of this project's own dependencies. Other packages come and go, and would
    change the data under an unfinished run."""
    names = "filelock huggingface_hub ftfy numpy pyarrow safetensors sentencepiece sympy"
    for name in f"{names} fsspec jinja2 tiktoken tokenizers torch typing_extensions wandb".split():
        for package in list(importlib.metadata.distributions(name=name))[:1]:
            about = package.metadata.json
            if "markdown" in about.get("description_content_type", ""):
                yield Document(str(about.get("description", "")))


@cache
def documents(address: str) -> list[Document]:
    readers = {"stories": _stories, "python": _python, "help": _help, "markdown": _markdown}
    readers["functions"] = _functions
    name = address.removeprefix(PREFIX)
    if name not in readers:
        raise DataError(f"{address} is not built in; there are {', '.join(readers)}")
    return list(readers[name]())


def digest(address: str) -> str:
    """Of what the documents are made from, which is quicker than making them."""
    if address == f"{PREFIX}stories":
        return fingerprint(PLOTS.read_text(encoding="utf-8"))
    if address == f"{PREFIX}functions":
        return fingerprint([path.read_bytes() for path in _library_files()])
    return fingerprint(documents(address))
