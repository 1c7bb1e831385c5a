"""The training workloads, and the processes that run them a line at a time."""

import atexit
import json
import os
import random
import signal
import statistics
import subprocess
import sys

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
NAMES = ("layers", "width", "heads", "kv_heads", "ffn", "vocab", "seq", "batch", "gpt2")
WORKLOADS = {
    "small": dict(zip(NAMES, (6, 384, 6, 6, 1024, 8192, 512, 8, 0), strict=True)),
    "135M": dict(zip(NAMES, (30, 576, 9, 3, 1536, 49152, 512, 2, 0), strict=True)),
    "gpt2": dict(zip(NAMES, (12, 768, 12, 12, 3072, 50257, 64, 4, 1), strict=True)),
}

# By default the C library returns each large tensor to the system, and PyTorch pays for the page faults of the next.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "THP_MEM_ALLOC_ENABLE": "1"}
SETUPS = {
    "eager": {},
    "eager-malloc": KEEP_MEMORY,
    "compile": {"BENCH_COMPILE": "1"},
    "compile-malloc": {"BENCH_COMPILE": "1", **KEEP_MEMORY},
    "autocast-malloc": {"BENCH_AUTOCAST": "1", **KEEP_MEMORY},
}
PRECISIONS = ("f32", "bf16", "int8")


def random_batch(sizes: dict[str, int], generator: random.Random) -> str:
    return " ".join(str(generator.randrange(sizes["vocab"])) for _ in range(sizes["batch"] * (sizes["seq"] + 1)))


class Worker:
    """A process that answers each line with a line of JSON. Its settings are NAME=NUMBER arguments."""

    def __init__(self, name: str, command: list[str], settings: dict[str, int], setup: str = "eager") -> None:
        self.name = name
        self.answers: list[dict[str, float]] = []
        # These two hold OpenBLAS to older kernels where they are set.
        inherited = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
        command = [*command, *(f"{key}={value}" for key, value in settings.items())]
        pipe, environment = subprocess.PIPE, inherited | SETUPS[setup]
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)
        atexit.register(self.process.kill)  # A stopped one would outlive a failed comparison.

    def ask(self, line: str) -> None:
        """Between questions it is stopped, or its idle threads would spin while the next worker is timed."""
        assert self.process.stdin and self.process.stdout
        self.process.send_signal(signal.SIGCONT)
        print(line, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        if not answer:
            sys.exit(f"{self.name} ended early")
        self.answers.append(json.loads(answer))
        self.process.send_signal(signal.SIGSTOP)

    def median(self, key: str, last: int) -> float:
        return statistics.median(answer[key] for answer in self.answers[-last:])

    def finish(self) -> float:
        """Ends the process, and returns its peak resident memory in MB."""
        assert self.process.stdin
        self.process.send_signal(signal.SIGCONT)
        self.process.stdin.close()
        peak = os.wait4(self.process.pid, 0)[2].ru_maxrss
        return peak * (1 if sys.platform == "darwin" else 1024) / 1e6
