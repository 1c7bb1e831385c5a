"""In CI, conftest.py turns a skip that it does not list into a failure."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CASES = {
    "listed": ("def test_real_prose(test_data): pass", True),
    "listed reason, other test": ("def test_other(test_data): pass", False),
    "listed test, other reason": ("def test_real_prose(): pytest.skip('no peer')", False),
    "marked": ("@pytest.mark.skip\ndef test_other(): pass", False),
    "expected failure": ("@pytest.mark.xfail\ndef test_other(): assert False", False),
    "whole file": ("pytest.importorskip('no_such_peer')", False),
}


def run_pytest(folder, source, ci):
    for name in ("conftest.py", "ops_client.py"):
        shutil.copy(Path(__file__).with_name(name), folder)
    (folder / "test_case.py").write_text(f"import pytest\n{source}\n")
    (folder / "test_passing.py").write_text("def test_passing(): pass\n")
    env = os.environ | {"QUERN_CI": ci, "QUERN_TEST_DATA": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run([sys.executable, "-m", "pytest"], cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(("source", "allowed"), CASES.values(), ids=CASES)
def test_only_a_listed_skip_passes_in_ci(tmp_path, source, allowed):
    done = run_pytest(tmp_path, source, ci="1")
    assert (done.returncode == 0) == allowed, done.stdout
    assert ("needs an entry in ALLOWED_SKIPS" in done.stdout) != allowed


def test_any_skip_passes_outside_ci(tmp_path):
    done = run_pytest(tmp_path, CASES["marked"][0], ci="")
    assert done.returncode == 0 and "1 skipped" in done.stdout
