"""Padding, truncation and templates, on the word tokenizer, whose ids can be read by eye."""

from pathlib import Path

import numpy as np
import pytest
import torch

from slmkit.tokenizer import TokenizerError, WordTokenizer


@pytest.fixture
def t():
    Path("vocab.txt").write_text("a\ndog\nran\n<pad>\n</s>\n<s>\n")
    t = WordTokenizer(max_sequence_length=5)
    t.load_tokenizer("vocab.txt")
    return t


def test_padding_and_truncation_keep_the_special_tokens(t):
    rows = t.encode(["a dog", "a dog ran"], add_special_tokens=True, padding=True)
    assert rows == [[5, 0, 1, 4, 3], [5, 0, 1, 2, 4]]
    assert t.encode("a dog ran a dog", add_special_tokens=True, truncate=True) == [5, 0, 1, 2, 4]
    assert t.encode("a dog ran a dog ran") == [0, 1, 2, 0, 1, 2]
    assert t.encode("a", padding="max_length") == [0, 3, 3, 3, 3]
    assert t.encode(["a"], padding=3) == [[0, 3, 3]]
    with pytest.raises(TokenizerError, match="truncate=True"):
        t.encode("a dog ran", padding=2)


def test_calling_uses_the_instances_settings(t):
    assert t("a dog") == {"input_ids": [0, 1], "attention_mask": [1, 1]}
    t.add_special_tokens, t.padding, t.padding_side = True, True, "left"
    assert t(["a", "a dog"]) == {
        "input_ids": [[3, 5, 0, 4], [5, 0, 1, 4]],
        "attention_mask": [[0, 1, 1, 1], [1, 1, 1, 1]],
    }


def test_decoding_takes_arrays_and_refuses_unknown_ids(t):
    assert t.decode(torch.tensor([[5, 0], [1, 4]]), skip_special_tokens=True) == ["a", "dog"]
    assert t.decode(np.array([0, 1], np.uint16)) == "a dog"
    for index in (-1, 6):
        with pytest.raises(TokenizerError, match=f"id {index} is outside"):
            t.decode([index])


def test_documents_prompts_and_pairs(t):
    assert t.encode("a", True) == [5, 0, 4]
    assert t.encode_prompt("a") == [5, 0]
    assert t.encode("a", True, pair="dog") == [5, 0, 1, 4]
    assert t.document_frame() == ([5], [4])


def test_other_families_templates(t):
    t.add_special(["<de>"], cls="[CLS]", sep="[SEP]")
    t.set_templates(document="A </s>", prompt="<de> <s> A", pair="[CLS] A [SEP] B [SEP]")
    assert t.decode(t.encode("a", True)) == "a </s>"
    assert t.decode(t.encode_prompt("a")) == "<de> <s> a"
    assert t.decode(t.encode("a", True, pair="dog")) == "[CLS] a [SEP] dog [SEP]"


@pytest.mark.parametrize("template", ["<s>", "A A", "<typo> A", "<s> A </s>"])
def test_bad_prompt_templates_are_refused(t, template):
    with pytest.raises(TokenizerError):
        t.set_templates(prompt=template)


@pytest.mark.parametrize("role", ["pad", "unk", "bos"])
def test_eos_cannot_have_a_second_role(t, role):
    with pytest.raises(TokenizerError, match=f"EOS and {role.upper()}"):
        t.add_special(**{role: "</s>"})


def test_preprocess():
    assert WordTokenizer().preprocess("  Well, a <unk> DOG ran!?\n") == "well , a <unk> dog ran ! ?"
    assert WordTokenizer(lower=False).preprocess("A</s>b<c> “Hi”") == "A </s> b<c> “ Hi ”"


def test_create_vocab_keeps_words_seen_strictly_more_often():
    Path("text").write_bytes("\ufeffB b b\r\na a a c c\r\n</s> </s> </s> d d d d".encode())
    t = WordTokenizer()
    assert len(t) == 0 and t.word2idx == {}
    t.create_vocab("text", freq_threshold=2)
    assert list(t.word2idx) == ["<unk>", "<s>", "</s>", "<pad>", "d", "a", "b"]
    assert t.idx2word[4] == "d"
    assert t.encode("c </s> <pad> a") == [t.unk_token_id] * 3 + [5]
    t.save_tokenizer("words")
    assert Path("words").read_text().split("\n")[4] == "d"
    t.create_vocab("text", freq_threshold=3, add_special_tokens=False)
    assert t.word2idx == {"d": 0}


def test_a_word_list_with_a_repeat_names_the_line():
    Path("words").write_text("a\nb\na\n")
    with pytest.raises(TokenizerError, match="line 3"):
        WordTokenizer().load_tokenizer("words")
