"""The stages that made a model, and setting a run's stage aside before it is extended."""

import re
import shutil
from typing import Any

from slmkit.data.storage import naming, replacing, write_file

from .run import Run

Stage = dict[str, Any]
# What starting a stage overwrites or removes, before it writes config.json.
REPLACED = [
    "model.safetensors",
    "checkpoints/best.safetensors",
    "token_counts.safetensors",
    "fingerprints.safetensors",
    "inherited.safetensors",
    "seen.safetensors",
]


def _own_stage(run: Run, step: int) -> Stage | None:
    """With no path in it: a report or a model card gets handed on."""
    if run.config.get("imported_from"):
        return {"run": run.name, "steps": 0, "tokens": 0, "seconds": 0, "sources": {}}
    start, end, prepared = run.start, Run(run.folder, step).progress(), run.config["prepared"]
    if end.step <= start.step:
        return None
    sources = {
        name: {"share": share, "license": prepared["sources"][name]["license"]}
        for name, share in prepared["mix"].items()
    }
    return {
        "run": run.name,
        "steps": end.step - start.step,
        "tokens": max(0, end.tokens - start.tokens),
        "seconds": max(0, end.seconds - start.seconds),
        "sources": sources,
        "python": _has_python(prepared),
    }


def _has_python(prepared: dict[str, Any]) -> bool:
    """Shards of slmkit 0.2 did not count it, and only a source's name or paths can tell."""
    sources = {name: prepared["sources"][name] for name in prepared["mix"]}
    return any(
        source.get("python_bytes", re.search(r"python|\.py\b", f"{name} {source['paths']}"))
        for name, source in sources.items()
    )


def stages_of(run: Run, step: int | None = None) -> list[Stage]:
    """All that went into the weights of `step`, or the chosen ones: the ancestors' stages first."""
    step = run.step if step is None else step
    if 0 < step < run.start.step:
        earlier = run.earlier_stages()
        if own := next((stage for stage in reversed(earlier) if stage.start.step < step), None):
            *before, last = stages_of(own, step)
            return [*before, last | {"run": run.name}]
    return [*run.config.get("stages", []), *filter(None, [_own_stage(run, step)])]


def _copy_of(run: Run) -> Run:
    return Run(run.stages / str(run.config.get("stage", 1)))


def set_aside(run: Run) -> None:
    """Keep the run, as it is now, as a run of its own under stages/. It is then unfinished."""
    copy = _copy_of(run).folder
    aside = run.folder / f".stage-{copy.name}.tmp"
    shutil.copytree(run.folder / "tokenizer", aside / "tokenizer")
    (aside / "checkpoints").mkdir()
    for name in (*REPLACED, run.base.name, "config.json", "metrics.jsonl"):
        if (run.folder / name).exists():
            with replacing(aside / name) as target:
                shutil.copyfile(run.folder / name, target)
    with naming(copy):
        run.stages.mkdir(exist_ok=True)
        aside.rename(copy)
    run.final.unlink(missing_ok=True)  # its last checkpoint has the same weights


def undo_half_made_stage(run: Run) -> None:
    """A kill after `set_aside`, and before the new config.json, leaves a copy of the same stage."""
    copy = _copy_of(run).folder
    if not (copy / "config.json").exists() or Run(copy).config != run.config:
        return
    for name in REPLACED:
        if (copy / name).exists():
            write_file(run.folder / name, (copy / name).read_bytes())
        else:
            (run.folder / name).unlink(missing_ok=True)
    shutil.rmtree(copy.rename(run.folder / f".stage-{copy.name}.tmp"))
