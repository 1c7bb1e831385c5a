"""Times training steps of quern and of PyTorch in turn, on the same random batches, and prints a table.

Example: python bench/train/compare_training.py --python mkl/bin/python openblas/bin/python
"""

import argparse
import random
import statistics
import sys
from pathlib import Path

from workloads import CORES, PRECISIONS, SETUPS, WORKLOADS, Worker, random_batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bin", type=Path, default=Path("build/bench/bin"), help="where bench_driver is")
    parser.add_argument("--python", nargs="*", default=[sys.executable], help="one for each build of PyTorch")
    parser.add_argument("--setup", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=list(PRECISIONS), help="quern's")
    parser.add_argument("--workload", choices=WORKLOADS, default="small")
    parser.add_argument("--threads", type=int, default=CORES)
    parser.add_argument("--warmup", type=int, default=2, help="steps that are not timed")
    parser.add_argument("--steps", type=int, default=7, help="timed steps")
    parser.add_argument("--profile", action="store_true", help="also print quern's time by kernel")
    options = parser.parse_args()

    sizes = WORKLOADS[options.workload] | {"threads": options.threads}
    driver, ours = [str(options.bin / "bench_driver")], sizes | {"profile": int(options.profile)}
    trainers = [Worker(f"quern {precision}", driver, ours | {precision: 1}) for precision in options.precision]
    script = str(Path(__file__).with_name("pytorch_training.py"))
    for python in options.python:
        trainers += [Worker(f"{python} {setup}", [python, script], sizes, setup) for setup in options.setup]

    generator = random.Random(0)
    for _ in range(options.warmup + options.steps):
        batch = random_batch(sizes, generator)
        for trainer in trainers:
            trainer.ask(batch)

    peaks = [trainer.finish() for trainer in trainers]
    seconds = [trainer.median("seconds", options.steps) for trainer in trainers]
    peers = range(len(options.precision), len(trainers))
    best = min(peers, key=lambda peer: seconds[peer], default=0)
    print(f"Speed and memory are over those of {trainers[best].name}.")
    print("| Trainer | Tokens/s | Gradients, s | Optimizer, s | Peak MB | Speed | Memory |")
    print("|---|---|---|---|---|---|---|")
    for trainer, own_seconds, peak in zip(trainers, seconds, peaks, strict=True):
        update = statistics.median(
            step["seconds"] - step["gradient_seconds"] for step in trainer.answers[options.warmup :]
        )
        print(
            f"| {trainer.name} | {sizes['batch'] * sizes['seq'] / own_seconds:.0f} "
            f"| {trainer.median('gradient_seconds', options.steps):.2f} | {update:.2f} | {peak:.0f} "
            f"| {seconds[best] / own_seconds:.2f}x | {peak / peaks[best]:.0%} |"
        )


if __name__ == "__main__":
    main()
