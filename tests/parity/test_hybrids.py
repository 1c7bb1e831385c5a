"""What only the hybrid and sparse families have, against transformers, MLX and llama.cpp."""

import copy
import json
import subprocess

import gguf
import mlx.core as mx
import numpy as np
import pytest
import test_convert
import torch
import transformers as hf
from llama_client import Llama
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model, quantize_model
from ops_client import BACKENDS
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from test_convert import IDS, TEXTS, assert_same_logits, logits_of, mlx_logits, saved
from test_gguf_input import their_quantized
from test_models import MODELS, as_ours, load, random_model, scrambled
from test_tokenizer import FAMILIES
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule


def delta_rule_in_torch(qkv, log_decays, strengths, key_heads, key_size):
    """transformers' chunked form, which is float32 whatever it is given, or else the definition."""
    heads, keys = log_decays.shape[2], key_heads * key_size
    q, k, v = qkv.split([keys, keys, qkv.shape[2] - 2 * keys], 2)
    q, k = (x.unflatten(2, (key_heads, -1)).repeat_interleave(heads // key_heads, 2) for x in (q, k))
    v = v.unflatten(2, (heads, -1))
    if qkv.dtype == torch.float32:
        return torch_chunk_gated_delta_rule(q, k, v, log_decays, strengths, use_qk_l2norm_in_kernel=True)[0].flatten(2)
    q, k = (x / (x.square().sum(3, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    state, outputs = qkv.new_zeros(len(qkv), heads, key_size, v.shape[3]), []
    for t in range(qkv.shape[1]):
        state = state * log_decays[:, t, :, None, None].exp()
        residual = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", strengths[:, t], k[:, t], residual)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state).flatten(1) / key_size**0.5)
    return torch.stack(outputs, 1)


@pytest.mark.parametrize("least_log_decay", [-0.001, -0.3, -30])
@pytest.mark.parametrize("alike", [0, 3])
def test_the_delta_rule_over_many_chunks(ops, rng, least_log_decay, alike):
    """Keys that are alike make the triangular system of a chunk ill-conditioned."""
    qkv = rng.normal(size=(2, 300, 2 * 2 * 24 + 4 * 17)) + alike
    inputs = [
        x.astype(np.float32) for x in (qkv, rng.uniform(least_log_decay, 0, (2, 300, 4)), rng.random((2, 300, 4)))
    ]
    seed = rng.normal(size=(2, 300, 4 * 17)).astype(np.float32)

    def results(dtype):
        tensors = [torch.tensor(x, dtype=dtype, requires_grad=True) for x in inputs]
        out = delta_rule_in_torch(*tensors, 2, 24)
        out.backward(torch.tensor(seed, dtype=dtype))
        return [out.detach().numpy(), *(x.grad.numpy() for x in tensors)]

    exact, theirs = results(torch.float64), results(torch.float32)
    for backend in BACKENDS:
        ours = ops.run(backend, "gated_delta_rule", *inputs, seed=seed, key_heads=2, key_size=24)
        for place, (a, b, wanted) in enumerate(zip(ours, theirs, exact, strict=True)):
            # As for whole models: two sets of float32 roundings, so ours may be a few times theirs.
            assert np.linalg.norm(a - wanted) <= 4 * np.linalg.norm(b - wanted), (backend, place)


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_moe-odd"])
def test_the_balancing_loss_and_its_gradients(bin_dir, tmp_path, name):
    model = random_model(name)
    model.config.router_aux_loss_coef = model.router_aux_loss_coef = 0.7
    model.save_pretrained(tmp_path / "model")
    inputs, labels = torch.randint(97, (2, 3, 60))
    mask = torch.arange(60) < torch.tensor([[60], [20], [45]])
    labels[:, :10] = -100
    labels[~mask] = -100
    save_file(
        {"inputs": inputs.int(), "labels": labels.int()},
        tmp_path / "in",
        {"adapter": "", "saved": "saved", "terms": ""},
    )
    subprocess.run([bin_dir / "training_driver", "model", "in", "out", "model"], cwd=tmp_path, check=True)
    ours, count = load_file(tmp_path / "out"), (labels >= 0).sum()

    output = model(inputs, mask.long(), labels=labels, shift_labels=labels, output_router_logits=True)
    (output.loss * count).backward()
    theirs = dict(as_ours(key, weight.grad, model) for key, weight in model.named_parameters())
    # Two sets of float32 roundings, through some 100 sums of up to 180 terms whose errors add in squares.
    rounding = 2 * (100 * 180) ** 0.5 * 2**-24
    assert (ours["term.balancing"] / count).item() == pytest.approx(output.aux_loss.item(), rel=rounding)
    for key, gradient in theirs.items():
        assert (ours[f"gradient.{key}"] - gradient).norm() <= rounding * gradient.norm(), key


def test_experts_that_are_stored_stacked(convert, tmp_path):
    model = random_model("qwen3_moe")
    model.save_pretrained(tmp_path / "model", save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in load_file(tmp_path / "model/model.safetensors")
    assert np.array_equal(logits_of(load(convert(tmp_path / "model", "again"))), logits_of(model))


def test_the_decays_keep_their_bits_in_a_model_of_sixteen(convert, tmp_path):
    exact = random_model("qwen3_5").state_dict()
    random_model("qwen3_5").to(torch.bfloat16).save_pretrained(tmp_path / "model")
    wide = {key: value for key, value in exact.items() if key.endswith(("A_log", "linear_attn.norm.weight"))}
    save_file(load_file(tmp_path / "model/model.safetensors") | wide, tmp_path / "model/model.safetensors")
    again = load_file(convert(tmp_path / "model", "again") / "model.safetensors")
    assert wide and all(torch.equal(again[key], value) for key, value in wide.items())
    assert again["model.embed_tokens.weight"].dtype == torch.bfloat16


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WHOLE = {
    "qwen3_5": lambda text: hf.Qwen3_5Config(
        text_config=text,
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48},
        tie_word_embeddings=True,
    ),
    "gemma4": lambda text: hf.Gemma4Config(
        text_config=text | {"pad_token_id": 0},
        vision_config=VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
        audio_config={"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16},
    ),
    "lfm2": lambda text: hf.Lfm2VlConfig(text_config=text, vision_config=VISION, projector_hidden_size=16),
}
# As the published files have them.
UNUSED = {"qwen3_5": "mtp.fc.weight", "gemma4": "model.language_model.layers.4.self_attn.k_proj.weight"}


@pytest.mark.parametrize("name", WHOLE)
def test_the_text_half_and_its_adapter(bin_dir, tmp_path, name):
    torch.manual_seed(0)
    model = scrambled(hf.AutoModelForImageTextToText.from_config(WHOLE[name](MODELS[name].to_dict())))
    model.save_pretrained(tmp_path / "model")
    unused = {UNUSED[name]: torch.ones(3, 3)} if name in UNUSED else {}
    weights = tmp_path / "model/model.safetensors"
    save_file(load_file(weights) | unused, weights, {"format": "pt"})
    targets = r".*language_model.*\.(q_proj|out_proj|down_proj)"
    adapted = scrambled(get_peft_model(model, LoraConfig(r=2, target_modules=targets)))
    adapted.save_pretrained(tmp_path / "adapter")
    if name == "gemma4":  # Older versions of transformers had that layer too.
        update = {"base_model.model." + UNUSED[name].replace("weight", "lora_A.weight"): torch.ones(2, 3)}
        factors = tmp_path / "adapter/adapter_model.safetensors"
        save_file(load_file(factors) | update, factors)
    command = [bin_dir / "quern", "convert", "--model", "model", "--merge", "adapter", "--out", "merged"]
    warnings = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stderr
    assert "text only" in warnings and ("multi-token prediction" in warnings) == (name == "qwen3_5")
    ids = torch.tensor([IDS])
    theirs = adapted(input_ids=ids).logits.detach()
    assert_same_logits(logits_of(load(tmp_path / "merged")), theirs[0].numpy())

    save_file({"inputs": ids.int(), "labels": ids.int()}, tmp_path / "in", {"adapter": "adapter", "saved": "saved"})
    subprocess.run([bin_dir / "training_driver", "model", "in", "out", "model"], cwd=tmp_path, check=True)
    loader = hf.AutoModelForImageTextToText if name == "lfm2" else hf.AutoModelForCausalLM  # which lacks LFM2-VL
    base = loader.from_pretrained(tmp_path / "model")
    assert torch.equal(PeftModel.from_pretrained(base, tmp_path / "saved/adapter")(input_ids=ids).logits, theirs)


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5", "qwen3_moe", "gemma4", "gemma4-experts"])
def test_mlx_both_ways(convert, tmp_path, name):
    config = copy.deepcopy(test_convert.MODELS[name])
    saved(config, tmp_path / "model")
    quantized = convert(tmp_path / "model", "quantized", "q8", "--group", 32)
    assert_same_logits(logits_of(load(convert(quantized, "floats", "", "--dtype", "f32"))), mlx_logits(quantized))

    their_type = {"model_type": json.loads((quantized / "config.json").read_text())["model_type"]}
    model, settings = load_model(convert(quantized, "spelled", "", "--dtype", "f32"), model_config=their_type)
    model, settings = quantize_model(model, settings, 32, 4)
    (tmp_path / "mlx").mkdir()
    mx.save_safetensors(str(tmp_path / "mlx/model.safetensors"), dict(tree_flatten(model.parameters())))
    (tmp_path / "mlx/config.json").write_text(json.dumps(settings))
    ours = logits_of(load(convert(tmp_path / "mlx", "from-mlx", "", "--dtype", "f32")))
    assert_same_logits(ours, mlx_logits(tmp_path / "mlx"))


def rewrite(path, target, change_tensors=lambda tensors: None, **keys):
    """A copy of a GGUF file as another converter would write it."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture" and name not in keys:
            writer.add_key_value(name, field.contents(), *field.types)
    for name, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(name, value, kind)
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    change_tensors(tensors)
    for name, data in tensors.items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def merge_neighbours(tensors):
    pairs = [("attn_qkv", "attn_gate", "attn_qkv_gate"), ("ssm_beta", "ssm_alpha", "ssm_beta_alpha")]
    for first, second, both in [*pairs, ("ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps")]:
        for name in [name for name in tensors if f".{first}.weight" in name]:
            parts = [tensors.pop(name), tensors.pop(name.replace(first, second))]
            tensors[name.replace(first, both)] = np.concatenate(parts, -2)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4-experts"])
def test_gguf_files_of_newer_converters(convert, tmp_path, name):
    model = saved(test_convert.MODELS[name], tmp_path / "model")

    def change(tensors):
        merge_neighbours(tensors)
        if name == "qwen3_5":
            tensors["blk.4.nextn.enorm.weight"] = np.ones(4, np.float32)

    keys = {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1} if name == "qwen3_5" else {}
    path = rewrite(
        convert(tmp_path / "model", "ours.gguf", "", "--dtype", "f32"), tmp_path / "new.gguf", change, **keys
    )
    assert_same_logits(logits_of(load(convert(path, "floats", "", "--dtype", "f32"))), logits_of(model))


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_moe"])
def test_lora_on_their_k_quants_has_the_gradients_of_the_floats(bin_dir, convert, tmp_path, name):
    config = copy.deepcopy(test_convert.MODELS[name])
    config.hidden_size = 256
    saved(config, tmp_path / "model")
    path = their_quantized(convert(tmp_path / "model", "source.gguf"), "Q4_K_M")
    floats = convert(path, "floats", "", "--dtype", "f32")
    adapter = LoraConfig(r=2, target_modules="all-linear")
    scrambled(get_peft_model(load(floats), adapter)).save_pretrained(tmp_path / "adapter")
    ids, results = torch.tensor([IDS]).int(), []
    for number, source in enumerate([path, floats]):
        settings = {"adapter": "adapter", "saved": f"saved{number}", "float_activations": ""}
        save_file({"inputs": ids, "labels": ids.roll(1)}, tmp_path / "in", settings)
        subprocess.run([bin_dir / "training_driver", "model", "in", "out", source], cwd=tmp_path, check=True)
        results.append({key: value.clone() for key, value in load_file(tmp_path / "out").items()})
    for key, value in results[1].items():
        assert_same_logits(results[0][key].numpy(), value.numpy())


def test_the_tokenizer_of_gemma_4_in_gguf(convert, encode, tmp_path):
    peer = hf.PreTrainedTokenizerFast(tokenizer_object=FAMILIES["gemma"](), eos_token="</s>")
    saved(hf.LlamaConfig(**test_convert.SIZES | {"vocab_size": len(peer)}), tmp_path / "model")
    peer.save_pretrained(tmp_path / "model")
    merges = [" ".join(pair) for pair in json.loads(peer.backend_tokenizer.to_str())["model"]["merges"]]
    keys = {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.merges": merges, "tokenizer.ggml.add_bos_token": False}
    path = rewrite(convert(tmp_path / "model", "ours.gguf"), tmp_path / "new.gguf", **keys)
    assert [result["processed"] for result in encode(path, TEXTS)] == peer(TEXTS).input_ids
    assert Llama(path).tokenize(TEXTS[1]) == peer(TEXTS[1]).input_ids
