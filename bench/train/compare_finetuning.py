"""Times `quern finetune` and transformers in turn, on the same rows of 512 tokens, and prints a table.

Example: python bench/train/compare_finetuning.py --model SmolLM2-135M-Instruct --lora-rank 0 16
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from workloads import PRECISIONS, SETUPS

BATCH, LENGTH, WARMUP_STEPS = 2, 512, 1
WORDS = ["the", "mill", "grinds", "corn", "into", "flour", "and", "water", "turns", "a", "stone", "wheel", "all", "day"]


def write_conversations(path: Path, count: int) -> None:
    """Each prompt takes about half of a row, and its reply runs past the end, so that there is no padding."""
    generator = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            turns = (("user", 210), ("assistant", LENGTH))
            messages = [{"role": role, "content": " ".join(generator.choices(WORDS, k=size))} for role, size in turns]
            print(json.dumps({"messages": messages}), file=file)


def run(command: list[object], settings: dict[str, str], output: Path) -> float:
    """Runs a process to its end, and returns its peak resident memory in MB."""
    inherited = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    with output.open("w") as file:
        process = subprocess.Popen([str(part) for part in command], stdout=file, env={**inherited, **settings})
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{command[0]} failed")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def timed_steps(path: Path) -> list[float]:
    return [json.loads(line)["seconds"] for line in path.read_text().splitlines()][WARMUP_STEPS:]


def compare(options: argparse.Namespace, rank: int, scratch: Path) -> None:
    steps = WARMUP_STEPS + options.steps
    chat, rows, output = scratch / "chat.jsonl", scratch / "rows.jsonl", scratch / "output"
    write_conversations(chat, steps * BATCH)
    quern = [options.bin / "quern", "finetune", "--model", options.model, "--data", chat, "--seq", LENGTH]
    quern += ["--chat-format", options.chat_format]
    run([*quern, "--dry-run"], {}, rows)
    quern += ["--batch", BATCH, "--steps", steps, "--val-fraction", 0, "--lora-rank", rank]
    script = Path(__file__).with_name("pytorch_finetuning.py")

    seconds: dict[str, list[float]] = defaultdict(list)
    peaks: dict[str, float] = {}
    for turn in range(options.rounds):
        for precision in options.precision:
            name, out = f"quern {precision}", scratch / f"run-{turn}-{precision}"
            flags = ["--precision", precision, "--threads", options.threads, "--out", out]
            peaks[name] = run([*quern, *flags], {}, output)
            seconds[name] += timed_steps(out / "metrics.jsonl")
            shutil.rmtree(out)
        for python in options.python:
            for setup in options.setup:
                command = [python, script, options.model, rows, options.threads, rank, BATCH, steps]
                peaks[f"{python} {setup}"] = run(command, SETUPS[setup], output)
                seconds[f"{python} {setup}"] += timed_steps(output)

    medians = {name: statistics.median(times) for name, times in seconds.items()}
    best = min(list(medians)[len(options.precision) :], key=medians.__getitem__, default=next(iter(medians)))
    print(f"\nSpeed and memory are over those of {best}.")
    print(f"| {f'LoRA of rank {rank}' if rank else 'In full'} | Tokens/s | Peak MB | Speed | Memory |")
    print("|---|---|---|---|---|")
    for name, median in medians.items():
        print(
            f"| {name} | {BATCH * LENGTH / median:.0f} | {peaks[name]:.0f} "
            f"| {medians[best] / median:.2f}x | {peaks[name] / peaks[best]:.0%} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, required=True, help="a Hugging Face folder")
    parser.add_argument("--chat-format", default="auto", help="both sides get the ids that it gives")
    parser.add_argument("--bin", type=Path, default=Path("build/bench/bin"), help="where quern is")
    parser.add_argument("--python", nargs="*", default=[sys.executable], help="one for each build of PyTorch")
    parser.add_argument("--setup", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=["f32", "int8"], help="quern's")
    parser.add_argument("--lora-rank", type=int, nargs="+", default=[0, 16], help="0 trains every weight")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--steps", type=int, default=3, help="timed steps of each run, after the warm-up")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each trainer")
    options = parser.parse_args()
    for rank in options.lora_rank:
        with tempfile.TemporaryDirectory() as scratch:
            compare(options, rank, Path(scratch))


if __name__ == "__main__":
    main()
