"""What holds for every kind of tokenizer."""

import base64
import copy
import json
import pickle
import random
import time
from functools import cache

import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from helpers import ROOT, stories
from slmkit import tokenizer
from slmkit.tokenizer import TokenizerError

LOSSLESS = ["bpe", "unigram", "sp-bpe"]
KINDS = [*LOSSLESS, "word", "char"]
CODE = "def f(x):\n\tif x:  \n\t\treturn {'a':  1}\n\n\n        # eight\r\n  \n"
CORPUS = [*stories(100), CODE * 5, (ROOT / "LICENSE").read_text()]
AWKWARD = [" ", "\n", "\t", "\r", "\0", "\u2581", "\ufffd", "<|endoftext|>", "the", " boat", "🧪"]
TEXT = st.lists(st.text(max_size=6) | st.sampled_from(AWKWARD), max_size=12).map("".join)


@cache
def trained(kind):
    return tokenizer.train(CORPUS, 500, kind)


@pytest.mark.parametrize("kind", LOSSLESS)
@given(text=TEXT | st.sampled_from([CODE, "汉字 👩‍👩‍👧 e\u0301 ﬁ", " lead", "trail  "]))
def test_any_text_comes_back_exactly(kind, text):
    assert trained(kind).decode(trained(kind).encode(text)) == text


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data(), skip=st.booleans())
def test_streaming_any_ids_joins_to_the_one_shot_decode(kind, data, skip):
    t = trained(kind)
    ids = data.draw(st.lists(st.integers(0, len(t) - 1), max_size=20) | TEXT.map(t.encode))
    stream = t.stream(skip)
    assert "".join(map(stream.step, ids)) + stream.finish() == t.decode(ids, skip)


def test_an_emoji_over_four_tokens_streams_as_one_chunk():
    t = trained("bpe")
    assert list(map(t.stream().step, t.encode("🧪"))) == ["", "", "", "🧪"]


@pytest.mark.parametrize("kind", KINDS)
@given(texts=st.lists(TEXT, min_size=1, max_size=4))
def test_a_batch_equals_its_items(kind, texts):
    t = trained(kind)
    rows = t.encode(texts)
    assert rows == [t.encode(text) for text in texts]
    assert rows == [t.encode_array(text).tolist() for text in texts]
    assert t.decode(rows) == [t.decode(row) for row in rows]
    assert t.convert_tokens_to_ids(t.tokenize(texts)) == rows


@pytest.mark.parametrize("kind", KINDS)
def test_saved_and_pickled_tokenizers_encode_alike(kind):
    t = trained(kind)
    t.save("saved")
    for other in (tokenizer.load("saved"), pickle.loads(pickle.dumps(t))):
        assert (type(other), other.digest) == (type(t), t.digest)
        assert other.encode(CORPUS, True) == t.encode(CORPUS, True)


@pytest.mark.parametrize("kind", KINDS)
def test_training_twice_gives_the_same_tokenizer(kind):
    assert tokenizer.train(CORPUS, 500, kind).digest == trained(kind).digest


@pytest.mark.parametrize("kind", KINDS)
def test_text_that_spells_a_special_token_stays_text(kind):
    spelled = " ".join(trained(kind).special_tokens)
    t = tokenizer.train([*CORPUS, spelled * 50], 600, kind)
    roles = {t.bos_token_id, t.eos_token_id, t.pad_token_id, t.unk_token_id}
    assert len(roles) == 4 and None not in roles
    assert set(t.encode(spelled)) & t.special_ids <= (set() if t.lossless else {t.unk_token_id})


@pytest.mark.parametrize("kind", KINDS)
def test_a_small_text_gives_fewer_tokens_than_asked(kind):
    t = tokenizer.train([" ".join(stories(5))[:1000]], 8000, kind)
    assert 10 < len(t) < 1000 and max(t.encode(CORPUS[0])) < len(t)


@pytest.mark.parametrize("kind", KINDS)
def test_more_ids_than_the_limit_are_refused(kind):
    with pytest.raises(TokenizerError, match="1,048,576"):
        tokenizer.train(CORPUS, 2**20 + 1, kind)


@pytest.mark.parametrize("kind", KINDS)
def test_huge_blanks_blobs_and_lone_surrogates(kind):
    blob = base64.b64encode(random.Random(0).randbytes(150_000)).decode()
    hard = ["a" + " " * 2_000_000 + "b", blob, "z" * 300_000]
    start = time.process_time()
    t = tokenizer.train([*CORPUS, hard[0][:200_000], blob[:30_000], "\ud83d"], 500, kind)
    decoded = t.decode(t.encode([*hard, json.loads('"x\\ud83d"')]))
    assert not t.lossless or decoded == [*hard, "x\ufffd"]
    assert time.process_time() - start < 120  # quadratic work would take hours


def test_a_tokenizer_retrained_at_the_same_path_is_not_stale():
    for text in ("abab abab abab", "cdcd cdcd cdcd"):
        tokenizer.train([text], 300).save("same")
        assert tokenizer.load("same").tokenize(text[:4]) == [text[:4]]


@pytest.mark.parametrize("damage", [lambda s: s[:500], lambda s: s.replace('"Ġthe"', '"Ġeht"')])
def test_a_damaged_tokenizer_is_refused(damage, tmp_path):
    trained("bpe").save(tmp_path)
    path = tmp_path / "vocabulary.json"
    path.write_text(damage(json.dumps(json.loads(path.read_text()), ensure_ascii=False)), "utf-8")
    with pytest.raises(TokenizerError, match="damaged|altered"):
        tokenizer.load(tmp_path)


@pytest.mark.parametrize("kind", ["unigram", "sp-bpe"])
def test_ids_are_sentencepieces_own(kind):
    t = trained(kind)
    own = sentencepiece.SentencePieceProcessor(model_proto=base64.b64decode(t.model))
    assert t.encode(CORPUS) == own.encode(CORPUS)


@cache
def other_encoders():
    t = trained("bpe")
    library = tokenizers.Tokenizer.from_str(json.dumps(t.as_tokenizer_json()))
    return library, tokenizer.Accelerated(t)


@given(text=TEXT | st.sampled_from([*CORPUS[-5:], " " * 120_000 + "x"]))
def test_tokenizers_and_gigatoken_give_tiktokens_ids(text):
    library, accelerated = other_encoders()
    ids = trained("bpe").encode(text)
    assert accelerated.encode_array(text).tolist() == ids
    assert len(text) > 100_000 or library.encode(text).ids == ids


@pytest.mark.parametrize("kind", KINDS)
def test_adding_tokens_moves_no_id(kind):
    old, t, word = trained(kind), copy.deepcopy(trained(kind)), "ж" if kind == "char" else "zyzzyva"
    t.add_words([word])
    t.add_special([f"<task{n}>" for n in range(6)], mask="[MASK]")
    t.save("extended")
    t = tokenizer.load("extended")
    assert t.encode(CORPUS, True) == old.encode(CORPUS, True)
    assert len(t.encode(word)) == 1 and t.encode(word)[0] >= len(old)
    assert t.mask_token_id not in t.encode("[MASK]") and t.decode([t.mask_token_id]) == "[MASK]"
    assert not t.lossless or t.decode(t.encode(f"a {word}s{word}")) == f"a {word}s{word}"


def test_learning_more_merges_moves_no_id_and_shortens_the_new_text():
    old, t = trained("bpe"), copy.deepcopy(trained("bpe"))
    german = "Über die Brücke läuft ein Eichhörnchen. " * 20
    t.learn_merges([german], 40)
    assert t.tokens[: len(old)] == old.tokens and len(old) < len(t) <= len(old) + 40
    assert len(t.encode(german)) < len(old.encode(german)) / 2
    assert t.decode(t.encode(german)) == german


@pytest.mark.parametrize("kind", KINDS)
def test_shrinking_keeps_special_tokens_and_valid_merges(kind):
    old, t = trained(kind), copy.deepcopy(trained(kind))
    former = t.shrink(len(old) - 30)
    assert t.tokens == [old.tokens[index] for index in former] and len(t) == len(old) - 30
    assert len(t.special_ids) == len(old.special_ids)
    assert max(t.encode(CORPUS[-1])) < len(t)
    assert not t.lossless or t.decode(t.encode(CORPUS)) == CORPUS
    if kind == "bpe":
        assert t.tokens == tokenizer.train(CORPUS, len(t)).tokens
    with pytest.raises(TokenizerError, match="must be from"):
        t.shrink(3)


@pytest.mark.parametrize("kind", KINDS)
def test_training_like_another_keeps_its_kind_special_tokens_and_templates(kind):
    like = copy.deepcopy(trained(kind))
    like.add_special(["<de>"], sep="[SEP]")
    like.set_templates(prompt="<de> A [SEP]")
    t = tokenizer.train_like(like, ["ein ganz anderer Text, ein anderer Text"] * 9, 400)
    names = t.convert_ids_to_tokens(t.encode_prompt("ein"))
    assert (t.kind, names[0], names[-1]) == (kind, "<de>", "[SEP]")
    assert set(t.special_tokens) == set(like.special_tokens) and t.tokens != like.tokens
