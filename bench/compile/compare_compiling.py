"""Times the compiler on examples/train_text.cpp: header-only, against quern::compiled, and at an earlier revision.

Each program then trains, which gives its speed and a checksum of the weights that it saves.
"""

import argparse
import hashlib
import os
import resource
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
Command = Sequence[str | Path]


def processor_seconds(command: Command, folder: Path) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare(revision: str, headers: Path, rounds: int, folder: Path) -> None:
    earlier = folder / "earlier"
    earlier.mkdir()
    archive = subprocess.run(["git", "archive", revision], cwd=ROOT, check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x"], cwd=earlier, input=archive, check=True)

    compiler: Command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-march=native", "-isystem", headers]
    compiled: Command = [*compiler, f"-I{ROOT}/include", "-DQUERN_COMPILED"]
    library = processor_seconds([*compiled, "-c", *ROOT.glob("include/quern/compiled/*.cpp")], folder)
    objects = sorted(folder.glob("*.o"))
    print(f"the library, once: {library:.1f} s")

    example = "examples/train_text.cpp"
    builds: dict[str, Command] = {
        revision: [*compiler, f"-I{earlier}/include", earlier / example],
        "header-only": [*compiler, f"-I{ROOT}/include", ROOT / example],
        "compiled": [*compiled, ROOT / example, *objects],
        "compiled, -O0": [*compiled, "-O0", ROOT / example, *objects],
    }
    compiling: dict[str, list[float]] = {name: [] for name in builds}
    training: dict[str, list[float]] = {name: [] for name in builds}
    checksums = {}
    for _ in range(rounds):
        for name, command in builds.items():
            compiling[name].append(processor_seconds([*command, "-pthread", "-o", "program"], folder))
            training[name].append(processor_seconds(["./program", ROOT / "LICENSE", "model"], folder))
            checksums[name] = hashlib.sha256((folder / "model/model.safetensors").read_bytes()).hexdigest()[:12]

    print(f"{'medians':<16}{'compiling, s':>14}{'share':>8}{'training, s':>14}  weights")
    for name in builds:
        seconds = statistics.median(compiling[name])
        share = seconds / statistics.median(compiling[revision])
        print(f"{name:<16}{seconds:>14.1f}{share:>8.0%}{statistics.median(training[name]):>14.1f}  {checksums[name]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--revision", default="a0793b0", help="the one to compare with; the first release by default")
    parser.add_argument("--headers", type=Path, default=ROOT / "build/release/conda/include", help="xsimd and nlohmann")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(options.revision, options.headers.resolve(), options.rounds, Path(folder))


if __name__ == "__main__":
    main()
