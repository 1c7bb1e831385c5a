"""Trains one model in several precisions, side by side on a thread each, and prints how speed, memory and loss went.

Speed is by processor time, so other work on the machine does not count against it. It needs Linux.
Example: python bench/train/long_run.py --precision f32 int8 -- train --text corpus.txt --layers 4 --steps 4000
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from workloads import PRECISIONS

PARTS = 6


class Run:
    def __init__(self, command: list[str], out: Path) -> None:
        self.metrics = out / "metrics.jsonl"
        self.process = subprocess.Popen([*command, "--out", str(out)], stdout=subprocess.DEVNULL)
        self.samples: list[tuple[int, float, float]] = []  # steps, processor seconds, resident MB

    def sample(self) -> bool:
        """Returns whether it is still running."""
        if self.process.poll() is not None:
            return False
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().split()
        seconds = (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")
        steps = self.metrics.read_bytes().count(b"\n") if self.metrics.exists() else 0
        self.samples.append((steps, seconds, int(fields[23]) * os.sysconf("SC_PAGESIZE") / 1e6))
        return True

    def row(self) -> str:
        steps = [json.loads(line) for line in self.metrics.read_text().splitlines()]
        cells = []
        for part in range(PARTS):
            inside = [s for s in self.samples if len(steps) * part / PARTS < s[0] < len(steps) * (part + 1) / PARTS]
            tokens = sum(step["tokens"] for step in steps[inside[0][0] : inside[-1][0]])
            cells.append(f"{tokens / (inside[-1][1] - inside[0][1]):.0f}, {max(s[2] for s in inside):.0f}")
        return f"| {self.samples[-1][1] / 60:.1f} | {' | '.join(cells)} | {steps[-1]['val_loss']:.4f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bin", type=Path, default=Path("build/bench/bin"), help="where quern is")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=["f32", "int8"])
    parser.add_argument("command", nargs="+", help="quern's command and its flags, after --")
    options = parser.parse_args()
    command = [str(options.bin / "quern"), *options.command, "--threads", "1", "--eval-every", "0", "--precision"]
    with tempfile.TemporaryDirectory() as folder:
        runs = {precision: Run([*command, precision], Path(folder, precision)) for precision in options.precision}
        while sum(run.sample() for run in runs.values()):
            time.sleep(0.5)
        if any(run.process.returncode for run in runs.values()):
            raise SystemExit("a run failed")
        print("Precision, processor minutes, then tokens/s and MB in each sixth of the run, and the validation loss")
        for precision, run in runs.items():
            print(f"| {precision} {run.row()}")


if __name__ == "__main__":
    main()
