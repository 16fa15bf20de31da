"""Whether memory stays flat over a long run.

python -m bench.endurance --data=stories.txt --minutes=60
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from .common import ROOT, hardware

# Far more steps than the time allows, with laptop.py's sampled softmax over after 3,000 of them.
ENDLESS = "--max_iters=1000000 --sampled_softmax_until=0.003".split()
ENDLESS += "--n_layer=2 --n_embd=96 --batch_size=8 --eval_interval=500 --warmup_iters=50".split()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--minutes", type=float, default=60)
    given, more_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, str(ROOT / "train.py"), str(ROOT / "config/laptop.py")]
        line += [f"--data={given.data}", f"--out_dir={folder}", *ENDLESS]
        print(f"{hardware()}\nminute\tstep\tresident MB\topen files\tthreads")
        process, start = psutil.Popen(line + more_flags, stdout=subprocess.DEVNULL), time.time()
        pause = min(60, 6 * given.minutes)
        metrics = Path(folder, "metrics.jsonl")
        while time.time() - start < 60 * given.minutes + pause / 2 and process.poll() is None:
            lines = metrics.read_text().splitlines()[:-1] if metrics.exists() else []
            step = json.loads(lines[-1])["step"] if lines else 0
            row = [round((time.time() - start) / 60), step, round(process.memory_info().rss / 1e6)]
            print(*row, process.num_fds(), process.num_threads(), sep="\t", flush=True)
            time.sleep(pause)
        if process.poll() is not None:
            sys.exit("training ended early")
        process.terminate()
        process.wait()


if __name__ == "__main__":
    main()
