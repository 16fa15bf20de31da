"""Duplicates, splits and shards."""

import json
import os
import random
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

from helpers import call, corpus_of, stories, texts_by_split, write_documents
from slmkit import data, tokenizer
from slmkit.data import DataError
from slmkit.data.splitting import duplicates

LONG = dict(sentences=(30, 40))


def edited(text, share, rng):
    return " ".join("zzz" if rng.random() < share else word for word in text.split(" ")) + " End."


def jaccard(a, b):
    a, b = (set(zip(*(t.split()[n:] for n in range(5)), strict=False)) for t in (a, b))
    return len(a & b) / len(a | b)


def test_signatures_estimate_the_true_overlap():
    rng, texts = random.Random(0), stories(60, **LONG)
    copies = [edited(text, number / 600, rng) for number, text in enumerate(texts)]
    a, b = (duplicates.signatures([text.encode() for text in side]) for side in (texts, copies))
    error = (a == b).mean(axis=1) - [jaccard(*pair) for pair in zip(texts, copies, strict=True)]
    assert abs(error.mean()) < 0.03 and abs(error).max() < 0.15


def test_planted_near_copies_are_dropped_and_nothing_else():
    rng, texts = random.Random(0), stories(200, **LONG)
    path = write_documents("a.txt", texts + [edited(text, 0.005, rng) for text in texts[:50]])
    corpus = corpus_of(path, shares=(0, 0), drop_near_duplicates=True)
    assert texts_by_split(corpus)["train"] == texts
    assert corpus.sources["text"]["dropped"] == {"near duplicate": 50}


def test_no_copy_spans_two_splits():
    rng, texts = random.Random(0), stories(150, **LONG)
    near = [edited(text, 0.003, rng) for text in texts]
    corpus = corpus_of(write_documents("a.txt", texts), write_documents("b.txt", texts + near))
    assert corpus.sources["text"]["dropped"] == {"duplicate": 150}
    origin = {text: number % 150 for number, text in enumerate(texts + near)}
    splits = [{origin[text] for text in split} for split in texts_by_split(corpus).values()]
    assert all(a and b and a.isdisjoint(b) for a, b in combinations(splits, 2))


def test_copies_in_two_sources_and_of_validation_data_do_not_leak():
    rng, texts = random.Random(0), stories(100, **LONG)
    near = [edited(text, 0.003, rng) for text in texts]
    files = {"a": texts, "b": near[:60], "v": near[90:95] + texts[95:]}
    sources = [
        data.Source(name=n, paths=(str(write_documents(f"{n}.txt", t)),), validation=n == "v")
        for n, t in files.items()
    ]
    corpus = data.build_corpus(sources, data.Places(Path("cache")), data.Shares(0.1, 0.1))
    origin, seen = {text: number % 100 for number, text in enumerate(texts + near)}, {}
    for name in files:
        for split, found in texts_by_split(corpus, name).items():
            assert all(seen.setdefault(origin[text], split) == split for text in found)
    assert texts_by_split(corpus, "v")["val"] == files["v"] and len(seen) == 100


def shards_of(path, **options):
    corpus = corpus_of(path, **options)
    t = tokenizer.train(corpus.sample(10**6), 400)
    return data.build_shards(corpus, t), t


def test_shards_hold_each_document_once_between_bos_and_eos():
    texts = stories(100)
    shards, t = shards_of(write_documents("a.txt", [*texts[:50], "", *texts[50:]]))
    found = []
    for split in data.SPLITS:
        ids = np.memmap(shards.path("text", split), "<u2", "r")
        offsets = np.fromfile(shards.path("text", split).with_suffix(".idx"), "<i8")
        assert offsets[0] == 0 and offsets[-1] == len(ids) == shards.tokens(split)["text"]
        found += t.decode([ids[a:b] for a, b in zip(offsets, offsets[1:], strict=False)])
    assert sorted(found) == sorted(f"<|bos|>{text}<|endoftext|>" for text in texts)
    assert shards.sources["text"]["dropped"] == {"empty": 1}
    train = np.fromfile(shards.path("text", "train"), "<u2")
    assert shards.token_counts().tolist() == np.bincount(train, minlength=len(t)).tolist()


@pytest.mark.parametrize("part", [2**20, 5000])
def test_a_book_gives_three_splits_and_one_eos(part, monkeypatch):
    monkeypatch.setattr(data.formats.texts, "PART_CHARS", part)
    book = "\n\n".join(stories(300))
    Path("book.txt").write_bytes(book.encode())
    shards, t = shards_of("book.txt")
    ids = [np.fromfile(shards.path("text", split), "<u2") for split in data.SPLITS]
    assert all(len(split) > 500 for split in ids)
    assert [int(np.isin(split, list(t.special_ids)).sum()) for split in ids] == [2, 0, 0]
    assert (ids[0][0], ids[0][-1]) == (t.bos_token_id, t.eos_token_id)
    assert sorted("".join(t.decode(ids, skip_special_tokens=True))) == sorted(book)


@pytest.mark.parametrize("content", ["", "\n<|endoftext|>\n \n<|endoftext|>\n"])
def test_an_empty_corpus_is_a_clear_error(content):
    Path("a.txt").write_text(content)
    with pytest.raises(DataError, match="a.txt gave no documents"):
        corpus_of("a.txt")


def test_the_tokenizers_sample_is_bounded_and_has_every_source(monkeypatch):
    monkeypatch.setattr(data.corpus, "UNIT_CHARS", 5000)
    big = write_documents("big.txt", stories(4000))
    small = write_documents("small.txt", [f"code {n} " * 9 for n in range(100)])
    sources = [data.Source(name=path.name, paths=(str(path),)) for path in (big, small)]
    corpus = data.build_corpus(sources, data.Places(Path("cache")))
    sample = list(corpus.sample(50_000))
    assert sample == list(corpus.sample(50_000)) and 35_000 < len("".join(sample)) < 65_000
    assert any(text.startswith("code") for text in sample)


def test_shards_refuse_another_tokenizer_and_damage(stories_file):
    shards, t = shards_of(stories_file)
    with pytest.raises(DataError, match="another tokenizer"):
        data.Shards(shards.folder, tokenizer.train(["other text"], 400))
    path = shards.path("text", "train")
    content = path.read_bytes()
    for damaged in (content[:-2], content[::-1]):
        path.write_bytes(damaged)
        os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))  # clocks can be coarse
        with pytest.raises(DataError, match="0-train.bin is cut short or altered"):
            data.Shards(shards.folder, t)


def test_weights_prepare_nothing_again_but_changed_text_does():
    both = ",".join(str(write_documents(f"{n}.txt", stories(50, n))) for n in (1, 2))

    def prepare(**flags):
        return json.loads(call("prepare", "tiny", data=both, json=True, **flags))

    first, weighted = prepare(), prepare(weights="9,1")
    assert weighted["shards"] == first["shards"] and weighted["mix"] == {"1.txt": 0.9, "2.txt": 0.1}
    assert (first["documents_read"], first["documents_kept"], first["dropped"]) == (100, 100, {})
    write_documents("2.txt", stories(50, 3))
    assert prepare()["shards"] != first["shards"]
