"""Finding e-mail addresses, keys, phone numbers and public IP addresses, to put placeholders there.

Every pattern starts with a literal or a rare character, which `re` scans for quickly. The
patterns take a word to end at a space, so they read a view of the text: see `_spaced_view`.
"""

import ipaddress
import re
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from ..document import Kind
from .scripts import TOUCHING, has_touching_letters

Private = Literal["email", "key", "phone", "ip"]
Spans = Iterator[tuple[int, int]]

_GAP = "\x85"  # white space to `\s`, but no space or line break to a pattern that spells those
_WIDE = "０-９Ａ-Ｚａ-ｚ＠"
_BECOMES_GAPS = re.compile(f"[{TOUCHING}、。，；！？（）【】《》]+:?")
_BECOMES_ASCII = re.compile(f"[“”「」＋\u3000]|[{_WIDE}](?:[．－＿]?[{_WIDE}])*")
_ASCII_FORMS = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_ASCII_FORMS |= str.maketrans("“”「」\u3000", '"""" ')

# `x@self.w`, `a@b.to(c)` and `h@layer.weight` are matrix products, and `icon@2x.png` is a file.
_NO_ENDINGS = (
    "weight|weights|bias|data|grad|value|values|real|imag|array|matrix|png|jpe?g|gif|svg|webp"
)
_DOMAIN = re.compile(
    rf"@(?!self\.|\d+\.\d)(?:[\w-]{{1,63}}|{_GAP}{{1,12}})\.(?:[\w-]{{1,63}}\.){{0,7}}"
    rf"(?!(?:{_NO_ENDINGS})\b)(?P<ending>[a-z]{{2,24}})(?=(?P<after>[(\[]|_{{1,3}}(?!\w))|(?!\.?\w))",
    re.IGNORECASE,
)
# Before a bracket or an underscore, any other ending is taken for code, as in `X@model.coef_`.
_USUAL_ENDING = re.compile(
    "com|org|net|edu|gov|io|cn|jp|kr|th|tw|hk|sg|vn|in|uk|de|fr|es|it|nl|ch|se|pl|ru|br|ca|au|us|eu"
)
_UNSPACED_MAILBOX = re.compile(rf"(?<![^\s<(（:：\"'“「])[{TOUCHING}]{{1,4}}\Z")
_MAILBOX = re.compile(r"(?<!\\)\w[\w.%+-]*(?:'\w[\w.%+-]*)?$")

# What to look for first -> keys that have it. One character is found many times as fast as a word.
# A pattern with a group has the secret in that group.
_KEYS = {
    "_": [
        r"gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}",
        r"hf_[A-Za-z0-9]{30,}",
        r"npm_[A-Za-z0-9]{36}",
    ],
    "-": [
        r"glpat-[\w-]{20,}",
        r"sk-(?<!\wsk-)(?=[\w-]{0,200}[\dA-Z])[\w-]{20,}",
        r"xox[abprs]-[\w-]{10,}",
        r"pypi-AgE[\w-]{50,}",
        r"-u(?<=[ -]-u)(?:ser)? [\"']?[\w.@-]{1,64}:([^\s\"'{}<>$\\]{6,128})",  # curl
    ],
    "@": [r"://[\w.%-]{0,64}:([^\s@/\"'{}<>$]{4,128})@"],
    "B": [
        r"Bearer (?=[\w.=+/-]{0,200}\d)([\w.=+/-]{20,})"
        r"|Basic (?=[A-Za-z+/]{0,200}[\d=])([A-Za-z0-9+/]{16,}={0,2})",
    ],
    "J": [r"eyJ(?<!\weyJ)[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}"],
    "K": [r"AKIA[0-9A-Z]{16}\b"],
    "z": [r"AIza[\w-]{35}"],
    "k_live_": [r"[sr]k_live_[A-Za-z0-9]{16,}"],
    "hooks": [r"hooks\.slack\.com/([\w/]{30,})", r"/api/webhooks/(\d+/[\w-]{30,})"],
    "PRIVATE KEY": [r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----[^\0]{32,9999}?-----END[A-Z -]*-"],
}
_KEY_PATTERNS = [(sign, re.compile(key)) for sign, keys in _KEYS.items() for key in keys]

# A name that speaks of a secret, then a way of giving it a value, then the value.
_SECRET_WORDS = ("key", "token", "secret", "pass", "pwd", "credential")
_GIVEN = (
    r"""["'\]]{0,2}(?::[ \t]?(?:\w{0,6}str|bytes))?[ \t]{0,32}(?:=>|:=|[=:＝：])[ \t]{0,32}"""
    r"""|["'],\s{0,32}(?=["'])"""  # getenv("TOKEN", "...")
    r"""|["']?\s{1,32}value:[ \t]"""  # Kubernetes
    rf"""| ?{_GAP}{{1,4}}：? ?"""  # "is", in a script without spaces
    r"""| """  # --token ...
)
_VALUE = (
    rf"""b?(["'])(?P<quoted>(?:[^\s"'\\]|{_GAP}){{6,500}})\3"""
    r"""|(?P<bare>[\w+/!@#%^&*~-]{8,500}+={0,2})(?![(\[]|\.\w)"""
)
_NAMED = {word: re.compile(rf"{word}(\w{{0,16}}+)({_GIVEN})(?:{_VALUE})") for word in _SECRET_WORDS}
_PASSWORD_NAME = re.compile(r"pass(word|wd|phrase)|pwd|secret(_?key)?")
_NO_PASSWORD = re.compile(
    r"(?i)^[$%<{(*/]|[{}]|pass|secret|^[a-z_.:-]{0,11}$|^[a-z]+([_.][a-z]+)+$"
)
_ASIAN_PASSWORD_NAMES = "密码 密碼 口令 パスワード 비밀번호 รหัสผ่าน".split()
_ASIAN_KEY_NAMES = "密钥 密鑰 秘钥 金鑰 令牌 キー トークン 키 토큰 คีย์".split()
_ASIAN_NAMED = re.compile(
    f"(?P<name>{'|'.join(_ASIAN_PASSWORD_NAMES + _ASIAN_KEY_NAMES)})"
    r"""["']? ?(?:(?:[是为為は은는]|คือ) ?[:：]?|[=:＝：])\s?["'“「]?"""
    r"(?P<value>[\w+/!@#%^&*~-]{6,500}+={0,2})(?![(\[]|\.\w)",
    re.ASCII,
)

_PHONE = re.compile(
    r"(?<![\w.+)-])(?:\+\d{1,3}[ .-]?(?:\(\d{1,4}\)[ .-]?)?\d{1,4}(?:[ -]\d{2,8}){1,4}"
    r"|\+[1-9]\d{9,13}|(?:1-)?(?:\(\d{3}\) ?|\d{3}[.-])\d{3}[.-]\d{4})(?![\w-]|\.\d)"
)
_ASIAN_PHONE = re.compile(  # a Chinese mobile, or a number that starts with its area's 0
    r"(?<![\w.+/=-])(?:(?:\+86[ -]?)?1[3-9]\d[ -]?\d{4}[ -]?\d{4}|0[1-9]\d{0,2}-\d{3,4}-?\d{4})"
    r"(?![\w-]|\.\d)"
)
_IP = re.compile(
    r"(?<![\w.:-])(?:\d{1,3}(?:\.\d{1,3}){3}(?![\w-]|\.\d)"
    r"|[23][\da-f]{3}(?::[\da-f]{0,4}){2,7}(?![\w:]))"
)
_VERSION_BEFORE = re.compile(
    r"(?i)(version\w*|release|section|\bv|[<>=~!]=|(版本|バージョン|버전|เวอร์ชัน)\w{0,2})\W{0,6}$"
)

_PYTHON_TEXT = re.compile(  # comments and strings
    r"#[^\n]*|"
    + "|".join(rf"{q * 3}(?:[^{q}\\]++|\\.|{q}(?!{q * 2}))*+{q * 3}" for q in "\"'")
    + "|"
    + "|".join(rf"{q}(?:[^{q}\\\n]++|\\.)*+{q}" for q in "\"'"),
    re.DOTALL,
)


def _spaced_view(text: str) -> str:
    """`text` with gaps for the letters that touch their neighbours, and ASCII for wide forms.

    Every character keeps its place, so a span in the view is the same span in the text.

    >>> _spaced_view("请找ａｎｎ吧").split()
    ['ann']
    """
    if not has_touching_letters(text) and "＠" not in text:
        return text
    view = _BECOMES_GAPS.sub(lambda run: _GAP * len(run[0]), text)
    return _BECOMES_ASCII.sub(lambda run: run[0].translate(_ASCII_FORMS), view)


def _emails(text: str, view: str) -> Spans:
    for domain in _DOMAIN.finditer(view) if "@" in view else ():
        at, end = domain.span()
        mailbox = _MAILBOX.search(view, max(0, at - 64), at)
        if not mailbox and not text[end : end + 1].isalpha():
            # Only a short name that stands alone can be told from the clause before it.
            mailbox = _UNSPACED_MAILBOX.search(text, max(0, at - 4), at)
        if not mailbox or mailbox[0] == "git" or view[at - 1] == "\n":
            continue
        after = domain["after"] or ""
        if after.startswith("_") and mailbox[0].startswith(after):  # Markdown's emphasis
            yield mailbox.start() + len(after), end
        elif not after or (len(mailbox[0]) > 1 and _USUAL_ENDING.fullmatch(domain["ending"])):
            yield mailbox.start(), end


def _looks_random(value: str) -> bool:
    """Digits among letters, again and again, unlike `max_position_embeddings_v2`."""
    return len(re.findall(r"[A-Za-z]\d|\d[A-Za-z]|[a-z][A-Z]{2}", value)) >= 3


def _keys_with_asian_names(text: str) -> Spans:
    for match in _ASIAN_NAMED.finditer(text):
        value = match["value"]
        is_password = match["name"] in _ASIAN_PASSWORD_NAMES
        chosen = is_password and re.search(r"\d", value) and not _NO_PASSWORD.search(value)
        if chosen or (len(value) >= 16 and _looks_random(value)):
            yield match.span("value")


def _keys(text: str, view: str) -> Spans:
    for sign, pattern in _KEY_PATTERNS:
        if sign in view:
            for match in pattern.finditer(view):
                yield match.span(match.lastindex or 0)
    if view is not text:
        yield from _keys_with_asian_names(text)
    # Lowering only ASCII is quicker, and keeps every character's place.
    lower = view.encode(errors="replace").lower().decode()
    for word, pattern in _NAMED.items():
        for match in pattern.finditer(lower):
            start, end = match.span("quoted" if match["quoted"] else "bare")
            value = view[start:end].replace(_GAP, "")  # little is left of a form's label
            assigned = len(value) >= 6 and match[2].strip() not in ("", '",', "',")
            if len(value) >= 16 and _looks_random(value):
                yield start, end
            elif assigned and _PASSWORD_NAME.fullmatch(word + match[1]):
                # Without quotes or a digit, it is more likely the name of a variable.
                chosen = match["quoted"] or re.search(r"\d", value)
                if chosen and not _NO_PASSWORD.search(value):
                    yield start, end


def _phones(text: str, view: str) -> Spans:
    for pattern in [_PHONE] if view is text else [_PHONE, _ASIAN_PHONE]:
        yield from (m.span() for m in pattern.finditer(view) if sum(map(str.isdigit, m[0])) >= 9)


def _ips(text: str, view: str) -> Spans:
    for match in _IP.finditer(view):
        try:
            public = ipaddress.ip_address(match[0]).is_global
        except ValueError:
            continue
        numbering = len(match[0]) == 7 and match[0] not in ("8.8.8.8", "8.8.4.4", "1.1.1.1")
        version = _VERSION_BEFORE.search(text, max(0, match.start() - 24), match.start())
        if public and not numbering and not version:
            yield match.span()


FINDERS: dict[Private, Callable[[str, str], Spans]] = {  # given a text and its view
    "key": _keys,
    "email": _emails,
    "phone": _phones,
    "ip": _ips,
}


def redact(text: str, kind: Kind, what: Iterable[Private], counts: Counter[str]) -> str:
    """
    >>> redact("y = a@b.de  # ask ann@b.de", "python", ["email"], Counter())
    'y = a@b.de  # ask <EMAIL>'
    """
    view = _spaced_view(text)
    found = sorted((*span, name) for name in what for span in FINDERS[name](text, view))
    if not found:
        return text
    if kind == "python":  # outside its strings and comments, a match is code
        edges = [edge for match in _PYTHON_TEXT.finditer(text) for edge in match.span()]
        found = [span for span in found if bisect(edges, span[0]) % 2]
    pieces, position = [], 0
    for start, end, name in found:
        if start >= position:
            pieces += [text[position:start], f"<{name.upper()}>"]
            counts[f"{name} redacted"] += 1
        position = max(position, end)
    return "".join(pieces) + text[position:]
