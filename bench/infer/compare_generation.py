"""Times `quern generate` and llama.cpp in turn, on the same quantized weights, and prints a table.

It needs llama-cpp-python built from its source distribution for this machine:
    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python
Example: python bench/infer/compare_generation.py --model SmolLM2-135M-Instruct
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Workload:
    name: str
    sequences: int
    prompt: int
    steps: int  # of decoding; with none, the prompt is what is timed


WORKLOADS = {
    "prefill": Workload("prefill 512", 1, 512, 0),
    "decode": Workload("decode 1", 1, 16, 128),
    "decode-long": Workload("decode 1 after 512", 1, 512, 128),
    "decode-4096": Workload("decode 1 after 4,096", 1, 4096, 64),
    "decode-16": Workload("decode 16", 16, 16, 128),
}
WORDS = ["the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "with", "was", "on", "be"]  # a token each


@dataclass(frozen=True)
class Run:
    tokens_per_s: float
    peak_mb: float


def run_quern(program: Path, model: Path, work: Workload, threads: int) -> Run:
    """A new process each time, so its time includes a cold start and the sampling, which llama.cpp's does not."""
    generator = random.Random(0)
    prompts = model.parent / "prompts.txt"
    prompts.write_text("\n".join(" ".join(generator.choices(WORDS, k=work.prompt)) for _ in range(work.sequences)))
    command = [str(program), "generate", "--model", str(model), "--prompts", str(prompts), "--json", "--ignore-eos"]
    command += ["--temperature", "0", "--max-tokens", str(work.steps + 1), "--threads", str(threads)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert process.stdout
    results = [json.loads(line) for line in process.stdout]
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0 or any(result["prompt_tokens"] < work.prompt for result in results):
        sys.exit(f"this failed, or read too few tokens: {' '.join(command)}")
    key = "decode_tokens_per_s" if work.steps else "prefill_tokens_per_s"
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return Run(work.sequences * min(result[key] for result in results), peak)


class Peer:
    """A process that keeps llama.cpp's model and context warm, and runs the workload for each line that it is sent."""

    def __init__(self, model: Path, work: Workload, threads: int, flash_attention: bool) -> None:
        script = Path(__file__).with_name("llama_cpp_generation.py")
        settings = (model, threads, int(flash_attention), work.sequences, work.prompt, work.steps)
        command = [sys.executable, str(script), *map(str, settings)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.rates: list[float] = []
        self.read()

    def read(self) -> str:
        assert self.process.stdout
        line: str = self.process.stdout.readline() or sys.exit("llama.cpp ended early")
        time.sleep(0.05)  # lets its threads stop spinning before the next one is timed
        return line

    def run(self) -> None:
        print(file=self.process.stdin, flush=True)
        self.rates.append(float(self.read()))


def convert(program: Path, model: Path, out: Path, scheme: str, *flags: str) -> Path:
    command = [str(program), "convert", "--model", str(model), "--out", str(out), "--quantize", scheme, *flags]
    if not out.exists():
        subprocess.run(command, check=True, stdout=sys.stderr)
    return out


def compare(options: argparse.Namespace, folder: Path, scheme: str) -> None:
    program = options.bin / "quern"
    theirs = convert(program, options.model, folder / f"{scheme}.gguf", scheme, "--format", "gguf")
    ours = theirs if scheme == "q4_k_m" else convert(program, options.model, folder / scheme, scheme)
    for work in (WORKLOADS[name] for name in options.workload):
        peers = [Peer(theirs, work, options.threads, flash) for flash in (True, False)]
        runs = []
        for _ in range(options.runs):
            runs.append(run_quern(program, ours, work, options.threads))
            for peer in peers:
                peer.run()
        for peer in peers:
            peer.process.communicate()
        rate = statistics.median(run.tokens_per_s for run in runs)
        with_flash, without = (statistics.median(peer.rates) for peer in peers)
        print(
            f"| {scheme} | {work.name} | {rate:.0f} | {with_flash:.0f} | {without:.0f} "
            f"| {rate / max(with_flash, without):.2f}x | {max(run.peak_mb for run in runs):.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, required=True, help="a Hugging Face folder of floats")
    parser.add_argument("--bin", type=Path, default=Path("build/release/bin"), help="where quern is")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the converted models between runs")
    parser.add_argument("--quantize", nargs="+", choices=["q4", "q8", "q4_k_m"], default=["q4", "q8"])
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()

    print("| Weights | Workload | quern, tokens/s | llama.cpp, flash attention | without | Ratio | quern's peak MB |")
    print("|---|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        for scheme in options.quantize:
            compare(options, options.keep or Path(temporary), scheme)


if __name__ == "__main__":
    main()
