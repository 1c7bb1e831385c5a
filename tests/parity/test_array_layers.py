"""Activations, softmax, ordering, sums, the convolution and the head against PyTorch in f64, with their gradients."""

import itertools

import numpy as np
import pytest
import torch
from ops_client import BACKENDS
from torch.nn import functional

ROUNDOFF = 2.0**-24
SMALLEST_NORMAL = 2.0**-126
SHAPES = [(3, 70, 37), (2, 1, 3), (0, 4, 3), (2, 0, 3), (2, 3, 0)]
AXES = [0, 1, -1]


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def with_ties(rng, shape, specials=(np.inf, -np.inf, -0.0)):
    return rng.choice([*range(-3, 4), *specials], shape).astype(np.float32)


def in_torch(function, inputs, seed=None):
    tensors = [
        torch.tensor(x.astype(np.float64), requires_grad=True) if x.dtype == np.float32 else torch.tensor(x).long()
        for x in inputs
    ]
    result = function(*tensors)
    if seed is not None:
        result.backward(torch.tensor(seed.astype(np.float64)))
    return [result.detach().numpy(), *(x.grad.numpy() for x in tensors if x.grad is not None)]


def check(ops, rng, op, function, *inputs, bounds=None, **options):
    """`bounds` gives each result's largest error from the exact results and the seed. Without it they must be exact."""
    (value,) = in_torch(function, inputs)
    # Small integers, so that a gradient which only moves and adds them is exact.
    seed = np.asarray(rng.integers(-4, 5, value.shape), np.float32) if value.dtype == np.float64 else None
    expected = in_torch(function, inputs, seed)
    limits = bounds(expected, seed) if bounds else [0] * len(expected)
    for backend in BACKENDS:
        results = ops.run(backend, op, *inputs, seed=seed, **options)
        for place, (ours, theirs, limit) in enumerate(zip(results, expected, limits, strict=True)):
            assert ours.shape == theirs.shape, (backend, op, options)
            with np.errstate(invalid="ignore"):
                same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
                right = same | (np.isfinite(theirs) & (np.abs(ours - theirs) <= limit + SMALLEST_NORMAL))
            assert right.all(), (backend, op, options, place, ours[~right][:5], theirs[~right][:5])


ACTIVATIONS = {
    "relu": torch.relu,
    "relu_squared": lambda x: torch.relu(x).square(),
    "silu": functional.silu,
    "softplus": functional.softplus,
    "log_sigmoid": functional.logsigmoid,
    "gelu_exact": functional.gelu,
}


@pytest.mark.parametrize("op", ACTIVATIONS)
def test_activations(ops, rng, op):
    """Each has at most two functions within 3 ulp, which is 6 roundoffs, and four other operations. GELU's and the
    slopes of it and SiLU are differences, so their errors follow the terms and not the result."""
    edges = np.array([0, -0.0, 1e-30, -1e-30, 20, -20, 80, -80, 1e4, -1e4, np.inf, -np.inf], np.float32)
    for x in [np.concatenate([4 * normal(rng, 1000), edges]), normal(rng, 0, 3)]:

        def bounds(exact, seed, x=x):
            value = np.abs(x if op == "gelu_exact" else exact[0])
            slope = np.abs(seed) * (1 + np.minimum(np.abs(x), 20)) if op in ("silu", "gelu_exact") else np.abs(exact[1])
            return [16 * ROUNDOFF * value, 16 * ROUNDOFF * slope]

        check(ops, rng, op, ACTIVATIONS[op], x, bounds=bounds)


@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
def test_softmax(ops, rng, op):
    """A score less the largest is off by twice their reach in roundoffs; then come exp, the sum and the last step."""
    for shape, axis in itertools.product(SHAPES, AXES):
        x = 3 * normal(rng, *shape)
        masked = np.where(rng.random(shape) < 0.3, -np.inf, x).astype(np.float32)
        error = 2 * (2 * np.abs(x).max(initial=0) + shape[axis] + 12) * ROUNDOFF

        def bounds(exact, seed, axis=axis, error=error):
            total = np.abs(seed).sum(axis, keepdims=True)
            return [error * exact[0], 2 * error * exact[0] * total] if op == "softmax" else [error, 2 * error * total]

        for scores in [x, masked, with_ties(rng, shape, [-np.inf] * 60 + [np.inf])]:
            check(ops, rng, op, lambda x, axis=axis: getattr(torch, op)(x, axis), scores, bounds=bounds, axis=axis)


@pytest.mark.parametrize(("shape", "axis"), [*itertools.product(SHAPES, AXES), ((2, 3000), 1), ((9, 509), 1)])
def test_ordering(ops, rng, shape, axis):
    floats = [normal(rng, *shape), with_ties(rng, shape), with_ties(rng, shape, [np.nan, np.inf])]
    for x in [*floats, rng.integers(-5, 5, shape, np.int32)]:
        for descending in [False, True]:

            def ordered(x, descending=descending):
                return torch.sort(x, dim=axis, descending=descending, stable=True)

            options = {"axis": axis, "descending": descending}
            check(ops, rng, "sort", lambda x: ordered(x).values, x, **options)
            check(ops, rng, "sort", lambda x: ordered(x).indices, x, indices=True, **options)
            check(ops, rng, "argsort", lambda x: ordered(x).indices, x, **options)
        if shape[axis] > 0:
            check(ops, rng, "argmax", lambda x: torch.argmax(x, axis), x, axis=axis)
        for k in {0, min(shape[axis], 3), min(shape[axis], 16), shape[axis] // 2, shape[axis]}:
            # PyTorch's own top-k leaves the order of equal elements open, so it is compared only by its values.
            check(ops, rng, "top_k", lambda x, k=k: ordered(x).values.narrow(axis, 0, k), x, k=k, axis=axis)
            check(
                ops, rng, "top_k", lambda x, k=k: ordered(x).indices.narrow(axis, 0, k), x, k=k, axis=axis, indices=True
            )
            np.testing.assert_array_equal(
                ops.run("cpu", "top_k", x, k=k, axis=axis)[0], torch.tensor(x).topk(k, axis).values
            )


@pytest.mark.parametrize(("shape", "axis"), list(itertools.product(SHAPES, AXES)))
def test_cumsum_pad_and_split(ops, rng, shape, axis):
    margins = [0, 0] * (2 - axis % 3) + [2, 1]
    for x in [with_ties(rng, shape, []), with_ties(rng, shape), rng.integers(-99, 99, shape, np.int32)]:
        check(ops, rng, "cumsum", lambda x: torch.cumsum(x, axis), x, axis=axis)
        check(ops, rng, "pad", lambda x: functional.pad(x, margins, value=7), x, axis=axis, before=2, after=1, value=7)
        sizes = [shape[axis] // 3, 0, shape[axis] - shape[axis] // 3]
        for part in range(3):
            check(
                ops,
                rng,
                "split",
                lambda x, i=part, sizes=sizes: x.split(sizes, axis)[i],
                x,
                axis=axis,
                sizes=sizes,
                part=part,
            )


@pytest.mark.parametrize("op", ["sum", "mean", "max", "min"])
def test_reductions_over_several_axes(ops, rng, op):
    """The sums are of small integers, so only a division rounds: by the count, or by the number of ties."""
    function = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}[op]
    shapes = [(3, 4, 5, 6), *([(3, 0, 5, 2)] if op in ("sum", "mean") else [])]
    for shape, axes, keep in itertools.product(shapes, [(0, 1), (-1, 1), (0, 2, 3), (3, 2, 1, 0)], [False, True]):
        check(
            ops,
            rng,
            op,
            lambda x, axes=axes, keep=keep: function(x, axes, keepdim=keep),
            with_ties(rng, shape, [0] * 99 + [np.inf]),
            bounds=lambda exact, _: [2 * ROUNDOFF * np.abs(x) for x in exact],
            axes=axes,
            keep_axis=keep,
        )


def convolved(x, weight, bias=None):
    padded = functional.pad(x.transpose(1, 2), (weight.shape[1] - 1, 0))
    return functional.conv1d(padded, weight[:, None], bias, groups=len(weight)).transpose(1, 2)


@pytest.mark.parametrize(
    ("batch", "length", "channels", "taps"), [(2, 50, 37, 4), (1, 2, 5, 7), (3, 9, 16, 1), (0, 5, 3, 2)]
)
def test_causal_convolution(ops, rng, batch, length, channels, taps):
    x, weight, bias = (with_ties(rng, shape, []) for shape in [(batch, length, channels), (channels, taps), channels])
    check(ops, rng, "causal_convolution", convolved, x, weight)
    check(ops, rng, "causal_convolution", convolved, x, weight, bias)

    def each_document(x, weight, bias, _):
        return torch.cat([convolved(part, weight, bias) for part in x.split(3, 1)], 1)

    positions = np.tile(np.arange(length, dtype=np.int32) % 3, (batch, 1))
    check(ops, rng, "causal_convolution", each_document, x, weight, bias, positions)


@pytest.mark.parametrize(("temperature", "cap"), [(1, 0), (0.5, 0), (1, 4), (2, 4)])
@pytest.mark.parametrize("rows", [0, 5, 600])
def test_log_probabilities(ops, rng, temperature, cap, rows):
    """A score's error is a sum's over the width and tanh's. The log-sum-exp adds a sum's over the vocabulary."""
    width, vocab = 12, 101
    x, weight = normal(rng, rows, width), normal(rng, vocab, width)
    labels = np.where(rng.random(rows) < 0.2, -100, rng.integers(vocab, size=rows)).astype(np.int32)
    reach = (np.abs(x) @ np.abs(weight).T).max(initial=0) / temperature
    error = 2 * ((width + 13) * reach + vocab + 12) * ROUNDOFF

    def scores(x, weight, labels):
        logits = x @ weight.T
        logits = cap * torch.tanh(logits / cap) if cap else logits
        return -functional.cross_entropy(logits / temperature, labels, reduction="none")

    def bounds(exact, seed):
        pull = 2 * (error + rows * ROUNDOFF) * np.abs(seed).reshape(-1, 1) / temperature
        to_value = error if exact[0].ndim else rows * (error + ROUNDOFF * np.abs(exact[0]))
        return [to_value, pull * np.abs(weight).max(), (pull * np.abs(x)).sum(0)][: len(exact)]

    options = {"bounds": bounds, "temperature": temperature, "cap": cap}
    check(ops, rng, "linear_log_probabilities", scores, x, weight, labels, **options)
    check(
        ops,
        rng,
        "linear_log_probabilities",
        lambda x, w, ids: scores(x, w.detach(), ids),
        x,
        weight,
        labels,
        frozen=True,
        **options,
    )
    check(ops, rng, "linear_cross_entropy", lambda *inputs: -scores(*inputs).sum(), x, weight, labels, **options)
