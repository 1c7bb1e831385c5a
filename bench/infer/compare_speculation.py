"""Times decoding with and without `--draft`, on replies that copy much or little of their prompts.

Example: python bench/infer/compare_speculation.py --model smollm2-q4
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

CODE = """def grind(sacks, stone):
    flour = []
    for sack in sacks:
        if sack.weight > stone.capacity:
            raise ValueError("this sack is too heavy for the stone")
        meal = stone.turn(sack.grain, speed=stone.best_speed)
        flour.append(sieve(meal, mesh=0.5))
        print("ground", sack.weight, "kilograms of", sack.grain)
    return sum(batch.weight for batch in flour), len(flour)
"""
TEXT = (
    "A quern is a pair of round stones for grinding grain by hand. The lower stone stays still, and the upper one is "
    "turned with a wooden handle. Grain is poured through a hole in the middle, and flour comes out at the rim. One "
    "person could grind enough for a family's bread in about two hours a day, until water mills took over most of the "
    "work."
)
# The request, and the temperature.
WORKLOADS = {
    "quoting": (f"Repeat this text word for word:\n\n{TEXT}", 0.0),
    "editing code": (f"Rename the function to mill, and change nothing else:\n\n```python\n{CODE}```", 0.0),
    "explaining code": (f"Explain in plain words what this does:\n\n```python\n{CODE}```", 0.0),
    "an essay, greedy": ("Write an essay on the history of bread.", 0.0),
    "a story, sampled": ("Write a story about a miller.", 0.8),
}


def generate(options: argparse.Namespace, request: str, temperature: float, *flags: str) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        print(json.dumps({"messages": [{"role": "user", "content": request}]}), file=file, flush=True)
        command = [options.bin / "quern", "generate", "--model", options.model, "--requests", file.name, "--json"]
        command += ["--temperature", temperature, "--max-tokens", options.tokens, *flags]
        output = subprocess.run([str(word) for word in command], capture_output=True, check=True).stdout
    return dict(json.loads(output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--draft", default="ngram", help="or a smaller model")
    parser.add_argument("--bin", type=Path, default=Path("build/release/bin"), help="where quern is")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(
        "| Reply | Tokens/s | With drafts | Speed | Tokens that were guessed | Same text |\n|---|---|---|---|---|---|"
    )
    for name, workload in WORKLOADS.items():
        rounds = [
            [generate(options, *workload, *flags) for flags in ([], ["--draft", options.draft])]
            for _ in range(options.rounds)
        ]
        plain, drafted = (
            statistics.median(run["decode_tokens_per_s"] for run in side) for side in zip(*rounds, strict=True)
        )
        same = all(without["ids"] == with_drafts["ids"] for without, with_drafts in rounds)
        guessed = statistics.median(run["accepted_tokens"] / len(run["ids"]) for _, run in rounds)
        print(f"| {name} | {plain:.0f} | {drafted:.0f} | {drafted / plain:.2f}x | {guessed:.0%} | {same} |", flush=True)


if __name__ == "__main__":
    main()
