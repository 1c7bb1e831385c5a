"""Times quern's "small" workload with more threads, more sequences and longer ones, in turn, and prints the ratios.

With --balance it gives instead each kernel's balance over that many threads, which needs no such machine.
"""

import argparse
import random
from pathlib import Path

from workloads import PRECISIONS, WORKLOADS, Worker, random_batch

# The optimizer's time does not grow with the tokens, so it would flatter the last two.
PAIRS = {
    "One thread over two, whole steps": ("seconds", {"threads": 1}, {"threads": 2}),
    "10 sequences over 1, gradients": ("gradient_seconds", {"batch": 10}, {"batch": 1}),
    "5120 tokens over 512, window 128, gradients": (
        "gradient_seconds",
        {"batch": 1, "window": 128, "seq": 5120},
        {"batch": 1, "window": 128, "seq": 512},
    ),
}


def run_in_turn(program: Path, settings: list[dict[str, int]], steps: int) -> list[Worker]:
    workers = [Worker("quern", [str(program)], sizes) for sizes in settings]
    generator = random.Random(0)
    for _ in range(1 + steps):
        for worker, sizes in zip(workers, settings, strict=True):
            worker.ask(random_batch(sizes, generator))
    for worker in workers:
        worker.finish()
    return workers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bin", type=Path, default=Path("build/bench/bin"), help="where bench_driver is")
    parser.add_argument("--workload", choices=WORKLOADS, default="small")
    parser.add_argument("--precision", choices=PRECISIONS, default="f32")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--balance", type=int, metavar="THREADS")
    options = parser.parse_args()
    program, sizes = options.bin / "bench_driver", WORKLOADS[options.workload] | {options.precision: 1}
    if options.balance:
        run_in_turn(program, [sizes | {"threads": options.balance, "profile": 1, "in_turn": 1}], 1)
        return
    for name, (key, more, less) in PAIRS.items():
        slow, fast = run_in_turn(program, [sizes | more, sizes | less], options.steps)
        print(f"| {name} | {slow.median(key, options.steps) / fast.median(key, options.steps):.2f} |", flush=True)


if __name__ == "__main__":
    main()
