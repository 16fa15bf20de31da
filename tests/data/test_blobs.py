import base64
import json
import random
import textwrap
import time
from pathlib import Path

import pytest

from helpers import corpus_of, texts_by_split
from slmkit.data import Curation, Document
from slmkit.data.curation.filters import Tally, curate
from slmkit.data.formats import texts


def encoded(size, seed=0):
    return base64.b64encode(random.Random(seed).randbytes(size)).decode()


def wrapped(blob, width=76, indent=""):
    return f"\n{indent}".join(textwrap.wrap(blob, width))


def curated(documents, **settings):
    tally = Tally()
    kept = curate(documents, Curation(**settings), tally)
    return "".join(document.text for document in kept), tally.changed["base64 blobs removed"]


BLOB = encoded(700)
URI = f"data:image/png;base64,{BLOB}"


@pytest.mark.parametrize(
    ("around", "blob"),
    [
        ('A map: ![the bay]({} "Bay") and more.', URI),
        ("![the bay][1]\n\n[1]: {}\nThanks\n", URI),
        ("[1]: <{}>", URI),
        ('<p><img src="{}" alt="bay"></p>', URI),
        ("见图![]({})所示", f"data:image/svg+xml;charset=utf-8;base64,{BLOB.replace('=', '%3D')}"),
        ("![]({}) ends", f"data:image/png;base64,\n{wrapped(BLOB)}"),
        ("Attached:\n{}\nThanks\n", wrapped(BLOB)),
        ("Attached:\n\n    {}\n\nBye", wrapped(BLOB, 64, "    ")),
        ("> {}\nDone\n", wrapped(encoded(570), indent="> ")),
        ("```\n{}\n```", BLOB),
        ("{}\nThe end.", wrapped(BLOB)),
    ],
    ids=range(11),
)
def test_a_blob_goes_and_the_text_around_it_stays(around, blob):
    document = Document(around.format(blob))
    assert curated([document]) == (around.format(""), 1)
    assert curated([document], remove_base64=False) == (document.text, 0)


@pytest.mark.parametrize(
    "text",
    [
        "Write data:text/plain;base64,SGVsbG8= in the address bar.",
        wrapped(random.Random(0).randbytes(400).hex(), 64),
        wrapped("".join(random.Random(0).choices("ACGTacgt", k=900)), 60),
        "/home/ann/Projects/2024/lighthouse/build/outputs/release/images/large\n" * 9,
        f"The checksum is\n{encoded(64)}\n",
    ],
    ids=["example", "hashes", "genes", "paths", "checksum"],
)
def test_what_is_no_blob_stays(text):
    assert curated([Document(text)]) == (text, 0)
    assert curated([Document(text, starts=False)]) == (text, 0)


@pytest.mark.parametrize("kind", ["python", "code"])
def test_code_keeps_its_blobs(kind):
    code = f'icon = "![]({URI})"\nurl({URI})\nblob = """\n{wrapped(BLOB)}\n"""'
    assert curated([Document(code, kind)]) == (code, 0)


def test_a_private_key_is_still_redacted_whole():
    key = f"-----BEGIN PRIVATE KEY-----\n{wrapped(BLOB, 64)}\n-----END PRIVATE KEY-----"
    assert curated([Document(f"{key}\nand\n{key}")]) == ("<KEY>\nand\n<KEY>", 0)


def test_filters_see_the_text_without_its_blobs():
    assert curated([Document(f"A ![]({URI})")], max_line_chars=20) == ("A ![]()", 1)


def test_a_notebook_loses_the_pictures_of_its_markdown():
    cells = [{"source": [f"Ann's map: ![bay]({URI})"]}, {"source": [f"icon = '{URI}'"]}]
    Path("a.ipynb").write_text(json.dumps({"cells": cells}))
    corpus = corpus_of("a.ipynb", shares=(0, 0))
    assert texts_by_split(corpus)["train"] == [f"Ann's map: ![bay]()\n\nicon = '{URI}'"]


@pytest.mark.parametrize("seed", range(20))
def test_a_blob_that_spans_parts_goes_from_each_alone(seed, monkeypatch):
    monkeypatch.setattr(texts, "PART_CHARS", 2000)
    blob = encoded(random.Random(seed).randrange(4000, 12000), seed)
    text = f"Before.\n![](data:image/png;base64,{blob})\nBetween.\n{wrapped(blob)}\nAfter."
    results = [curated([part]) for part in texts.in_parts(text, "prose", True)]
    assert "".join(rest for rest, _ in results).split() == "Before. ![]() Between. After.".split()
    # One that begins exactly where a part does is counted as a further part.
    assert sum(count for _, count in results) in (1, 2)


def test_a_file_with_a_picture_of_megabytes():
    Path("a.md").write_text(f"Before ![](data:image/png;base64,{encoded(3_000_000)}) after.")
    corpus = corpus_of("a.md", shares=(0, 0))
    assert "".join(texts_by_split(corpus)["train"]) == "Before ![]() after."
    assert corpus.sources["text"]["changed"] == {
        "base64 blobs removed": 1,
        "further parts of long base64 blobs removed": 2,
    }


@pytest.mark.parametrize("piece", [";base64,", "data:;base64,AAAA", "\n>", " ", "A" * 70 + " x\n"])
def test_hostile_text_takes_little_time(piece):
    start = time.process_time()
    curated([Document(piece * (500_000 // len(piece)), starts=False)])
    assert time.process_time() - start < 3
