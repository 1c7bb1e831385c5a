"""Times `quern serve` and llama-server in turn, under streaming clients, on the same GGUF file, and prints a table.

Each client asks for one completion after another. Every prompt is new, so neither server gains from its cache. The
clients share the machine with the servers, so they only collect bytes while the clock runs.
Example: python bench/infer/compare_serving.py --model smol-q4.gguf --llama-server llama.cpp/build/bin/llama-server
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import shlex
import signal
import socket
import statistics
import subprocess
import sys
import time
import urllib.parse
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from compare_generation import WORDS
from serving import Server, quern_server, stopped_afterwards


@dataclass(frozen=True)
class Reply:
    first_token_s: float
    body: bytes


@dataclass(frozen=True)
class Run:
    tokens_per_s: float
    first_token_s: float


def connect(server: Server) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(urllib.parse.urlsplit(server.url).netloc, timeout=600)


def is_ready(server: Server) -> bool:
    with contextlib.suppress(OSError), contextlib.closing(connect(server)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextlib.contextmanager
def llama_server(options: argparse.Namespace, flash_attention: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    context = options.clients * (options.prompt + options.tokens + 16)
    flags = f"--host 127.0.0.1 --port {port} --parallel {options.clients} --ctx-size {context} "
    flags += f"--threads {options.threads} --flash-attn {flash_attention} {options.llama_flags}"
    command = [str(options.llama_server), "--model", str(options.model), *shlex.split(flags)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True)
    with stopped_afterwards(process):
        server = Server(f"http://127.0.0.1:{port}", process)
        while not is_ready(server):
            if process.poll() is not None:
                sys.exit(f"this did not start: {shlex.join(command)}")
            time.sleep(0.1)
        yield server


def complete(server: Server, prompt: str, options: argparse.Namespace) -> Reply:
    """Both servers get every sampling setting, since their defaults differ."""
    sampling = {"temperature": options.temperature, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 1, "ignore_eos": True}
    request = {"prompt": prompt, "max_tokens": options.tokens, "stream": True, **sampling}
    body = json.dumps(request | {"stream_options": {"include_usage": True}})
    with contextlib.closing(connect(server)) as connection:
        start = time.perf_counter()
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        first = response.readline()
        return Reply(time.perf_counter() - start, first + response.read())


def tokens_in(reply: Reply) -> int:
    events = [json.loads(line[6:]) for line in reply.body.splitlines() if line.startswith(b"data: {")]
    counts = [int(event["usage"]["completion_tokens"]) for event in events if event.get("usage")]
    return counts[-1] if counts else sys.exit(f"a reply has no usage: {reply.body[-300:]!r}")


def measure(server: Server, options: argparse.Namespace, seed: int, requests: int) -> Run:
    words = random.Random(seed)
    prompts = [" ".join(words.choices(WORDS, k=options.prompt)) for _ in range(options.clients * requests)]
    with ThreadPoolExecutor(options.clients) as clients:
        start = time.perf_counter()
        replies = list(clients.map(lambda prompt: complete(server, prompt, options), prompts))
        seconds = time.perf_counter() - start
    if any(tokens_in(reply) != options.tokens for reply in replies):
        sys.exit(f"{server.url} did not give {options.tokens} tokens for each request")
    return Run(len(replies) * options.tokens / seconds, statistics.median(reply.first_token_s for reply in replies))


def alternate(servers: dict[str, Server], options: argparse.Namespace) -> dict[str, list[Run]]:
    """The servers that are not being timed are suspended, so that their idle threads take nothing."""
    runs: dict[str, list[Run]] = {name: [] for name in servers}
    try:
        for server in servers.values():
            server.process.send_signal(signal.SIGSTOP)
        for run in range(options.runs + 1):
            for name, server in servers.items():
                server.process.send_signal(signal.SIGCONT)
                runs[name].append(measure(server, options, run, options.requests if run > 0 else 1))
                server.process.send_signal(signal.SIGSTOP)
    finally:
        for server in servers.values():
            server.process.send_signal(signal.SIGCONT)
    return {name: measured[1:] for name, measured in runs.items()}  # The first run warms the server up.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, required=True, help="a GGUF file")
    parser.add_argument("--quern-model", type=Path, help="the same weights in a folder, for quern to read instead")
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--llama-flags", default="", help="more flags for llama-server, in one string")
    parser.add_argument("--flash-attention", nargs="+", choices=["on", "off"], default=["on", "off"])
    parser.add_argument("--bin", type=Path, default=Path("build/release/bin"), help="where quern is")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=2, help="of each client in a run")
    parser.add_argument("--prompt", type=int, default=64, help="tokens")
    parser.add_argument("--tokens", type=int, default=128, help="of each reply")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()

    with contextlib.ExitStack() as stack:
        flags = ("--batch", options.clients, "--threads", options.threads)
        ours = quern_server(options.bin / "quern", options.quern_model or options.model, *flags)
        servers = {"quern": stack.enter_context(ours)}
        for flash in options.flash_attention:
            servers[f"llama-server, flash attention {flash}"] = stack.enter_context(llama_server(options, flash))
        runs = alternate(servers, options)

    rates = {name: [run.tokens_per_s for run in measured] for name, measured in runs.items()}
    print("| Server | Tokens/s | Range | First token, ms | quern's ratio |\n|---|---|---|---|---|")
    for name, measured in rates.items():
        rate, wait = statistics.median(measured), statistics.median(run.first_token_s for run in runs[name])
        ratio = statistics.median(rates["quern"]) / rate
        print(
            f"| {name} | {rate:.0f} | {min(measured):.0f} to {max(measured):.0f} | {wait * 1000:.0f} | {ratio:.2f}x |"
        )


if __name__ == "__main__":
    main()
