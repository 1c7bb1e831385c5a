"""Files that pyarrow, datasets, pandas, gzip and zstd write give the shards and samples of plain JSONL."""

import csv
import gzip
import json
import os
import random
import subprocess
from pathlib import Path

import datasets
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from test_chat_formats import published
from test_chat_templates import ROWS, save_for

WORDS = ["mill", "grain,", '"stone"', "é世界😀", "a\nb", "\t", ";", "\\n", " ", "NaN"]
RANDOM = random.Random(0)
DOCUMENTS = [
    {"id": at, "body": "x" + " ".join(RANDOM.choices(WORDS, k=at % 90)), "meta": {"tags": ["a"]}} for at in range(3000)
]
CHATS = [
    {"messages": row["messages"], "tools": row.get("tools")} for kind, row in ROWS.items() if kind != "no thinking"
]


@pytest.fixture
def run(tmp_path):
    program = Path(os.environ.get("QUERN_ARROW_PROGRAM", Path(__file__).parents[2] / "build/arrow/bin/quern"))
    return lambda *words: subprocess.run([program, *map(str, words)], capture_output=True, text=True, cwd=tmp_path)


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def table_of(rows):
    return pyarrow.Table.from_pylist(rows)


def write_zstd(rows, path):
    with pyarrow.CompressedOutputStream(str(path), "zstd") as stream:
        stream.write(as_jsonl(rows))


def write_stream(rows, path):
    table = table_of(rows)
    with pyarrow.ipc.new_stream(path, table.schema) as stream:
        stream.write_table(table, max_chunksize=500)


def write_retyped(kind):
    def write(rows, path):
        table = table_of(rows)
        if "body" in table.column_names:
            table = table.set_column(1, "body", table["body"].cast(kind))
        pyarrow.feather.write_feather(table, path, chunksize=700)

    return write


def write_cells(encoding, **dialect):
    def write(rows, path):
        with path.open("w", newline="", encoding=encoding) as file:
            cells = [[one if isinstance(one, str | None) else json.dumps(one) for one in row.values()] for row in rows]
            csv.writer(file, **dialect).writerows([rows[0].keys(), *cells])

    return write


def flat(rows):
    return pandas.DataFrame(
        [{key: json.dumps(one) if isinstance(one, list | dict) else one for key, one in row.items()} for row in rows]
    )


WRITERS = {
    "a.jsonl.gz": lambda rows, path: path.write_bytes(gzip.compress(as_jsonl(rows))),
    "a.jsonl.zst": write_zstd,
    "a.parquet": lambda rows, path: pyarrow.parquet.write_table(
        table_of(rows), path, row_group_size=1000, write_page_checksum=True
    ),
    "zstd.parquet": lambda rows, path: pyarrow.parquet.write_table(
        table_of(rows), path, compression="zstd", data_page_version="2.0"
    ),
    "datasets.parquet": lambda rows, path: datasets.Dataset.from_list(rows).to_parquet(path),
    "saved": lambda rows, path: datasets.Dataset.from_list(rows).save_to_disk(path, num_shards=2),
    "a.arrow": write_stream,
    "large.feather": write_retyped(pyarrow.large_string()),
    "view.feather": write_retyped(pyarrow.string_view()),
    "dictionary.feather": write_retyped(pyarrow.dictionary(pyarrow.int32(), pyarrow.string())),
    "excel.csv": write_cells("utf-8-sig"),
    "semicolons.csv": write_cells("utf-8-sig", delimiter=";"),
    "excel.tsv": write_cells("utf-16", delimiter="\t"),
    "pandas.csv.gz": lambda rows, path: flat(rows).to_csv(path),
}


def prepare(run, name):
    return run("prepare", "--input", name, "--field", "body", "--tokenizer", "bytes", "--out", f"{name}.out")


@pytest.mark.parametrize("name", WRITERS)
def test_same_shards(run, tmp_path, name):
    WRITERS[name](DOCUMENTS, tmp_path / name)
    (tmp_path / "plain.jsonl").write_bytes(as_jsonl(DOCUMENTS))
    for one in [name, "plain.jsonl"]:
        done = prepare(run, one)
        assert done.returncode == 0, done.stderr
    assert (tmp_path / f"{name}.out/shard-000000.bin").read_bytes() == (
        tmp_path / "plain.jsonl.out/shard-000000.bin"
    ).read_bytes()


@pytest.mark.parametrize("name", WRITERS)
def test_same_samples(run, tmp_path, name):
    # Parquet has no empty object, and a table has one order of keys for all rows.
    rows = [{"messages": row["messages"], "tools": row["tools"] and row["tools"][:1]} for row in CHATS[:-1]]
    WRITERS[name](rows, tmp_path / name)
    (tmp_path / "plain.jsonl").write_bytes(as_jsonl(rows))
    save_for(tmp_path / "model", published("qwen3"))
    ours, plain = (
        run("finetune", "--model", "model", "--data", one, "--seq", 2048, "--dry-run") for one in [name, "plain.jsonl"]
    )
    assert ours.returncode == 0, ours.stderr
    assert ours.stdout.count("\n") > len(rows) and ours.stdout == plain.stdout


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.zst", "a.parquet", "a.arrow", "large.feather"])
def test_a_cut_file_is_refused(run, tmp_path, name):
    WRITERS[name](DOCUMENTS, tmp_path / name)
    whole = (tmp_path / name).read_bytes()
    # Eight bytes before the end of an Arrow stream, every batch is whole.
    for size in [len(whole) // 3, len(whole) - 8, len(whole) - 1]:
        (tmp_path / name).write_bytes(whole[:size])
        done = prepare(run, name)
        assert done.returncode == 2 and name in done.stderr and "cut short" in done.stderr


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet"])
def test_damage_that_a_checksum_covers_is_refused(run, tmp_path, name):
    WRITERS[name](DOCUMENTS, tmp_path / name)
    damaged = bytearray((tmp_path / name).read_bytes())
    damaged[len(damaged) // 2] ^= 1
    (tmp_path / name).write_bytes(damaged)
    done = prepare(run, name)
    assert done.returncode == 2 and name in done.stderr


def test_a_saved_dataset_is_the_tables_that_it_lists(run, tmp_path):
    WRITERS["saved"](DOCUMENTS, tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"more": 1})
    assert list((tmp_path / "saved").glob("cache-*.arrow"))
    assert f"documents   {len(DOCUMENTS)}" in prepare(run, "saved").stdout
    (tmp_path / "saved/data-00001-of-00002.arrow").unlink()
    assert "data-00001-of-00002.arrow, which is not in that folder" in prepare(run, "saved").stderr


def test_a_bad_row_or_column_is_named(run, tmp_path):
    for rows, cause in [
        ([{"body": "a"}, {"body": None}], 'a.parquet, row 2: the column "body" must be a string, not null'),
        ([{"body": [1]}], "must be a string, not list"),
        ([{"body": b"\xff"}], "is not UTF-8"),
        ([{"text": "a"}], 'has no column "body"; it has "text"'),
    ]:
        WRITERS["a.parquet"](rows, tmp_path / "a.parquet")
        assert cause in prepare(run, "a.parquet").stderr
