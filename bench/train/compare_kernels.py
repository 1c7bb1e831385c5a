"""Times quern's matrix products, at every shape of the training workloads, and its attention, in turn with PyTorch's.

Example: python bench/train/compare_kernels.py --python mkl/bin/python openblas/bin/python
"""

import argparse
import sys
from pathlib import Path

from workloads import CORES, WORKLOADS, Worker

ATTENTION = ((2, 2048, 6, 6, 64), (1, 2048, 9, 3, 64))  # batch, length, heads, key and value heads, size


def products_of(sizes: dict[str, int]) -> list[tuple[int, int, int, int, int]]:
    """Each linear layer's forward product and those for its two gradients. The head takes its rows in chunks."""
    width, ffn, tokens = sizes["width"], sizes["ffn"], sizes["batch"] * sizes["seq"]
    keys = 3 * width if sizes["gpt2"] else width // sizes["heads"] * sizes["kv_heads"]
    layers = [(tokens, *shape) for shape in sorted({(width, width), (keys, width), (ffn, width), (width, ffn)})]
    layers.append((min(tokens, 512 if sizes["vocab"] <= 32768 else 256), sizes["vocab"], width))
    return [p for n, out, into in layers for p in ((n, out, into, 0, 1), (n, into, out, 0, 0), (out, into, n, 1, 0))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bin", type=Path, default=Path("build/bench/bin"), help="where bench_driver is")
    parser.add_argument("--python", nargs="+", default=[sys.executable], help="the first also runs oneDNN")
    parser.add_argument("--workload", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--threads", type=int, default=CORES)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    threads, script = {"threads": options.threads}, str(Path(__file__).with_name("pytorch_kernels.py"))
    ours = Worker("quern", [str(options.bin / "bench_driver")], threads)
    peers = [Worker(python, [python, script], threads, "eager-malloc") for python in options.python]
    onednn = Worker("oneDNN", [options.python[0], script], threads | {"onednn": 1}, "eager-malloc")

    def compare(kernel: str, sizes: tuple[int, ...], flops: float, others: list[Worker]) -> None:
        line = " ".join(map(str, (kernel, *sizes)))
        for _ in range(options.rounds):
            for worker in (ours, *others):
                worker.ask(line)
        rate, *rates = (flops / worker.median("seconds", options.rounds) for worker in (ours, *others))
        print(
            f"| {line} | {rate / 1e9:.0f} | {rate / ours.median('peak', options.rounds):.0%} "
            f"| {', '.join(f'{other / 1e9:.0f}' for other in rates)} | {rate / max(rates):.2f} |",
            flush=True,
        )

    print(f"| Kernel | GFLOP/s | Of the peak | {', '.join(p.name for p in (*peers, onednn))} | Over the best |")
    print("|---|---|---|---|---|")
    for workload in options.workload:
        for sizes in products_of(WORKLOADS[workload]):
            compare("matmul", sizes, 2 * sizes[0] * sizes[1] * sizes[2], [*peers, onednn])
    for batch, length, heads, kv_heads, size in ATTENTION:
        flops = 7 * batch * length * (length + 1) * heads * size
        compare("attention", (batch, length, heads, kv_heads, size), flops, peers)
    for worker in (ours, *peers, onednn):
        worker.finish()


if __name__ == "__main__":
    main()
