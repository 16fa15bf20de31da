"""The installed `slmkit VERB ...` command. It runs VERB.py just as `python VERB.py` would."""

import runpy
import sys
from importlib.metadata import version
from pathlib import Path


def main() -> None:
    folder = Path(__file__).with_name("scripts")  # where the wheel has them
    scripts = sorted(folder.glob("*.py"))
    verbs = {path.stem: path.read_text("utf-8").strip('"').partition(".")[0] for path in scripts}
    usage = "usage: slmkit VERB [--help] ...\n"
    usage += "".join(f"\n  {verb:9} {purpose}" for verb, purpose in verbs.items())
    if sys.argv[1:] in (["--help"], ["-h"]):
        print(usage)
        return
    if sys.argv[1:] == ["--version"]:
        print(f"slmkit {version('slmkit')}")
        return
    if len(sys.argv) < 2 or sys.argv[1] not in verbs:
        sys.exit(usage)
    del sys.argv[0]
    runpy.run_path(str(folder / f"{sys.argv[0]}.py"), run_name="__main__")
