"""The named chat formats against apply_chat_template, with the published templates of which TRL keeps copies."""

import functools
import importlib.metadata
import json
import subprocess

import pytest
from test_tokenizer import FAMILIES, GPT2, SMOLLM2, download
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast


def turns(*texts, system=None):
    roles = ["user", "assistant"] * len(texts)
    start = [] if system is None else [{"role": "system", "content": system}]
    return start + [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


CONVERSATIONS = [
    turns("What is 12 + 30?", "It is 42."),
    turns("\n\n  Hi, 世界 é́ \u2003", "Hello  there\n\n", "And\tnow?\n", "'s fine. 😀 "),
    turns("Why?", "Because.", "Really?", "1. Yes", system=" Be brief.\n"),
    turns("a", "<think>\nfirst\n</think>\n\nb", "c", "<think>\nsecond\n\n</think>\nd", system="S"),
]

# Mistral 7B v0.3's text: the system prompt joins the last message, if that is the user's.
MISTRAL_V3 = (
    "{{ bos_token }}{% set rules = messages | selectattr('role', 'eq', 'system') | list %}"
    "{% for m in messages[rules | length:] %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and rules %}{{ rules[0].content }}\n\n{% endif %}{{ m.content }}[/INST]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
CHATML = ["<|im_start|>", "<|im_end|>"]
LLAMA3 = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
QWEN = ["qwen2", "qwen2_5", "qwen2_5_base", "qwen3", "qwen3_v2", "qwen3_instruct_2507", "qwen3_thinking_2507"]
PUBLISHED = [
    *(("chatml", name, "qwen", CHATML) for name in QWEN),
    ("chatml", "smollm2", "llama2", CHATML),
    *(("llama3", name, "llama3", LLAMA3) for name in ["llama3", "llama3_1", "llama3_2"]),
    *(("mistral", name, "mistral", ["<s>", "</s>"]) for name in ["mistral", "mistral_v2", "mistral_v3"]),
    ("mistral", "mistral", "llama2", ["<s>", "</s>"]),
    ("mistral", MISTRAL_V3, "mistral", ["<s>", "[INST]", "[/INST]", "</s>"]),
]


def published(name):
    return importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


@functools.cache
def small_tokenizer(family):
    return FAMILIES[family]().to_str()


def save(folder, family, controls=(), template=None):
    tokenizer = Tokenizer.from_str(small_tokenizer(family))
    tokenizer.add_special_tokens([AddedToken(name, normalized=False) for name in controls])
    roles = {"bos_token": controls[0], "eos_token": controls[-1]} if controls else {}
    peer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **roles)
    peer.save_pretrained(folder)
    return peer


@pytest.fixture
def render(bin_dir, tmp_path):
    def run(folder, conversations, *args):
        (tmp_path / "rows.json").write_text(json.dumps(conversations))
        command = [bin_dir / "tokenizer_driver", "chat", folder, tmp_path / "rows.json", *(args or ["auto"])]
        done = subprocess.run(command, capture_output=True, text=True)
        return json.loads(done.stdout) if done.returncode == 0 else done.stderr

    return run


def ids_of(peer, messages, **options):
    return peer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


def check(peer, rendered, conversations, always_cued=False):
    for messages, ours in zip(conversations, rendered["rows"], strict=True):
        assert ours["prompt"] == ids_of(peer, messages[:-1], add_generation_prompt=True)
        start = len(ours["prompt"])
        assert ours["ids"][:start] == ours["prompt"]
        assert ours["targets"][start - 1 : start + 1] == [-100, ours["ids"][start]]
        theirs = ids_of(peer, messages)
        if theirs[:start] != ours["prompt"]:
            # transformers has split the text across the start of the reply, which generation never can.
            assert peer.decode(ours["ids"]) == peer.decode(theirs)
            rest = ours["ids"][start + 3 :]
            assert theirs[: start - 1] == ours["prompt"][:-1] and theirs[len(theirs) - len(rest) :] == rest
        else:
            assert ours["ids"] == (theirs[: len(ours["ids"])] if always_cued else theirs)


def test_real_smollm2(render):
    folder, conversations = download(SMOLLM2), [*CONVERSATIONS, turns("Hi", "\n\nHello")]
    check(AutoTokenizer.from_pretrained(folder), render(folder, conversations), conversations)


@pytest.mark.parametrize(("name", "template", "family", "controls"), PUBLISHED, ids=lambda value: str(value)[:20])
def test_published_template(render, tmp_path, name, template, family, controls):
    peer = save(tmp_path, family, controls, template if template == MISTRAL_V3 else published(template))
    conversations = CONVERSATIONS[:2] if template in ["mistral_v3", MISTRAL_V3] else CONVERSATIONS
    assert render(tmp_path, conversations)["name"] == name
    rendered = render(tmp_path, conversations, name)
    check(peer, rendered, conversations, always_cued=template == "llama3")


def test_system_prompt_that_the_template_loses(render, tmp_path):
    peer = save(tmp_path, "mistral", ["<s>", "[INST]", "[/INST]", "</s>"], MISTRAL_V3)
    ours = render(tmp_path, [CONVERSATIONS[2]])["rows"][0]
    prompt = ids_of(peer, CONVERSATIONS[2][:-1])
    assert ours["prompt"] == prompt == ours["ids"][: len(prompt)]


@pytest.mark.parametrize("name", ["chatml", "llama3", "mistral", "plain"])
@pytest.mark.parametrize("family", ["mistral", "llama3", GPT2])
def test_chosen_format_is_saved(render, tmp_path, name, family):
    source = download(GPT2) if family == GPT2 else tmp_path
    if family != GPT2:
        save(source, family)
    # GPT-2 splits Llama 3's blank line in two once a word follows, so there transformers changes every earlier prompt.
    conversations = CONVERSATIONS[: 1 if (family, name) == (GPT2, "llama3") else None]
    rendered = render(source, conversations, name, tmp_path / "saved")
    peer = AutoTokenizer.from_pretrained(tmp_path / "saved")
    check(peer, rendered, conversations)
    assert [id for id in rendered["rows"][0]["targets"] if id >= 0][-1] == peer.eos_token_id
    if family != GPT2:
        again = render(tmp_path / "saved", CONVERSATIONS)
        assert again["name"] == name and again["rows"] == rendered["rows"]
