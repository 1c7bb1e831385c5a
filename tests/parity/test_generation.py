"""`quern generate` and `quern chat` against transformers."""

import copy
import json
import subprocess

import pytest
import torch
import transformers as hf
from families import EAGER, newer_families
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SIZES = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
# Large weights make every token depend on the ones before it, so that a wrong key changes the text.
COMMON = dict(vocab_size=256, initializer_range=0.3, bos_token_id=None, eos_token_id=None, pad_token_id=None)
LLAMA3 = dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
FAMILIES = {
    "llama": hf.LlamaConfig(**SIZES, **COMMON),
    "llama3": hf.LlamaConfig(**SIZES, **COMMON, rope_parameters={"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}),
    "mistral": hf.MistralConfig(**SIZES, **COMMON, sliding_window=8),
    "qwen2": hf.Qwen2Config(**SIZES, **COMMON, use_sliding_window=True, sliding_window=8, max_window_layers=1),
    "qwen3": hf.Qwen3Config(**SIZES, **COMMON, head_dim=32),
    "gpt2": hf.GPT2Config(n_embd=64, n_layer=2, n_head=4, **COMMON),
} | newer_families(SIZES | COMMON)
for name in ["gemma3", "olmo2", "gemma4", "gemma4-experts"]:
    FAMILIES[name].tie_word_embeddings = False  # With random weights they would only repeat the last token.
PROMPTS = ["a", "Grüße aus Köln", "A prompt that is far longer than the window, and than a chunk too.", "b c d"]


def save_random(family, folder):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(FAMILIES[family], **EAGER).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return model, tokenizer


@pytest.fixture
def generate(bin_dir, tmp_path):
    def run(model, prompts, *flags):
        (tmp_path / "prompts.txt").write_text("\n".join(prompts), encoding="utf-8")
        command = [bin_dir / "quern", "generate", "--model", model, "--prompts", tmp_path / "prompts.txt", "--json"]
        done = subprocess.run([*command, *map(str, flags)], check=True, stdout=subprocess.PIPE)
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


def greedy(model, ids, count, **settings):
    inputs = torch.tensor([ids])
    mask = torch.ones_like(inputs)
    out = model.generate(inputs, attention_mask=mask, max_new_tokens=count, do_sample=False, **settings)
    return out[0, len(ids) :].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_text_of_each_family_alone_and_in_a_batch(generate, tmp_path, family):
    model, tokenizer = save_random(family, tmp_path)
    # Under LongRoPE a text is read again when it outgrows the original context, which no cache at all does too.
    settings = {"use_cache": family != "phi4-mini"}
    # A copy, since dynamic RoPE remembers the longest text that it has seen.
    expected = [greedy(copy.deepcopy(model), tokenizer.encode(prompt).ids, 60, **settings) for prompt in PROMPTS]
    assert all(len(set(ids)) > 5 for ids in expected)
    for flags in (["--batch", 1], ["--batch", 4], ["--batch", 3, "--chunk", 5]):
        ours = generate(tmp_path, PROMPTS, "--temperature", 0, "--max-tokens", 60, "--context", 128, *flags)
        assert [result["ids"] for result in ours] == expected
        assert [result["text"] for result in ours] == [tokenizer.decode(ids) for ids in expected]


def test_the_repetition_penalty(generate, tmp_path):
    model, tokenizer = save_random("llama", tmp_path)
    ids = tokenizer.encode(PROMPTS[2]).ids
    [ours] = generate(tmp_path, PROMPTS[2:3], "--temperature", 0, "--max-tokens", 60, "--repetition-penalty", 1.3)
    assert ours["ids"] == greedy(model, ids, 60, repetition_penalty=1.3) != greedy(model, ids, 60)


@pytest.mark.parametrize("top_k, top_p, min_p", [(5, 1, 0), (256, 0.4, 0), (256, 1, 0.3), (30, 0.8, 0.1)])
def test_draws_follow_the_filtered_distribution(generate, tmp_path, top_k, top_p, min_p):
    model, tokenizer = save_random("llama", tmp_path)
    ids, draws = torch.tensor([tokenizer.encode("b c").ids]), 4000
    stages = [hf.TemperatureLogitsWarper(1.5), hf.TopKLogitsWarper(top_k), hf.TopPLogitsWarper(top_p)]
    scores = hf.LogitsProcessorList([*stages, hf.MinPLogitsWarper(min_p)])(ids, model(ids).logits[:, -1].detach())
    expected = draws * scores[0].softmax(0)
    flags = ["--max-tokens", 1, "--temperature", 1.5, "--top-k", top_k, "--top-p", top_p, "--min-p", min_p]
    drawn = torch.tensor([result["ids"][0] for result in generate(tmp_path, ["b c"] * draws, *flags)])
    # A count's variance is below its mean, and an id that is filtered out has neither.
    assert ((drawn.bincount(minlength=256) - expected).abs() <= 5 * expected.sqrt()).all()


def test_greedy_text_of_real_gpt2(generate, gpt2):
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(gpt2), hf.AutoTokenizer.from_pretrained(gpt2)
    prompts = ["Alan Turing theorized that computers would one day become", "In 1492,"]
    for prompt, ours in zip(prompts, generate(gpt2, prompts, "--temperature", 0, "--max-tokens", 40), strict=True):
        expected = greedy(model, tokenizer.encode(prompt), 40)
        assert (ours["ids"], ours["text"]) == (expected, tokenizer.decode(expected))


def test_two_turns_with_a_real_chat_model(bin_dir, smollm2):
    model = hf.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    tokenizer = hf.AutoTokenizer.from_pretrained(smollm2)
    lines, messages, expected = ["What is the capital of France?", "And of Italy?"], [], ""
    for line in lines:
        messages.append({"role": "user", "content": line})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        reply = tokenizer.decode(greedy(model, prompt, 16), skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})
        expected += reply + "\n"
    command = [bin_dir / "quern", "chat", "--model", smollm2, "--temperature", "0", "--max-tokens", "16"]
    assert subprocess.run(command, input="\n".join(lines), capture_output=True, text=True).stdout == expected
