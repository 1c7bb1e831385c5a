"""The losses and gradients of DPO and GRPO against TRL's trainers, and of distillation against PyTorch.

They go through the program. A step's gradient is read from AdamW's first moments in the checkpoints around it, and the
second step is compared, since only there does the model differ from its reference.
"""

import copy
import json
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import PeftModel
from runs import checkpoints, metrics
from safetensors.torch import load_file
from test_finetuning import write_rows
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

BETA1 = 0.9
STEPS = "--steps 2 --save-every 1 --clip 0 --warmup 0 --val-fraction 0 --sample-tokens 0 --threads 1"
ON_CPU = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
# In float32, a gradient has some hundred sums of up to 49,152 terms behind it, whose errors add in squares.
TOLERANCE = 2**-24 * 49152**0.5 * 10


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    return AutoTokenizer.from_pretrained(smollm2)


def save_model(folder, tokenizer, seed, width):
    torch.manual_seed(seed)
    sizes = {"hidden_size": width, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": tokenizer.bos_token_id}
    config = LlamaConfig(vocab_size=len(tokenizer), **sizes, **ids, tie_word_embeddings=True, initializer_range=0.3)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory, tokenizer):
    return save_model(tmp_path_factory.mktemp("base"), tokenizer, 0, 16)


def model_after_first_step(base, run):
    """An adapter's checkpoint is one of PEFT's too."""
    model, first = AutoModelForCausalLM.from_pretrained(base), checkpoints(run)[0]
    if (first / "adapter_config.json").exists():
        return PeftModel.from_pretrained(model, first, is_trainable=True)
    model.load_state_dict(load_file(first / "weights.safetensors"), strict=False)
    return model


def assert_same_second_step(run, model, loss, scale=1.0):
    """`scale` is the size of what cancels in the loss."""
    loss.backward()
    assert metrics(run)[1]["loss"] == pytest.approx(loss.item(), abs=TOLERANCE * max(scale, abs(loss.item())))
    first, second = (load_file(checkpoint / "optimizer.safetensors") for checkpoint in checkpoints(run))
    ours, theirs = [], []
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            key = name.removeprefix("base_model.model.").replace(".default", "") + "/adamw.mean"
            ours.append(((second[key] - BETA1 * first[key]) / (1 - BETA1)).flatten())
            theirs.append(weight.grad.flatten())
    assert (torch.cat(ours) - torch.cat(theirs)).norm() < TOLERANCE * torch.cat(theirs).norm()


def without_reference_adapter(model):
    """TRL takes an adapter that it is given for the reference. Ours is the base, as TRL's is for a new adapter."""
    if isinstance(model, PeftModel) and "ref" in model.peft_config:
        model.delete_adapter("ref")


def say(role, content):
    return {"role": role, "content": content}


PAIRS = [
    ("What does a quern grind?", " It grinds corn.", " Rocks, mostly, and sometimes the odd boot."),
    ("What does a mill need?", " Water or wind, and two stones", " Water"),
    ("Name a grain.", " Rye", " Oak"),
]
SHAPES = {
    "messages": lambda p, c, r: {
        "prompt": [say("user", p)],
        "chosen": [say("assistant", c.strip())],
        "rejected": [say("assistant", r.strip())],
    },
    "whole conversations": lambda p, c, r: {
        side: [say("user", "Hello"), say("assistant", "Hi"), say("user", p), say("assistant", text.strip())]
        for side, text in (("chosen", c), ("rejected", r))
    },
    "raw text": lambda p, c, r: {"prompt": p, "chosen": c, "rejected": r},
    "whole texts": lambda p, c, r: {"chosen": p + c, "rejected": p + r},
}


@pytest.mark.parametrize(
    ("shape", "flags", "settings"),
    [
        ("messages", "", {}),
        ("messages", "--lora-rank 4 --micro-batch 2 --beta 0.3", {"beta": 0.3}),
        ("whole conversations", "--dpo-loss ipo --lora-rank 4", {"loss_type": "ipo"}),
        ("raw text", "--raw-text --dpo-loss sigmoid_norm --beta 2", {"loss_type": "sigmoid_norm", "beta": 2}),
        ("whole texts", "--dpo-loss robust --label-smoothing 0.2", {"loss_type": "robust", "label_smoothing": 0.2}),
        # For one pair at a time, TRL's "aot" is the sigmoid loss with smoothed labels.
        ("messages", "--label-smoothing 0.2", {"loss_type": "aot", "label_smoothing": 0.2}),
    ],
)
def test_dpo(quern, base, tokenizer, tmp_path, shape, flags, settings):
    rows, run = [SHAPES[shape](*pair) for pair in PAIRS], tmp_path / "run"
    data = write_rows(tmp_path / "pairs.jsonl", rows)
    flags = f"--objective dpo --batch 3 --adamw-lr 0.01 {STEPS} {flags}".split()
    quern("finetune", "--model", base, "--data", data, "--out", run, *flags)

    model = model_after_first_step(base, run)
    reference = None if isinstance(model, PeftModel) else AutoModelForCausalLM.from_pretrained(base)
    config = DPOConfig(tmp_path / "trl", **ON_CPU, **settings)
    trainer = DPOTrainer(model, reference, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    without_reference_adapter(model)
    model.train()
    losses = [trainer.compute_loss(model, trainer.data_collator([row])) for row in trainer.train_dataset]
    # The margin is a difference of log-probabilities near -100.
    assert_same_second_step(run, model, sum(losses) / len(losses), scale=config.beta * 10)
    logged = trainer._metrics["train"]
    for ours, theirs in [("reward_margin", "margins"), ("reward_accuracy", "accuracies"), ("reward_chosen", "chosen")]:
        expected = sum(logged[f"rewards/{theirs}"]) / len(rows)
        assert metrics(run)[1][ours] == pytest.approx(expected, abs=TOLERANCE * config.beta * 10)
    assert abs(metrics(run)[1]["reward_margin"]) > 0.01


SCORER = """
import json, sys
with open(sys.argv[1], "a") as log:
    for line in sys.stdin:
        request = json.loads(line)
        request["reward"] = 0.5 if request["row"]["flat"] else sum(request["ids"]) % 7
        print(json.dumps(request), file=log)
        print(request["reward"])
"""


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--micro-batch 1", {}),
        ("--lora-rank 4 --beta 0.3 --temperature 0.8", {"beta": 0.3, "temperature": 0.8}),
        (
            "--beta 0.1 --clip-ratio 0.1 --clip-ratio-high 0.3 --grpo-loss grpo",
            {"num_iterations": 2, "beta": 0.1, "epsilon": 0.1, "epsilon_high": 0.3, "loss_type": "grpo"},
        ),
        ("--grpo-loss dr_grpo --no-scale-rewards", {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    ],
)
def test_grpo(quern, base, tokenizer, tmp_path, flags, settings):
    # Many ids end a completion, so that their lengths differ.
    start = tmp_path / "base"
    model = AutoModelForCausalLM.from_pretrained(base)
    model.generation_config.eos_token_id = list(range(2, 49152, 6))
    model.save_pretrained(start)
    tokenizer.save_pretrained(start)
    rows = [{"prompt": [say("user", prompt)], "flat": at == 2} for at, (prompt, _, _) in enumerate(PAIRS)]
    data, log, run = write_rows(tmp_path / "prompts.jsonl", rows), tmp_path / "log.jsonl", tmp_path / "run"
    (tmp_path / "score.py").write_text(SCORER)
    flags = f"--objective grpo --batch 3 --group 4 --max-tokens 8 --adamw-lr 0.01 {STEPS} {flags}".split()
    command = f"{sys.executable} {tmp_path / 'score.py'} {log}"
    common = ["finetune", "--model", start, "--data", data, "--reward-command", command, *flags]
    iterations = settings.get("num_iterations", 1)
    if iterations > 1:  # Such a run saves nothing between its two steps, but a plain one takes the same first step.
        quern(*common, "--out", tmp_path / "plain")
    quern(*common, "--iterations", iterations, "--out", run)
    if iterations > 1:
        shutil.copytree(checkpoints(tmp_path / "plain")[0], run / "checkpoints/step-00000001")
    samples = [json.loads(line) for line in log.read_text().splitlines()][-12:]
    assert len({len(sample["ids"]) for sample in samples}) > 2

    def rollout(prompts, trainer):
        encode = {"add_generation_prompt": True, "return_dict": False}
        ids = [tokenizer.apply_chat_template(prompt, **encode) for prompt in prompts]
        return {"prompt_ids": ids, "completion_ids": [sample["ids"] for sample in samples], "logprobs": None}

    def reward(completions, **_):
        return [sample["reward"] for sample in samples]

    model = model_after_first_step(base, run)
    sizes = {"num_generations": 4, "per_device_train_batch_size": 12, "max_completion_length": 8}
    config = GRPOConfig(tmp_path / "trl", **ON_CPU, **sizes, **settings)
    trainer = GRPOTrainer(
        model, reward, config, Dataset.from_list(rows), processing_class=tokenizer, rollout_func=rollout
    )
    without_reference_adapter(model)
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    trained = copy.deepcopy(model.state_dict())
    if iterations > 1:  # The completions are then those of the first step.
        model.load_state_dict(AutoModelForCausalLM.from_pretrained(base).state_dict())
    inputs = trainer._generate_and_score_completions([{"prompt": sample["row"]["prompt"]} for sample in samples])
    model.load_state_dict(trained)
    assert_same_second_step(run, model, trainer.compute_loss(model, inputs))
    step, logged = metrics(run)[1], trainer._metrics["train"]
    assert step["reward"] == pytest.approx(logged["reward"][0])
    if iterations > 1:
        assert 0.05 < step["clipped"] == pytest.approx(logged["clip_ratio/region_mean"][0], abs=0.05)


@pytest.mark.parametrize(
    ("flags", "reverse", "temperature", "label_weight"),
    [
        ("", False, 1, 0),
        ("--kl reverse --temperature 2 --lora-rank 4", True, 2, 0),
        ("--temperature 1.5 --label-weight 0.3 --pack", False, 1.5, 0.3),
    ],
)
def test_distillation(quern, base, tokenizer, tmp_path, flags, reverse, temperature, label_weight):
    teacher, run = save_model(tmp_path / "teacher", tokenizer, 1, 24), tmp_path / "run"
    rows = [{"prompt": prompt, "completion": reply.strip()} for prompt, _, reply in PAIRS]
    common = ["finetune", "--model", base, "--data", write_rows(tmp_path / "chat.jsonl", rows), "--seq", 192]
    flags = f"--objective distill --batch {1 if '--pack' in flags else 3} --adamw-lr 0.01 {STEPS} {flags}".split()
    quern(*common, "--teacher", teacher, "--out", run, *flags)

    samples = [json.loads(line) for line in quern(*common, "--dry-run").splitlines()]
    tokens, labels = (torch.tensor([sample[key] for sample in samples]) for key in ("tokens", "labels"))
    model = model_after_first_step(base, run)
    logits = model(tokens).logits[labels >= 0]
    with torch.no_grad():
        targets = AutoModelForCausalLM.from_pretrained(teacher)(tokens).logits[labels >= 0]
    sides = [F.log_softmax(scores / temperature, -1) for scores in (logits, targets)]
    kl = F.kl_div(*(sides[::-1] if reverse else sides), reduction="batchmean", log_target=True)
    usual = F.cross_entropy(logits, labels[labels >= 0])
    assert_same_second_step(run, model, (1 - label_weight) * temperature**2 * kl + label_weight * usual)
    assert metrics(run)[1]["kl"] == pytest.approx(kl.item(), rel=TOLERANCE)
    assert metrics(run)[1]["cross_entropy"] == pytest.approx(usual.item(), rel=TOLERANCE)
