"""Curation of Chinese, Japanese, Korean and Thai, where no space marks the end of a word."""

import random
import re
import time
from collections import Counter

import pytest

from slmkit.data import Curation, Document
from slmkit.data.curation import scripts
from slmkit.data.curation.filters import Tally, curate
from slmkit.data.curation.privacy import FINDERS, redact

RANDOM = "q7Zp2LxV9aTb4NcR8mKd3WfY6hJs1GuE5oBi"  # made up, as is every key here
STORIES = {
    "zh": "傍晚，守塔人爬上楼梯……她点亮了那盏灯。渔船一条接一条回到港口。村里的人都睡着了。",
    "ja": "夕方、灯台守は階段を上った。彼女は明かりをつけた。船が港に戻ってきた。「おやすみ」",
    "ko": "저녁에 등대지기는 계단을 올랐다. 그녀는 불을 켰다. 배들이 항구로 돌아왔다.",
    "th": "ตอนเย็นคนเฝ้าประภาคารเดินขึ้นบันได เธอจุดตะเกียงดวงใหญ่ เรือทุกลำกลับมาถึงท่า",
}


def redacted(text, kind="prose"):
    return redact(text, kind, FINDERS, Counter())


def is_kept(text, kind="prose", **settings):
    return bool(list(curate([Document(text, kind)], Curation(**settings), Tally())))


@pytest.mark.parametrize(
    ("private", "placeholder"),
    [
        ("li.na@example.com", "<EMAIL>"),
        ("josé@uni-köln.de", "<EMAIL>"),
        ("ａｎｎ＠ｅｘａｍｐｌｅ．ｊｐ", "<EMAIL>"),
        (f"sk-{RANDOM}", "<KEY>"),
        (f"glpat-{RANDOM}", "<KEY>"),
        ("AKIA" + "ABCDEFGH12345678", "<KEY>"),
        (f"eyJ{RANDOM}.eyJ{RANDOM}.{RANDOM}", "<KEY>"),
        ("+44 20 7946 0958", "<PHONE>"),
        ("13800138000", "<PHONE>"),
        ("０３－５５５５－０１３２", "<PHONE>"),
        ("010-5555-0132", "<PHONE>"),
        ("52.10.4.77", "<IP>"),
    ],
)
def test_private_data_goes_and_every_other_character_stays(private, placeholder):
    rng = random.Random(0)
    for story in STORIES.values():
        for before, after in [("", ""), ("：", "，"), ("（", "）"), ("「", "」"), ("是:", "！")]:
            for cut in rng.choices(range(1, len(story)), k=10):
                head, tail = story[:cut] + before, after + story[cut:]
                if not head.endswith("."):  # which joins what follows to it, in English too
                    assert redacted(head + private + tail) == head + placeholder + tail


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ask _ann@example.com_ now", "Ask _<EMAIL>_ now"),
        ("Ask __ann@example.travel__.", "Ask __<EMAIL>__."),
        ("_Ask ann@example.com_", "_Ask <EMAIL>_"),
        ("ann@example.com(work) bo@example.co.uk[1]", "<EMAIL>(work) <EMAIL>[1]"),
        ("写信给ann@example.com或访问www.example.org", "写信给<EMAIL>或访问www.example.org"),
        ("邮箱：张三@example.com，或ann@例子.cn", "邮箱：<EMAIL>，或<EMAIL>"),
        ("password：hunter2024", "password：<KEY>"),
        ("请用password：“hunter2024”登录", "请用password：“<KEY>”登录"),
        ('password = "月亮hunter2024"', 'password = "<KEY>"'),
        (f"我的token是{RANDOM}请保密", "我的token是<KEY>请保密"),
        (f"加上Bearer {RANDOM}就可以了", "加上Bearer <KEY>就可以了"),
        ("运行curl -u ann:hunter22，然后等待", "运行curl -u ann:<KEY>，然后等待"),
        (f"密码：hunter2024，密钥是{RANDOM}。", "密码：<KEY>，密钥是<KEY>。"),
        ("パスワードはhunter2024です", "パスワードは<KEY>です"),
        ("비밀번호는 hunter2024입니다", "비밀번호는 <KEY>입니다"),
    ],
)
def test_private_data_beside_other_marks(text, expected):
    assert redacted(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "y = xs@pca.components_ + xs@w.mul_(2) + x@model.net(h) + xs@w.to(device)  # 前向传播",
        "我们只接受以@example.com结尾的地址",
        "当前版本是12.4.127.1，本机地址是192.168.1.20",
        '{"password": "请输入6到20位的密码"}',
        "密钥：RSA2048，密码是password",
        "order 13800138000",
    ],
)
def test_what_only_looks_private_stays(text):
    assert redacted(text) == text


def test_in_python_only_comments_and_strings_are_redacted():
    assert redacted("积 = a@b.de  # 请找ann@b.de吧", "python") == "积 = a@b.de  # 请找<EMAIL>吧"


@pytest.mark.parametrize("language", STORIES)
def test_thresholds_that_suit_english_keep_a_story_and_drop_rubbish(language):
    story = STORIES[language]
    assert is_kept("\n".join([story] * 9), max_sentence_words=15, min_punctuated_lines=0.9)
    assert is_kept(story, max_symbol_ratio=0.1, max_repetition=0.1, language=language)
    assert is_kept(story, max_compression=4.0)
    clause = re.sub("[。.]", "", story[:12]).strip()
    assert not is_kept(clause * 30, max_sentence_words=15)
    assert not is_kept(clause * 30, max_repetition=0.5)
    assert not is_kept("＃".join(story), max_symbol_ratio=0.1)
    assert not is_kept(f"{story[:3]}\n{story[3:6]}", min_punctuated_lines=0.5)
    assert not is_kept(story, language="en")


def test_chinese_is_kept_under_its_other_names():
    assert is_kept(STORIES["zh"], language="zh-CN")
    assert is_kept("佢哋今日唔喺屋企，我哋聽日再嚟啦。", language="zh")


@pytest.mark.parametrize(
    ("keyword", "text", "found"),
    [
        ("赌博", "这里禁止赌博活动。", True),
        ("赌博", "这里禁止赌\n  博活动。", True),
        ("赌博", "online赌博2024", True),
        ("赌博", "他打赌。博士笑了。", False),
        ("カジノ", "駅前のカジノへ行く", True),
        ("도박", "그는 도박을 끊었다", True),
        ("พนัน", "ห้ามเล่นการพนันที่นี่", True),
        ("casino", "这是CASINO广告", True),
        ("casino", "这是casinos广告", False),
        ("caf", "un café", False),
    ],
)
def test_keywords(keyword, text, found):
    assert is_kept(text, require_keywords=(keyword,)) == found
    assert is_kept(text, drop_keywords=(keyword,)) != found


def test_a_chinese_notice_marks_generated_code():
    assert not is_kept("# 此文件由工具自动生成\nx = 1\n", "python", drop_generated=True)
    assert is_kept("# 计算总和\nx = 1\n", "python", drop_generated=True)


@pytest.mark.parametrize("story", STORIES.values())
def test_mojibake_is_repaired(story):
    broken = Document(story.encode().decode("latin-1"))
    (repaired,) = curate([broken], Curation(fix_mojibake=True), Tally())
    assert repaired.text == story


def test_ascii_is_split_at_spaces_whatever_follows_it():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices("ab_1 \n\t.!?,'-", k=30))
        assert scripts.words(text + " 中") == [*text.split(), "中"]
        assert scripts.count_sentences(text) == len(re.findall(r"[.!?]+(?!\w)", text))
        assert scripts.any_word(["A"]).findall(text) == re.findall(r"\ba\b", text)


def test_words_lose_nothing_but_spaces():
    rng, letters = random.Random(0), "".join(STORIES.values()) + "abc é"
    for _ in range(300):
        text = "".join(rng.choices(letters, k=30))
        assert "".join(scripts.words(text)) == text.replace(" ", "")


@pytest.mark.parametrize(
    "piece", ["中@中.", 'key="中', "密码：", "ａ．", "ก ", "a" * 63 + "@b.com_"]
)
def test_hostile_text_takes_little_time(piece):
    start = time.process_time()
    is_kept(piece * (200_000 // len(piece)), redact=tuple(FINDERS), max_sentence_words=10**9)
    assert time.process_time() - start < 3
