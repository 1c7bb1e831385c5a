"""What quern convert writes, as llama.cpp and MLX run it; and MLX's quantized models, as quern reads them."""

import copy
import json

import gguf
import mlx.core as mx
import numpy as np
import pytest
import tokenizer_texts as texts
import torch
from families import EAGER, newer_families
from llama_client import Llama, call
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model, quantize_model
from quantization_quality import measure
from safetensors.torch import load_file
from test_models import LLAMA3, load, scrambled
from test_tokenizer import FAMILIES
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    LlamaConfig,
    MistralConfig,
    PreTrainedTokenizerFast,
    Qwen2Config,
    Qwen3Config,
)

mx.disable_compile()  # which would start a C++ compiler

SIZES = {"vocab_size": 97, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
SCALED = {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}
MODELS = {
    "llama": LlamaConfig(**SIZES, attention_bias=True, mlp_bias=True, head_dim=64),
    "llama3": LlamaConfig(**SIZES, rope_parameters=SCALED, tie_word_embeddings=True),
    "mistral": MistralConfig(**SIZES, sliding_window=40),
    "qwen2": Qwen2Config(**SIZES, tie_word_embeddings=True),
    "qwen2-scaled": Qwen2Config(**SIZES, rope_parameters=SCALED),
    "qwen3": Qwen3Config(**SIZES, head_dim=64),
    "gpt2": GPT2Config(vocab_size=97, n_embd=128, n_layer=2, n_head=4, n_positions=64, bos_token_id=1, eos_token_id=1),
} | {name: config for name, config in newer_families(SIZES).items() if not name.endswith("-odd")}
IDS = np.random.default_rng(0).integers(97, size=40).tolist()
TEXTS = [texts.PROSE[:2000], "Привет, мир! 你好，世界 🙂 12345 3.14", "a  b\n\n\tIt's  2 o'clock!\n"]
TYPES = {"": "F16", "q8": "Q8_0", "q4": "Q4_0"}


def saved(config, folder):
    torch.manual_seed(0)
    model = scrambled(AutoModelForCausalLM.from_config(config, dtype=torch.float32, **EAGER))
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def logits_of(model, ids=IDS):
    return model(torch.tensor([ids])).logits[0].numpy()


@torch.no_grad()
def rounded_by_gguf(model, kind):
    """The model with its matrices rounded by llama.cpp's own quantizer."""
    model, kind = copy.deepcopy(model), gguf.GGMLQuantizationType[kind]
    for name, weight in model.named_parameters():
        is_matrix = weight.dim() == 2 or ".experts." in name
        if is_matrix and not any(part in name for part in ["wpe", "in_proj_a", "in_proj_b", "mlp.gate.", "router"]):
            rows = weight.T if name.startswith("transformer.h.") else weight
            rows.copy_(torch.tensor(gguf.dequantize(gguf.quantize(rows.contiguous().numpy(), kind), kind)))
    return model


def check_in_llama_cpp(model, path, kind, ids=IDS):
    def scores(logits):
        return logits - logits.mean(-1, keepdims=True)  # all that the distribution depends on

    exact = scores(logits_of(model, ids))
    rounding = np.linalg.norm(scores(logits_of(rounded_by_gguf(model, kind), ids)) - exact)
    # llama.cpp also rounds each product's input as coarsely as Q8_0 or F16 rounds its weights, which makes sqrt(2)
    # times the error; 2 allows for chance. Its attention rounds to f16 four times more, and sums in f16.
    assert np.linalg.norm(scores(Llama(path).logits(ids)) - exact) <= (4 if kind == "F16" else 2) * rounding


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_agrees(convert, quern, tmp_path, name):
    model = saved(MODELS[name], tmp_path / "model")
    for quantize, kind in TYPES.items():
        path = convert(tmp_path / "model", "model.gguf", quantize)
        check_in_llama_cpp(model, path, kind)
        theirs = [(t.name, t.tensor_type.name, t.shape[::-1].tolist()) for t in gguf.GGUFReader(path).tensors]
        ours = json.loads(quern("inspect", path, "--json"))["tensors"]
        assert [(t["name"], t["dtype"], t["shape"]) for t in ours] == theirs
        assert {t[1] for t in theirs} == {"F32", kind}
    llama = Llama(path)
    assert (call("model_n_ctx_train", llama.model) == 40) == (name in ["mistral", "phi3"])


@pytest.mark.parametrize(
    "family",
    ["llama3", "qwen", "llama2", "mistral", "gpt2", "smollm2", "qwen3.5", "tekken", "phi4-mini", "olmo", "gemma"],
)
def test_llama_cpp_tokenizes_alike(convert, encode, request, tmp_path, family):
    if family in ["gpt2", "smollm2"]:
        peer = AutoTokenizer.from_pretrained(request.getfixturevalue(family))
    else:
        peer = PreTrainedTokenizerFast(tokenizer_object=FAMILIES[family](), chat_template="{{ 'é' }}")
        peer.eos_token = "</s>" if family in ["llama2", "mistral", "gemma"] else "<|im_end|>"
    stops = [peer.eos_token_id, 300]
    sizes = {"vocab_size": len(peer) + 5, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    saved(LlamaConfig(**SIZES | sizes, eos_token_id=stops), tmp_path / "model")
    peer.save_pretrained(tmp_path / "model")
    llama = Llama(convert(tmp_path / "model", "model.gguf"))
    # With Mistral's newer tokenizer.json, llama.cpp keeps to SentencePiece and puts a space after a control token.
    for text in [*TEXTS, f"a{peer.eos_token}" + ("" if family == "mistral" else "b")]:
        assert llama.tokenize(text) == peer(text).input_ids
        assert encode(tmp_path / "model.gguf", [text])[0]["processed"] == peer(text).input_ids
    assert (call("model_chat_template", llama.model, None) or b"").decode() == (peer.chat_template or "")
    assert [call("vocab_is_eog", llama.vocab, id) for id in [*stops, 11]] == [True, True, False]


@pytest.mark.parametrize("vocab", [0, 400])
def test_llama_cpp_runs_a_model_trained_here(convert, quern, tmp_path, vocab):
    (tmp_path / "text").write_text("".join(TEXTS) * 3)
    data = ["--data", tmp_path / "data"] if vocab else ["--text", tmp_path / "text"]
    if vocab:
        quern("prepare", "--input", tmp_path / "text", "--vocab", vocab, "--out", tmp_path / "data")
    quern("train", *data, "--layers", 1, "--seq", 32, "--batch", 4, "--steps", 30, "--out", tmp_path / "run")
    path, peer = convert(tmp_path / "run/model", "m.gguf", "q8"), AutoTokenizer.from_pretrained(tmp_path / "run/model")
    llama = Llama(path)
    assert [llama.tokenize(text) for text in TEXTS] == peer(TEXTS).input_ids
    assert not call("vocab_is_eog", llama.vocab, 11)
    check_in_llama_cpp(load(tmp_path / "run/model"), path, "Q8_0", peer(TEXTS[0]).input_ids[:32])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "smollm2"])
def test_llama_cpp_runs_a_real_model(convert, request, name):
    folder = request.getfixturevalue(name)
    ids = AutoTokenizer.from_pretrained(folder)(texts.PROSE[:400]).input_ids[:32]
    check_in_llama_cpp(load(folder), convert(folder, "model.gguf", "q8"), "Q8_0", ids)


@pytest.mark.slow
def test_perplexity_of_a_real_model(bin_dir, smollm2, test_data, tmp_path):
    (tmp_path / "text").write_bytes((test_data / "tinyshakespeare.txt").read_bytes()[:15_000])
    (_, floats), (_, q8), (size, q4), (their_size, theirs) = (
        measure(bin_dir / "quern", smollm2, tmp_path / "text", case) for case in ["floats", "q8", "q4", "Q4_0"]
    )
    assert q8 < 1.01 * floats
    assert q4 < theirs and size < 1.01 * their_size


def mlx_logits(folder):
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([IDS]))[0])


def assert_same_logits(ours, theirs):
    # Two sets of float32 roundings, through some 30 sums of up to 512 terms whose errors add in squares.
    assert np.linalg.norm(ours - theirs) <= 2 * (30 * 512) ** 0.5 * 2**-24 * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    "name", ["llama", "llama3", "qwen2", "qwen3", "gpt2", "gemma3", "granite", "smollm3", "phi3", "olmo2"]
)
@pytest.mark.parametrize(
    "flags", [["q8"], ["q4"], ["q4", "--group", 32, "--scheme", "symmetric", "--embeddings", "q8"]]
)
def test_mlx_reads_ours(convert, tmp_path, name, flags):
    config = copy.copy(MODELS[name])
    if name == "gemma3":  # mlx-lm ignores the cap, which no published model has, and rounds sqrt(width) to bf16.
        config.final_logit_softcapping, config.hidden_size = None, 256
    model = saved(config, tmp_path / "model")
    quantized = convert(tmp_path / "model", "quantized", *flags)
    theirs = mlx_logits(quantized)
    assert_same_logits(logits_of(load(convert(quantized, "floats", "", "--dtype", "f32"))), theirs)
    # Steps are up to twice as coarse in groups of 64 as in GGUF's 32, and usually about the same.
    exact, rounded = logits_of(model), logits_of(rounded_by_gguf(model, TYPES[flags[0]]))
    assert np.linalg.norm(theirs - exact) <= 2 * np.linalg.norm(rounded - exact)


@pytest.mark.parametrize(("name", "bits", "group"), [("llama3", 4, 64), ("qwen3", 8, 32)])
def test_we_read_mlxs(convert, quern, tmp_path, name, bits, group):
    folder = tmp_path / "model"
    saved(MODELS[name], folder)
    rope = MODELS[name].rope_parameters  # under the older keys, which are all that mlx-lm reads
    model, config = load_model(folder, model_config={"rope_theta": rope["rope_theta"], "rope_scaling": rope})
    model, config = quantize_model(model, config, group, bits)
    (tmp_path / "mlx").mkdir()
    mx.save_safetensors(str(tmp_path / "mlx/model.safetensors"), dict(tree_flatten(model.parameters())))
    (tmp_path / "mlx/config.json").write_text(json.dumps(config))
    assert load_file(tmp_path / "mlx/model.safetensors").keys() > {"model.norm.weight", "model.embed_tokens.scales"}
    assert_same_logits(
        logits_of(load(convert(tmp_path / "mlx", "floats", "", "--dtype", "f32"))), mlx_logits(tmp_path / "mlx")
    )
    assert (
        json.loads(quern("inspect", tmp_path / "mlx", "--json"))["parameters"]
        == load(tmp_path / "model").num_parameters()
    )
