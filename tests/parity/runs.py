"""Starting, watching and reading runs of the quern program."""

import gc
import json
import os
import random
import subprocess
import time

import numpy as np
from safetensors.numpy import load_file

FULL = os.environ.get("QUERN_FULL") == "1"
TINY = ["--layers", "2", "--width", "32", "--heads", "2", "--seq", "32", "--threads", "1", "--eval-tokens", "512"]


def write_text(path, seed=0):
    words = ["corn", "flour", "grinds", "a", "quern", "into", "the", "stone", "turns", "slowly\n"]
    path.write_text(" ".join(random.Random(seed).choices(words, k=4000)))
    return path


def start(*command, **options):
    pipe = subprocess.PIPE
    return subprocess.Popen([str(word) for word in command], stdout=pipe, stderr=pipe, text=True, **options)


def finish(process, status=0):
    """Waits for a process that must end with this status, and returns what it said on standard error."""
    try:
        errors = process.communicate(timeout=120)[1]
    finally:
        process.kill()
    assert process.returncode == status or (status is None and process.returncode not in (0, 75)), errors
    return errors


def run(*command, status=0, **options):
    return finish(start(*command, **options), status)


def wait_for(process, condition):
    deadline = time.monotonic() + 60
    gc.freeze()  # With PyTorch loaded, a full collection can outlast the run.
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.0002)


def steps_done(out):
    path = out / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def metrics(out):
    """The lines of metrics.jsonl without their times."""
    return [{**json.loads(line), "seconds": None} for line in (out / "metrics.jsonl").read_text().splitlines()]


def checkpoints(out):
    return sorted((out / "checkpoints").glob("step-????????"))


def partial_entries(folder):
    return [name for name in os.listdir(folder) if name.endswith(".quern-partial")] if folder.exists() else []


def weights(out):
    """What a run has trained, as one vector."""
    tensors = load_file(checkpoints(out)[-1] / "weights.safetensors")
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)]).astype(np.float64)


def assert_same_bits(out, reference):
    assert metrics(out) == metrics(reference)
    last = checkpoints(reference)[-1].relative_to(reference)
    for path in [*(reference / last).iterdir(), *(reference / "model").iterdir()]:
        assert (out / path.relative_to(reference)).read_bytes() == path.read_bytes(), path
