"""Runs that are killed, signalled or starved of disk must end as an unbroken run does. QUERN_FULL=1 kills 50 times."""

import json
import random
import resource
import shutil
import signal
import subprocess
import time

import pytest
from runs import (
    FULL,
    TINY,
    assert_same_bits,
    checkpoints,
    finish,
    partial_entries,
    run,
    start,
    steps_done,
    wait_for,
    write_text,
)
from safetensors.numpy import load_file

STEPS = 400 if FULL else 120


@pytest.fixture(scope="module")
def train(bin_dir, tmp_path_factory):
    text = write_text(tmp_path_factory.mktemp("data") / "text.txt")
    return [bin_dir / "quern", "train", "--text", text, *TINY, "--batch", 6, "--steps", STEPS, "--eval-every", 10]


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    run(*train, "--out", out)
    return out


def test_sigkill_at_random_moments(train, unbroken, tmp_path):
    chance = random.Random(1)
    command = [*train, "--out", tmp_path, "--resume", "--save-every", 2, "--keep", 2]
    kills, inside_saves = 50 if FULL else 12, 0
    for kill in range(kills):
        target = max(steps_done(tmp_path) + 1, kill * (STEPS - 40) // kills + chance.randrange(6))
        process = start(*command)
        if kill % 5 != 4:  # Every fifth lands while the run starts, reads its checkpoint or tidies up.
            wait_for(process, lambda target=target: steps_done(tmp_path) >= target)
        if kill % 5 < 2:
            wait_for(process, lambda: partial_entries(tmp_path / "checkpoints"))
        time.sleep(chance.uniform(0, [0, 0.002, 0.01, 0.01, 0.02][kill % 5]))
        process.kill()
        finish(process, -signal.SIGKILL)
        inside_saves += any(f".{process.pid}." in name for name in partial_entries(tmp_path / "checkpoints"))
    print(f"{inside_saves} of {kills} kills fell inside a save")
    assert inside_saves > 0
    assert "damaged" not in run(*command)
    assert_same_bits(tmp_path, unbroken)
    assert not list(tmp_path.rglob("*.quern-partial"))
    assert len(checkpoints(tmp_path)) == 2


def test_signals_and_the_time_limit_save_and_exit_75(train, unbroken, tmp_path):
    command = [*train, "--out", tmp_path, "--resume"]
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, None:
        before = steps_done(tmp_path)
        process = start(*command, *([] if number else ["--max-time", "0.001"]))
        if number:
            wait_for(process, lambda before=before: steps_done(tmp_path) > before)
            process.send_signal(number)
        errors = finish(process, 75)
        assert f"stopped after step {steps_done(tmp_path)} " in errors
        assert int(checkpoints(tmp_path)[-1].name[5:]) == steps_done(tmp_path) > before
        assert not (tmp_path / "model").exists()
    run(*command)
    assert_same_bits(tmp_path, unbroken)


def test_a_live_run_keeps_a_second_out(train, unbroken, tmp_path):
    command = [*train, "--out", tmp_path, "--resume"]
    first = start(*command)
    wait_for(first, lambda: steps_done(tmp_path) > 0)
    first.send_signal(signal.SIGSTOP)
    try:
        assert "another run is using" in run(*command, status=2)
    finally:
        first.send_signal(signal.SIGCONT)
    finish(first)
    assert_same_bits(tmp_path, unbroken)


@pytest.mark.parametrize("name", ["weights.safetensors", "optimizer.safetensors", "checkpoint.json"])
def test_a_flipped_byte_loses_nothing_older(train, unbroken, tmp_path, name):
    command = [*train, "--out", tmp_path, "--resume"]
    for _ in range(2):
        run(*command, "--max-time", "0.001", status=75)
    path = checkpoints(tmp_path)[1] / name
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert "is damaged" in run(*train, "--out", tmp_path / "branch", "--resume-from", path.parent, status=2)
    errors = run(*command)
    assert f"step-00000002 is damaged: {name}" in errors and "resuming after step 1," in errors
    assert_same_bits(tmp_path, unbroken)


def test_a_full_disk_loses_nothing_older(train, unbroken, tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], check=False).returncode != 0:
        pytest.skip("a small disk needs a mount namespace")
    size = sum(path.stat().st_size for path in checkpoints(unbroken)[-1].iterdir())
    (tmp_path / "disk").mkdir()
    script = f'mount -t tmpfs -o size={5 * size // 2} none disk && "$@"; status=$?; cp -a disk/run run; exit $status'
    command = [*train, "--save-every", 5, "--resume", "--out"]
    assert "No space left on device" in run(
        *private, "sh", "-c", script, "sh", *command, "disk/run", status=1, cwd=tmp_path
    )
    assert not list(tmp_path.rglob("*.quern-partial"))
    assert "resuming after step 10," in run(*command, tmp_path / "run")
    assert_same_bits(tmp_path / "run", unbroken)


def test_the_model_is_written_although_its_checkpoint_does_not_fit(train, unbroken, tmp_path):
    room = (unbroken / "model/model.safetensors").stat().st_size
    process = start(*train, "--out", tmp_path)
    wait_for(process, lambda: steps_done(tmp_path) > 0)  # An MPI build needs larger files to start.
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (room, room))
    assert "File too large" in finish(process, 1)
    assert not checkpoints(tmp_path)
    assert (tmp_path / "model/model.safetensors").read_bytes() == (unbroken / "model/model.safetensors").read_bytes()


def test_a_run_that_cannot_fit_is_refused_unless_told_to_try(bin_dir, tmp_path):
    capped = ["sh", "-c", 'ulimit -v 1500000 && exec "$@"', "sh", bin_dir / "quern", "train", "--out", tmp_path / "run"]
    large = ["--text", write_text(tmp_path / "text.txt"), *TINY, "--batch", 100_000, "--micro-batch", 100_000]
    assert "give --no-memory-check" in run(*capped, *large, status=2)
    assert "its tensors will take" in run(*capped, *large, "--no-memory-check", status=1)


def test_other_tools_read_a_checkpoint(unbroken):
    checkpoint = checkpoints(unbroken)[-1]
    record = json.loads((checkpoint / "checkpoint.json").read_text())
    assert (record["step"], record["samples"]) == (STEPS, 6 * STEPS)
    saved, final = load_file(checkpoint / "weights.safetensors"), load_file(unbroken / "model/model.safetensors")
    assert saved.keys() == final.keys() and all((saved[name] == final[name]).all() for name in saved)
    assert load_file(checkpoint / "optimizer.safetensors")["lm_head.weight/adamw.steps"] == STEPS
