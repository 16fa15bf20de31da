"""Train a model, first preparing whatever data is missing. The same command resumes it.

python train.py config/tiny.py
python train.py config/laptop.py --data=my_notes/ --max_minutes=5
torchrun --nproc_per_node=8 train.py config/slm.py
"""

import shlex
import sys

from slmkit.common.command import run_command
from slmkit.common.messages import as_typed, say
from slmkit.runs.lookup import ROOT
from slmkit.runs.run import Run
from slmkit.settings.config_file import read_settings
from slmkit.training.job import run_job


def confirm(question: str) -> bool:
    """Yes, where there is nobody to ask."""
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        return True
    say(f"{question} [y/N]")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def next_steps(run: Run) -> str:
    flag = f"--out_dir={shlex.quote(str(run.folder))}"
    return (
        f"report    {run.folder / 'report.html'}\n"
        f"try it    python sample.py {flag}{' --chat' * run.settings.chat}\n"
        f"score it  python evaluate.py {flag}"
    )


def main(argv: list[str]) -> None:
    name, asked = read_settings(argv, __doc__)
    outcome = run_job(ROOT / name, asked, confirm)
    if outcome.is_main and outcome.was_finished:
        print(f"{outcome.run.folder} is already finished; for a new run, choose another --out_dir")
    elif outcome.is_main:
        print(f"finished: {outcome.run.folder}", flush=True)
        say(as_typed(next_steps(outcome.run)))


if __name__ == "__main__":
    run_command(main)
