"""Times steps of the "small" workload on one single-threaded rank and on several, in turn, with the same global batch.

Example: python bench/train/compare_ranks.py --quern build/mpi/bin/quern --ranks 2
"""

import argparse
import array
import json
import random
import statistics
import subprocess
import tempfile
from pathlib import Path

SMALL = "--layers 6 --width 384 --heads 6 --ffn 1024 --vocab 8192 --tie-embeddings --seq 512 --batch 8"


def step_seconds(quern: str, ranks: int, steps: int, data: Path) -> list[float]:
    """The times of a run's steps but the first, which takes the memory from the system."""
    with tempfile.TemporaryDirectory() as out:
        flags = ["--data", str(data), "--steps", str(steps + 1), "--val-fraction", "0", "--threads", "1", "--out", out]
        command = ["mpirun", "-n", str(ranks), quern, "train", *SMALL.split(), *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return [json.loads(line)["seconds"] for line in Path(out, "metrics.jsonl").read_text().splitlines()[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quern", default="build/mpi/bin/quern")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="timed in each round")
    options = parser.parse_args()

    times: dict[int, list[float]] = {1: [], options.ranks: []}
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "random.bin")
        data.write_bytes(array.array("H", random.Random(0).choices(range(8192), k=200_000)).tobytes())
        for _ in range(options.rounds):
            for ranks, seconds in times.items():
                seconds += step_seconds(options.quern, ranks, options.steps, data)
    for ranks, seconds in times.items():
        median = statistics.median(seconds)
        print(
            f"{ranks} rank(s): {median:.3f} s a step ({min(seconds):.3f} to {max(seconds):.3f}), "
            f"{8 * 512 / median:.0f} tokens/s, {statistics.median(times[1]) / median:.2f} times one"
        )


if __name__ == "__main__":
    main()
