"""Times multiple choice in `quern eval` and lm-evaluation-harness, in float32 on generated rows, and prints a table.

quern's time is that of the whole program. The harness's is that of scoring alone, at its best batch size.

Example: python bench/infer/compare_choices.py --model SmolLM2-135M-Instruct
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

WORDS = ["the", "mill", "corn", "into", "flour", "and", "water", "turns", "a", "stone", "wheel", "all", "day", "with"]
# Rows, shots, and the ranges of the words in a query and in a choice. Choices of no words are letters.
WORKLOADS = {
    "like ARC": (100, 0, (15, 40), (2, 8)),
    "like HellaSwag": (40, 0, (25, 70), (10, 35)),
    "like MMLU": (60, 0, (50, 110), (0, 0)),
    "like MMLU, 5 shots": (24, 5, (50, 110), (0, 0)),
}


def make_rows(count: int, query: tuple[int, int], choice: tuple[int, int]) -> list[dict[str, Any]]:
    generator = random.Random(0)

    def text(sizes: tuple[int, int]) -> str:
        return " ".join(generator.choices(WORDS, k=generator.randint(*sizes)))

    return [
        {"query": text(query), "choices": [text(choice) or letter for letter in "ABCD"], "gold": 0}
        for _ in range(count)
    ]


def time_harness(peer: HFLM, rows: list[dict[str, Any]], shots: int) -> tuple[float, float]:
    """Returns the seconds and the accuracy."""
    start = "".join(f"{row['query']} {row['choices'][row['gold']]}\n\n" for row in rows[:shots])
    pairs = [(start + row["query"], " " + choice) for row in rows[shots:] for choice in row["choices"]]
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    began = time.perf_counter()
    scores = torch.tensor([score for score, _ in peer.loglikelihood(requests, disable_tqdm=True)])
    return time.perf_counter() - began, (scores.view(-1, 4).argmax(1) == 0).double().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, required=True, help="a Hugging Face folder")
    parser.add_argument("--bin", type=Path, default=Path("build/bench/bin"), help="where quern is")
    parser.add_argument("--batch", type=int, nargs="*", default=[8], help="the harness's sizes to try")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    peers = [HFLM(str(options.model), device="cpu", dtype=torch.float32, batch_size=size) for size in options.batch]
    for peer in peers:
        time_harness(peer, make_rows(2, (5, 5), (2, 2)), 0)
    print("| Workload | Rows | quern, s | Harness, s | Speed | Accuracies |\n|---|---|---|---|---|---|")
    for name, (count, shots, query, choice) in WORKLOADS.items():
        rows = make_rows(count + shots, query, choice)
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            print(*map(json.dumps, rows), sep="\n", file=file, flush=True)
            command = [
                options.bin / "quern",
                "eval",
                "--model",
                options.model,
                "--task",
                "choices",
                "--data",
                file.name,
            ]
            command += ["--shots", shots, "--threads", options.threads, "--json"]
            began = time.perf_counter()
            output = subprocess.run([str(word) for word in command], capture_output=True, check=True).stdout
            ours = time.perf_counter() - began
        theirs, accuracy = min(
            (time_harness(peer, rows, shots) for peer in peers), default=(float("nan"), float("nan"))
        )
        both = f"{json.loads(output)['accuracy']:.3f}, {accuracy:.3f}"
        print(f"| {name} | {count} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f}x | {both} |", flush=True)


if __name__ == "__main__":
    main()
