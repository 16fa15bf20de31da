"""Held-out text is really held out: within a corpus, and along a line of runs.

The checks look for each held-out sentence in the decoded training shards, with plain `in`.
"""

import json
import random
import re
import shutil
import textwrap
from pathlib import Path

import pytest

from helpers import ROOT, call, corpus_of, texts_by_split, train, write_documents, write_lines
from slmkit import data
from slmkit.data import DataError
from slmkit.runs.run import Run

SHARES = dict(val_fraction=0.1, test_fraction=0.1, max_iters=1)


def paragraphs(count, seed=0, chinese=False):
    """No sentence comes twice."""
    rng = random.Random(seed)

    def sentence():
        if chinese:
            return "".join(chr(0x4E00 + rng.randrange(900)) for _ in range(24)) + "。"
        words = ("".join(rng.choices("aeiklmnost", k=rng.randint(3, 5))) for _ in range(12))
        return " ".join(words).capitalize() + ". "

    return ["".join(sentence() for _ in range(rng.randint(4, 7))).strip() for _ in range(count)]


def sentences(texts):
    found = (" ".join(part.lower().split()) for text in texts for part in re.split("[.。]", text))
    return {sentence for sentence in found if len(sentence) >= 24}


def shared(held_out, training):
    whole = " ".join(" ".join(training).lower().split())
    assert sentences(held_out)
    return [sentence for sentence in sentences(held_out) if sentence in whole]


def splits_of(run):
    shards, found = run.shards(), {}
    for split in data.SPLITS:
        examples = [e for name in shards.tokens(split) for e in shards.documents(name, split)]
        scored = [ids if mask is None else ids[mask] for ids, _, mask in examples]
        found[split] = [run.tokenizer.decode(ids, skip_special_tokens=True) for ids in scored]
    return found


def go_on(base, config, path, out_dir, **flags):
    flags = dict(batch_size=2, block_size=512, eval_tokens=9, device="cpu") | SHARES | flags
    call("train", config, init_from=base.folder, data=path, out_dir=out_dir, **flags)
    return Run(Path(out_dir).absolute())


@pytest.mark.parametrize("chinese", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_book_beside_its_chapters(seed, chinese):
    book = paragraphs(300, seed, chinese)
    Path("all").mkdir()
    Path("all/book.txt").write_text("\n\n".join(book), "utf-8")
    for start in range(0, 300, 20):
        Path(f"all/{start}.txt").write_text("\n\n".join(book[start : start + 20]), "utf-8")
    found = texts_by_split(corpus_of("all", shares=(0.05, 0.05)))
    assert not shared(found["val"], found["train"]) and not shared(found["test"], found["train"])
    assert len(sentences(book) - sentences(sum(found.values(), []))) < 10


def test_a_rewrapped_chapter_as_validation_data():
    book = paragraphs(200)
    Path("book.txt").write_text("\n\n".join(book))
    Path("chapter.txt").write_text(textwrap.fill(" ".join(book[50:70]).upper(), 60))
    sources = [
        data.Source(name=name, paths=(f"{name}.txt",), validation=name == "chapter")
        for name in ("book", "chapter")
    ]
    corpus = data.build_corpus(sources, data.Places(Path("cache")), data.Shares(0, 0))
    assert sentences(texts_by_split(corpus, "book")["train"]) == sentences(book[:50] + book[70:])
    assert corpus.sources["book"]["changed"] == {"passages cut (also in a held-out split)": 1}


@pytest.mark.parametrize("files", [16, 30, 200])
def test_a_licence_header_empties_no_split_and_is_not_cut(files):
    header = " ".join(paragraphs(2, seed=9))
    texts = [
        f"{'by me ' * (n % 5)}{header}\n{text}" for n, text in enumerate(paragraphs(files * 3))
    ]
    texts = ["\n".join([texts[n], *paragraphs(3, seed=100 + n)]) for n in range(files)]
    found = texts_by_split(corpus_of(write_documents("a.txt", texts)))
    assert all(found.values()) and sorted(sum(found.values(), [])) == sorted(texts)


@pytest.mark.parametrize(("drafts", "length"), [(3, 2), (3, 20), (20, 20)])
def test_a_chapter_that_many_drafts_share_is_no_boilerplate(drafts, length):
    chapter = paragraphs(length, seed=99)
    texts = [
        "\n\n".join(paragraphs(30, n)[:-9] + chapter + paragraphs(30, n)[-9:])
        for n in range(drafts)
    ]
    flags = dict(max_iters=1, test_fraction=0)
    path, held = write_documents("a.txt", texts), write_documents("v.txt", ["\n\n".join(chapter)])
    assert not shared(chapter, splits_of(train(path, "held", val_data=held, **flags))["train"])
    train(path, "seen", val_fraction=0, **flags)
    assert json.loads(call("evaluate", out_dir="seen", data=held, json=True))["trained_share"] > 0.9


def test_a_few_files_with_one_header_still_fill_every_split():
    texts = ["\n".join(paragraphs(2, seed=9) + paragraphs(3, seed=100 + n)) for n in range(5)]
    assert all(texts_by_split(corpus_of(write_documents("a.txt", texts))).values())


@pytest.mark.parametrize("kept", ["fingerprints", "shards", "files"])
def test_stories_made_into_chats_keep_their_splits(kept):
    """A run of slmkit 0.2 has no fingerprints."""
    path = write_documents("a.txt", paragraphs(150))
    base = train(path, "base", **SHARES, cache_dir="cache")
    before = splits_of(base)
    if kept != "fingerprints":
        base.fingerprints.unlink()
    if kept != "shards":
        shutil.rmtree("cache")
    Path("ask.py").write_text(
        "chat = True\nformat_record = lambda r: dict(prompt='Tell me.', completion=r['text'])"
    )
    after = splits_of(go_on(base, "ask.py", path, "tuned", cache_dir="cache"))
    assert {split: set(texts) for split, texts in after.items()} == {
        split: set(texts) for split, texts in before.items()
    }


def test_a_book_that_grows_over_three_runs():
    book, runs = paragraphs(600), []
    for number, length in enumerate((200, 400, 600)):
        Path("book.txt").write_text("\n\n".join(book[:length]))
        if number:
            run = go_on(Run(f"run{number - 1}"), "tiny", "book.txt", f"run{number}")
        else:
            run = train("book.txt", "run0", **SHARES)
        runs.append(splits_of(run))
        if number == 1:
            shutil.rmtree("run0")
    trained = [text for each in runs for text in each["train"]]
    for split in ("val", "test"):
        assert not shared([text for each in runs for text in each[split]], trained)
        assert sentences(runs[2][split]) & sentences(book[400:])


def test_an_ancestor_counts_through_a_run_on_other_text_and_a_new_vocabulary():
    texts = paragraphs(150)
    first = train(write_documents("a.txt", texts), "first", **SHARES)
    go_on(first, "tiny", write_documents("b.txt", paragraphs(50, seed=1)), "second")
    call("vocab", "extend", out_dir="second", words="slmkit", to="edited")
    before = splits_of(first)
    for folder in ("first", "second"):
        shutil.rmtree(folder)
    records = [{"text": textwrap.fill(text, 50)} for text in texts + paragraphs(150, seed=2)]
    after = splits_of(go_on(Run("edited"), "tiny", write_lines("c.jsonl", records), "third"))
    assert not shared(after["val"] + after["test"], before["train"])
    assert not shared(before["val"] + before["test"], after["train"])
    assert len(after["test"]) > 1.5 * len(before["test"])


def test_validating_on_what_an_ancestor_trained_on_is_refused_unless_asked_for():
    path = write_documents("a.txt", paragraphs(60))
    base = train(path, "base", **SHARES)
    flags = dict(val_data=write_documents("v.txt", splits_of(base)["train"][:5]))
    with pytest.raises(DataError, match="5 an earlier run trained on it.*keep_splits=False"):
        go_on(base, "tiny", path, "refused", **flags)
    assert (
        len(splits_of(go_on(base, "tiny", path, "asked", **flags, keep_splits=False))["val"]) == 5
    )


def test_evaluate_says_how_much_of_a_text_was_trained_on():
    run = train(write_documents("a.txt", paragraphs(100)), "run", **SHARES, cache_dir="cache")
    found = splits_of(run)
    shutil.rmtree("cache")
    texts = {"train": found["train"][:20], "test": found["test"], "new": paragraphs(9, seed=1)}
    texts["half"] = [" ".join(found["train"][:20] + paragraphs(20, seed=2)).upper()]
    paths = ",".join(str(write_documents(name + ".txt", own)) for name, own in texts.items())
    sources = json.loads(call("evaluate", out_dir="run", data=paths, json=True))["sources"]
    shares = [source["trained_share"] for source in sources.values()]
    assert shares[:3] == [1, 0, 0] and shares[3] == pytest.approx(0.5, abs=0.06)
    assert re.search("share trained on +100%", call("evaluate", out_dir="run", data="train.txt"))
    assert run.fingerprints.stat().st_size < Path("a.txt").stat().st_size / 2


def test_near_copies_of_chinese_text_are_found_despite_their_punctuation():
    texts = paragraphs(40, chinese=True)
    copies = [text.replace("。", "！ ") + "完" for text in texts[:10]]
    corpus = corpus_of(write_documents("a.txt", texts + copies), drop_near_duplicates=True)
    assert corpus.sources["text"]["dropped"] == {"near duplicate": 10}


def test_stored_fingerprints_still_know_their_text():
    folder = ROOT / "tests/stored/1"
    known = data.Fingerprints.load(folder / "fingerprints.safetensors")
    text = (folder / "fingerprinted.txt").read_text("utf-8")
    trained, size = known.trained_bytes([data.Document(text.replace("\n", " ").lower())])
    assert 0.7 < trained / size < 0.9 and len(known.held_out[2]) > 20
