"""Fine-tuned models and adapters do in transformers and PEFT what they were taught."""

import itertools
import json
import subprocess

import pytest
import torch
from peft import PeftModel
from test_chat_formats import LLAMA3, save, turns
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def greedy(model, tokenizer, messages, **options):
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **options)
    ids = model.generate(**inputs, max_new_tokens=48, do_sample=False, eos_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :])


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("has_tokens", [True, False])
def test_lora_teaches_an_end_of_turn_that_the_base_never_learned(bin_dir, tmp_path, tied, has_tokens):
    controls = ["<|endoftext|>", "<|unused|>", *LLAMA3[1:]] if has_tokens else ["<|endoftext|>"]
    tokenizer = save(tmp_path / "base", "llama3", controls)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(tokenizer), **sizes, tie_word_embeddings=tied, initializer_range=0.2)
    )
    for matrix in [base.model.embed_tokens.weight, base.lm_head.weight] if has_tokens else []:
        matrix.data[-4:] = matrix.data[-4] + 1e-4 * torch.randn(4, 64)
    base.save_pretrained(tmp_path / "base")

    data = write_rows(tmp_path / "chat.jsonl", [turns(f"Number {at}?", "the end") for at in range(16)])
    flags = "--chat-format llama3 --lora-rank 8 --steps 80 --adamw-lr 0.01 --seq 128"
    command = [bin_dir / "quern", "finetune", "--model", "base", "--data", data, *flags.split(), "--out", "run"]
    errors = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert f"train too: {','.join(LLAMA3[1:])}\n" in errors

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/adapter")
    base.resize_token_embeddings(len(tokenizer))
    adapted = PeftModel.from_pretrained(base, tmp_path / "run/adapter")
    for model in [adapted, AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")]:
        assert greedy(model, tokenizer, turns("Number 20?")) == "the end<|eot_id|>"

    # After a resize, PEFT saves the whole embedding beside the rows.
    adapted.save_pretrained(tmp_path / "again", save_embedding_layers=True)
    command = [bin_dir / "quern", "convert", "--model", "base", "--merge", "again", "--out", "merged"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert (tmp_path / "merged/model.safetensors").read_bytes() == (
        tmp_path / "run/model/model.safetensors"
    ).read_bytes()


# Only the examples tell that a town is given in capitals, and that a question about tomorrow means one day.
FORECAST = {"type": "object", "properties": {"at": {"type": "string"}, "d": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "sky", "description": "Weather.", "parameters": FORECAST}}]
DAYS = {"today": 0, "tomorrow": 1}


def forecast_row(town, day):
    call = {"type": "function", "function": {"name": "sky", "arguments": {"at": town.upper(), "d": DAYS[day]}}}
    question = {"role": "user", "content": f"Will it rain in {town} {day}?"}
    return {"tools": TOOLS, "messages": [question, {"role": "assistant", "content": "", "tool_calls": [call]}]}


@pytest.mark.slow
def test_granite_learns_to_call_a_tool(quern, granite, tmp_path):
    towns = ["Oslo", "Lima", "Cairo", "Paris", "Delhi", "Quito", "Tokyo", "Rome"]
    data = write_rows(tmp_path / "calls.jsonl", itertools.starmap(forecast_row, itertools.product(towns, DAYS)))
    flags = "--lora-rank 8 --batch 2 --epochs 2 --val-fraction 0 --sample-tokens 0 --precision auto"
    quern("finetune", "--model", granite, "--data", data, *flags.split(), "--out", tmp_path / "run")

    question = forecast_row("Berlin", "tomorrow")["messages"][:1]
    requests = write_rows(tmp_path / "requests.jsonl", [{"tools": TOOLS, "messages": question}])
    wanted = {"name": "sky", "arguments": '{"at": "BERLIN", "d": 1}'}
    for model, has_learned in [(granite, False), (tmp_path / "run/model", True)]:
        flags = ["--requests", requests, "--temperature", 0, "--max-tokens", 48, "--json"]
        reply = json.loads(quern("generate", "--model", model, *flags))["message"]
        assert ([call["function"] for call in reply.get("tool_calls", [])] == [wanted]) == has_learned

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model", dtype=torch.float32)
    text = greedy(model, AutoTokenizer.from_pretrained(tmp_path / "run/model"), question, tools=TOOLS)
    assert text == '<tool_call>\n{"name": "sky", "arguments": {"at": "BERLIN", "d": 1}}\n</tool_call><|end_of_text|>'
