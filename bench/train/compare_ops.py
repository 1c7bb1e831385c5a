"""Times activations, softmax, ordering and the other array layers in turn with PyTorch's, and prints quern's lead.

Example: python bench/train/compare_ops.py
"""

import argparse
import sys
from pathlib import Path

from workloads import CORES, Worker

STATES, LOGITS, ROUTES = (2048, 1024), (64, 32768), (16384, 128)
# The op, its shape, its axis, and k or a size.
CASES = [
    *(
        (name, STATES, 1, 0)
        for name in ("relu", "softplus", "log_sigmoid", "gelu_exact", "dropout", "causal_convolution")
    ),
    *(
        (name, shape, axis, 0)
        for name in ("softmax", "log_softmax", "cumsum", "argmax", "sort")
        for shape, axis in ((STATES, 1), (STATES, 0), (LOGITS, 1), (ROUTES, 1))
    ),
    ("top_k", LOGITS, 1, 50),
    ("top_k", ROUTES, 1, 8),
    ("pad", STATES, 1, 3),
    ("split", STATES, 1, 512),
    ("random_uniform", STATES, 0, 0),
    ("random_normal", STATES, 0, 0),
]
NO_GRADIENT = ("argmax", "random_uniform", "random_normal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bin", type=Path, default=Path("build/bench/bin"), help="where bench_driver is")
    parser.add_argument("--ops", nargs="+", default=[case[0] for case in CASES])
    parser.add_argument("--threads", type=int, default=CORES)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    threads, script = {"threads": options.threads}, str(Path(__file__).with_name("pytorch_kernels.py"))
    ours = Worker("quern", [str(options.bin / "bench_driver")], threads)
    peer = Worker("PyTorch", [sys.executable, script], threads, "eager-malloc")

    def compare(line: str) -> str:
        for _ in range(options.rounds):
            ours.ask(line)
            peer.ask(line)
        own, theirs = (worker.median("seconds", options.rounds) for worker in (ours, peer))
        return f"{own * 1e3:.2f} | {theirs / own:.2f}"

    print("| Op | Shape | Axis | Forward, ms | Lead | With the gradient, ms | Lead |\n|---|---|---|---|---|---|---|")
    for name, (rows, columns), axis, count in CASES:
        if name in options.ops:
            line = f"{name} {rows} {columns} {axis} {count}"
            forward, both = compare(f"{line} 0"), "|" if name in NO_GRADIENT else compare(f"{line} 1")
            print(f"| {name} | {rows} x {columns} | {axis} | {forward} | {both} |", flush=True)
    ours.finish()
    peer.finish()


if __name__ == "__main__":
    main()
