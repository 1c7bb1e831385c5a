"""Times `quern generate` with and without --json-schema, and prints a table.

Each run is a new process with one prompt, so every mask is computed for the first time. The free run writes as many
tokens as the constrained one did. The two alternate, and each figure is the median of the rounds. The decoding rate
leaves out building the vocabulary's trie and compiling the schema, so the last column gives the change in the time of
a whole run of one token.

Example: python bench/infer/compare_constrained.py --model smol-q4
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

Schema = dict[str, Any]


def record(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def text(**keywords: Any) -> Schema:
    return {"type": "string", **keywords}


def several(item: Schema, count: int) -> Schema:
    return {"type": "array", "items": item, "minItems": count, "maxItems": count}


PERSON = record(name=text(), age={"type": "integer", "minimum": 0, "maximum": 120}, role={"enum": ["miller", "baker"]})
WORKLOADS: dict[str, tuple[str, Schema]] = {
    "records": ("List five people with their name, age and role", several(PERSON, 5)),
    "a long string": ("Write a story about a mill", record(story=text(minLength=400))),
    "strings with maxLength": ("List eight facts about bread", several(text(minLength=20, maxLength=60), 8)),
    "formats": (
        "List three accounts with their id, email and time",
        several(record(id=text(format="uuid"), email=text(format="email"), time=text(format="date-time")), 3),
    ),
    "a pattern": ("List six facts about corn", several(text(pattern="^[A-Z][a-z ]{20,80}\\.$"), 6)),
    "free keys": ("List four mills in detail", several({"type": "object", "required": ["name", "place"]}, 4)),
}


def generate(options: argparse.Namespace, requests: Path, *flags: object) -> dict[str, Any]:
    """The program's result, with the seconds of the whole run."""
    command = [options.bin / "quern", "generate", "--model", options.model, "--requests", requests, "--json"]
    command += ["--threads", options.threads, *flags]
    began = time.perf_counter()
    output = subprocess.run([str(word) for word in command], capture_output=True, check=True).stdout
    return {**json.loads(output), "seconds": time.perf_counter() - began}


def measure(options: argparse.Namespace, requests: Path, schema: Path) -> tuple[float, float, float, float]:
    """One round's tokens, free and constrained rates, and added seconds at the start."""
    bound = generate(options, requests, "--json-schema", schema, "--max-tokens", options.tokens)
    free = generate(options, requests, "--ignore-eos", "--max-tokens", len(bound["ids"]))
    start = generate(options, requests, "--json-schema", schema, "--max-tokens", 1)["seconds"]
    start -= generate(options, requests, "--max-tokens", 1)["seconds"]
    return len(bound["ids"]), free["decode_tokens_per_s"], bound["decode_tokens_per_s"], start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, required=True, help="a model that has a chat template")
    parser.add_argument("--bin", type=Path, default=Path("build/release/bin"), help="where quern is")
    parser.add_argument("--tokens", type=int, default=256, help="the most in a run")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    print("| Schema | Tokens | Free, tokens/s | Constrained, tokens/s | Cost | Start, ms |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        requests, schema = Path(folder) / "requests.jsonl", Path(folder) / "schema.json"
        for name, (task, content) in WORKLOADS.items():
            requests.write_text(json.dumps({"messages": [{"role": "user", "content": f"{task}, as JSON."}]}))
            schema.write_text(json.dumps(content))
            rounds = [measure(options, requests, schema) for _ in range(options.rounds)]
            tokens, free, bound, start = map(statistics.median, zip(*rounds, strict=True))
            cells = f"{tokens:.0f} | {free:.0f} | {bound:.0f} | {1 - bound / free:.1%} | {1000 * start:+.0f}"
            print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
