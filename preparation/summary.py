"""Telling the user what was prepared."""

from collections import Counter
from typing import Any

from slmkit import data
from slmkit.common.messages import table
from slmkit.data.formats.fields import describe_fields

from .stages import Prepared


def summarize(prepared: Prepared) -> dict[str, Any]:
    """What was read, dropped and stored: in all, and for each source."""
    sources, tokenizer = prepared.shards.sources, prepared.tokenizer
    summary: dict[str, Any] = {
        name: sum(source[name] for source in sources.values())
        for name in ("documents_read", "documents_kept")
    }
    for name in ("dropped", "changed", "skipped"):
        summary[name] = dict(sum((Counter(source[name]) for source in sources.values()), Counter()))
    summary["tokens"] = {
        split: sum(prepared.shards.tokens(split).values()) for split in data.SPLITS
    }
    counts = prepared.shards.token_counts()
    unknown = tokenizer.unk_token_id not in (None, tokenizer.eos_token_id)
    return summary | {
        "vocab_size": len(tokenizer),
        "unknown_rate": float(counts[tokenizer.unk_token_id] / counts.sum()) if unknown else 0.0,
        "mix": prepared.mix,
        "fim_rates": prepared.fim_rates,
        "sources": sources,
        "shards": str(prepared.shards.folder),
        "drop_examples": str(prepared.corpus_folder / "corpus.json"),
    }


def describe_curation(summary: dict[str, Any]) -> list[str]:
    lines = [
        f"{name}: {verb}" + ", ".join(f"{count:,} {why}" for why, count in source[what].items())
        for name, source in summary["sources"].items()
        for what, verb in {"skipped": "skipped ", "dropped": "dropped ", "changed": ""}.items()
        if source[what]
    ]
    for name, source in summary["sources"].items():
        if "fields" in source:  # which shards of slmkit 0.2 lack
            lines += [f"{name}: {line}" for line in describe_fields(source["fields"])]
    if summary["unknown_rate"]:
        lines.append(f"unknown tokens: {summary['unknown_rate']:.2%} of the training split")
    return lines


def describe(summary: dict[str, Any]) -> str:
    rows: list[list[object]] = [["source", "split", "documents", "bytes", "tokens"]]
    for name, source in summary["sources"].items():
        for split, held in source["splits"].items():
            if held["tokens"]:
                rows.append([name, split, held["documents"], held["bytes"], held["tokens"]])
    kept = f"kept {summary['documents_kept']:,} of {summary['documents_read']:,} documents"
    lines = [table(rows), "", f"{kept}; {summary['vocab_size']:,} tokens in the vocabulary"]
    lines += [*describe_curation(summary), f"shards: {summary['shards']}"]
    if summary["dropped"]:
        lines.append(f"examples of what was dropped: {summary['drop_examples']}")
    return "\n".join(lines)
