"""sliding_attention_batch and rms_norm_batch, with their gradients, on both backends against PyTorch in float64."""

import numpy as np
import pytest
import torch
from ops_client import BACKENDS, DTYPES
from torch.nn import functional

# The error allowed, as a share of the largest element. In f32, up to 4096 roundings that add up as a random walk; in 16
# bits, the rounding of the result, and that of the forward result, which enters a gradient twice.
TOLERANCE = {"f32": 64 * 2.0**-24, "bf16": 3 * 2.0**-8, "f16": 3 * 2.0**-11}


def normal(name, *shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(DTYPES[name]) for shape in shapes]


def wide(array):
    return torch.from_numpy(array.astype(np.float64))


def assert_close(actual, expected, name):
    expected = expected.detach().numpy()
    limit = TOLERANCE[name] * np.abs(expected).max()
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=limit, strict=True)


def check_with_gradients(ops, backend, op, function, name, inputs, seed, *extra, **options):
    leaves = [wide(x).requires_grad_() for x in inputs]
    result = function(*leaves)
    expected = [result, *torch.autograd.grad(result, leaves, wide(seed))]
    for ours, theirs in zip(ops.run(backend, op, *inputs, *extra, seed=seed, **options), expected, strict=True):
        assert_close(ours, theirs, name)


def attend(queries, keys, values, window=None, documents=None, lengths=None, scale=None):
    batch, length = queries.shape[:2]
    behind = torch.arange(length)[:, None] - torch.arange(length)
    seen = ((behind >= 0) & (behind < (window or length))).expand(batch, 1, length, length)
    if documents is not None:
        seen = seen & (documents[:, None, :, None] == documents[:, None, None, :])
    heads_first = (x.transpose(1, 2) for x in (queries, keys, values))
    result = functional.scaled_dot_product_attention(*heads_first, seen, scale=scale, enable_gqa=True).transpose(1, 2)
    return (
        result if lengths is None else result * (torch.arange(length) < torch.tensor(lengths)[:, None])[..., None, None]
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", TOLERANCE)
@pytest.mark.parametrize("with_gain", [True, False])
@pytest.mark.parametrize("shape", [(7,), (3, 5, 129), (300, 576)])
def test_rms_norm(ops, backend, name, with_gain, shape):
    x, gain, seed = normal(name, shape, shape[-1:], shape)

    def norm(x, gain=None):
        return functional.rms_norm(x, shape[-1:], gain, 0.01)

    check_with_gradients(ops, backend, "rms_norm_batch", norm, name, [x, gain] if with_gain else [x], seed, eps=0.01)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", TOLERANCE)
@pytest.mark.parametrize(
    ("length", "heads", "kv_heads", "size", "packed", "options"),
    [
        (129, 2, 2, 64, False, {}),
        (2, 3, 1, 5, False, {}),
        (200, 6, 2, 32, False, {"window": 70}),
        (67, 4, 1, 24, False, {"window": 2, "scale": 0.1}),
        (150, 4, 2, 16, True, {}),
        (97, 2, 1, 80, False, {"lengths": [97, 0, 40]}),
        (150, 4, 2, 16, True, {"window": 17, "lengths": [1, 149, 65]}),
    ],
)
def test_attention(ops, backend, name, length, heads, kv_heads, size, packed, options):
    shape, kv_shape = (3, length, heads, size), (3, length, kv_heads, size)
    *inputs, seed = normal(name, shape, kv_shape, kv_shape, shape)
    starts = np.random.default_rng(1).random((3, length)) < 0.04
    positions = np.arange(length) - np.maximum.accumulate(starts * np.arange(length), axis=1)
    documents = torch.from_numpy(starts.cumsum(axis=1)) if packed else None

    def function(*tensors):
        return attend(*tensors, documents=documents, **options)

    extra = [positions.astype(np.int32)] if packed else []
    check_with_gradients(ops, backend, "sliding_attention_batch", function, name, inputs, seed, *extra, **options)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("cache_name", TOLERANCE)
@pytest.mark.parametrize(("window", "capacity"), [(None, 90), (9, 28)])
def test_attention_over_a_ring_cache(ops, backend, cache_name, window, capacity):
    """Two sequences, the second 6 tokens shorter, are fed in pieces into caches that start as NaN."""
    (queries,) = normal("f32", (2, 90, 6, 32))
    pair = [x.astype(np.float32) for x in normal(cache_name, (2, 90, 2, 32), (2, 90, 2, 32))]
    expected = attend(wide(queries), *map(wide, pair), window=window)
    caches = [np.full((2, capacity, 2, 32), np.nan, DTYPES[cache_name])] * 2
    fed = 0
    for rows in [13, 1, 1, 20, 3, 1, 20, 17, 1, 13]:
        fed += rows
        lengths = [fed, fed - 6]
        positions = np.array(lengths)[:, None] - rows + np.arange(rows)
        last = (np.arange(2)[:, None], positions)
        caches = [
            ops.run(backend, "update_cache", cache, x[last], lengths=lengths)[0]
            for cache, x in zip(caches, pair, strict=True)
        ]
        options = {"window": window, "lengths": lengths, "cached": True}
        (actual,) = ops.run(backend, "sliding_attention_batch", queries[last], *caches, **options)
        assert_close(actual, expected[last] * wide(positions >= 0)[..., None, None], "f32")
