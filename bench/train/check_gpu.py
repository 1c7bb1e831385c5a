"""Checks and times the Cuda backend on this machine's GPU, with no network, in under eight minutes.

It builds the programs, runs the conformance suite and compute-sanitizer, compares ten training steps with the CPU, and
times the kernels and a training step beside PyTorch. It needs nvcc, a C++ compiler, PyTorch and transformers.

Example: python bench/train/check_gpu.py --gather build/gpu-headers   (once, after any preset has been configured)
         python bench/train/check_gpu.py --headers build/gpu-headers  (on the machine with the GPU)

Exit status: 0 all passed, 1 a failure, 2 bad usage, 77 no GPU.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LIBRARIES = ("xsimd", "nlohmann", "CLI")
NO_DEVICE = 77
PROGRAMS = {
    "conformance": "examples/conformance/main.cpp",
    "ten-steps": "tests/cuda/ten_steps.cpp",
    "interop": "tests/cuda/interop.cpp",
    "timings": "bench/cuda/timings.cpp",
}
PYTORCH = (sys.executable, "bench/train/pytorch_gpu.py")
# layers, width, feed-forward size, vocabulary, sequence, batch, calls in a timed run
WORKLOAD = (12, 768, 2048, 50304, 1024, 16, 10)
REHEARSAL = (1, 128, 64, 96, 32, 1, 1)
# racecheck is slow, so it gets the quick cases whose kernels share memory within a block.
RACE_FILTERS = ("attention", "norm", "cross_entropy", "scatter_add", "transpose", "muon_update nanochat 5", "matmul i8")


@dataclass
class Outcome:
    status: int | None  # None if it ran out of time
    output: str

    @property
    def last_line(self) -> str:
        return (self.output.strip().splitlines() or [""])[-1]


class Runner:
    """Runs commands under one deadline, keeps their logs, and collects the table of checks."""

    def __init__(self, out: Path, seconds: float) -> None:
        self.out, self.start, self.seconds = out, time.monotonic(), seconds
        self.checks: list[tuple[str, str, str]] = []

    def elapsed(self) -> float:
        return time.monotonic() - self.start

    def run(self, log: str, command: Sequence[str | Path], share: float = 1) -> Outcome:
        """It must end by that share of the whole time."""
        path = self.out / f"{log}.log"
        with path.open("w") as file:
            try:
                process = subprocess.Popen(command, stdout=file, stderr=file, cwd=ROOT, start_new_session=True)
            except OSError as error:
                return Outcome(1, f"cannot run {command[0]}: {error.strerror}")
            try:
                status: int | None = process.wait(max(self.seconds * share - self.elapsed(), 0))
            except subprocess.TimeoutExpired:
                status = None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # compilers and PyTorch start processes of their own
                process.wait()
        return Outcome(status, path.read_text(errors="replace"))

    def run_all(self, commands: dict[str, list[str | Path]], share: float) -> dict[str, Outcome]:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return dict(zip(commands, pool.map(lambda log: self.run(log, commands[log], share), commands), strict=True))

    def record(self, name: str, outcomes: Sequence[Outcome], note: str = "") -> bool:
        worst = next((outcome for outcome in outcomes if outcome.status != 0), outcomes[0])
        verdict = {0: "passed", NO_DEVICE: "skipped", None: "TIMED OUT"}.get(worst.status, "FAILED")
        self.note(name, verdict, note if note and worst.status == 0 else worst.last_line)
        if verdict == "FAILED":
            print("\n".join(worst.output.splitlines()[-20:]), file=sys.stderr)
        return worst.status == 0

    def note(self, name: str, verdict: str, text: str) -> None:
        self.checks.append((name, verdict, text[:110]))
        print(f"{self.elapsed():4.0f} s  {name}: {verdict}", file=sys.stderr, flush=True)


def find_headers(given: Path | None) -> Path:
    folders = [given] if given else [*sorted(ROOT.glob("build/*/conda/include")), Path("/usr/local/include")]
    for folder in folders:
        if all((folder / library).is_dir() for library in LIBRARIES):
            return folder.resolve()
    raise ValueError(f"found no folder that holds {', '.join(LIBRARIES)}; name one with --headers")


def build(runner: Runner, nvcc: Path, headers: Path, emulate: bool) -> bool:
    toolkit, compiler, out = nvcc.parent.parent, os.environ.get("CXX", "c++"), runner.out
    host: list[str | Path] = [compiler, "-std=c++20", "-O2", "-march=native", "-Iinclude", "-Itests", "-c"]
    host += ["-isystem", headers, "-isystem", toolkit / "include", '-DQUERN_CONFORMANCE_DEVICE="cuda_device.hpp"']
    units = {name: [*host, source] for name, source in PROGRAMS.items()}
    if emulate:
        sources = [ROOT / "tests/emulator/simt.cpp", *sorted(ROOT.glob("tests/cuda/emulator/*.cpp"))]
        units |= {source.stem: [*host, "-fno-strict-aliasing", source] for source in sources}
    else:
        targets = ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=[sm_90,compute_90]"]
        units["kernels"] = [nvcc, "-std=c++17", "-Iinclude", "-lineinfo", "--threads=2", *targets, "-c"]
        units["kernels"].append("include/quern/backend/cuda/kernels.cu")
    steps = runner.run_all({f"compile-{name}": [*unit, "-o", out / f"{name}.o"] for name, unit in units.items()}, 0.5)

    link: list[str | Path] = [out / f"{name}.o" for name in units if name not in PROGRAMS]
    for folder in (toolkit / "lib64", toolkit / "lib"):
        link += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
    link += ["-lcublasLt", "-pthread", *([] if emulate else ["-lcudart_static", "-ldl", "-lrt"])]
    if all(step.status == 0 for step in steps.values()):
        links = {f"link-{name}": [compiler, out / f"{name}.o", *link, "-o", out / name] for name in PROGRAMS}
        steps = runner.run_all(links, 0.5)
    return runner.record("build", list(steps.values()), "for the emulator" if emulate else "for sm_80 and sm_90")


def check(runner: Runner) -> None:
    names = {"conformance": "conformance", "ten-steps": "ten steps beside the CPU", "interop": "a host program's needs"}
    for program, outcome in runner.run_all({program: [runner.out / program] for program in names}, 0.6).items():
        runner.record(names[program], [outcome])


def sanitize(runner: Runner, sanitizer: str | None) -> None:
    if not sanitizer:
        return runner.note("compute-sanitizer", "skipped", "it is not installed, or there is no GPU for it")
    quick = [str(runner.out / "conformance"), "--quick"]
    runs = {tool: [f"--tool={tool}", *quick] for tool in ("memcheck", "synccheck")}
    for number, text in enumerate(RACE_FILTERS):
        runs[f"racecheck-{number}"] = ["--tool=racecheck", *quick, "--filter", text]
    # cuBLASLt's own kernels are not under test, and its start probes the driver with calls that may fail.
    ours = ["--kernel-name", "kns=quern", "--report-api-errors=no", "--error-exitcode=1"]
    outcomes = runner.run_all({name: [sanitizer, *ours, *arguments] for name, arguments in runs.items()}, 1)
    if "Device not supported" in outcomes["memcheck"].output:
        return runner.note("compute-sanitizer", "skipped", "it does not support this device or sandbox")
    for tool in ("memcheck", "synccheck", "racecheck"):
        runner.record(tool, [outcome for name, outcome in outcomes.items() if name.startswith(tool)])


def measure(runner: Runner, workload: Sequence[int]) -> list[str]:
    """The lines of the table of timings."""
    commands: dict[str, Sequence[str | Path]] = {"quern": [runner.out / "timings"], "PyTorch": PYTORCH}
    times = []
    for name, command in commands.items():
        outcome = runner.run(f"time-{name}", [*command, *map(str, workload)], 0.8)
        rows = [line.split("\t") for line in outcome.output.splitlines()]
        times.append({row[0]: float(row[1]) for row in rows if len(row) == 2 and row[1][:1].isdigit()})
        runner.record(f"timing {name}", [outcome], f"{len(times[-1])} measured")

    ours, theirs = times
    lines = ["| Work, forward and backward | quern, ms | PyTorch, ms | quern's speed |", "|---|---|---|---|"]
    for name, taken in ours.items():
        peer = f"{theirs[name]:.3f} | {theirs[name] / taken:.2f}x" if name in theirs else "- | -"
        lines.append(f"| {name}{' (forward only)' if name == 'linear' else ''} | {taken:.3f} | {peer} |")
    tokens = workload[4] * workload[5]
    rates = [f"{tokens * 1000 / side['training step']:.0f}" if "training step" in side else "-" for side in times]
    return [*lines, f"| training, tokens a second | {rates[0]} | {rates[1]} | |"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--headers", type=Path, help="a folder that holds xsimd/, nlohmann/ and CLI/")
    parser.add_argument("--gather", type=Path, metavar="FOLDER", help="only copy those headers there, to take along")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check", help="for the programs and their logs")
    parser.add_argument("--batch", type=int, default=WORKLOAD[5], help="sequences in a timed step")
    parser.add_argument("--seconds", type=float, default=470, help="for everything; what is late is stopped")
    parser.add_argument("--emulate", action="store_true", help="rehearse with no GPU, at tiny sizes")
    options = parser.parse_args()
    try:
        headers = find_headers(options.headers)
    except ValueError as error:
        parser.error(str(error))
    if options.gather:
        for library in LIBRARIES:
            shutil.copytree(headers / library, options.gather / library, dirs_exist_ok=True)
        return 0
    nvcc = shutil.which("nvcc")
    if not nvcc:
        parser.error("nvcc is not on PATH")

    options.out.mkdir(parents=True, exist_ok=True)
    runner = Runner(options.out.resolve(), options.seconds)
    timings: list[str] = []
    found = True
    workload = REHEARSAL if options.emulate else (*WORKLOAD[:5], options.batch, WORKLOAD[6])
    with ThreadPoolExecutor(1) as pool:  # The GPU is idle during the build, so torch.compile fills its cache then.
        pool.submit(runner.run, "warm-PyTorch", [*PYTORCH, *map(str, workload)], 0.4)
        built = build(runner, Path(nvcc).resolve(), headers, options.emulate)
    if built:
        probe = runner.run("probe", [runner.out / "conformance", "--quick", "--filter", "full f32"])
        found = probe.status != NO_DEVICE
        device = Outcome(probe.status, probe.output if found else probe.output.splitlines()[0])
        if runner.record("device", [device], probe.output.partition("\n")[0]):
            check(runner)
            timings = measure(runner, workload)
            sanitize(runner, None if options.emulate else shutil.which("compute-sanitizer"))

    print("| Check | Result | |\n|---|---|---|")
    print("\n".join(f"| {' | '.join(row)} |" for row in runner.checks), end="\n\n")
    print("\n".join(timings))
    if options.emulate:
        print("This was a rehearsal: the times are the emulator's and the CPU's, and say nothing of a GPU.")
    print(f"{runner.elapsed():.0f} s; the logs are in {runner.out}")
    if any(verdict not in ("passed", "skipped") for _, verdict, _ in runner.checks):
        return 1
    return 0 if found else NO_DEVICE


if __name__ == "__main__":
    sys.exit(main())
