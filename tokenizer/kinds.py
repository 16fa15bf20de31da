"""Getting a tokenizer: train one of a named kind, or load one from a path."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .base import Tokenizer
from .bpe import BPETokenizer
from .char import CharTokenizer
from .errors import TokenizerError
from .hugging_face import HuggingFaceTokenizer
from .sentence_piece import SentencePieceTokenizer
from .storage import FILE_NAME, SETTINGS, read_state
from .word import WordTokenizer

TRAINABLE: dict[str, type[Tokenizer]] = {
    "bpe": BPETokenizer,
    "word": WordTokenizer,
    "char": CharTokenizer,
    "unigram": SentencePieceTokenizer,
    "sp-bpe": SentencePieceTokenizer,
}
GPT2_REPOSITORY = "openai-community/gpt2"


def train(texts: Iterable[str], vocab_size: int, kind: str = "bpe") -> Tokenizer:
    """Learn at most `vocab_size` tokens; a small corpus gives fewer."""
    if kind not in TRAINABLE:
        raise TokenizerError(f"cannot train a {kind!r} tokenizer; choose {', '.join(TRAINABLE)}")
    if TRAINABLE[kind] is SentencePieceTokenizer:
        return SentencePieceTokenizer.train(texts, vocab_size, kind=kind)
    return TRAINABLE[kind].train(texts, vocab_size)


def train_like(like: Tokenizer, texts: Iterable[str], vocab_size: int | None = None) -> Tokenizer:
    """A new vocabulary with the kind, special tokens, templates and settings of `like`."""
    tokenizer = type(like).train(texts, len(like) if vocab_size is None else vocab_size, like)
    tokenizer.roles, tokenizer.postprocessor = dict(like.roles), like.postprocessor
    for name in (*SETTINGS, "chat_template"):
        setattr(tokenizer, name, getattr(like, name))
    return tokenizer


def load(source: str | Path) -> Tokenizer:
    """Open "gpt2", a tokenizer folder, a run, a `tokenizer.json` or a SentencePiece model."""
    if source == "gpt2":
        return _download_gpt2()
    path = Path(source).expanduser()
    if path.is_dir():
        names = (FILE_NAME, f"tokenizer/{FILE_NAME}", "tokenizer.json", "tokenizer.model")
        found = [path / name for name in names if (path / name).is_file()]
        found += sorted(path.glob("*.model"))
        if not found:
            raise TokenizerError(f"{path} holds no {FILE_NAME}, tokenizer.json or .model file")
        path = found[0]
    if not path.is_file():
        kinds = ", ".join(TRAINABLE)
        raise TokenizerError(f"tokenizer {source} is neither a kind ({kinds}, gpt2) nor a path")
    try:
        if path.name == FILE_NAME:
            return _restore(read_state(path))
        if path.suffix.lower() != ".json":
            return SentencePieceTokenizer(path.read_bytes())
        configs = [path.with_name(n) for n in ("special_tokens_map.json", "tokenizer_config.json")]
        config = {k: v for file in configs if file.is_file() for k, v in _read_json(file).items()}
        if (template := path.with_name("chat_template.jinja")).is_file():
            config["chat_template"] = template.read_text(encoding="utf-8-sig")
        return HuggingFaceTokenizer(path.read_text(encoding="utf-8-sig"), config)
    except TokenizerError as error:
        raise TokenizerError(f"{path}: {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise TokenizerError(f"{path} is damaged or is not a tokenizer ({error})") from None


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))


def _restore(state: dict[str, Any]) -> Tokenizer:
    kind = HuggingFaceTokenizer if state["kind"] == "huggingface" else TRAINABLE[state["kind"]]
    tokenizer = kind.__new__(kind)
    tokenizer.__setstate__(state)
    return tokenizer


def _download_gpt2() -> Tokenizer:
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(GPT2_REPOSITORY, "tokenizer.json")
    except Exception as error:  # which errors its HTTP client raises varies by version
        raise TokenizerError(
            f"could not download tokenizer.json of {GPT2_REPOSITORY} ({type(error).__name__}); "
            "give the path of a local copy as the tokenizer"
        ) from None
    return BPETokenizer.gpt2(Path(path).read_text(encoding="utf-8"))
