"""Score trained models: loss, perplexity and bits per byte by source, and more on request.

python evaluate.py                          # the newest run, on its test split
python evaluate.py --data=other.txt         # on every document of any files, uncurated
python evaluate.py --out_dir=out/a,out/b --samples=64 --choices=pairs.jsonl
python evaluate.py --out_dir="out/tiny-*" --init_from=gpt2    # side by side, on the same text
python evaluate.py --tasks=blimp,piqa,arc_easy --shots=0
"""

import json
from pathlib import Path

from slmkit.common.command import run_command
from slmkit.common.flags import read_flags
from slmkit.evaluation.options import Options
from slmkit.interop.lookup import chosen_runs


def main(argv: list[str]) -> None:
    more_runs, flags = read_flags(Options, argv, __doc__)  # as a shell spells out `--out_dir out/*`
    options = Options(**flags)
    runs = chosen_runs(options, more_runs)
    if options.report:
        from slmkit.evaluation.report import write_report

        write_report(runs, Path(options.report).expanduser())
        print(options.report)
        return

    questions, tasks = options.read_choices_and_tasks()

    from slmkit.evaluation.scorecard import describe, score_runs

    cards = score_runs(runs, options, questions, tasks)
    print(
        json.dumps(cards if runs[1:] else cards[0], indent=1) if options.json else describe(cards)
    )


if __name__ == "__main__":
    run_command(main)
