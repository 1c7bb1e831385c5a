"""The TRL side of compare_objectives.py, in float32. It writes a line of JSON for each step."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer


class Timer(TrainerCallback):  # type: ignore[misc]
    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        print(json.dumps({"seconds": time.perf_counter() - self.start}), flush=True)


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(sum(ids)) for ids in completion_ids]


def main() -> None:
    job = json.loads(sys.argv[1])
    torch.set_num_threads(job["threads"])
    rows = Dataset.from_list([json.loads(line) for line in Path(job["data"]).read_text().splitlines()])
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    rank = job["rank"]
    given = {"train_dataset": rows, "processing_class": AutoTokenizer.from_pretrained(job["model"])}
    given["peft_config"] = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "max_steps": job["steps"],
            "learning_rate": 1e-6,
            "use_cpu": True,
            "bf16": False,
        }
        settings |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, **job["settings"]}
        if job["objective"] == "dpo":
            trainer = DPOTrainer(model, args=DPOConfig(**settings), **given)
        else:
            trainer = GRPOTrainer(model, reward, GRPOConfig(**settings), **given)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(Timer())
        trainer.train()


if __name__ == "__main__":
    main()
