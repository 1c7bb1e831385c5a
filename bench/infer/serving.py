"""Starts `quern serve` on a port that the system chooses, for the benchmark and the tests."""

import contextlib
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Server:
    url: str
    process: "subprocess.Popen[str]"


@contextlib.contextmanager
def stopped_afterwards(process: "subprocess.Popen[str]") -> Iterator[None]:
    with process:
        try:
            yield
        finally:
            process.terminate()


@contextlib.contextmanager
def quern_server(program: Path, model: Path, *flags: object) -> Iterator[Server]:
    command = [str(word) for word in (program, "serve", "--model", model, "--port", 0, *flags)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    with stopped_afterwards(process):
        assert process.stdout
        url = process.stdout.readline().strip()
        if not url:
            raise RuntimeError(f"this did not start: {' '.join(command)}")
        yield Server(url, process)
