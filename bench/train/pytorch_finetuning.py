"""The transformers side of the fine-tuning benchmark, with PEFT for LoRA, in float32 or under autocast.

It trains on the rows that `quern finetune --dry-run` printed, and writes a line of JSON for each step.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def main() -> None:
    folder, rows_file = sys.argv[1:3]
    threads, rank, batch, steps = map(int, sys.argv[3:])
    torch.set_num_threads(threads)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_cache=False)
    if rank > 0:
        model = get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
    model.train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, betas=(0.9, 0.95), weight_decay=0, fused=True)

    def loss_of(tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled="BENCH_AUTOCAST" in os.environ):
            return torch.nn.functional.cross_entropy(model(tokens).logits.flatten(0, 1), labels.flatten())

    forward = torch.compile(loss_of) if os.environ.get("BENCH_COMPILE") else loss_of
    rows = [json.loads(line) for line in Path(rows_file).read_text().splitlines()]
    for step in range(steps):
        chosen = rows[step * batch : (step + 1) * batch]
        start = time.perf_counter()
        forward(*(torch.tensor([row[key] for row in chosen]) for key in ("tokens", "labels"))).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps({"seconds": time.perf_counter() - start}), flush=True)


if __name__ == "__main__":
    main()
