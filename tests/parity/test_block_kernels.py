"""The kernels of tests/support/block_kernels.hpp against the same ones in Pallas, in its interpret mode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas
from jax.experimental.pallas import tpu
from ops_client import BACKENDS, DTYPES

jax.config.update("jax_platforms", "cpu")
ROWS, COLUMNS, SIDE = 32, 24, 8


def ours(ops, kernel, *inputs, **options):
    return [ops.run(backend, "block_call", *inputs, kernel=kernel, side=SIDE, **options)[0] for backend in BACKENDS]


def over_rows(kernel, x):
    rows = pallas.BlockSpec((SIDE, COLUMNS), lambda i: (i, 0))
    return np.asarray(
        pallas.pallas_call(
            kernel,
            jax.ShapeDtypeStruct(x.shape, x.dtype),
            grid=(ROWS // SIDE,),
            in_specs=[rows],
            out_specs=rows,
            interpret=True,
        )(x)
    )


def test_product(ops):
    def kernel(a, b, out, total):
        @pallas.when(pallas.program_id(2) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        total[...] += a[...] @ b[...]

        @pallas.when(pallas.program_id(2) == pallas.num_programs(2) - 1)
        def _():
            out[...] = total[...]

    def squares(down, across):
        return pallas.BlockSpec((SIDE, SIDE), lambda *at: (at[down], at[across]))

    rng = np.random.default_rng(0)
    a, b = (rng.integers(-99, 99, shape).astype(np.float32) for shape in [(ROWS, 40), (40, COLUMNS)])  # exact sums
    expected = pallas.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((ROWS, COLUMNS), np.float32),
        grid=(ROWS // SIDE, COLUMNS // SIDE, 40 // SIDE),
        in_specs=[squares(0, 2), squares(2, 1)],
        out_specs=squares(0, 1),
        scratch_shapes=[tpu.VMEM((SIDE, SIDE), np.float32)],
        interpret=True,
    )(a, b)
    for actual in ours(ops, "product", a, b):
        np.testing.assert_array_equal(actual, expected)


def test_softmax(ops):
    """Both sides take exp, within 6 roundoffs, of the same differences, and then sum a row and divide."""

    def kernel(x, out):
        weights = jnp.exp(x[...] - x[...].max(1, keepdims=True))
        out[...] = weights / weights.sum(1, keepdims=True)

    x = np.random.default_rng(1).normal(0, 3, (ROWS, COLUMNS)).astype(np.float32)
    for actual in ours(ops, "softmax", x):
        np.testing.assert_allclose(actual, over_rows(kernel, x), rtol=2 * (12 + COLUMNS) * 2.0**-24)


@pytest.mark.parametrize(("shift", "block_shift"), [(0, 0), (5, 1), (COLUMNS + 7, 3)])
def test_roll_by_scalar_arguments(ops, shift, block_shift):
    def kernel(scalars, x, out):
        out[...] = tpu.roll(x[...], scalars[0], 1)

    x, blocks = np.arange(ROWS * COLUMNS, dtype=np.int32).reshape(ROWS, COLUMNS), ROWS // SIDE
    grid = tpu.PrefetchScalarGridSpec(
        1,
        grid=(blocks,),
        in_specs=[pallas.BlockSpec((SIDE, COLUMNS), lambda i, _: (i, 0))],
        out_specs=pallas.BlockSpec((SIDE, COLUMNS), lambda i, scalars: ((i + scalars[1]) % blocks, 0)),
    )
    call = pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), grid_spec=grid, interpret=True)
    for actual in ours(ops, "roll", x, shift=shift, block_shift=block_shift):
        np.testing.assert_array_equal(actual, call(np.array([shift, block_shift], np.int32), x))


@pytest.mark.parametrize("name", ["f32", "bf16", "i16", "i8"])
def test_bitcast_of_a_reference(ops, name):
    def kernel(x, out):
        out[...] = tpu.bitcast(x.bitcast(jnp.uint32)[...] ^ 1, out.dtype)

    x = np.random.default_rng(2).integers(1, 100, (ROWS, COLUMNS)).astype(DTYPES[name])
    for actual in ours(ops, "bit_flip", x):
        assert actual.tobytes() == over_rows(kernel, x).tobytes() != x.tobytes()
