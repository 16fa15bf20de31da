"""Train every combination of some settings, and rank them. The same command resumes it.

python sweep.py config/tiny.py --vary="learning_rate=0.01,0.03 seed=1,2"
python sweep.py config/tiny.py --sizes=2x32,2x48,2x64,2x96 --budgets=2.5e11,5e11,1e12
"""

import json

from slmkit.common.command import run_command
from slmkit.experiments.grid import read_grid
from slmkit.experiments.summary import describe, run_sweep


def main(argv: list[str]) -> None:
    grid = read_grid(argv, __doc__)
    summary = run_sweep(grid)
    print(json.dumps(summary, indent=1) if grid.options.json else describe(summary))


if __name__ == "__main__":
    run_command(main)
