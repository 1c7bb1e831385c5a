"""Checking conversations beside transformers' apply_chat_template with tokenizing, both on every core.

    python bench/text/compare_conversations.py --bin build/bench/bin [--model FOLDER] [--rows N]

Each side reads the same JSONL file, renders the model's template and tokenizes. quern also finds the replies. Loading
the tokenizer is left out. transformers gets the conversations in batches, which its tokenizer spreads over the cores.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

BATCH = 1000


def write_conversations(path: Path, rows: int) -> None:
    """One to three exchanges of Python's manual, with a question of up to 40 words and a reply of up to 150."""
    words, chance = " ".join(topics.values()).split(), random.Random(0)

    def passage(most: int) -> str:
        start = chance.randrange(len(words) - most)
        return " ".join(words[start : start + chance.randint(5, most)])

    with path.open("w") as file:
        for _ in range(rows):
            turns = [("user", 40), ("assistant", 150)] * chance.randint(1, 3)
            print(
                json.dumps({"messages": [{"role": role, "content": passage(most)} for role, most in turns]}), file=file
            )


def time_transformers(tokenizer: Any, path: Path) -> tuple[float, int]:
    start, tokens = time.perf_counter(), 0
    with path.open() as file:
        rows = [json.loads(line)["messages"] for line in file]
    for at in range(0, len(rows), BATCH):
        tokens += sum(map(len, tokenizer.apply_chat_template(rows[at : at + BATCH], return_dict=False)))
    return time.perf_counter() - start, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True)
    parser.add_argument("--model", help="granite-4.0-350m by default")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    model = options.model or snapshot_download("ibm-granite/granite-4.0-350m", allow_patterns=["*.json", "*.jinja"])
    tokenizer = AutoTokenizer.from_pretrained(model)
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "chat.jsonl"
        write_conversations(path, options.rows)
        for _ in range(options.runs):
            seconds, count = subprocess.check_output(
                [options.bin / "tokenizer_driver", "time-chat", model, path]
            ).split()
            peer_seconds, tokens = time_transformers(tokenizer, path)
            if int(count) != tokens:
                raise SystemExit(f"quern has {int(count)} tokens, and transformers {tokens}")
            ours.append(float(seconds))
            theirs.append(peer_seconds)
    own, peer = statistics.median(ours), statistics.median(theirs)
    print(f"{tokens} tokens: quern {own:.2f} s, transformers {peer:.2f} s, {peer / own:.1f} times as fast")


if __name__ == "__main__":
    main()
