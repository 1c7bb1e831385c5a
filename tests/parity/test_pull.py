"""quern pull against a hub on loopback that fails in each way, and Hugging Face's client on what it leaves."""

import hashlib
import json
import os
import random
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
from huggingface_hub import scan_cache_dir, snapshot_download

COMMIT, TOKEN = "c0ffee" + "0" * 34, "hf_notarealtoken"
WEIGHTS = random.Random(0).randbytes(300_000)


class Handler(BaseHTTPRequestHandler):
    """The hub redirects large files to a store on another port, and small ones to another path of its own."""

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", sent=None, **headers):
        self.send_response(status)
        for name, value in {"content_length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def do_GET(self):
        hub, path = self.server.hub, unquote(self.path)
        hub.requests.append((self.server is hub.store, self.command, path, self.headers))
        fault = hub.faults.pop(0) if hub.faults and self.server is hub.store else None
        if self.server is hub.store:
            start = 0 if fault == "no ranges" else int(self.headers.get("range", "bytes=0-")[6:-1])
            body = hub.files[path[1:]][start:]
            body = {"damage": b"x" + body[1:], "long": body + b"x"}.get(fault, body)
            return (
                self.answer(503)
                if fault == "busy"
                else self.answer(206 if start else 200, body, {"cut": 70_000, "dead": 0}.get(fault))
            )
        if self.headers.get("authorization") != f"Bearer {TOKEN}":
            return self.answer(401)
        if path in ["/api/models/mill/stone/revision/main", "/api/models/mill/stone/revision/v/1"]:
            return self.answer(
                200, json.dumps({"sha": COMMIT, "siblings": [{"rfilename": name} for name in hub.files]}).encode()
            )
        name = path.partition(f"{COMMIT}/")[2]
        if name not in hub.files:
            return self.answer(404)
        body = hub.files[name]
        if name.endswith(("safetensors", "gguf")):
            place = f"http://127.0.0.1:{hub.store.server_port}/{self.path.partition(COMMIT + '/')[2]}"
            return self.answer(
                302, location=place, x_linked_size=len(body), x_linked_etag=f'"{hashlib.sha256(body).hexdigest()}"'
            )
        if not path.startswith("/cache"):
            return self.answer(307, location="/cache" + self.path)
        return self.answer(200, body, etag=f'W/"{hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()}"')

    do_HEAD = do_GET


class Hub:
    def __init__(self, program, home):
        self.program, self.home, self.requests, self.faults = program, home, [], []
        self.files = {
            "config.json": b"{}",
            "empty.json": b"",
            "model.safetensors": WEIGHTS,
            "onnx/model.json": b"1",
            "a.bin": b"2",
        }
        self.front, self.store = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
        for server in [self.front, self.store]:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def run(self, *words, **more):
        variables = {"PATH": os.environ["PATH"], "HF_HOME": str(self.home), "HF_TOKEN": TOKEN}
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.front.server_port}/", **more}
        done = subprocess.run([self.program, *map(str, words)], env=variables, capture_output=True, text=True)
        assert TOKEN not in done.stdout + done.stderr
        return done

    def pull(self, *words, **more):
        return self.run("pull", *(words or ["mill/stone"]), **more)

    def ranges(self):
        return [headers.get("range") for is_store, _, _, headers in self.requests if is_store]

    def has_model(self):
        return (self.home / "hub/models--mill--stone/snapshots").exists()


@pytest.fixture
def hub(bin_dir, tmp_path):
    hub = Hub(bin_dir / "quern", tmp_path / "home")
    yield hub
    for server in [hub.front, hub.store]:
        server.shutdown()
        server.server_close()


def weights_of(done):
    assert done.returncode == 0, done.stderr
    return (Path(done.stdout.strip()) / "model.safetensors").read_bytes()


def test_the_cache_is_hugging_faces(hub):
    done = hub.pull()
    folder = Path(snapshot_download("mill/stone", cache_dir=hub.home / "hub", local_files_only=True))
    assert done.stdout == f"{folder}\n"
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {
        name: hub.files[name] for name in list(hub.files)[:3]
    }
    assert scan_cache_dir(hub.home / "hub").warnings == []
    assert weights_of(hub.pull("mill/stone@v/1")) == WEIGHTS and hub.ranges() == [None]


def test_a_pulled_name_is_a_model(hub, quern, tmp_path):
    quern("train", "--text", __file__, "--layers", 1, "--steps", 1, "--seq", 32, "--out", tmp_path / "run")
    hub.files = {path.name: path.read_bytes() for path in (tmp_path / "run/model").iterdir()}
    assert "quern pull" in hub.run("eval", "--model", "mill/stone", "--text", __file__).stderr
    hub.pull()
    hub.requests.clear()
    by_name, by_path = (
        hub.run("eval", "--model", model, "--text", __file__).stdout for model in ["mill/stone", tmp_path / "run/model"]
    )
    assert by_name == by_path != "" and hub.requests == []


def test_only_the_hub_gets_the_token_and_no_command_line_has_it(hub, tmp_path):
    (tmp_path / "curl").write_text(f'#!/bin/sh\necho "$@" >>{tmp_path}/commands\nexec {shutil.which("curl")} "$@"\n')
    (tmp_path / "curl").chmod(0o755)
    assert weights_of(hub.pull(PATH=f"{tmp_path}:{os.environ['PATH']}")) == WEIGHTS
    assert {(is_store, TOKEN in str(headers)) for is_store, _, _, headers in hub.requests} == {
        (False, True),
        (True, False),
    }
    commands = (tmp_path / "commands").read_text()
    assert commands.count("\n") == len(hub.requests) and TOKEN not in commands


def test_a_saved_token_is_used(hub):
    assert "Set HF_TOKEN" in hub.pull(HF_TOKEN="").stderr
    hub.home.mkdir(exist_ok=True)
    (hub.home / "token").write_text(TOKEN + "\n")
    assert weights_of(hub.pull(HF_TOKEN="")) == WEIGHTS


@pytest.mark.parametrize(
    ("faults", "ranges"),
    [
        (["cut"] * 4, [None, *(f"bytes={70_000 * count}-" for count in range(1, 5))]),
        (["cut", "no ranges"], [None, "bytes=70000-"]),
        (["busy", "damage"], [None] * 3),
    ],
)
def test_a_passing_fault_is_overcome(hub, faults, ranges):
    hub.faults = faults
    assert weights_of(hub.pull()) == WEIGHTS
    assert hub.ranges() == ranges


@pytest.mark.parametrize(
    ("faults", "cause", "next_range"),
    [
        (["cut", *["dead"] * 3], "go on from here", "bytes=70000-"),
        (["damage"] * 2, "checksum", None),
        (["long"], "more than", None),
    ],
)
def test_a_lasting_fault_leaves_no_model_and_the_next_pull_goes_on(hub, faults, cause, next_range):
    hub.faults = faults
    done = hub.pull()
    assert done.returncode == 1 and cause in done.stderr and "model.safetensors" in done.stderr
    assert not hub.has_model()
    assert weights_of(hub.pull()) == WEIGHTS and hub.ranges()[-1] == next_range


def test_a_file_that_was_damaged_in_the_cache_is_mended(hub):
    (Path(hub.pull().stdout.strip()) / "model.safetensors").write_bytes(WEIGHTS[::-1])
    assert weights_of(hub.pull()) == WEIGHTS


def test_one_of_several_gguf_files_is_chosen(hub):
    hub.files = {"a Q4_K_M.gguf": b"4", "a Q8_0.gguf": b"8"}
    assert "choose one with --include" in hub.pull().stderr
    assert Path(hub.pull("mill/stone", "--include", "*q8_0*").stdout.strip()).read_bytes() == b"8"


def test_what_cannot_be_pulled_is_refused(hub):
    for done, cause in [
        (hub.pull("mill/wheel"), "no mill/wheel"),
        (hub.pull("../stone"), "OWNER/NAME"),
        (hub.pull(HF_TOKEN="hf_other"), "has no access"),
        (hub.pull(HF_TOKEN=TOKEN + '"\nverbose'), "no token has"),
        (hub.pull(HF_HUB_OFFLINE="1"), "HF_HUB_OFFLINE"),
    ]:
        assert done.returncode == 2 and cause in done.stderr
    assert "cannot run curl" in hub.pull(PATH=str(hub.home)).stderr
    hub.files["../outside.json"] = b""
    assert "outside the model's folder" in hub.pull().stderr
    assert not hub.has_model()
