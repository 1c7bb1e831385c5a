"""Reading GGUF files that llama.cpp's own quantizer wrote, and writing its Q4_K_M."""

import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from llama_client import Llama
from safetensors.torch import load_file, save_file
from test_convert import FAMILIES, IDS, MODELS, SIZES, logits_of, saved
from test_models import load
from tokenizers import AddedToken
from transformers import LlamaConfig, Phi3Config, PreTrainedTokenizerFast

WIDE = SIZES | {"hidden_size": 256, "intermediate_size": 512, "pad_token_id": None}
TYPES = "BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K_M Q4_K_M Q5_K_M Q6_K IQ4_NL IQ4_XS"


def their_quantized(path, kind):
    result = path.with_name(f"{kind}.gguf")
    subprocess.run([Path(sys.prefix) / "bin/llama-quantize", path, result, kind, "1"], check=True, capture_output=True)
    return result


def weights_in(path):
    """Each tensor's type, and its weights as llama.cpp's Python package expands them."""
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: (t.tensor_type.name, gguf.dequantize(t.data, t.tensor_type)) for t in tensors}


@pytest.fixture
def agrees(bin_dir, convert, tmp_path):
    def check(path):
        """Our logits for a file are llama.cpp's, and transformers' for the floats that we make of it."""
        save_file({"inputs": torch.tensor([IDS]).int()}, tmp_path / "in", {"adapter": "", "saved": ""})
        subprocess.run([bin_dir / "training_driver", "model", tmp_path / "in", tmp_path / "out", path], check=True)
        ours, theirs = load_file(tmp_path / "out")["logits"].numpy(), Llama(path).logits(IDS)
        floats = logits_of(load(convert(path, "floats", "", "--dtype", "f32", "--overwrite")))
        # Both round each product's input to 8 bits, in runs of 32 or 256, which is at most about as coarse as rounding
        # the source's weights to Q8_0. 3 allows for two such errors and chance.
        q8 = convert(convert(tmp_path / "model", "q8.gguf", "q8"), "q8", "", "--dtype", "f32")
        rounding = np.linalg.norm(logits_of(load(q8)) - logits_of(load(tmp_path / "model")))
        assert np.linalg.norm(ours - floats) <= 2 * rounding
        assert np.linalg.norm(ours - theirs) <= 3 * rounding

    return check


@pytest.mark.parametrize("kind", TYPES.split())
def test_each_type_is_read_exactly(agrees, convert, tmp_path, kind):
    saved(LlamaConfig(**WIDE), tmp_path / "model")
    source = convert(tmp_path / "model", "source.gguf", "", "--dtype", "f32")
    path = their_quantized(source, kind)
    theirs, ours = weights_in(path), weights_in(convert(path, "expanded.gguf", "", "--dtype", "f32"))
    assert kind.removesuffix("_M") in {stored for stored, _ in theirs.values()}
    for name, (_, weights) in theirs.items():
        assert np.array_equal(ours[name][1], weights), name
    agrees(path)


@pytest.mark.parametrize("name", MODELS)
def test_each_family_agrees_on_their_q4_k_m(agrees, convert, tmp_path, name):
    saved(MODELS[name], tmp_path / "model")
    agrees(their_quantized(convert(tmp_path / "model", "source.gguf"), "Q4_K_M"))


def test_another_type_is_refused_by_name(bin_dir, convert, tmp_path):
    saved(LlamaConfig(**WIDE), tmp_path / "model")
    path = their_quantized(convert(tmp_path / "model", "source.gguf"), "IQ3_S")
    done = subprocess.run([bin_dir / "quern", "convert", "--model", path, "--out", tmp_path / "x"], capture_output=True)
    assert done.returncode == 2 and b"is IQ3_S, but quern reads" in done.stderr


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        (LlamaConfig(**WIDE | {"num_hidden_layers": 9, "intermediate_size": 256}), "Q4_K_M"),
        (LlamaConfig(**WIDE | {"hidden_size": 96}, tie_word_embeddings=True), "Q4_K_M"),
        (Phi3Config(**WIDE), "Q4_K_M"),
        (LlamaConfig(**WIDE), "Q5_K_M"),
        (LlamaConfig(**WIDE), "Q6_K"),
    ],
)
def test_our_k_quants_have_their_types_and_no_more_error(agrees, convert, tmp_path, config, kind):
    saved(config, tmp_path / "model")
    source = convert(tmp_path / "model", "source.gguf", "", "--dtype", "f32")
    path = convert(tmp_path / "model", "ours.gguf", kind.lower(), "--no-calibration")
    exact, ours, theirs = weights_in(source), weights_in(path), weights_in(their_quantized(source, kind))
    assert {name: stored for name, (stored, _) in ours.items()} == {
        name: stored for name, (stored, _) in theirs.items()
    }

    def error(tensors):
        return sum(((tensors[name][1] - weights) ** 2).sum() for name, (_, weights) in exact.items())

    assert error(ours) <= error(theirs)
    agrees(path)


def with_tokenizer(tokenizer, folder):
    peer = PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    saved(LlamaConfig(**SIZES | {"vocab_size": len(peer)}), folder)
    peer.save_pretrained(folder)
    return peer


@pytest.mark.parametrize("name", ["Phi-3-mini.gguf", "tuned.gguf"])
def test_the_tokens_of_phi3_take_the_spaces_after_them(convert, encode, tmp_path, name):
    tokenizer = FAMILIES["llama2"]()
    stripping = [AddedToken(text, rstrip=True, normalized=False) for text in ["</s>", "<|user|>", "<|end|>"]]
    tokenizer.add_special_tokens(["<|endoftext|>", *stripping])
    peer = with_tokenizer(tokenizer, tmp_path / "model")
    path, text = convert(tmp_path / "model", name), "<|user|>\nHi<|end|>\n<|endoftext|>\n"
    assert Llama(path).tokenize(text) == peer(text).input_ids == encode(path, [text])[0]["processed"]


def test_an_end_of_turn_that_is_typed_as_a_word_is_a_control_token(convert, encode, tmp_path):
    peer = with_tokenizer(FAMILIES["qwen"](), tmp_path / "model")
    path, text = convert(tmp_path / "model", "model.gguf"), "Hi<|im_end|>"
    kinds = gguf.GGUFReader(path, "r+").fields["tokenizer.ggml.token_type"]
    kinds.parts[kinds.data[peer.convert_tokens_to_ids("<|im_end|>")]][0] = gguf.TokenType.NORMAL
    assert Llama(path).tokenize(text) == peer(text).input_ids == encode(path, [text])[0]["processed"]
