"""The PyTorch side of the training benchmark: transformers' Llama or GPT-2, in float32 or under autocast.

It takes the arguments of `bench_driver` and speaks its protocol: a line of ids in, a line of JSON out.
"""

import functools
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

POLAR_EXPRESS = [
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
]


def norm(x: torch.Tensor, dims: tuple[int, ...] = (-2, -1)) -> torch.Tensor:
    result: torch.Tensor = torch.linalg.vector_norm(x, dim=dims, keepdim=True)
    return result


def muon_direction(
    gradient: torch.Tensor,
    momentum: torch.Tensor,
    variance: torch.Tensor,
    mu: float,
    beta2: float,
    dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """The update of a stack of matrices, as docs/optimizers.md defines it. The state is changed in place."""
    rows, columns = gradient.shape[-2:]
    x = gradient.lerp(momentum.lerp_(gradient, 1 - mu), mu)
    x *= norm(x) / rows**0.5 / norm(x, (-1,)).clamp_min(1e-6)
    x /= 1.01 * norm(x) + 1e-6
    x = x.to(dtype)
    for a, b, c in POLAR_EXPRESS:
        gram = x.mT @ x if rows > columns else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if rows > columns else torch.baddbmm(x, factor, x, beta=a)
    x = x.float()
    x *= min(rows, columns) ** 0.5 / norm(x).clamp_min(1e-6)
    variance.lerp_(x.square().mean(-1 if rows >= columns else -2, keepdim=True), 1 - beta2)
    y = x * variance.clamp_min(1e-10).rsqrt()
    return y.mul_(norm(x) / norm(y).clamp_min(1e-10))


class Muon:
    """Matrices of one shape are stacked, so that their products are batched."""

    def __init__(self, weights: Iterable[torch.Tensor], lr: float = 0.02, weight_decay: float = 0) -> None:
        self.lr, self.weight_decay = lr, weight_decay
        self.direction: Callable[..., torch.Tensor] = muon_direction
        by_shape = defaultdict(list)
        for weight in weights:
            by_shape[weight.shape].append(weight)
        self.groups = [
            (group, torch.zeros(len(group), r, c), torch.zeros(len(group), *((r, 1) if r >= c else (1, c))))
            for (r, c), group in by_shape.items()
        ]

    @torch.no_grad()
    def step(self) -> None:
        for group, momentum, variance in self.groups:
            gradients = torch.stack([weight.grad for weight in group if weight.grad is not None])
            updates = self.direction(gradients, momentum, variance, 0.95, 0.9)
            for weight, update in zip(group, updates, strict=True):
                if self.weight_decay:
                    update += self.weight_decay * weight * (update * weight >= 0)
                weight.sub_(update, alpha=self.lr * max(1, weight.shape[0] / weight.shape[1]) ** 0.5)
                weight.grad = None


def split_parameters(model: torch.nn.Module) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The hidden matrices, and the rest."""
    named = list(model.named_parameters())
    return [p for name, p in named if "_proj" in name], [p for name, p in named if "_proj" not in name]


def make_model(sizes: dict[str, int]) -> torch.nn.Module:
    config = {"vocab_size": sizes["vocab"], "tie_word_embeddings": True, "use_cache": False}
    model: torch.nn.Module
    if sizes["gpt2"]:
        config |= {"n_layer": sizes["layers"], "n_embd": sizes["width"], "n_head": sizes["heads"]}
        fastest = {"activation_function": "gelu_pytorch_tanh", "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        model = GPT2LMHeadModel(GPT2Config.from_dict(config | fastest))
    else:
        config |= {
            "num_hidden_layers": sizes["layers"],
            "hidden_size": sizes["width"],
            "intermediate_size": sizes["ffn"],
        }
        config |= {"num_attention_heads": sizes["heads"], "num_key_value_heads": sizes["kv_heads"]}
        model = LlamaForCausalLM(LlamaConfig.from_dict(config))
    return model


def main() -> None:
    sizes = {name: int(value) for name, value in (argument.split("=") for argument in sys.argv[1:])}
    torch.set_num_threads(sizes["threads"])
    model = make_model(sizes)
    hidden, rest = ([], list(model.parameters())) if sizes["gpt2"] else split_parameters(model)
    lr = 1e-4 if sizes["gpt2"] else 3e-3
    muon, adamw = Muon(hidden), torch.optim.AdamW(rest, lr=lr, betas=(0.9, 0.95), weight_decay=0, fused=True)

    def loss_of(ids: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled="BENCH_AUTOCAST" in os.environ):
            return torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten())

    forward = loss_of
    if "BENCH_AUTOCAST" in os.environ:
        muon.direction = functools.partial(muon_direction, dtype=torch.bfloat16)
    if os.environ.get("BENCH_COMPILE"):
        forward, muon.direction = torch.compile(loss_of), torch.compile(muon_direction, dynamic=False)

    for line in sys.stdin:
        ids = torch.tensor([int(word) for word in line.split()]).view(sizes["batch"], -1)
        start = time.perf_counter()
        loss = forward(ids)
        loss.backward()
        gradients = time.perf_counter() - start
        muon.step()
        adamw.step()
        adamw.zero_grad()
        report = {"seconds": time.perf_counter() - start, "gradient_seconds": gradients, "loss": loss.item()}
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
