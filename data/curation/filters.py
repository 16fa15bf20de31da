"""The steps that look at one document at a time.

To add a filter, give `Curation` a setting and write a function under `@drops`.
"""

import ast
import re
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from ..document import Document, Kind
from ..errors import DataError
from . import scripts
from .blobs import remove_blobs
from .privacy import FINDERS, Private, redact

EXAMPLES_KEPT = 3
_BLANK_REPLY = re.compile(r"\0assistant\n\s*+(?:\0|\Z)")  # see chats.as_document


@dataclass(frozen=True, kw_only=True)
class Curation:
    """Curation"""

    redact: tuple[Private, ...] = ("email", "key")
    """The kinds of personal data (PII) and secrets to replace with placeholders. `--redact=`
    replaces none."""
    drop_duplicates: bool = True
    """Deduplicate: keep one of each set of identical documents."""
    drop_near_duplicates: bool = False
    """Keep one of each set of near copies, found by MinHash. Either way, a set never spans two
    splits."""
    drop_repeated: Literal["lines", "paragraphs"] | None = None
    """Remove from prose the lines or paragraphs, of 40 characters or more, seen earlier."""
    remove_base64: bool = True
    """Remove from prose the base64 in `data:` URIs and in long blocks."""
    fix_mojibake: bool = False
    """Repair prose that was once decoded with the wrong encoding."""
    language: str | None = None
    """Keep only prose in this language, such as en or de."""
    min_chars: int | None = None
    """Drop documents with fewer characters."""
    max_chars: int | None = None
    """Drop documents with more characters."""
    max_line_chars: int | None = None
    """Drop documents that have a line of more characters."""
    max_sentence_words: int | None = None
    """Drop prose whose sentences have more words on average."""
    max_symbol_ratio: float | None = None
    """Drop prose with more hash signs and ellipses for each word."""
    min_punctuated_lines: float | None = None
    """Drop prose in which a smaller share of the lines end like a sentence."""
    max_repetition: float | None = None
    """Drop documents in which a larger share of the five-word runs are repeats."""
    min_compression: float | None = None
    """Drop documents that zlib shrinks by a smaller factor, such as encoded blobs."""
    max_compression: float | None = None
    """Drop documents that zlib shrinks by a larger factor, such as logs and tables."""
    min_score: float | None = None
    """Drop records with a lower value in `score_column`."""
    score_column: str = "score"
    """The column that `min_score` reads."""
    max_perplexity: float | None = None
    """Drop documents with a higher perplexity under `perplexity_run`."""
    perplexity_run: str | None = None
    """The earlier run that `max_perplexity` scores with."""
    drop_keywords: tuple[str, ...] = ()
    """Drop documents with any of these words, in any letter case."""
    require_keywords: tuple[str, ...] = ()
    """Drop documents with none of these words."""
    drop_pattern: str | None = None
    """Drop documents that match this regular expression."""
    drop_invalid_python: bool = False
    """Drop Python that does not parse."""
    drop_generated: bool = False
    """Drop code that is minified, or says that a program wrote it."""


@dataclass
class Tally:
    """What curation did."""

    read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # documents, by reason
    changed: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[dict[str, str]]] = field(default_factory=dict)  # a file and its text

    def drop(self, reason: str, starts: bool, read: Callable[[], Document]) -> None:
        """The document is read only if it is to be an example."""
        if starts:
            self.dropped[reason] += 1
        else:
            self.changed[f"parts of long documents dropped ({reason})"] += 1
        kept = self.examples.setdefault(reason, [])
        if len(kept) < EXAMPLES_KEPT:
            document = read()
            text = redact(document.text[:20_000], "prose", FINDERS, Counter())
            kept.append({"file": document.file, "text": text[:500]})

    def add(self, other: dict[str, Any]) -> None:
        self.read += other["read"]
        self.dropped.update(other["dropped"])
        self.changed.update(other["changed"])
        for reason, more in other["examples"].items():
            self.examples[reason] = (self.examples.get(reason, []) + more)[:EXAMPLES_KEPT]


Filter = Callable[[Document, Any], object]  # a document and the setting's value; true drops it
FILTERS: list[tuple[str, str, tuple[Kind, ...], Filter]] = []  # cheapest first


def drops(reason: str, setting: str, *kinds: Kind) -> Callable[[Filter], Filter]:
    """The filter runs when `setting` is set, on documents of `kinds` (by default, on all)."""

    def add(function: Filter) -> Filter:
        FILTERS.append((reason, setting, kinds, function))
        return function

    return add


@drops("low score", "min_score")
def _low_score(document: Document, least: float) -> bool:
    if document.score is None:
        raise DataError("min_score needs records with a score column; plain text has none")
    return not document.score >= least


@drops("too short", "min_chars")
def _too_short(document: Document, least: int) -> bool:
    return document.whole and len(document.text) < least


@drops("too long", "max_chars")
def _too_long(document: Document, most: int) -> bool:
    return len(document.text) > most or not document.whole


@drops("long line", "max_line_chars")
def _long_line(document: Document, most: int) -> bool:
    return max(map(len, document.text.split("\n"))) > most


@drops("generated or minified", "drop_generated", "python", "code")
def _generated(document: Document, _: bool) -> bool:
    minified = len(document.text) / (document.text.count("\n") + 1) > 200
    notice = r"auto-?generated|automatically generated|generated (by|from|with)\b|do not edit"
    notice += "|自[动動]生成|[请請]勿(手[动動])?(修改|编辑|編輯)|編集しないで|자동 ?생성"
    return minified or bool(
        re.search(rf"(?im)^\s*(#|//|/?\*|\"\"\"|<!--).*({notice})", document.text[:500])
    )


@drops("too many symbols", "max_symbol_ratio", "prose")
def _symbols(document: Document, most: float) -> bool:
    text = document.text.replace("……", "…")  # one ellipsis, as Chinese and Japanese write it
    return sum(map(text.count, ("#", "＃", "...", "…"))) > most * len(scripts.words(text))


@drops("little punctuation", "min_punctuated_lines", "prose")
def _unpunctuated(document: Document, least: float) -> bool:
    lines = [line for line in map(str.strip, document.text.split("\n")) if line]
    return sum(map(scripts.ends_like_a_sentence, lines)) < least * len(lines)


@drops("long sentences", "max_sentence_words", "prose")
def _long_sentences(document: Document, most: int) -> bool:
    sentences = scripts.count_sentences(document.text)
    return len(scripts.words(document.text)) > most * max(1, sentences)


@cache
def _any_of(words: tuple[str, ...]) -> re.Pattern[str]:
    return scripts.any_word(words)


@drops("keyword", "drop_keywords")
def _has_keyword(document: Document, words: tuple[str, ...]) -> object:
    return _any_of(words).search(document.text)


@drops("no required keyword", "require_keywords")
def _lacks_keyword(document: Document, words: tuple[str, ...]) -> bool:
    return not _any_of(words).search(document.text)


@drops("pattern", "drop_pattern")
def _has_pattern(document: Document, pattern: str) -> object:
    try:
        return re.search(pattern, document.text, re.MULTILINE)
    except re.error as error:
        raise DataError(f"drop_pattern is not a regular expression: {error}") from None


@drops("repetitive", "max_repetition")
def _repetitive(document: Document, most: float) -> bool:
    words = scripts.words(document.text)
    distinct = set(zip(*(words[start:] for start in range(5)), strict=False))
    return len(words) > 4 and 1 - len(distinct) / (len(words) - 4) > most


def _compression(text: str) -> float:
    return len(text.encode()) / len(zlib.compress(text.encode(), 1))


@drops("compresses too little", "min_compression")
def _noisy(document: Document, least: float) -> bool:
    return _compression(document.text) < least


@drops("compresses too well", "max_compression")
def _monotonous(document: Document, most: float) -> bool:
    return _compression(document.text) > most


@drops("other language", "language", "prose")
def _other_language(document: Document, language: str) -> bool:
    import py3langid

    found = py3langid.classify(document.text[:2000])[0]
    wanted = re.split("[-_]", language.lower())[0]  # regions, as in zh-CN, are not told apart
    # One Chinese text in fifteen is taken for Wu or Cantonese, which share its script.
    return found not in (("zh", "wuu", "yue") if wanted == "zh" else (wanted,))


def parses_as_python(text: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


@drops("Python does not parse", "drop_invalid_python", "python")
def _invalid_python(document: Document, _: bool) -> bool:
    return document.whole and not parses_as_python(document.text)


def repair_mojibake(text: str) -> str:
    """
    >>> repair_mojibake("Itâ€™s a café, he said.â€")
    'It’s a café, he said.”'
    """
    if text.isascii():
        return text
    import ftfy

    # A closing quote's last byte has no character in cp1252, so it is often missing altogether.
    return ftfy.fix_encoding(re.sub(r"â€(?![^\x00-\x7f])", "â€\x9d", text))


def curate(
    documents: Iterable[Document],
    settings: Curation,
    tally: Tally,
    perplexity: Callable[[str], float] | None = None,
) -> Iterator[Document]:
    """The documents that pass every filter, repaired and redacted."""
    active = [
        (reason, kinds, function, value)
        for reason, setting, kinds, function in FILTERS
        if (value := getattr(settings, setting)) not in (None, ()) and value is not False
    ]
    if settings.max_perplexity is not None:
        if perplexity is None:
            raise DataError("max_perplexity needs perplexity_run, the run to score with")
        perplexing: Filter = lambda document, most: perplexity(document.text) > most  # noqa: E731
        active.append(("high perplexity", (), perplexing, settings.max_perplexity))

    def reason_to_drop(document: Document) -> str | None:
        if document.drop_reason:
            return document.drop_reason
        if document.whole and (not document.text or document.text.isspace()):
            return "empty"
        if document.kind == "chat" and _BLANK_REPLY.search(document.text):
            return "empty reply"
        for reason, kinds, function, value in active:
            if (not kinds or document.kind in kinds) and function(document, value):
                return reason
        return None

    for document in documents:
        tally.read += document.starts
        if settings.remove_base64:
            rest, blobs = remove_blobs(document)
            if len(rest) < len(document.text):
                what = "base64 blobs" if blobs else "further parts of long base64 blobs"
                tally.changed[f"{what} removed"] += blobs or 1
                document = document._replace(text=rest)
                if not (rest.strip() or document.starts or document.ends):
                    continue  # a part from the middle of a blob
        if settings.fix_mojibake and document.kind == "prose":
            repaired = repair_mojibake(document.text)
            if repaired != document.text:
                tally.changed["mojibake repaired"] += 1
                document = document._replace(text=repaired)
        if reason := reason_to_drop(document):
            tally.drop(reason, document.starts, lambda: document)  # noqa: B023
            continue
        # A part may begin inside a string, so Python's strings cannot be told from its code.
        kind = document.kind if document.whole else "prose"
        text = redact(document.text, kind, () if kind == "ids" else settings.redact, tally.changed)
        yield document if text is document.text else document._replace(text=text)
