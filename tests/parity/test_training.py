"""Optimizers, training steps and saved models, against PyTorch and transformers."""

import json
import math
import subprocess
from pathlib import Path

import pytest
import torch
from pytorch_training import Muon, split_parameters
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, MistralConfig

SHAPES = {"tall": (64, 32), "wide": (24, 100), "square": (40, 40)}


@pytest.fixture
def drive(bin_dir, tmp_path):
    def run(rule, tensors, settings, *model):
        save_file(tensors, tmp_path / "in", {key: str(value) for key, value in settings.items()})
        subprocess.run([bin_dir / "training_driver", rule, tmp_path / "in", tmp_path / "out", *model], check=True)
        return load_file(tmp_path / "out")

    return run


def problem(steps):
    torch.manual_seed(0)
    tensors = {f"{name}.initial": torch.randn(shape) for name, shape in SHAPES.items()}
    return tensors | {f"{name}.gradients": torch.randn(steps, *shape) for name, shape in SHAPES.items()}


def trajectory(tensors, name, make_optimizer):
    weight = torch.nn.Parameter(tensors[f"{name}.initial"].clone())
    optimizer = make_optimizer([weight])
    for gradient in tensors[f"{name}.gradients"]:
        weight.grad = gradient.clone()
        optimizer.step()
        yield weight.detach().clone()


def share_of_the_way(ours, theirs, initial):
    return ((ours - theirs).norm() / (theirs - initial).norm()).item()


def test_adamw_is_pytorchs(drive):
    tensors, settings = problem(10), {"lr": 0.01, "weight_decay": 0.1}
    ours = drive("adamw", tensors, settings)
    for name in SHAPES:
        steps = trajectory(tensors, name, lambda p: torch.optim.AdamW(p, betas=(0.9, 0.95), eps=1e-8, **settings))
        for step, theirs in enumerate(steps):
            torch.testing.assert_close(ours[f"{name}.after.{step}"], theirs, rtol=1e-5, atol=1e-6)


def test_the_preset_is_pytorchs_muon(drive, monkeypatch):
    tensors = problem(5)
    ours = drive("pytorch-muon", tensors, {"lr": 0.02, "weight_decay": 0})
    rounded = {name: list(trajectory(tensors, name, lambda p: torch.optim.Muon(p, lr=0.02))) for name in SHAPES}
    # PyTorch iterates in bf16. With that one cast undone it shows both the exact answer and its own rounding.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    for name in SHAPES:
        initial = tensors[f"{name}.initial"]
        for step, exact in enumerate(trajectory(tensors, name, lambda p: torch.optim.Muon(p, lr=0.02))):
            weights, rounding = ours[f"{name}.after.{step}"], share_of_the_way(exact, rounded[name][step], initial)
            assert share_of_the_way(weights, exact, initial) < 1e-4 < rounding < 0.05
            assert share_of_the_way(weights, rounded[name][step], initial) < rounding + 1e-4


def test_muon_is_nanochats(drive):
    path = Path(__file__).parents[1] / "fixtures/muon_steps.safetensors"
    tensors, settings = load_file(path), safe_open(path, "pt").metadata()
    ours = drive("muon", tensors, settings)
    for name in ("odd", "square", "tall", "wide"):
        # The Muon of the training tests is held to the same record.
        peer = trajectory(tensors, name, lambda p: Muon(p, float(settings["lr"]), float(settings["weight_decay"])))
        for step, (theirs, peers) in enumerate(zip(tensors[f"{name}.after"], peer, strict=True)):
            for weights in (ours[f"{name}.after.{step}"], peers):
                assert share_of_the_way(weights, theirs, tensors[f"{name}.initial"]) < 1e-4


SIZES = {"vocab_size": 301, "hidden_size": 96, "intermediate_size": 200, "num_hidden_layers": 2}
MODELS = {
    "llama": LlamaConfig(**SIZES, num_attention_heads=3),
    "grouped-tied": LlamaConfig(
        **SIZES, num_attention_heads=4, num_key_value_heads=2, head_dim=64, tie_word_embeddings=True, rope_theta=5e5
    ),
    "windowed": MistralConfig(**SIZES, num_attention_heads=6, num_key_value_heads=1, sliding_window=19),
}


def ten_steps(drive, tmp_path, family, rule, extra_settings):
    """quern's results, and PyTorch's under the same names."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(MODELS[family])
    model.save_pretrained(tmp_path / "model")
    ids = (torch.randint(301, (10, 4, 1)) + torch.randint(1, 4, (10, 4, 151)).cumsum(-1)) % 301
    inputs, labels = ids[..., :-1], ids[..., 1:].masked_fill(torch.rand(10, 4, 150) < 0.2, -100)
    settings = {"lr": 3e-3, "weight_decay": 0.1}
    batches = {"inputs": inputs.int().contiguous(), "labels": labels.int().contiguous()}
    ours, theirs = drive(rule, batches, settings | {"clip": 0.5} | extra_settings, tmp_path / "model"), {}

    hidden, rest = split_parameters(model) if rule == "muon" else ([], list(model.parameters()))
    muon, adamw = Muon(hidden, weight_decay=0.1), torch.optim.AdamW(rest, betas=(0.9, 0.95), **settings)
    for step in range(10):
        scale = (step + 1) / 2 if step < 2 else 1 - (step - 2) / 8
        muon.lr, adamw.param_groups[0]["lr"] = 0.02 * scale, 3e-3 * scale
        loss = torch.nn.functional.cross_entropy(model(inputs[step]).logits.flatten(0, 1), labels[step].flatten())
        loss.backward()
        for name, weight in model.named_parameters() if step == 0 else ():
            theirs[f"gradient.{name}"] = weight.grad * (labels[0] >= 0).sum()
        theirs[f"loss.{step}"] = loss.detach()
        theirs[f"norm.{step}"] = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        muon.step()
        adamw.step()
        model.zero_grad()
    assert ours.keys() == theirs.keys()
    assert ours["loss.9"] < ours["loss.0"] - 0.2
    return ours, theirs


def gradient_errors(ours, theirs):
    return [share_of_the_way(ours[name], theirs[name], 0) for name in theirs if name.startswith("gradient.")]


@pytest.mark.parametrize("rule", ["muon", "adamw"])
@pytest.mark.parametrize("family", MODELS)
def test_ten_steps_match(drive, tmp_path, family, rule):
    ours, theirs = ten_steps(drive, tmp_path, family, rule, {})
    assert max(gradient_errors(ours, theirs)) < 1e-5
    for step in range(10):
        assert ours[f"loss.{step}"].item() == pytest.approx(theirs[f"loss.{step}"].item(), abs=1e-4)
        assert ours[f"norm.{step}"].item() == pytest.approx(theirs[f"norm.{step}"].item(), rel=1e-3)


@pytest.mark.parametrize("family", MODELS)
def test_ten_steps_in_int8_follow_float32(drive, tmp_path, family):
    ours, theirs = ten_steps(drive, tmp_path, family, "muon", {"int8": 1})
    # A product has an error of 1.5% (docs/precision.md). A gradient has been through at least one, and at most the 9
    # that follow each other on the way up, the 9 on the way down and its own. Independent errors add in squares.
    errors = gradient_errors(ours, theirs)
    assert 0.015 / 2 < min(errors) <= max(errors) < 0.015 * math.sqrt(19)
    for step in range(10):
        assert ours[f"loss.{step}"].item() == pytest.approx(theirs[f"loss.{step}"].item(), rel=0.01)


def train_and_compare(bin_dir, text, out, flags, length):
    """Trains with the program, checks transformers against its losses, and returns the validation loss."""
    command = [bin_dir / "quern", "train", "--text", text, "--seq", str(length), "--out", out, *flags.split()]
    subprocess.run(command, check=True)
    val_loss = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["val_loss"]

    model, report = AutoModelForCausalLM.from_pretrained(out / "model", output_loading_info=True)
    assert not any(report.values())
    ids = torch.tensor(AutoTokenizer.from_pretrained(out / "model")(text.read_text()).input_ids)
    assert ids.tolist() == list(text.read_bytes())
    sequences = ids.unfold(0, length + 1, length)
    held_out = sequences[-math.floor(len(sequences) / 10 + 0.5) :].contiguous()
    with torch.no_grad():
        theirs = sum(model(part, labels=part).loss.item() * len(part) for part in held_out.split(64)) / len(held_out)
    assert val_loss == pytest.approx(theirs, abs=1e-5)

    (out / "held-out.txt").write_bytes(bytes([*held_out[:, :-1].flatten().tolist(), held_out[-1, -1].item()]))
    command = [bin_dir / "quern", "eval", "--model", out / "model", "--text", out / "held-out.txt", "--keep-bytes"]
    assert json.loads(subprocess.check_output([*command, "--json"]))["loss"] == pytest.approx(theirs, abs=1e-5)
    return val_loss


@pytest.mark.parametrize("flags", ["", "--recipe fast", "--heads 4 --kv-heads 2 --window 9 --tie-embeddings"])
def test_transformers_loads_a_trained_model(bin_dir, tmp_path, flags):
    train_and_compare(bin_dir, Path(__file__), tmp_path / "run", f"--layers 2 --width 64 --steps 40 {flags}", 32)


def test_tinyshakespeare_reaches_its_loss(bin_dir, tmp_path, test_data):
    flags = "--tokenizer bytes --layers 2 --width 128 --heads 4 --ffn 384 --batch 32 --steps 300"
    assert train_and_compare(bin_dir, test_data / "tinyshakespeare.txt", tmp_path / "run", flags, 64) <= 1.80
