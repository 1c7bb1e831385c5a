"""The perplexity and size of a model after quern convert, beside llama.cpp's Q4_0 on the same text."""

import argparse
import json
import math
import shutil
import subprocess
import tempfile
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file, save_file

OURS = ["q8", "q4", "q4 --embeddings q8"]


def round_as_gguf(model: Path, out: Path, embeddings: str) -> int:
    """Saves the floats that a Q4_0 file of a Llama-style model stands for, and returns the bytes of its tensors."""
    shutil.copytree(model, out, ignore=shutil.ignore_patterns("*.safetensors"))
    weights, size = load_file(model / "model.safetensors"), 0
    for name, weight in weights.items():
        outer = "embed_tokens" in name or "lm_head" in name
        kind = gguf.GGMLQuantizationType["F32" if weight.dim() < 2 else embeddings if outer else "Q4_0"]
        blocks = gguf.quantize(weight.float().numpy(), kind)
        weights[name] = torch.tensor(gguf.dequantize(blocks, kind))
        size += blocks.nbytes
    save_file(weights, out / "model.safetensors", {"format": "pt"})
    return size


def measure(quern: Path, source: Path, text: Path, case: str) -> tuple[int, float]:
    """The bytes of the weights, and the perplexity."""

    def run(*arguments: object) -> bytes:
        return subprocess.run([quern, *map(str, arguments)], check=True, capture_output=True).stdout

    with tempfile.TemporaryDirectory() as scratch:
        model = source if case == "floats" else Path(scratch) / "model"
        if case.startswith("q"):
            run("convert", "--model", source, "--out", model, "--quantize", *case.split())
        if case.startswith("Q"):
            size = round_as_gguf(source, model, case.split()[-1])
        else:
            size = (model / "model.safetensors").stat().st_size
        return size, math.exp(json.loads(run("eval", "--model", model, "--text", text, "--seq", 512, "--json"))["loss"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quern", type=Path, default="build/release/bin/quern")
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument(
        "--cases",
        nargs="+",
        default=["floats", *OURS, "Q4_0", "Q4_0 Q8_0"],
        help="floats; what follows --quantize; or Q4_0, and then any other type for the embedding",
    )
    flags = parser.parse_args()

    for case in flags.cases:
        size, perplexity = measure(flags.quern, flags.model, flags.text, case)
        print(f"{case:40} {size / 1e6:6.1f} MB  perplexity {perplexity:.3f}", flush=True)


if __name__ == "__main__":
    main()
