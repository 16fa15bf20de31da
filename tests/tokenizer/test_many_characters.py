import random

import pytest

from slmkit import tokenizer
from slmkit.tokenizer import WordTokenizer

CHARACTERS = [chr(0x4E00 + number) for number in range(900)]
TEXT = "\n".join("".join(CHARACTERS[at : at + 30]) + "。" for at in range(0, 900, 30))


@pytest.mark.parametrize("kind", ["unigram", "sp-bpe"])
@pytest.mark.parametrize("vocab_size", [268, 500, 1168, 1169, 2000])
def test_sentencepiece_is_lossless_with_any_room_for_characters(kind, vocab_size):
    t = tokenizer.train([TEXT, "龙" * 50], vocab_size, kind)
    assert len(t) <= vocab_size
    assert ("龙" in t.ids) == (vocab_size > 268)
    text = "".join(random.Random(0).choices([*CHARACTERS, *" \né" * 50], k=500))
    assert t.decode(t.encode(text)) == text


@pytest.mark.parametrize("kind", ["unigram", "sp-bpe"])
def test_sentencepiece_refuses_empty_text(kind):
    with pytest.raises(tokenizer.TokenizerError, match="the text is empty$"):
        tokenizer.train(["", "\n"], 500, kind)


def test_a_character_is_a_word_where_nothing_else_marks_one():
    tokenizer.train(["小猫看见小狗 ok", "小狗看见小猫 ok"], 100, "word").save("words")
    t = tokenizer.load("words")
    assert t.tokenize("狗看猫OK") == ["狗", "看", "猫", "ok"]
    assert t.decode(t.encode("狗看猫OK")) == "狗看猫 ok"


def test_a_word_tokenizer_saved_without_that_rule_encodes_as_it_did():
    t = WordTokenizer()
    t.tokens = [*t.special_tokens, "小猫"]
    assert "split_unspaced" not in t.__getstate__()
    t.save("words")
    assert tokenizer.load("words").encode("小猫") == [4]
