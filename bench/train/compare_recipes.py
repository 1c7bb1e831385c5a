"""The loss that each recipe reaches for its time, on the "docs" workload or another corpus. Runs take one thread.

python bench/train/compare_recipes.py corpus /usr/share/doc/linux-doc-6.1/Documentation '*.rst.gz' data
python bench/train/compare_recipes.py race data classic:f32:400 fast:auto:200
python bench/train/compare_recipes.py parts data
"""

import argparse
import gzip
import json
import random
import statistics
import subprocess
import tempfile
from pathlib import Path

WORKLOAD = ["--layers", "3", "--seq", "128", "--batch", "16", "--threads", "1", "--eval-every", "0"]
CLASSIC_ADAMW = {"lr": 0.00625, "beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "weight_decay": 0}
# Each takes one part out of the fast recipe, and puts the classic recipe's choice in its place.
PARTS: dict[str, dict[str, object]] = {
    "nothing": {},
    "convolutions": {"family": "llama"},
    "the narrow feed-forward layers": {"ffn_ratio": 0},
    "the large embedding and its rate": {"initialization.embedding": 1, "embedding.lr": 0.00625},
    "the other starting sizes": {f"initialization.{key}": 1 for key in ("head", "feed_forward_input", "branch_output")},
    "AdamW's settings for the head and vectors": {
        f"{role}.{key}": value for role in ("head", "vectors") for key, value in CLASSIC_ADAMW.items()
    },
    "the schedules and Muon's weight decay": {
        "decay_share": 0.5,
        "final_scale": 0,
        "momentum_steps": 0,
        "muon.weight_decay": 0,
    },
    "the sampled softmax": {"sampled_softmax_share": 0},
    "three Newton-Schulz steps, for five": {"muon.ns_steps": 5},
}


def make_corpus(quern: Path, root: Path, pattern: str, data: Path) -> None:
    """Each file is a document. They are shuffled, and the first twentieth is held out."""
    files = sorted(str(path) for path in root.rglob(pattern) if path.is_file() and "translations" not in path.parts)
    random.Random(0).shuffle(files)
    held_out = len(files) // 20
    for name, part, tokenizer in (
        ("train", files[held_out:], ["--vocab", "4096"]),
        ("validation", files[:held_out], ["--tokenizer", str(data / "train")]),
    ):
        texts = (
            gzip.decompress(Path(file).read_bytes()) if file.endswith(".gz") else Path(file).read_bytes()
            for file in part
        )
        rows = "".join(json.dumps({"text": text.decode()}) + "\n" for text in texts)
        command = [str(quern), "prepare", "--input-format", "jsonl", *tokenizer, "--out", str(data / name)]
        subprocess.run(command, input=rows, text=True, check=True)


def train(quern: Path, data: Path, flags: list[str]) -> tuple[float, float]:
    """Returns the validation loss, and the seconds of the steps."""
    with tempfile.TemporaryDirectory() as folder:
        inputs = ["--data", str(data / "train"), "--val-data", str(data / "validation"), "--sample-tokens", "0"]
        done = subprocess.run(
            [str(quern), "train", *inputs, *WORKLOAD, *flags, "--out", folder], capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(done.stderr)
        steps = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return steps[-1]["val_loss"], sum(step["seconds"] for step in steps)


def race(quern: Path, data: Path, runs: list[str]) -> None:
    print("| Recipe | Precision | Steps | Seconds | Loss |")
    for run in runs:
        recipe, precision, steps = run.split(":")
        flags = ["--recipe", recipe, "--precision", precision, "--steps", steps, "--eval-tokens", "0"]
        loss, seconds = train(quern, data, flags)
        print(f"| {recipe} | {precision} | {steps} | {seconds:.0f} | {loss:.3f} |", flush=True)


def take_out_parts(quern: Path, data: Path, steps: int, seeds: int) -> None:
    print("| Without | Loss with each seed | Seconds |")
    for name, changes in PARTS.items():
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump({"base": "fast", **changes}, file)
            file.flush()
            flags = ["--recipe", file.name, "--precision", "auto", "--steps", str(steps), "--eval-tokens", "32768"]
            results = [train(quern, data, [*flags, "--seed", str(seed)]) for seed in range(seeds)]
        losses = ", ".join(f"{loss:.3f}" for loss, _ in results)
        print(f"| {name} | {losses} | {statistics.mean(seconds for _, seconds in results):.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bin", type=Path, default=Path("build/bench/bin"), help="where quern is")
    commands = parser.add_subparsers(dest="command", required=True)
    corpus, racing, parts = (commands.add_parser(name) for name in ("corpus", "race", "parts"))
    corpus.add_argument("root", type=Path)
    corpus.add_argument("pattern")
    for command in (corpus, racing, parts):
        command.add_argument("data", type=Path)
    racing.add_argument("runs", nargs="+", help="each as RECIPE:PRECISION:STEPS")
    parts.add_argument("--steps", type=int, default=200)
    parts.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    quern = options.bin / "quern"
    if options.command == "corpus":
        make_corpus(quern, options.root, options.pattern, options.data)
    elif options.command == "race":
        race(quern, options.data, options.runs)
    else:
        take_out_parts(quern, options.data, options.steps, options.seeds)


if __name__ == "__main__":
    main()
