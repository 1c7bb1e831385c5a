"""Times steps of DPO and GRPO in `quern finetune` and in TRL, in float32 on the same rows, and prints a table.

Example: python bench/train/compare_objectives.py --model SmolLM2-135M-Instruct --objective dpo
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from compare_finetuning import WARMUP_STEPS, WORDS, run, timed_steps
from workloads import KEEP_MEMORY

PAIRS, PROMPTS, GROUP = 4, 2, 8
# Every group's rewards differ, so that quern can skip none.
SCORER = "import json, sys\nfor line in sys.stdin: print(sum(json.loads(line)['ids']))"


def write_rows(path: Path, options: argparse.Namespace, count: int) -> None:
    """Each word is about a token. All rows are equally long, so that TRL has next to no padding."""
    generator = random.Random(0)

    def turn(role: str, words: int, start: str = "") -> list[dict[str, str]]:
        return [{"role": role, "content": start + " ".join(generator.choices(WORDS, k=words))}]

    with path.open("w") as file:
        for _ in range(count):
            row = {"prompt": turn("user", options.prompt_words, "Write a very long story with these words: ")}
            if options.objective == "dpo":
                row |= {side: turn("assistant", options.reply_tokens) for side in ("chosen", "rejected")}
            print(json.dumps(row), file=file)


def trl_setups(options: argparse.Namespace, rank: int) -> dict[str, dict[str, Any]]:
    if options.objective == "dpo":
        # In full, the reference is then computed before the steps, as quern's is.
        common = {"per_device_train_batch_size": PAIRS, "precompute_ref_log_probs": rank == 0}
    else:
        common = {"per_device_train_batch_size": PROMPTS * GROUP, "num_generations": GROUP}
        common["max_completion_length"] = options.reply_tokens
    parts = PAIRS if options.objective == "dpo" else PROMPTS
    accumulating = {"per_device_train_batch_size": common["per_device_train_batch_size"] // parts}
    accumulating |= {"gradient_accumulation_steps": parts, "gradient_checkpointing": False}
    return {
        "default": common,
        "plain": common | {"gradient_checkpointing": False},
        "accumulating": common | accumulating,
    }


def compare(options: argparse.Namespace, rank: int, scratch: Path) -> None:
    steps, batch = WARMUP_STEPS + options.steps, PAIRS if options.objective == "dpo" else PROMPTS
    data, output = scratch / "rows.jsonl", scratch / "output"
    write_rows(data, options, steps * batch)
    quern = [
        options.bin / "quern",
        "finetune",
        "--model",
        options.model,
        "--data",
        data,
        "--objective",
        options.objective,
    ]
    quern += ["--batch", batch, "--steps", steps, "--lora-rank", rank, "--adamw-lr", 1e-6, "--threads", options.threads]
    quern += ["--val-fraction", 0, "--sample-tokens", 0]
    if options.objective == "grpo":
        (scratch / "score.py").write_text(SCORER)
        quern += ["--group", GROUP, "--max-tokens", options.reply_tokens]
        quern += ["--reward-command", f"{sys.executable} {scratch / 'score.py'}"]

    results: dict[str, tuple[float, float]] = {}
    for number, flags in enumerate(options.flags):
        out = scratch / f"run-{number}"
        peak = run([*quern, *flags.split(), "--out", out], {}, output)
        results[f"quern {flags}"] = statistics.median(timed_steps(out / "metrics.jsonl")), peak
        tokens = [json.loads(line)["tokens"] for line in (out / "metrics.jsonl").read_text().splitlines()]
        print(f"quern {flags}: the steps trained on {tokens} tokens", file=sys.stderr)
    for name in options.setup:
        job = {"model": str(options.model), "data": str(data), "objective": options.objective, "rank": rank}
        job |= {
            "steps": steps,
            "threads": options.threads,
            "settings": trl_setups(options, rank)[name.removesuffix("-malloc")],
        }
        peak = run(
            [sys.executable, Path(__file__).with_name("trl_objectives.py"), json.dumps(job)],
            KEEP_MEMORY if name.endswith("-malloc") else {},
            output,
        )
        results[f"TRL {name}"] = statistics.median(timed_steps(output)), peak

    kind = f"LoRA of rank {rank}" if rank else "in full"
    print(f"\n| {options.objective}, {kind} | Seconds a step | Peak MB |\n|---|---|---|")
    for name, (seconds, peak) in results.items():
        print(f"| {name.strip()} | {seconds:.2f} | {peak:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, required=True, help="a Hugging Face folder")
    parser.add_argument("--objective", choices=["dpo", "grpo"], required=True)
    parser.add_argument("--bin", type=Path, default=Path("build/bench/bin"), help="where quern is")
    parser.add_argument(
        "--prompt-words", type=int, default=80, help="the chat format and a request add about 40 tokens"
    )
    parser.add_argument("--reply-tokens", type=int, default=64)
    parser.add_argument("--lora-rank", type=int, nargs="+", default=[16, 0], help="0 trains every weight")
    parser.add_argument("--flags", nargs="*", default=[""], help="for each run of quern, such as ' --precision int8'")
    setups = [name + tuned for name in ("default", "plain", "accumulating") for tuned in ("", "-malloc")]
    parser.add_argument(
        "--setup", nargs="*", choices=setups, default=setups, help="only TRL's default recomputes activations"
    )
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--steps", type=int, default=2, help="timed steps of each run, after the warm-up")
    options = parser.parse_args()
    for rank in options.lora_rank:
        with tempfile.TemporaryDirectory() as scratch:
            compare(options, rank, Path(scratch))


if __name__ == "__main__":
    main()
