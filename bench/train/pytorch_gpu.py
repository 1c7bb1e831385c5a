"""The PyTorch side of check_gpu.py: the work of the `cuda-timings` program, in bf16 under torch.compile.

It takes that program's arguments and prints its lines. The model is transformers' Llama with float32 weights under
autocast. Without a GPU it runs on the CPU, uncompiled, which only serves to rehearse it.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pytorch_training import Muon, muon_direction, split_parameters
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


def compiled(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return torch.compile(function, dynamic=False) if ON_GPU else function


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def attention(*heads: torch.Tensor) -> torch.Tensor:
    queries, keys, values = (x.transpose(1, 2) for x in heads)
    return functional.scaled_dot_product_attention(queries, keys, values, is_causal=True).transpose(1, 2)


class Bench:
    def __init__(self, layers: int, width: int, ffn: int, vocab: int, seq: int, batch: int, repeats: int) -> None:
        self.layers, self.width, self.ffn, self.vocab = layers, width, ffn, vocab
        self.seq, self.batch, self.repeats = seq, batch, repeats

    def time(self, name: str, work: Callable[[], Any]) -> None:
        """The median of three runs of calls, after one more to warm up. Only the end of a run waits."""
        runs = []
        for _ in range(4):
            start = time.perf_counter()
            for _ in range(self.repeats):
                work()
            if ON_GPU:
                torch.cuda.synchronize()
            runs.append(time.perf_counter() - start)
        print(f"{name}\t{statistics.median(runs[1:]) * 1000 / self.repeats}", flush=True)

    def time_pass(self, name: str, inputs: list[torch.Tensor], forward: Callable[..., torch.Tensor]) -> None:
        seed = torch.randn_like(forward(*inputs))
        tracked = [x.detach().requires_grad_() for x in inputs]
        fast = compiled(forward)
        self.time(name, lambda: torch.autograd.grad(fast(*tracked), tracked, seed))

    def time_kernels(self) -> None:
        tokens, width = self.batch * self.seq, self.width
        x, weight = normal(tokens, width), normal(self.ffn, width)
        self.time("linear", lambda: functional.linear(x, weight))
        self.time_pass("rms_norm", [x, normal(width)], lambda x, gain: functional.rms_norm(x, [width], gain, 1e-5))
        self.time_pass(
            "swiglu", [normal(tokens, self.ffn) for _ in range(2)], lambda gate, up: functional.silu(gate) * up
        )
        for size in (64, 128):
            heads = [normal(self.batch, self.seq, width // size, size) for _ in range(3)]
            self.time_pass(f"attention {size}", heads, attention)
        table, ids = normal(self.vocab, width) * 0.02, torch.randint(self.vocab, (tokens,), device=DEVICE)
        self.time_pass("embedding", [table.float()], lambda table: functional.embedding(ids, table))
        self.time_pass(
            "head and loss",
            [x, table],
            lambda x, table: functional.cross_entropy(functional.linear(x, table).float(), ids, reduction="sum"),
        )

    def time_training(self) -> None:
        sizes = {
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "num_attention_heads": self.width // 64,
            "intermediate_size": self.ffn,
            "vocab_size": self.vocab,
            "tie_word_embeddings": True,
            "use_cache": False,
        }
        with torch.device(DEVICE):
            model = LlamaForCausalLM(LlamaConfig.from_dict(sizes))
            hidden, rest = split_parameters(model)
            muon = Muon(hidden)
        muon.direction = compiled(partial(muon_direction, dtype=torch.bfloat16))
        adamw = torch.optim.AdamW(rest, lr=3e-3, betas=(0.9, 0.95), weight_decay=0, fused=True)

        @compiled
        def loss_of(ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            with torch.autocast(DEVICE, torch.bfloat16):
                return functional.cross_entropy(model(ids).logits.flatten(0, 1), labels.flatten())

        def step(update: bool) -> None:
            ids = torch.randint(self.vocab, (2, self.batch, self.seq), pin_memory=ON_GPU).to(DEVICE, non_blocking=True)
            torch.autograd.backward(loss_of(ids[0], ids[1]))
            if update:
                muon.step()
                adamw.step()
            model.zero_grad()

        self.time("gradients", lambda: step(False))
        self.time("training step", lambda: step(True))


def main() -> None:
    bench = Bench(*map(int, sys.argv[1:]))
    bench.time_training()  # first, in case compiling takes all the time that is left
    bench.time_kernels()


if __name__ == "__main__":
    main()
