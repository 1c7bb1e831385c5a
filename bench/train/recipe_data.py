"""Writes the rows of the recipes in docs/dpo.md and docs/grpo.md. No held-out prompt is among those to train on.

Example: python bench/train/recipe_data.py data
"""

import itertools
import json
import random
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

NAMES = ["Ada", "Ben", "Cleo", "Dan", "Eva", "Finn", "Gia", "Hugo", "Ida", "Jon"]
NAMES += ["Kira", "Leo", "Mia", "Ned", "Ola", "Pia", "Raj", "Sam", "Tia", "Uma"]
TOWNS = ["Oslo", "Lima", "Cairo", "Paris", "Delhi", "Quito", "Tokyo", "Rome", "Bern", "Riga"]
JOBS = ["miller", "baker", "nurse", "pilot", "teacher", "farmer"]


def comparisons() -> list[dict[str, str]]:
    """The two replies differ only in the number, so length and style tell nothing."""
    generator = random.Random(0)
    rows = []
    for pair in itertools.combinations(range(10, 100), 2):
        first, second = generator.sample(pair, 2)
        word = generator.choice(["larger", "smaller"])
        right, wrong = sorted(pair, reverse=word == "larger")
        prompt = f"Which is {word}, {first} or {second}?"
        rows.append({"prompt": prompt, "chosen": f"{right} is {word}.", "rejected": f"{wrong} is {word}."})
    return rows


def records() -> list[dict[str, str]]:
    return [
        {"prompt": f"{name} is a {job} in {town}. Reply with only a JSON object that has the name, job and town."}
        for name, job, town in itertools.product(NAMES, JOBS, TOWNS)
    ]


def write_split(rows: Sequence[Mapping[str, str]], stem: Path, training: int, held_out: int) -> None:
    chosen = random.Random(1).sample(rows, training + held_out)
    for name, part in (("train", chosen[:training]), ("test", chosen[training:])):
        stem.with_name(f"{stem.name}-{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    write_split(comparisons(), folder / "pairs", 1200, 400)
    write_split(records(), folder / "prompts", 800, 200)
