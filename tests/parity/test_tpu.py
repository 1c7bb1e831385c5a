"""jaxlib, whose XLA is newer than the CPU plugin's, runs the programs that the Tpu backend writes.

QUERN_BIN must be the programs of the tpu preset.
"""

import os
import re
import subprocess

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jaxlib import xla_client
from runs import metrics

pytestmark = pytest.mark.skipif(not os.environ.get("QUERN_PJRT_PLUGIN"), reason="QUERN_PJRT_PLUGIN is not set")

TYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16", "i1": "bool"}
TYPES |= {f"{short}{bits}": f"{long}{bits}" for short, long in [("i", "int"), ("ui", "uint")] for bits in (8, 16, 32)}
PARAMETER = re.compile(r"%\d+: tensor<((?:\d+x)*)(\w+)>( \{tf.aliasing_output)?")


def programs_of(folder, *command):
    subprocess.run(list(map(str, command)), check=True, env={**os.environ, "QUERN_TPU_DUMP": str(folder)})
    return [path.read_text() for path in sorted(folder.glob("*.mlir"))]


def parameters_of(text):
    signature = text.splitlines()[1]
    return [
        ([int(extent) for extent in extents.split("x")[:-1]], jnp.dtype(TYPES[dtype]), bool(donated))
        for extents, dtype, donated in PARAMETER.findall(signature)
    ]


def execute(text, arguments):
    backend = jax.extend.backend.get_backend("cpu")
    devices = xla_client.DeviceList(tuple(backend.local_devices()[:1]))
    executable = backend.compile_and_load(text, devices, xla_client.CompileOptions())
    return jax.block_until_ready(executable.execute(arguments))


def run_on_zeros(text):
    """Returns how many arguments were donated."""
    parameters = parameters_of(text)
    arguments = [jax.device_put(np.zeros(shape, dtype), may_alias=False) for shape, dtype, _ in parameters]
    assert execute(text, arguments)
    assert [argument.is_deleted() for argument in arguments] == [donated for _, _, donated in parameters]
    return sum(donated for _, _, donated in parameters)


def test_the_programs_of_training_and_generation(bin_dir, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("A quern grinds corn into flour.\n" * 600)
    flags = ["--layers", 1, "--seq", 600, "--batch", 1, "--steps", 3, "--precision", "bf16", "--sample-tokens", 4]
    command = [bin_dir / "quern", "train", "--text", text, *flags, "--out", tmp_path / "run"]
    programs = programs_of(tmp_path / "programs", *command)
    for words in ("// attention_backward", "// linear_cross_entropy", "// update_cache", "stablehlo.while"):
        assert any(words in program for program in programs)
    assert max([run_on_zeros(program) for program in programs]) > 20


def test_the_fast_recipe_learns_with_few_programs(bin_dir, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("A quern grinds corn into flour.\n" * 600)
    flags = [
        "--recipe",
        "fast",
        "--layers",
        2,
        "--width",
        32,
        "--vocab",
        2048,
        "--seq",
        32,
        "--batch",
        2,
        "--steps",
        70,
    ]
    command = [bin_dir / "quern", "train", "--text", text, *flags, "--sample-tokens", 0, "--out", tmp_path / "run"]
    programs = programs_of(tmp_path / "programs", *command)
    assert sum("// attention_backward" in program for program in programs) == 2  # sampled and full
    steps = metrics(tmp_path / "run")
    assert "softmax_ids" in steps[0] and steps[-1]["val_loss"] < 0.5


def test_the_programs_of_every_op(bin_dir, tmp_path):
    programs = programs_of(tmp_path, bin_dir / "quern-conformance", "--quick")
    assert len(programs) > 500
    for program in programs:
        run_on_zeros(program)


def test_attention_in_jaxlib_against_its_own(bin_dir, tmp_path):
    case = "window 131 without gradients"
    programs = programs_of(tmp_path, bin_dir / "quern-conformance", "--filter", case)
    [program] = [text for text in programs if re.findall(r"// (\w+)", text) == ["attention"]]
    random = np.random.default_rng(0)
    q, k, v = [jnp.asarray(random.normal(size=shape), dtype) for shape, dtype, _ in parameters_of(program)]
    [ours] = execute(program, [q, k, v])
    theirs = jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(130, 0))
    # Each is a mean of up to 131 values below 5, with weights that are off by a few dozen roundoffs.
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2 * 5 * 48 * 2**-24)
