"""Every array op, on both backends and for every type, against JAX: bit for bit unless a test derives a bound."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas
from jax.experimental.pallas import tpu
from ops_client import BACKENDS, DTYPES, NAMES

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_disable_most_optimizations", True)  # Compiling is nearly all of this file's time.

ALL = list(DTYPES)
FLOATS = ["f32", "bf16", "f16"]
NUMBERS = [name for name in ALL if name != "bool"]
INTEGERS = [name for name in NUMBERS if name not in FLOATS]
SHAPE = (3, 5, 8, 35)
EDGES = [0, 0.5, 1, 1.5, 2, 2.5, 3, 7.5, 8, 127.5, 128.5, 255.5, 32767.5, 65504, 65520, 2**31, 2**32, 3e38, np.inf]
SMALLEST_NORMAL = 2.0**-126


def draw(rng, name, shape=SHAPE):
    """Values from the type's whole range, small ones and edge cases, without the subnormals that JAX flushes."""
    if name == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if name in FLOATS:
        kinds = [rng.uniform(0, 4, shape), 2 ** rng.uniform(-40, 40, shape), rng.choice([*EDGES, np.nan], shape)]
        values = np.choose(rng.integers(3, size=shape), kinds) * rng.choice([-1.0, 1.0], shape)
    else:
        info = ml_dtypes.iinfo(DTYPES[name])
        low, high = int(info.min), int(info.max)
        kinds = [rng.integers(low, high + 1, shape), rng.integers(-2, 35, shape), rng.choice([low, high, 0, -1], shape)]
        values = np.choose(rng.integers(3, size=shape), kinds)
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(DTYPES[name])


def normal(rng, name, shape):
    return rng.normal(size=shape).astype(DTYPES[name])


def bits(array):
    """The elements as integers, in which neighbouring floats of one sign differ by 1."""
    return array.view(f"u{array.itemsize}").astype(np.int64) if NAMES[array.dtype] in FLOATS else array.astype(np.int64)


def check(ops, expected, op, *inputs, ulps=0, bound=None, nan_bits=False, **options):
    expected = np.asarray(expected)
    for backend in BACKENDS:
        (actual,) = ops.run(backend, op, *inputs, **options)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (backend, op, options)
        right = np.abs(bits(actual) - bits(expected)) <= ulps
        if NAMES[actual.dtype] in FLOATS and not nan_bits:
            with np.errstate(invalid="ignore"):
                ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
                right |= np.isnan(ours) & np.isnan(theirs)
                right |= (ours != 0) & (np.abs(ours) <= SMALLEST_NORMAL) & (theirs == 0)
                if bound is not None:
                    right |= np.abs(ours - theirs) <= bound
        if not right.all():
            wrong = ~right
            operands = [x[wrong][:4] for x in inputs if x.shape == wrong.shape]
            pytest.fail(f"{backend} {op} {options} of {operands}: {actual[wrong][:4]}, not {expected[wrong][:4]}")


def in_float64(function, *inputs):
    """JAX's own f32 approximations are a few ulp off, which would blunt a bound on ours."""
    with jax.enable_x64(), np.errstate(over="ignore"):
        return np.asarray(function(*(x.astype(np.float64) for x in inputs))).astype(inputs[0].dtype)


def in_pallas(function, *inputs):
    def kernel(*references):
        references[-1][...] = function(*(reference[...] for reference in references[:-1]))

    return pallas.pallas_call(kernel, out_shape=jax.eval_shape(function, *inputs), interpret=True)(*inputs)


def absolute(x):
    """JAX has none for int4."""
    return jnp.abs(x.astype(np.int8)).astype(x.dtype) if NAMES[x.dtype] == "i4" else jnp.abs(x)


def table(*rows):
    """(op, function, type) for each type of each row of (functions by op, types)."""
    cases = [(op, function, name) for functions, names in rows for op, function in functions.items() for name in names]
    return pytest.mark.parametrize(("op", "function", "name"), cases, ids=[f"{op}-{name}" for op, _, name in cases])


INEXACT = {
    "exp": jnp.exp,
    "expm1": jnp.expm1,
    "log": jnp.log,
    "log1p": jnp.log1p,
    "rsqrt": lax.rsqrt,
    "sin": jnp.sin,
    "cos": jnp.cos,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "erf": lax.erf,
}
ARITHMETIC = {
    "add": jnp.add,
    "subtract": jnp.subtract,
    "multiply": jnp.multiply,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
}
SHIFTS = {op: getattr(lax, op) for op in ["shift_left", "shift_right_logical", "shift_right_arithmetic"]}
COMPARISONS = {op: getattr(jnp, op) for op in ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]}


@table(
    ({"negate": jnp.negative, "abs": absolute, "sign": jnp.sign}, NUMBERS),
    ({"floor": jnp.floor, "ceil": jnp.ceil, "round": jnp.round, "sqrt": jnp.sqrt, "is_finite": jnp.isfinite}, FLOATS),
    ({"bit_not": jnp.invert}, [*INTEGERS, "bool"]),
    ({"logical_not": jnp.logical_not}, ALL),
)
def test_exact_unary(ops, rng, op, function, name):
    x = draw(rng, name)
    check(ops, function(x), op, x)


@table((INEXACT, FLOATS))
def test_inexact_unary(ops, rng, op, function, name):
    """Within the 3 ulp that the documentation promises; a 16-bit result may then round the other way."""
    sweep = np.concatenate([np.linspace(-104, 104, 4000), 2 ** np.linspace(-13, 15.9, 4000)]).astype(DTYPES[name])
    x = np.concatenate([draw(rng, name).ravel(), sweep])
    check(ops, in_float64(function, x), op, x, ulps=3 if name == "f32" else 1)


@table(
    (ARITHMETIC, NUMBERS),
    ({"divide": jnp.divide}, FLOATS),
    ({"bit_and": jnp.bitwise_and, "bit_or": jnp.bitwise_or, "bit_xor": jnp.bitwise_xor}, [*INTEGERS, "bool"]),
    ({"remainder": jnp.remainder, **SHIFTS}, INTEGERS),
    (COMPARISONS, ALL),
)
def test_exact_binary(ops, rng, op, function, name):
    a, b = draw(rng, name, (3, 1, 67, 129)), draw(rng, name, (2, 67, 1))
    check(ops, function(*np.broadcast_arrays(a, b)), op, a, b)


@pytest.mark.parametrize("name", FLOATS)
def test_power(ops, rng, name):
    a, b = draw(rng, name, (129, 129)), draw(rng, name, (129, 129))
    check(ops, in_float64(jnp.power, a, b), "power", a, b, ulps=1)


@pytest.mark.parametrize(("name", "other"), list(zip(ALL, ALL[3:] + ALL[:3], strict=True)))
def test_masks_of_any_type(ops, rng, name, other):
    mask, a, b = draw(rng, name), draw(rng, other), draw(rng, other, SHAPE[-1:])
    for op in ["logical_and", "logical_or", "logical_xor"]:
        check(ops, getattr(jnp, op)(mask.astype(bool), a.astype(bool)), op, mask, a)
    for condition in [mask, np.zeros((), mask.dtype), np.ones((), mask.dtype)]:
        check(ops, jnp.where(condition, a, b), "select", condition, a, b)


@pytest.mark.parametrize("name", ALL)
def test_cast(ops, rng, name):
    x = draw(rng, name, (129, 129))
    for target, expected in jax.jit(lambda x: {to: x.astype(DTYPES[to]) for to in ALL})(x).items():
        check(ops, expected, "cast", x, dtype=target)


@pytest.mark.parametrize("name", FLOATS)
def test_quantize(ops, rng, name):
    x = draw(rng, name) if name == "f32" else np.arange(65536, dtype=np.uint16).view(DTYPES[name])
    check(ops, jnp.asarray(x).astype(jnp.int8), "quantize", x)
    check(ops, jnp.round(x).astype(jnp.int8), "quantize", x, nearest=True)


@pytest.mark.parametrize(("name", "target"), list(itertools.product(NUMBERS, NUMBERS)))
def test_bitcast(ops, rng, name, target):
    x = draw(rng, name, (2, 16, 129))
    expected = in_pallas(lambda x: tpu.bitcast(x, DTYPES[target]), x)
    for op in ["bitcast", "bitcast_view"]:
        check(ops, expected, op, x, dtype=target, nan_bits=True)


def test_interleave_is_the_packing_of_two_halves(ops, rng):
    def pack(x, y):
        low, high = (tpu.bitcast(half.astype(jnp.float32), jnp.int32) for half in (x, y))
        return tpu.bitcast(high | lax.shift_right_logical(low, 16), jnp.bfloat16)

    x, y = draw(rng, "bf16"), draw(rng, "bf16")
    check(ops, in_pallas(pack, x, y), "interleave", x, y)


@pytest.mark.parametrize("name", ALL)
def test_roll(ops, rng, name):
    x = draw(rng, name)
    for shift, axis, stride, stride_axis in [(40, 3, None, None), (2, 1, 3, 0), (1, 3, 37, 1), (11, 0, 2, 2)]:
        options = {"axis": axis, "stride": stride, "stride_axis": stride_axis}
        expected = in_pallas(partial(tpu.roll, shift=shift, **options), x)
        check(ops, expected, "roll", x, shift=shift, **options)
        check(ops, expected, "roll", x, np.int32(shift), **options)
    check(ops, jnp.roll(x, -1000003, -2), "roll", x, np.int32(-1000003), axis=-2)


@pytest.mark.parametrize("name", ALL)
def test_layout(ops, rng, name):
    x, row = draw(rng, name), draw(rng, name, (5, 1, 35))
    check(ops, jnp.reshape(x, (15, 280)), "reshape", x, shape=(15, 280))
    check(ops, jnp.broadcast_to(row, SHAPE), "broadcast", row, shape=SHAPE)
    check(ops, jnp.full((129, 3), 1, x.dtype), "full", shape=(129, 3), value=1, dtype=name)
    check(ops, jnp.stack([x, x[::-1]], -2).reshape(3, 5, 16, 35), "interleave", x, x[::-1])
    for axes in [(0, 2, 1, 3), (3, 1, 0, 2)]:
        check(ops, jnp.transpose(x, axes), "transpose", x, axes=axes)
    square = draw(rng, name, (129, 129))
    check(ops, jnp.transpose(square), "transpose", square, axes=(1, 0))
    for axis in [0, 2, -1]:
        parts = [x, np.take(x, [1], axis), np.take(x, [2, 0], axis)]
        check(ops, jnp.concatenate(parts, axis), "concat", *parts, axis=axis)


@pytest.mark.parametrize("name", NUMBERS)
def test_iota(ops, name):
    for axis in range(3):
        expected = lax.broadcasted_iota(DTYPES[name], (3, 300, 5), axis)
        check(ops, expected, "iota", shape=(3, 300, 5), axis=axis, dtype=name)


@pytest.mark.parametrize("name", ALL)
def test_slices(ops, rng, name):
    x = draw(rng, name)
    for axis, start in itertools.product([1, 3], [0, 1, 2, -1, 1000]):
        update = draw(rng, name, np.take(x, range(3), axis).shape)
        # Like XLA itself, quern clamps a negative offset, which JAX by default counts from the end.
        part = lax.dynamic_slice_in_dim(x, jnp.int32(start), 3, axis, allow_negative_indices=False)
        updated = lax.dynamic_update_slice_in_dim(x, update, jnp.int32(start), axis, allow_negative_indices=False)
        check(ops, part, "slice", x, np.int32(start), axis=axis, length=3)
        check(ops, updated, "update_slice", x, update, np.int32(start), axis=axis)
        if 0 <= start <= 2:
            check(ops, part, "slice", x, start=start, axis=axis, length=3)
            check(ops, updated, "update_slice", x, update, start=start, axis=axis)


@pytest.mark.parametrize("name", ALL)
def test_take_along_axis(ops, rng, name):
    x = draw(rng, name)
    for axis, shape in [(0, (7, 1, 1, 1)), (2, (3, 1, 11, 35)), (3, (3, 5, 8, 9))]:
        extent = SHAPE[axis]
        indices = rng.integers(-extent - 2, extent + 2, shape, np.int32)
        for picks, unchecked in [(indices, False), (indices % extent, True)]:
            expected = jnp.take_along_axis(x, picks, axis, mode="fill")
            check(ops, expected, "take_along_axis", x, picks, axis=axis, unchecked=unchecked)


@pytest.mark.parametrize("name", [*FLOATS, "i32"])
def test_scatter_add(ops, rng, name):
    """Small whole numbers add exactly, in any order."""
    base, updates = (rng.integers(-4, 5, shape).astype(DTYPES[name]) for shape in [(3, 9, 35), (3, 20, 35)])
    for shape in [(1, 20, 1), updates.shape]:
        indices = rng.integers(-11, 11, shape, np.int32)
        places = (np.arange(3)[:, None, None], indices, np.arange(35))
        check(
            ops, jnp.asarray(base).at[places].add(updates, mode="drop"), "scatter_add", base, indices, updates, axis=1
        )


@table(({"max": jnp.max, "min": jnp.min}, [*FLOATS, "i32"]), ({"sum": jnp.sum}, ["i32"]))
def test_exact_reductions(ops, rng, op, function, name):
    x = normal(rng, name, SHAPE) if name in FLOATS else draw(rng, name)
    x[0] = draw(rng, name, SHAPE[1:])
    for axis, keep in [(None, False), (0, True), (1, False), (2, False), (-1, True)]:
        check(ops, function(x, axis, keepdims=keep), op, x, axis=axis, keep_axis=keep)


@table(({"sum": jnp.sum, "mean": jnp.mean}, FLOATS))
def test_float_sums(ops, rng, op, function, name):
    """n additions in f32, in any order, are off by less than n 2^-24 of the sum of magnitudes; both sides may be."""
    x = normal(rng, name, (3, 129, 129))
    x[0, 0, :2] = [np.nan, np.inf]
    for axis in range(3):
        bound = 2 * x.shape[axis] * 2.0**-24 * np.asarray(function(np.abs(x).astype(np.float32), axis))
        check(ops, function(x, axis), op, x, axis=axis, ulps=1, bound=bound)


@pytest.mark.parametrize(("name", "other"), list(itertools.product(["i8", "i4"], repeat=2)))
def test_integer_matmul(ops, rng, name, other):
    a, b = draw(rng, name, (2, 37, 129)), draw(rng, other, (129, 131))
    expected = jnp.matmul(a.astype(np.int8), b.astype(np.int8), preferred_element_type=jnp.int32)
    for flip_a, flip_b in itertools.product([False, True], repeat=2):
        check(
            ops,
            expected,
            "matmul",
            a.mT if flip_a else a,
            b.mT if flip_b else b,
            transpose_a=flip_a,
            transpose_b=flip_b,
        )


@pytest.mark.parametrize("name", FLOATS)
def test_float_matmul(ops, rng, name):
    a, b = normal(rng, name, (2, 37, 129)), normal(rng, name, (129, 131))
    expected = jnp.matmul(a.astype(np.float32), b.astype(np.float32)).astype(a.dtype)
    check(
        ops,
        expected,
        "matmul",
        a,
        b,
        ulps=1,
        bound=2 * 129 * 2.0**-24 * (np.abs(a.astype(float)) @ np.abs(b.astype(float))),
    )


PICKS = np.array([[[0, -1, 2, 2, 9, -9]]], np.int32)
PAIR = [(2, 3, 5), (3, 1)]
GRADIENTS = {
    **{op: (function, [(2, 3, 5)], {}) for op, function in INEXACT.items()},
    **{op: (function, PAIR, {}) for op, function in {**ARITHMETIC, "divide": jnp.divide, "power": jnp.power}.items()},
    **{op: (partial(getattr(jnp, op), axis=1), [(2, 3, 5)], {"axis": 1}) for op in ["sum", "mean", "max", "min"]},
    "sqrt": (jnp.sqrt, [(7,)], {}),
    "abs": (jnp.abs, [(7,)], {}),
    "select": (jnp.where, [PICKS[..., :5], *PAIR], {}),
    "broadcast": (lambda x: jnp.broadcast_to(x, (2, 3, 5)), [(3, 1)], {"shape": (2, 3, 5)}),
    "transpose": (lambda x: x.transpose(2, 0, 1), [(2, 3, 5)], {"axes": (2, 0, 1)}),
    "concat": (lambda *parts: jnp.concatenate(parts, 1), [(2, 3), (2, 1)], {"axis": 1}),
    "roll": (lambda x, shift: jnp.roll(x, shift, 1), [(2, 7), np.int32(-9)], {"axis": 1}),
    "slice": (lambda x, at: lax.dynamic_slice_in_dim(x, at, 3, 1), [(2, 7), np.int32(6)], {"axis": 1, "length": 3}),
    "take_along_axis": (partial(jnp.take_along_axis, axis=2), [(2, 3, 5), PICKS], {"axis": 2}),
    "scatter_add": (lambda x, at, y: x.at[:, :, at[0, 0]].add(y), [(2, 3, 5), PICKS, (2, 3, 6)], {"axis": 2}),
    "matmul": (jnp.matmul, [(2, 3, 5), (5, 4)], {}),
}


@pytest.mark.parametrize("op", GRADIENTS)
def test_gradients(ops, rng, op):
    """Inputs of 0.5 to 1.5 in quarters make ties. Each gradient sums up to ten terms under 4, of a few roundings."""
    function, operands, options = GRADIENTS[op]
    inputs = [rng.integers(2, 7, x).astype(np.float32) / 4 if isinstance(x, tuple) else x for x in operands]
    seed = rng.uniform(-1, 1, jax.eval_shape(function, *inputs).shape).astype(np.float32)
    gradients = jax.jit(lambda *inputs: jax.vjp(function, *inputs)[1](seed))(*inputs)
    expected = [gradient for gradient in gradients if gradient.dtype == np.float32]
    for backend in BACKENDS:
        for ours, theirs in zip(ops.run(backend, op, *inputs, seed=seed, **options)[1:], expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=10 * 4 * 4 * 2.0**-24, strict=True)
