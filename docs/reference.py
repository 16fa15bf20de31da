"""Prints settings.md, from the dataclasses: python -m docs.reference > docs/settings.md"""

import evaluate
import export
import prepare
import sample
import vocab
from slmkit.common.flags import documented, show_default
from slmkit.experiments import grid

COMMANDS = {
    "train.py and prepare.py": prepare.Options,
    "sweep.py": grid.Options,
    "sample.py": sample.Options,
    "evaluate.py": evaluate.Options,
    "export.py": export.Options,
    **{f"vocab.py {verb}": options for verb, (options, _) in vocab.VERBS.items()},
}


def reference() -> str:
    lines = ["# Settings", "", "Generated from the code. `--help` prints the same for one command."]
    shown = []
    for command, options in COMMANDS.items():
        lines += ["", f"## {command}"]
        for title, rows in documented(options):
            if rows in shown:
                lines += ["", f"Also the settings under “{title}” above."]
                continue
            shown.append(rows)
            lines += ["", f"### {title}", "", "| setting | type | default | |", "|---|---|---|---|"]
            for name, kind, default, text in rows:
                cells = (f"`{name}`", kind, show_default(default), text.replace("<", "&lt;"))
                lines.append("| " + " | ".join(cell.replace("|", " / ") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
