"""Where the parity tests find the built programs, the real models and the optional extra data.

With QUERN_CI set, a test that skips fails instead, unless ALLOWED_SKIPS lists it.
"""

import json
import os
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from ops_client import start_driver

# The reason that a test gives, and the files or tests that may skip for it.
ALLOWED_SKIPS = {
    # tinyshakespeare.txt is not in the repository, and a fresh clone must pass.
    "QUERN_TEST_DATA is not set": {
        "test_real_prose",
        "test_tinyshakespeare_reaches_its_loss",
        "test_perplexity_of_a_real_model",
    },
    # .ci/tpu runs these, with the plugin and its own build of the programs.
    "QUERN_PJRT_PLUGIN is not set": {"test_tpu.py"},
    # Many containers forbid namespaces.
    "a small disk needs a mount namespace": {"test_a_full_disk_loses_nothing_older"},
    "this needs the network namespace that .ci/mpi makes": {
        "test_two_hosts_over_tcp_need_no_shared_folder_and_give_the_same_bits"
    },
}


def fail_unlisted_skip(report):
    if not os.environ.get("QUERN_CI") or not report.skipped:
        return report
    # pytest reports an expected failure as a skip too.
    reason = vars(report).pop("wasxfail", None)
    if reason is None:
        reason = report.longrepr[2].removeprefix("Skipped: ")
    file, *test = report.nodeid.partition("[")[0].split("::")
    if ALLOWED_SKIPS.get(reason, set()).isdisjoint([Path(file).name, *test]):
        report.outcome = "failed"
        report.longrepr = f"{report.nodeid} skipped ({reason}), which in CI needs an entry in ALLOWED_SKIPS"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_unlisted_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_unlisted_skip((yield))


@pytest.fixture(scope="session")
def bin_dir():
    return Path(os.environ.get("QUERN_BIN", Path(__file__).parents[2] / "build/release/bin")).resolve()


@pytest.fixture(scope="session")
def test_data():
    if not os.environ.get("QUERN_TEST_DATA"):
        pytest.skip("QUERN_TEST_DATA is not set")
    return Path(os.environ["QUERN_TEST_DATA"]).resolve()


def download(name):
    return Path(
        snapshot_download(
            name,
            allow_patterns=["*config.json", "model.safetensors", "tokenizer.json", "*.jinja"],
            ignore_patterns=["*/*"],
        )
    )


@pytest.fixture(scope="session")
def gpt2():
    return download("openai-community/gpt2")


@pytest.fixture(scope="session")
def smollm2():
    try:
        return download("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def granite():
    return download("ibm-granite/granite-4.0-350m")


@pytest.fixture
def quern(bin_dir):
    def run(*arguments):
        done = subprocess.run([bin_dir / "quern", *map(str, arguments)], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def convert(quern, tmp_path):
    def run(source, name, quantize="", *flags):
        flags = [*(["--quantize", quantize] if quantize else []), *flags]
        quern("convert", "--model", source, "--out", tmp_path / name, *flags)
        return tmp_path / name

    return run


@pytest.fixture
def driver(bin_dir):
    def run(*args):
        done = subprocess.run([bin_dir / "tokenizer_driver", *map(str, args)], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def encode(driver, tmp_path):
    def run(tokenizer, samples):
        (tmp_path / "texts.json").write_text(json.dumps(samples))
        return json.loads(driver("encode", tokenizer, tmp_path / "texts.json"))

    return run


@pytest.fixture(scope="module")
def ops(bin_dir):
    with start_driver(bin_dir) as driver:
        yield driver


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
