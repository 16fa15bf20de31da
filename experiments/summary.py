"""A whole sweep: its folder, its runs, and what is said of them."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from slmkit.common.errors import UserError
from slmkit.common.messages import say, table
from slmkit.data.storage import write_file
from slmkit.evaluation.labels import label_of, shown
from slmkit.evaluation.report import write_report
from slmkit.runs.run import Run

from .forecast import FEWEST, describe_law, forecast
from .grid import Grid
from .ranking import MEASURES, Result, comparable_scores, last_score, noise_between, rank
from .running import train_points

Summary = dict[str, Any]
MARK = ".slmkit-sweep"


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    others = sorted({path.name for path in folder.iterdir()} - {".DS_Store", "lost+found"})
    if others and MARK not in others:
        raise UserError(
            f"{folder} is not empty: it holds {others[0]}. A sweep is written only into a folder "
            f"of its own, such as {folder / 'sweep'}"
        )
    (folder / MARK).touch()
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(f"{folder} is being swept by another process") from None
    with lock:
        yield


def _train(grid: Grid) -> dict[Path, str]:
    """What went wrong, by folder."""
    say(f"{len(grid.points)} runs in {grid.folder}; what each prints is in logs/ there")
    errors = {}
    with closing(train_points(grid)) as ended:
        for count, (point, error) in enumerate(ended, 1):
            score = None if error else last_score(Run(point.folder))
            if score is None:
                errors[point.folder] = error or "it has no validation score"
            outcome = errors.get(point.folder) or f"{score:.4f}"
            say(f"{count}/{len(grid.points)} {label_of(point.varied)}: {outcome}")
    if len(errors) == len(grid.points):
        raise UserError(f"every run failed. The first: {errors[grid.points[0].folder]}")
    return errors


def _judge_lead(results: list[Result], measure: str) -> tuple[bool | None, list[str]]:
    """Whether the best's lead over the second is within the noise, and that in words."""
    whole = [result for result in results if not result["failed"]]
    if len(whole) < 2:
        return None, []
    lead = whole[1][measure] - whole[0][measure]
    opening = f"{label_of(whole[0]['settings'])} leads by {lead:.4f}"
    if (noise := noise_between(*whole[:2])) is None:
        return None, [f"{opening}. One seed cannot tell that from noise: also vary seed=1,2,3."]
    if lead > noise:
        return False, [f"{opening}, more than the {noise:.4f} that the seeds could explain."]
    return True, [f"{opening}, which is within the noise: the seeds could explain {noise:.4f}."]


def _table(results: list[Result]) -> list[list[object]]:
    names = list(results[0]["settings"])
    measure, heading = next(found for found in MEASURES.values() if found[0] in results[0])
    rows: list[list[object]] = [["rank", *names, heading, "spread", "runs"]]
    for number, result in enumerate(results, 1):
        figures = (result[key] for key in (measure, "spread"))
        count, failed = len(result["runs"]), result["failed"]
        rows.append(
            [
                number,
                *(shown(name, result["settings"][name]) for name in names),
                *("-" if figure is None else f"{figure:.4f}" for figure in figures),
                f"{failed} of {count} failed" if failed else count,
            ]
        )
    return rows


def run_sweep(grid: Grid) -> Summary:
    with _claimed(grid.folder):
        outcomes: dict[Path, float | str] = dict(_train(grid))
        runs = [Run(point.folder) for point in grid.points if point.folder not in outcomes]
        scores, basis = comparable_scores(runs)
        outcomes |= {run.folder: score for run, score in zip(runs, scores, strict=True)}
        records = runs[0].settings.records
        measure = MEASURES[records][0]
        results = rank([(point, outcomes[point.folder]) for point in grid.points], measure)

        law, charts = forecast(results, grid.options.predict) if records == "chats" else (None, [])
        within_noise, notes = _judge_lead(results, measure)
        notes = [*filter(None, [basis]), *(describe_law(law) if law else notes)]
        if not law and (grid.options.sizes and grid.options.budgets or grid.options.predict):
            notes.append(
                f"No scaling law was fitted: that takes {FEWEST} sizes and {FEWEST} budgets, and "
                "scores that fall with both."
            )
        report = grid.folder / "report.html"
        summary = {
            "results": results,
            "lead_within_noise": within_noise,
            "scaling_law": law,
            "notes": notes,
            "report": str(report),
        }
        page = {"name": grid.folder.absolute().name, "table": _table(results), "sentences": notes}
        runs.sort(key=lambda run: outcomes[run.folder])
        write_report(runs, report, page | {"charts": charts})
        write_file(grid.folder / "results.json", json.dumps(summary, indent=1).encode())
    return summary


def describe(summary: Summary) -> str:
    return "\n".join(
        [table(_table(summary["results"])), "", *summary["notes"], f"report: {summary['report']}"]
    )
