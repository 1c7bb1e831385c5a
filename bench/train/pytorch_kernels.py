"""The PyTorch side of compare_kernels.py and compare_ops.py, with the arguments and protocol of `bench_driver`."""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch.nn import functional

Call = Callable[[], object]


def uniform(*shape: int) -> torch.Tensor:
    return torch.empty(shape).uniform_(-1, 1)


def matmul(rows: int, columns: int, depth: int, flip_a: int, flip_b: int) -> Call:
    a = uniform(depth, rows).T if flip_a else uniform(rows, depth)
    b = uniform(columns, depth).T if flip_b else uniform(depth, columns)
    out = torch.empty(rows, columns)
    return lambda: torch.mm(a, b, out=out)


def onednn_matmul(rows: int, columns: int, depth: int, flip_a: int, flip_b: int) -> Call:
    """The three products of oneDNN's linear layer, on activations that are already in its format."""
    if flip_a:
        gradient, x, weight = (
            uniform(depth, rows).to_mkldnn(),
            uniform(depth, columns).to_mkldnn(),
            uniform(rows, columns),
        )
        return lambda: torch.ops.aten.mkldnn_linear_backward_weights(gradient, x, weight, False)
    x = uniform(rows, depth).to_mkldnn()
    weight = uniform(columns, depth) if flip_b else uniform(depth, columns)
    if flip_b:
        return lambda: torch.ops.aten.mkldnn_linear(x, weight, None)
    return lambda: torch.ops.aten.mkldnn_linear_backward_input([rows, columns], x, weight)


def attention(batch: int, length: int, heads: int, kv_heads: int, size: int) -> Call:
    queries, keys, values = (uniform(batch, n, length, size).requires_grad_() for n in (heads, kv_heads, kv_heads))
    gradient = uniform(*queries.shape)

    def call() -> object:
        out = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, enable_gqa=heads != kv_heads
        )
        return torch.autograd.grad(out, (queries, keys, values), gradient)

    return call


def array_op(name: str, rows: int, columns: int, axis: int, count: int, backward: int) -> Call:
    """The convolution gets its channels in PyTorch's own layout, and the parts of a split are copies, as in quern."""
    is_convolution = name == "causal_convolution"
    x = (uniform(4, columns, rows // 4) if is_convolution else uniform(rows, columns)).requires_grad_(bool(backward))
    weight = uniform(columns, 1, 4).requires_grad_(bool(backward))
    ops: dict[str, Callable[[], torch.Tensor]] = {
        "relu": lambda: x.relu(),
        "softplus": lambda: functional.softplus(x),
        "log_sigmoid": lambda: functional.logsigmoid(x),
        "gelu_exact": lambda: functional.gelu(x),
        "softmax": lambda: x.softmax(axis),
        "log_softmax": lambda: x.log_softmax(axis),
        "argmax": lambda: x.argmax(axis),
        "top_k": lambda: x.topk(count, axis).values,
        "sort": lambda: x.sort(axis).values,
        "cumsum": lambda: x.cumsum(axis),
        "pad": lambda: functional.pad(x, (count, count)),
        "split": lambda: [part.contiguous() for part in x.split([count, x.shape[axis] - count], axis)][0],  # noqa: RUF015
        "causal_convolution": lambda: functional.conv1d(x, weight, padding=3, groups=columns)[..., :-3],
        "dropout": lambda: functional.dropout(x, 0.1),
        "random_uniform": lambda: torch.rand(x.shape),
        "random_normal": lambda: torch.randn(x.shape),
    }
    forward, gradient = ops[name], uniform(*ops[name]().shape)
    if not backward:
        return forward
    return lambda: torch.autograd.grad(forward(), (x, weight) if is_convolution else x, gradient)


def main() -> None:
    settings = {name: int(value) for name, value in (argument.split("=") for argument in sys.argv[1:])}
    torch.set_num_threads(settings["threads"])
    kernels = {"matmul": onednn_matmul if settings.get("onednn") else matmul, "attention": attention}
    last = ""
    for line in sys.stdin:
        if line != last:
            name, *sizes = (last := line).split()
            call = kernels[name](*map(int, sizes)) if name in kernels else array_op(name, *map(int, sizes))
        call()
        times: list[float] = []
        while sum(times) < 0.03:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        print(json.dumps({"seconds": statistics.median_high(times)}), flush=True)


if __name__ == "__main__":
    main()
