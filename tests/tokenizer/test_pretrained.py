"""Other people's tokenizers, against the libraries that they were made for."""

import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers

from helpers import ROOT, hub_file, stories
from slmkit import tokenizer
from slmkit.tokenizer import TokenizerError

TEXTS = [*stories(3), (ROOT / "tokenizer/bpe.py").read_text("utf-8").replace("<|", "< |")]
TEXTS += ["It's 12345  o'CLOCK\n\n\t汉字 🧪 "]


def test_gpt2_has_exactly_gpt2s_ids():
    theirs = tokenizers.Tokenizer.from_file(
        str(hub_file("openai-community/gpt2", "tokenizer.json"))
    )
    t = tokenizer.load("gpt2")
    assert t.encode(TEXTS) == [theirs.encode(text).ids for text in TEXTS]
    assert (t.eos_token_id, t.pad_token_id, len(t)) == (50256, 50257, 50258)
    assert t.encode("Hello", True) == [15496, 50256] and t.encode_prompt("Hello") == [15496]
    assert 50256 not in t.encode("<|endoftext|>")


@pytest.mark.parametrize("repository", ["google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_a_tokenizer_json_keeps_its_templates(repository):
    path = hub_file(repository, "tokenizer.json")
    theirs = tokenizers.Tokenizer.from_file(str(path))
    tokenizer.load(path).save("copy")
    t = tokenizer.load("copy")
    assert t.encode(TEXTS[:3], True) == [theirs.encode(text).ids for text in TEXTS[:3]]
    assert t.encode("a cat", True, pair="a dog") == theirs.encode("a cat", "a dog").ids
    assert t.eos_token_id not in t.encode("x </s> [SEP]") and not t.lossless


@pytest.fixture
def byte_level():
    library = tokenizers.ByteLevelBPETokenizer()
    library.train_from_iterator(TEXTS, 400, special_tokens=["<|endoftext|>"], show_progress=False)
    library.save("tokenizer.json")
    return library


def test_a_tokenizer_json_without_pad_gains_only_that(byte_level):
    t = tokenizer.load(".")
    assert t.encode(TEXTS) == [byte_level.encode(text).ids for text in TEXTS]
    assert (t.eos_token_id, t.pad_token_id, len(t)) == (0, 400, 401)
    assert t.lossless and 0 not in t.encode("<|endoftext|>")


def test_a_tokenizer_json_can_be_extended_shrunk_and_imitated(byte_level):
    t = tokenizer.load("tokenizer.json")
    t.add_words(["zyzzyva"])
    assert t.encode("zyzzyva") == [401]
    t.shrink(300)
    assert len(t) == 300 and max(t.encode(TEXTS[3])) < 300 and t.decode(t.encode(TEXTS)) == TEXTS
    new = tokenizer.train_like(t, ["ganz anderer Text"] * 9, 280)
    assert len(new.encode("ganz")) == 1 and new.decode(new.encode(TEXTS)) == TEXTS


def test_a_sentencepiece_model_keeps_its_ids_and_gains_a_pad():
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(stories(50)), model_prefix="sp", vocab_size=60, minloglevel=2
    )
    theirs, t = sentencepiece.SentencePieceProcessor("sp.model"), tokenizer.load("sp.model")
    assert t.encode(TEXTS, True) == theirs.encode(TEXTS, add_bos=True, add_eos=True)
    assert t.pad_token_id == 60


def test_a_tokenizer_json_that_is_too_large_is_refused():
    words = {"type": "WordLevel", "vocab": {"w0": 0, "w1": 2**20}, "unk_token": "w0"}
    Path("tokenizer.json").write_text(json.dumps({"model": words}))
    with pytest.raises(TokenizerError, match="1,048,577 is too large"):
        tokenizer.load("tokenizer.json")


@pytest.mark.parametrize("name", ["notes.json", "notes.model"])
def test_another_kind_of_file_is_named(name):
    Path(name).write_text('{"hello": 1}')
    with pytest.raises(TokenizerError, match=name):
        tokenizer.load(name)
