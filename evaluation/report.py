"""report.html: one or several runs on a page that needs no other file, and runs no script."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from slmkit.common.errors import UserError
from slmkit.common.messages import percent
from slmkit.data.storage import write_file
from slmkit.model import Design
from slmkit.runs.run import Run
from slmkit.runs.stages import stages_of
from slmkit.settings.drills import steps_of_only_drills
from slmkit.settings.request import Size, Training

from .charts import Line, chart, short
from .labels import labels

Facts = dict[str, Any]
# No paths among them: a report or a model card gets handed on.
SHOWN = [
    f.name for group in (Size, Design, Training) for f in fields(group) if f.name != "init_from"
]
SHOWN += ["vocab_size", "chat", "device"]
# Each of these is shown, with those that go with it, only if it is set.
METHODS = {
    "lora_rank": ("lora_alpha", "qlora"),
    "freeze": (),
    "teacher": ("teacher_share", "teacher_temperature"),
    "preferences": ("beta",),
    "group_size": ("max_new_tokens", "beta"),
}
METHOD_CHARTS = {
    "preference_accuracy": "Preference accuracy",
    "margin": "Margin of the chosen reply",
    "reward": "Reward",
    "reply_length": "Tokens in a reply",
    "kl": "KL divergence from the start, for each token",
}


def _data_of(stage: Facts) -> str:
    parts = (
        f"{name} ({percent(source['share'])}, {source['license'] or 'licence not stated'})"
        for name, source in stage["sources"].items()
    )
    return "; ".join(parts) or "that of the pretrained model"


@cache
def _templates() -> Environment:
    loader = FileSystemLoader(Path(__file__).with_name("templates"))
    templates = Environment(
        loader=loader,
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(short=short, percent=percent, commas="{:,}".format, data_of=_data_of)
    templates.filters["markdown"] = lambda text: re.sub(
        r"[][\\`*_|!#]", r"\\\g<0>", " ".join(str(text).split())
    )
    return templates


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


def _shown_settings(run: Run) -> Facts:
    shown = {name: run.config[name] for name in SHOWN if run.config.get(name) is not None}
    for method in filter(run.config.get, METHODS):
        shown |= {name: run.config[name] for name in (method, *METHODS[method])}
    if "freeze" in shown:
        shown["freeze"] = ", ".join(run.settings.freeze)
    if "teacher" in shown:  # by its name: a pretrained one's folder is a digest
        shown["teacher"] = run.config.get("teacher_name") or shown["teacher"]
    files = shown.keys() & {"objective", "optimizer", "teacher"}
    return shown | {name: PureWindowsPath(str(shown[name])).name for name in files}  # any slash


def _drill_steps(run: Run) -> int:
    first = [*run.earlier_stages(), run][0].settings  # later stages have no drills
    lengths = first.max_iters or 0, first.warmup_iters or 0
    return math.ceil(steps_of_only_drills(first.copy_drills_until, *lengths))


def facts(run: Run) -> Facts:
    """Up to the chosen weights, if any are chosen."""
    rows, prepared = run.read_metrics(), run.config["prepared"] or {"sources": {}, "mix": {}}
    if run.chosen is not None:
        step = run.step
        rows = [row for row in rows if row["step"] <= step]
    score = next((row for row in reversed(rows) if "val" in row), None)
    stages = stages_of(run, rows[-1]["step"] if rows else 0)
    return {
        "name": run.name,
        "data": run.config.get("corpus_digest"),
        "base": run.config.get("base") or run.config.get("imported_from"),
        "settings": _shown_settings(run),
        "parameters": run.model_config.parameters,
        "tokenizer": run.tokenizer.kind,
        "sources": prepared["sources"],
        "mix": prepared["mix"],
        "method_score": next((row for row in reversed(rows) if "val_criterion" in row), {}),
        "drill_steps": _drill_steps(run) if rows else 0,
        "rows": rows,
        "last": rows[-1] if rows else None,
        "stages": stages,
        "tokens": sum(stage["tokens"] for stage in stages),
        "seconds": sum(stage["seconds"] for stage in stages),
        "score": score,
        "samples": [row for row in rows if "samples" in row],
    }


def _charts(runs: Sequence[Facts]) -> Iterator[Facts | None]:
    def series(run: Facts, key: str, x: str = "tokens") -> list[tuple[float, float | None]]:
        return [(row[x], row[key]) for row in run["rows"] if key in row]

    def each(key: str, x: str = "tokens", label: str = "", dots: bool = False) -> list[Line]:
        shift = label == "validation" and not runs[1:]  # with several, a colour is a run's
        names = [f"{run['name']} {label}" if runs[1:] else label for run in runs]
        return [Line(names[n], series(run, key, x), n + shift, dots) for n, run in enumerate(runs)]

    training, drills = [], []
    for run, line in zip(runs, each("loss", label="training"), strict=True):
        count = sum(row["step"] <= run["drill_steps"] for row in run["rows"])
        training.append(replace(line, points=line.points[count:]))
        label = line.label.removesuffix("training") + "copying drills"
        drills.append(replace(line, label=label, points=line.points[:count]))
    validation = each("val_loss", "tokens", "validation", True)
    for key, title in METHOD_CHARTS.items():
        own, held_out = (
            each(key, "step", "training"),
            each(f"val_{key}", "step", "validation", True),
        )
        yield chart(title, "steps", own + held_out, whole=True)
    own_loss = any(
        run["settings"].keys() & ("preferences", "group_size", "teacher") for run in runs
    )
    if runs[2:] or own_loss:  # too many lines; or two losses that do not compare
        yield chart("Validation bits per byte", "tokens", each("val_bits_per_byte", dots=True))
        yield chart("Training loss", "tokens", training)
    else:
        yield chart("Loss", "tokens", training + validation)
    yield chart("Loss on the first steps' copying drills", "tokens", drills, True, whole=True)
    by_source = [
        (f"{run['name']}: {name}" if runs[1:] else name, run, name)
        for run in runs
        for name in (run["score"] or {"val": ()})["val"]
    ]
    lines = [
        Line(
            label,
            [(r["tokens"], r["val"][name]["bits_per_byte"]) for r in run["rows"] if "val" in r],
            n,
            True,
        )
        for n, (label, run, name) in enumerate(by_source)
    ]
    yield (
        None
        if runs[2:] or own_loss
        else chart("Validation bits per byte, by source", "tokens", lines)
    )
    yield chart(
        "Validation bits per byte for the time",
        "seconds of training",
        each("val_bits_per_byte", "train_seconds", dots=True),
    )
    yield chart("Learning rate", "steps", each("lr", "step"), from_zero=True)
    yield chart("Gradient norm", "steps", each("grad_norm", "step"), from_zero=True)
    yield chart("Tokens a second", "steps", each("tokens_per_second", "step"), from_zero=True)
    yield chart("Share of the device's peak (MFU)", "steps", each("mfu", "step"), from_zero=True)


def write_report(runs: Sequence[Run], path: Path, sweep: Facts | None = None) -> None:
    """A `sweep` brings a table of results, sentences about them, and charts."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"the report's name must end in .html, and {path} does not")
    in_run = path == runs[0].folder / "report.html"
    if not in_run and path.exists() and b": training report</title>" not in path.read_bytes():
        raise UserError(f"{path} exists, is not a report, and would be overwritten")
    about = [facts(run) for run in runs]
    for run, label in zip(about, labels(runs), strict=True):
        run["folder"], run["name"] = run["name"], label
    names = list(dict.fromkeys(name for run in about for name in run["settings"]))
    charts = list(filter(None, _charts(about)))
    page = render("report.html", runs=about, charts=charts, names=names, sweep=sweep)
    write_file(path, page.encode(errors="replace"), durable=False)
