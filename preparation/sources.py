"""Which text the settings name."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from slmkit import data
from slmkit.common.errors import UserError
from slmkit.common.messages import say
from slmkit.data import Source
from slmkit.data.formats.fields import FieldReport, describe_fields
from slmkit.data.inputs import contents_digest
from slmkit.data.storage import fingerprint
from slmkit.settings.request import PER_SOURCE, Settings, cache_folder


@dataclass(frozen=True)
class Inputs:
    """All that decides a corpus."""

    sources: list[Source]
    places: data.Places
    shares: data.Shares

    @property
    def on_hub(self) -> bool:
        return any(source.on_hub for source in self.sources)

    @property
    def fim_rates(self) -> dict[str, float]:
        return {s.name: s.fim_rate for s in self.sources if s.fim_rate and not s.validation}

    def limited_to(self, download_mb: float) -> "Inputs":
        """Not shared out by weight: changing the weights must prepare nothing again."""
        limits = {
            s.name: s.max_mb or download_mb for s in self.sources if s.on_hub and not s.validation
        }
        scale = min(1, download_mb / (sum(limits.values()) or 1))
        sources = [
            replace(s, max_mb=limits[s.name] * scale) if s.name in limits else s
            for s in self.sources
        ]
        return replace(self, sources=sources)

    def files(self, source: Source) -> list[data.sources.File]:
        return data.list_files(source, self.places)[0]

    def digest(self) -> str:
        """Equal as long as the sources' files, and a config's function on their records, are."""
        return fingerprint(
            [
                (contents_digest(s, self.files(s)), s.identity()["format_record"])
                for s in self.sources
            ]
        )


def places_of(cache_dir: str | None, hub_dir: str | None) -> data.Places:
    hub_copy = Path(hub_dir).expanduser() if hub_dir else None
    if hub_copy and not hub_copy.is_dir():
        raise UserError(f"hub_dir={hub_dir} is not a folder")
    return data.Places(cache_folder(cache_dir), hub_copy)


def inputs_of(settings: Settings) -> Inputs:
    val_fraction = 0.0 if settings.val_data else settings.val_fraction
    inputs = Inputs(
        _list_sources(settings),
        places_of(settings.cache_dir, settings.hub_dir),
        data.Shares(val_fraction, settings.test_fraction),
    )
    return inputs.limited_to(settings.download_mb) if settings.download_mb else inputs


def _list_sources(settings: Settings) -> list[Source]:
    names = [os.path.basename(path) or path for path in settings.data]
    names = names if len(set(names)) == len(names) else list(settings.data)
    own = [
        {"name": name, "paths": (path,)} for name, path in zip(names, settings.data, strict=True)
    ]
    specs: list[dict[str, Any]] = own or list(settings.sources)
    if not specs:
        raise UserError("there is no data: give --data=PATH, or sources in the config")
    if settings.weights:
        if len(settings.weights) != len(specs):
            raise UserError(f"weights has {len(settings.weights)} values for {len(specs)} sources")
        specs = [spec | {"weight": w} for spec, w in zip(specs, settings.weights, strict=True)]
    if settings.val_data:
        # Curation would make scores on these incomparable, so they keep all but empty documents.
        as_given = vars(data.Curation(redact=settings.redact, drop_duplicates=False))
        specs.append(
            {"name": "val_data", "paths": settings.val_data, "validation": True, **as_given}
        )
    shared = (*PER_SOURCE, "chat", "records", "columns", "format_record")
    common = {name: getattr(settings, name) for name in shared}
    return [Source(**common | spec) for spec in specs]


def read_files(
    path: str, reading: data.Reading, cache_dir: str | None = None, quiet: bool = False, **more: Any
) -> Iterator[data.Document]:
    """Every document under `path` that holds any text, as it is."""
    options = {field.name: getattr(reading, field.name) for field in fields(data.Reading)}
    source = data.Source(name=path, paths=(path,), **options, **more)
    files, skipped = data.list_files(source, data.Places(cache_folder(cache_dir)))
    counts, report = Counter(skipped), FieldReport()

    def wanted(document: data.Document) -> bool:
        counts.update(filter(None, [document.drop_reason]))
        return not document.drop_reason and bool(document.text.strip() or not document.whole)

    documents = filter(wanted, data.read_documents(source, files, counts, report))
    first = next(documents, None)
    if first is None:
        raise UserError(f"{path} gave no documents")
    yield first
    yield from documents
    if quiet:
        return
    for line in describe_fields(report.as_dict()):
        say(f"{path}: {line}")
    if counts:
        say(f"{path}: skipped " + ", ".join(f"{count:,} {why}" for why, count in counts.items()))
