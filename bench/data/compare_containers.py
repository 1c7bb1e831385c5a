"""The time and memory of quern prepare on the same documents in each container, beside plain text.

    python bench/data/compare_containers.py --quern build/arrow/bin/quern --tokenizer FOLDER DOCUMENTS.jsonl

The plain text is one file of all the documents. The file is repeated to make at least --megabytes of text.
"""

import argparse
import csv
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet


def write_all(folder: Path, texts: list[str]) -> list[Path]:
    (folder / "a.txt").write_text("\n".join(texts))
    rows = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()
    (folder / "a.jsonl").write_bytes(rows)
    for name, codec, source in [
        ("a.txt.zst", "zstd", "a.txt"),
        ("a.jsonl.zst", "zstd", "a.jsonl"),
        ("a.jsonl.gz", "gzip", "a.jsonl"),
    ]:
        with pyarrow.CompressedOutputStream(str(folder / name), codec) as stream:
            stream.write((folder / source).read_bytes())
    pyarrow.parquet.write_table(
        pyarrow.table({"text": texts}), folder / "a.parquet", use_dictionary=False, write_batch_size=64
    )
    with (folder / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([text] for text in ["text", *texts])
    return [folder / f"a.{kind}" for kind in ["txt", "txt.zst", "jsonl", "jsonl.zst", "jsonl.gz", "csv", "parquet"]]


def run(quern: Path, tokenizer: str, path: Path) -> tuple[float, float]:
    """The seconds, and the peak memory in MB."""
    flags = ["--input", str(path), "--tokenizer", tokenizer, "--out", str(path.parent / "out"), "--overwrite"]
    start = time.perf_counter()
    with subprocess.Popen([quern, "prepare", *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        peak = 0
        while process.poll() is None:
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peak = max([peak, *(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))])
            time.sleep(0.02)
    if process.returncode != 0:
        raise SystemExit(f"quern prepare failed on {path.name}")
    return time.perf_counter() - start, peak / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents", type=Path)
    parser.add_argument("--quern", type=Path, required=True)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--megabytes", type=int, default=300)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with options.documents.open() as file:
        texts = [json.loads(line)["text"] for line in file]
    texts *= -(-options.megabytes * 10**6 // sum(map(len, texts)))
    with tempfile.TemporaryDirectory() as folder:
        paths = write_all(Path(folder), texts)
        rounds = [[run(options.quern, options.tokenizer, path) for path in paths] for _ in range(options.runs)]
    seconds = [statistics.median(one[at][0] for one in rounds) for at in range(len(paths))]
    for path, own, (_, memory) in zip(paths, seconds, rounds[0], strict=True):
        print(f"{path.name:12} {own:6.2f} s  {own / seconds[0]:.2f} of plain text's time  {memory:5.0f} MB")


if __name__ == "__main__":
    main()
