"""Model families, fine-tuning and adapters, against transformers and PEFT."""

import copy
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from families import EAGER, NO_IDS, longrope, newer_families
from huggingface_hub.errors import StrictDataclassError
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizer_texts import PROSE
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    Gemma3Config,
    GenerationConfig,
    GPT2Config,
    LlamaConfig,
    Mistral3Config,
    MistralConfig,
    Qwen2Config,
    Qwen3Config,
)

CHAT = Path(__file__).parents[2] / "examples/chat.jsonl"
SIZES = {"vocab_size": 97, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3, "num_attention_heads": 4}
GROUPED = SIZES | {"num_key_value_heads": 2}
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
GPT2 = {
    "vocab_size": 97,
    "n_embd": 48,
    "n_layer": 2,
    "n_head": 3,
    "n_positions": 64,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
MODELS = {
    "llama": LlamaConfig(**SIZES),
    "llama-biases": LlamaConfig(**GROUPED, attention_bias=True, mlp_bias=True, head_dim=20),
    "llama3": LlamaConfig(**GROUPED, rope_parameters={"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}),
    "smollm2": LlamaConfig(**GROUPED, tie_word_embeddings=True, rope_theta=1e5, eos_token_id=[2, 5]),
    "mistral": MistralConfig(**GROUPED, sliding_window=7),
    "mistral-unwindowed": MistralConfig(**GROUPED, sliding_window=None),
    "qwen2": Qwen2Config(**GROUPED, sliding_window=7, tie_word_embeddings=True),
    "qwen2-late-window": Qwen2Config(**GROUPED, **WINDOW, max_window_layers=1),
    "qwen3": Qwen3Config(**GROUPED, head_dim=32),
    "qwen3-mixed": Qwen3Config(
        **GROUPED,
        **WINDOW,
        attention_bias=True,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
    ),
    "gpt2": GPT2Config(**GPT2),
    "gpt2-untied": GPT2Config(**GPT2, n_inner=100, tie_word_embeddings=False),
} | newer_families(GROUPED)


def scrambled(model):
    """Moves the weights that train, so that no gain is 1 and no bias or adapter is 0."""
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight) * weight.requires_grad
        for name, value in model.state_dict().items():
            if name.endswith("layer_scalar") and value == 1:
                value += 0.1 * torch.randn(1)
            if name.endswith("dt_bias") and value.min() > 0:  # A new model forgets at once.
                value -= 6 * torch.rand_like(value) + 2
    return model.eval()


def random_model(name):
    torch.manual_seed(0)
    # A model shares the config that it is given, and some tests change theirs.
    return scrambled(AutoModelForCausalLM.from_config(copy.deepcopy(MODELS[name]), dtype=torch.float32, **EAGER))


def load(folder, dtype=torch.float32):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True, **EAGER)
    assert not any(report.values())
    return model


def as_ours(name, gradient, model):
    """Our name and layout for a parameter's gradient. Experts are stacked, and a filter has two axes."""
    if name.startswith("transformer.h.") and gradient.dim() == 2:
        return name, gradient.T
    name = name.removeprefix("base_model.model.").replace(".default.", ".").removesuffix(".default")
    if ".experts." in name and ".lora_" in name:
        name = name.replace(".experts.lora_", ".experts.down_proj.lora_").replace(".base_layer.", ".gate_up_proj.")
        if ".lora_B." in name:
            gradient = gradient.unflatten(1, (-1, model.config.num_experts)).permute(2, 0, 1)
    elif ".experts." in name:
        name += ".weight"
    return name, gradient.flatten(0, 1) if gradient.dim() == 3 else gradient


def results(model, inputs, labels):
    """The logits, and the summed loss and its gradients, under the driver's names."""
    model.zero_grad()
    logits = model(inputs).logits
    found = {"logits": logits[0].detach()}
    if labels is not None:
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        loss.backward()
        found["loss"] = loss.detach()
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                ours, gradient = as_ours(name, weight.grad, model)
                found[f"gradient.{ours}"] = gradient.clone()
    return found


@pytest.fixture
def check(bin_dir, tmp_path):
    """Holds quern's results for a folder to the model's. quern saves the model again as `saved`."""

    def run(model, folder, adapter="", inputs=None):
        labels = None
        if inputs is None:
            inputs = torch.randint(97, (3, 60))
            labels = torch.randint(97, (3, 60)).masked_fill(torch.rand(3, 60) < 0.4, -100)
            labels[1, 20:] = -100
        batch = {"inputs": inputs.int()} | ({} if labels is None else {"labels": labels.int()})
        save_file(
            batch,
            tmp_path / "in",
            {"adapter": str(adapter), "saved": "" if labels is None else str(tmp_path / "saved")},
        )
        subprocess.run([bin_dir / "training_driver", "model", tmp_path / "in", tmp_path / "out", folder], check=True)
        ours, theirs = load_file(tmp_path / "out"), results(model, inputs, labels)
        exact = results(model.double(), inputs, labels)
        model.float()
        assert ours.keys() == theirs.keys()
        for name, value in exact.items():
            # Two sets of float32 roundings, so ours may be a few times theirs. A number or two can be exact by chance.
            rounding = max((theirs[name] - value).norm(), 2**-22 * value.norm())
            assert (ours[name] - value).norm() <= 4 * rounding, name

    return run


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients_match_and_the_export_loads(check, tmp_path, name):
    model = random_model(name)
    model.save_pretrained(tmp_path / "model")
    check(model, tmp_path / "model")
    ids = torch.randint(97, (1, 60))
    assert torch.equal(load(tmp_path / "saved")(ids).logits, model(ids).logits)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_that_was_not_loaded_is_described_rightly(bin_dir, tmp_path, name):
    model = random_model(name)
    model.save_pretrained(tmp_path / "model")
    save_file({}, tmp_path / "in", {"saved": str(tmp_path / "saved")})
    subprocess.run(
        [bin_dir / "training_driver", "rebuild", tmp_path / "in", tmp_path / "out", tmp_path / "model"], check=True
    )
    ids = torch.randint(97, (1, 60))
    assert torch.equal(load(tmp_path / "saved")(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama3", {"rope_parameters": None, "rope_theta": 300.0, "rope_scaling": {"type": "llama3", **LLAMA3}}),
        ("llama", {"rope_parameters": None, "head_dim": None, "num_key_value_heads": None, "rms_norm_eps": None}),
        ("mistral", {"sliding_window": None}),
        ("qwen2-late-window", {"layer_types": None}),
        ("qwen2-late-window", {"layer_types": None, "use_sliding_window": None}),
        ("qwen3-mixed", {"head_dim": None}),
        (
            "gemma3",
            {
                "layer_types": None,
                "sliding_window_pattern": 3,
                "rope_parameters": None,
                "rope_local_base_freq": 70.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "query_pre_attn_scalar": None,
            },
        ),
        (
            "olmo3",
            {
                "layer_types": None,
                "rope_parameters": None,
                "rope_theta": 90.0,
                "rope_scaling": {"rope_type": "yarn", "factor": 2.0},
            },
        ),
        (
            "phi4-mini",
            {"rope_parameters": None, "partial_rotary_factor": 0.5, "rope_scaling": {**longrope(3), "rope_type": "su"}},
        ),
        ("phi4-mini", {"original_max_position_embeddings": 100}),
        (
            "smollm3-odd",
            {"no_rope_layers": None, "no_rope_layer_interval": 3, "layer_types": None, "rope_parameters": None},
        ),
        ("ministral3", {"rope_parameters": None}),
        ("lfm2", {"layer_types": None, "block_ff_dim": 80, "intermediate_size": 7, "rope_parameters": None}),
        ("qwen3_5", {"layer_types": None, "partial_rotary_factor": None, "rope_parameters": None}),
        ("qwen3_moe", {"num_local_experts": None, "num_experts": 5, "norm_topk_prob": None}),
        (
            "gemma4",
            {"per_layer_config": None, "global_head_dim": 64, "num_global_key_value_heads": 1, "rope_parameters": None},
        ),
        (
            "gemma4-experts",
            {"per_layer_config": None, "global_head_dim": 64, "num_global_key_value_heads": 1, "layer_types": None},
        ),
        ("ministral-odd", {"model_type": "mistral"}),
        ("nanochat-odd", {"final_logit_softcapping": None}),
        ("llama", {"architectures": ["FSDPLlamaForCausalLM"], "auto_map": {"AutoModelForCausalLM": "absent.Model"}}),
        ("llama", {"tie_word_embeddings": True}),
        ("gpt2", {"tie_word_embeddings": None, "n_inner": None, "activation_function": "gelu_pytorch_tanh"}),
    ],
)
def test_older_and_absent_keys_mean_the_same(check, tmp_path, name, changes):
    random_model(name).save_pretrained(tmp_path / "model")
    config = json.loads((tmp_path / "model/config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if changes.get(key, True) is not None}
    (tmp_path / "model/config.json").write_text(json.dumps(kept))
    check(load(tmp_path / "model"), tmp_path / "model")


@pytest.mark.parametrize(("name", "dtype"), [("qwen2", torch.bfloat16), ("gpt2", torch.float16)])
def test_sixteen_bits_in_many_files_keep_their_type(check, tmp_path, name, dtype):
    random_model(name).to(dtype).save_pretrained(tmp_path / "model", max_shard_size="30KB")
    assert len(list((tmp_path / "model").glob("model-*"))) > 2
    check(load(tmp_path / "model"), tmp_path / "model")
    source, saved = load(tmp_path / "model", "auto"), load(tmp_path / "saved", "auto")
    assert saved.dtype == dtype
    torch.testing.assert_close(saved.state_dict(), source.state_dict(), rtol=0, atol=0)


ADAPTERS = {
    "llama": LoraConfig(r=4, lora_alpha=6, target_modules="all-linear"),
    "qwen3": LoraConfig(
        r=4, use_rslora=True, target_modules=["q_proj", "lm_head"], rank_pattern={"1.self_attn.q_proj": 2}
    ),
    "qwen2": LoraConfig(target_modules=["v_proj", "up_proj"], layers_to_transform=[1], alpha_pattern={"v_proj": 3}),
    "gpt2": LoraConfig(r=3, target_modules=["c_attn", "c_proj"], fan_in_fan_out=True),
} | {
    name: LoraConfig(r=2, target_modules="all-linear")
    for name in [
        "gemma3",
        "granite",
        "granite4",
        "smollm3",
        "phi4-mini",
        "olmo2",
        "olmo3",
        "ministral3",
        "nanochat-odd",
        "lfm2",
        "qwen3_5",
        "qwen3_moe",
        "qwen3_moe-odd",
        "gemma4",
        "gemma4-experts",
    ]
}


WITH_ROWS = [
    (name, LoraConfig(r=2, target_modules=[target], trainable_token_indices=rows, fan_in_fan_out=name == "gpt2"))
    for name, target, rows in [
        ("smollm2", "q_proj", [96, 3, 40]),
        ("gemma3", "q_proj", [5]),
        ("gemma4", "q_proj", [5]),
        ("gemma4", "q_proj", {"embed_tokens": [5], "embed_tokens_per_layer": [5, 8]}),
        ("gpt2", "c_attn", [7, 1]),
        ("mistral", "v_proj", {"embed_tokens": [2, 9], "lm_head": [9, 50, 51]}),
        ("mistral", "v_proj", [2, 9]),
    ]
]


@pytest.mark.parametrize(("name", "adapter"), [*ADAPTERS.items(), *WITH_ROWS])
def test_adapters_go_both_ways_and_merge(check, tmp_path, name, adapter):
    base = random_model(name)
    base.save_pretrained(tmp_path / "model")
    adapted = scrambled(get_peft_model(base, adapter))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=name == "qwen3")
    check(adapted, tmp_path / "model", tmp_path / "adapter")
    ids = torch.randint(97, (1, 60))
    again = PeftModel.from_pretrained(load(tmp_path / "model"), tmp_path / "saved/adapter")
    assert torch.equal(again(ids).logits, adapted(ids).logits)
    # A merged weight is a sum of a few products, which each side rounds in its own order.
    merged = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(load(tmp_path / "saved").state_dict(), merged, rtol=0, atol=8 * 2**-24)


def test_a_model_saved_without_its_head_loads(check, tmp_path):
    model = random_model("smollm2")
    model.model.save_pretrained(tmp_path / "model")
    check(model, tmp_path / "model")
    assert load(tmp_path / "saved").config.architectures == ["LlamaForCausalLM"]


@pytest.mark.parametrize("text", ["gemma3", "ministral3", "mistral"])
def test_the_text_half_of_a_model_that_sees_images(bin_dir, tmp_path, text):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4}
    whole = Gemma3Config if text == "gemma3" else Mistral3Config
    config = whole(
        text_config=MODELS[text].to_dict(), vision_config=vision, mm_tokens_per_image=4, image_token_index=97, **NO_IDS
    )
    torch.manual_seed(0)
    model = scrambled(AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path / "model")
    adapted = scrambled(get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "down_proj"])))
    adapted.save_pretrained(tmp_path / "adapter")
    command = [bin_dir / "quern", "convert", "--model", "model", "--merge", "adapter", "--out", "merged"]
    assert "text only" in subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stderr
    ids = torch.randint(97, (1, 60))
    theirs = adapted(input_ids=ids).logits
    # Both are transformers' float32, but one adds the update to the weights: some 64 sums of 64 terms.
    assert (load(tmp_path / "merged")(ids).logits - theirs).norm() <= 64 * 2**-24 * theirs.norm()

    save_file({"inputs": ids.int(), "labels": ids.int()}, tmp_path / "in", {"adapter": "adapter", "saved": "saved"})
    subprocess.run([bin_dir / "training_driver", "model", "in", "out", "model"], cwd=tmp_path, check=True)
    again = PeftModel.from_pretrained(
        AutoModelForImageTextToText.from_pretrained(tmp_path / "model"), tmp_path / "saved/adapter"
    )
    assert torch.equal(again(input_ids=ids).logits, theirs)


@pytest.mark.parametrize(
    ("config", "generation"),
    [
        ({}, {"temperature": 0.6, "top_p": 0.9}),
        ({}, {"do_sample": False, "top_k": 5, "length_penalty": 2.0, "output_scores": True}),
        ({"pad_token_id": -1, "output_attentions": True}, {"use_cache": False, "cache_implementation": "static"}),
    ],
)
def test_an_export_can_be_saved_again(bin_dir, tmp_path, config, generation):
    random_model("llama").save_pretrained(tmp_path / "model")
    for name, changes in [("config.json", config), ("generation_config.json", generation)]:
        file = tmp_path / "model" / name
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    source = load(tmp_path / "model")
    with pytest.raises((ValueError, StrictDataclassError)):
        source.save_pretrained(tmp_path / "refused")
    subprocess.run([bin_dir / "quern", "convert", "--model", "model", "--out", "saved"], cwd=tmp_path, check=True)
    load(tmp_path / "saved").save_pretrained(tmp_path / "again")
    assert GenerationConfig.from_pretrained(tmp_path / "again").temperature == generation.get("temperature")


@pytest.mark.slow
def test_granite_gives_transformers_loss_on_real_text(bin_dir, granite, tmp_path):
    (tmp_path / "text").write_text(PROSE[:2000])
    ids = AutoTokenizer.from_pretrained(granite)(PROSE[:2000], return_tensors="pt").input_ids
    command = [bin_dir / "quern", "eval", "--model", granite, "--text", tmp_path / "text", "--json"]
    ours = json.loads(subprocess.check_output(command))
    with torch.no_grad():
        theirs = load(granite)(ids, labels=ids).loss.item()
    print(ours, theirs)
    assert ours["tokens"] == ids.numel() - 1
    # 28 layers of 12 sums of about 1024 terms, in float32 on both sides.
    assert ours["loss"] == pytest.approx(theirs, rel=(2 * 28 * 12 * 1024) ** 0.5 * 2**-24)


@pytest.mark.parametrize("name", ["gpt2", "smollm2", pytest.param("granite", marks=pytest.mark.slow)])
def test_a_real_model_gives_transformers_logits(check, request, name):
    folder = request.getfixturevalue(name)
    ids = AutoTokenizer.from_pretrained(folder)(Path(__file__).read_text(), return_tensors="pt").input_ids[:, :100]
    check(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), folder, inputs=ids)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("smollm2", "--lora-rank 16"),
        ("gpt2", "--chat-format chatml --pack --seq 128 --batch 2"),
        pytest.param("smollm2", "", marks=pytest.mark.slow),
        pytest.param("smollm2", "--lora-rank 16 --quantize q4", marks=pytest.mark.slow),
        pytest.param("gpt2", "--lora-rank 16 --epochs 8", marks=pytest.mark.slow),
    ],
)
def test_a_real_model_learns_the_taught_answers(bin_dir, check, request, tmp_path, name, flags):
    folder, out = request.getfixturevalue(name), tmp_path / "run"
    before = {file.name: file.stat().st_mtime_ns for file in folder.iterdir()}
    command = [bin_dir / "quern", "finetune", "--model", folder, "--data", CHAT, "--out", out, *flags.split()]
    printed = subprocess.check_output(command, text=True)
    losses = [float(line.split("val_loss")[1]) for line in printed.splitlines() if "val_loss" in line]
    print(name, flags, "held-out loss", losses)
    assert losses[-1] < losses[0] / 4
    assert before == {file.name: file.stat().st_mtime_ns for file in folder.iterdir()}

    model, tokenizer = load(out / "model"), AutoTokenizer.from_pretrained(out / "model")
    for line in CHAT.read_text().splitlines()[:6]:
        *question, answer = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
        whole = model.generate(**prompt, max_new_tokens=30, do_sample=False)
        reply = whole[0, prompt.input_ids.shape[1] :]
        assert tokenizer.decode(reply[:-1]).strip() == answer["content"]
        assert reply[-1] == tokenizer.eos_token_id
    check(model, out / "model", inputs=whole)
    if "--lora-rank" in flags:
        base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        check(PeftModel.from_pretrained(base, out / "adapter"), folder, out / "adapter", whole)
    shutil.rmtree(out)
