"""The tokenizer against Hugging Face tokenizers and transformers."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizer_texts as texts
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer, GemmaTokenizer, LlamaConfig, LlamaForCausalLM

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN = LLAMA3.replace(r"\p{N}{1,3}", r"\p{N}")
QWEN35 = QWEN.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
WORDS = [rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}{a}{LOWER}{b}" for a, b in ["*+", "+*"]]
REST = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TEKKEN = "|".join([*WORDS, r"\p{N}", REST])
O200K = "|".join([*(word + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for word in WORDS), r"\p{N}{1,3}", REST])
POSSESSIVE = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\d{1,2}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
WITH_GAPS = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"[!-/\[\]][A-Za-z]+?e|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+",
]
GRANITE = "ibm-granite/granite-4.0-350m"
GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def download(name):
    try:
        hf_hub_download(name, "tokenizer_config.json")
        return Path(hf_hub_download(name, "tokenizer.json")).parent
    except (HfHubHTTPError, LocalEntryNotFoundError):
        if name == GPT2:
            raise
        pytest.skip(f"{name} cannot be downloaded")


def assert_same(ours, theirs, text):
    """Names the first difference, since pytest is slow to compare long lists."""
    if ours != theirs:
        at = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), len(ours))
        pytest.fail(f"at {at} of {text[:300]!a}: {ours[at : at + 8]!a} against {theirs[at : at + 8]!a}")


def check(encode, path, samples=None, decodes=True):
    """Ids with and without control tokens, post-processed and streamed, and the text that they decode to."""
    peer = Tokenizer.from_file(str(path / "tokenizer.json"))
    samples = samples or texts.all_texts([token.content for token in peer.get_added_tokens_decoder().values()][:12])
    for text, ours in zip(samples, encode(path, samples), strict=True):
        peer.encode_special_tokens = False
        encoding = peer.encode(text, add_special_tokens=False)
        assert_same(ours["special"], encoding.ids, text)
        assert_same(ours["streamed"], encoding.ids, text)
        assert_same(ours["processed"], peer.post_process(encoding).ids, text)
        if decodes:
            assert_same(ours["decoded"], peer.decode(ours["special"], skip_special_tokens=False), text)
        peer.encode_special_tokens = True
        assert_same(ours["plain"], peer.encode(text, add_special_tokens=False).ids, text)


def trained(pre_tokenizer, alphabet=(), normalizer=None, size=2500, limit_alphabet=400):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=list(alphabet), limit_alphabet=limit_alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([line for text in texts.corpus() for line in text.split("\n\n")], trainer)
    return tokenizer


def byte_level(*stages, normalizer=None, prefix=False, regex=False, whole_alphabet=True):
    pre_tokenizer = pre.Sequence([*stages, pre.ByteLevel(add_prefix_space=prefix, use_regex=regex)])
    alphabet, limit = (pre.ByteLevel.alphabet(), 256) if whole_alphabet else ((), 60)
    tokenizer = trained(pre_tokenizer, alphabet, normalizer, limit_alphabet=limit)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return tokenizer


def with_bos(tokenizer, bos):
    template = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer


def every_split(vocab):
    """Merges as the converters for SentencePiece and tiktoken make them: each way to join two tokens into a third."""
    return [
        (t[:i], t[i:]) for t in sorted(vocab, key=vocab.get) for i in range(1, len(t)) if {t[:i], t[i:]} <= vocab.keys()
    ]


def llama3(expression=LLAMA3):
    tokenizer = byte_level(pre.Split(Regex(expression), "isolated"))
    vocab = tokenizer.get_vocab(with_added_tokens=False)
    merges = every_split(vocab)
    del merges[300::7]  # leaves tokens that only ignore_merges reaches
    tokenizer = Tokenizer.from_str(tokenizer.to_str())
    tokenizer.model = models.BPE(vocab, merges, ignore_merges=True)
    tokenizer.add_special_tokens(["<|begin_of_text|>"])
    return with_bos(tokenizer, "<|begin_of_text|>")


def qwen(expression=QWEN):
    tokenizer = byte_level(pre.Split(Regex(expression), "isolated"), normalizer=normalizers.NFC())
    tokenizer.add_tokens([AddedToken("<tool_call>", normalized=False), AddedToken("<think>", normalized=True)])
    return tokenizer


def sentencepiece(
    pre_tokenizer=None, normalizer=None, normalized=False, fallback=range(256), across_words=False, fuse=True
):
    pieces = trained(pre.Metaspace(split=not across_words)).get_vocab()
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in fallback), *sorted(pieces, key=pieces.get)]
    vocab = {name: index for index, name in enumerate(dict.fromkeys([*names, "▁▁", "▁▁▁▁"]))}
    merges = [pair for pair in every_split(vocab) if "".join(pair) not in names[:3]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=fuse, byte_fallback=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens([AddedToken(name, normalized=normalized) for name in names[:3]])
    return with_bos(tokenizer, "<s>")


def llama2(**options):
    return sentencepiece(
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), **options
    )


def gemma():
    """The pipeline of transformers' own class, over a trained vocabulary."""
    model = json.loads(sentencepiece(across_words=True).to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    peer = GemmaTokenizer(model["vocab"], merges, bos_token="<s>", eos_token="</s>", add_bos_token=True)
    peer.add_tokens([AddedToken(token, normalized=False) for token in ["▁▁", "<start_of_turn>"]])
    return peer.backend_tokenizer


def added_token_options():
    tokenizer = byte_level(regex=True)
    tokenizer.add_special_tokens([AddedToken("<mask>", lstrip=True), AddedToken("<|end|>", rstrip=True), "<|end|>!"])
    tokenizer.add_tokens(
        [AddedToken("ing", single_word=True), "im_", "   ", "\t\t", AddedToken("d|>", normalized=False)]
    )
    tokenizer.post_processor = processors.RobertaProcessing(("<|im_end|>", 1), ("<|im_start|>", 0))
    return tokenizer


FAMILIES = {
    "smollm2": lambda: byte_level(pre.Digits(individual_digits=True), regex=True, whole_alphabet=False),
    "llama3": llama3,
    "qwen": qwen,
    "qwen3.5": functools.partial(qwen, QWEN35),
    "tekken": functools.partial(llama3, TEKKEN),
    "phi4-mini": lambda: byte_level(pre.Split(Regex(O200K), "removed", invert=True)),
    "olmo": lambda: byte_level(pre.Split(Regex(LLAMA3), "removed", invert=True)),
    "gemma": gemma,
    "possessive": lambda: byte_level(pre.Split(Regex(POSSESSIVE), "isolated")),
    "splits-with-gaps": lambda: byte_level(*(pre.Split(Regex(each), "isolated") for each in WITH_GAPS)),
    "llama2": llama2,
    "llama2-normalized-tokens": functools.partial(llama2, normalized=True),
    "llama2-merges-across-words": functools.partial(llama2, across_words=True),
    "mistral": lambda: sentencepiece(pre.Metaspace(prepend_scheme="first", split=False)),
    "metaspace-always": lambda: sentencepiece(pre.Metaspace(prepend_scheme="always", split=True)),
    "metaspace-after-digits": lambda: sentencepiece(pre.Sequence([pre.Digits(), pre.Metaspace()])),
    "unknown-fused": functools.partial(llama2, fallback=range(0xD0)),
    "unknown-apart": lambda: sentencepiece(pre.Metaspace(prepend_scheme="never"), fallback=(), fuse=False),
    "prefix-space": lambda: byte_level(regex=True, prefix=True),
    "inverted-split": lambda: byte_level(pre.Split(Regex(LLAMA3), "removed", invert=True), pre.Digits(), prefix=True),
    "unsplit-bytes": byte_level,
    "added-token-options": added_token_options,
}


@pytest.mark.parametrize("name", [GPT2, SMOLLM2, GRANITE])
def test_real_tokenizer(encode, name):
    check(encode, download(name))


@pytest.mark.parametrize("family", FAMILIES)
def test_family(encode, tmp_path, family):
    FAMILIES[family]().save(str(tmp_path / "tokenizer.json"))
    # Where bytes are dropped the rest is not UTF-8, which the two libraries mend differently for JSON.
    check(encode, tmp_path, decodes=family != "smollm2")


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_enormous_words(encode, name):
    check(encode, download(name), [" " + "a" * 150_001 + " b", "-" * 100_003 + "x", "\n" + "hahe" * 30_000])


def test_real_prose(encode, test_data):
    check(encode, download(GPT2), [(test_data / "tinyshakespeare.txt").read_text()[:300_000]])


def test_nfc(encode, tmp_path):
    qwen().save(str(tmp_path / "tokenizer.json"))
    check(encode, tmp_path, texts.random_marks())


def test_unicode_tables_are_the_peers(tmp_path):
    """The generator asks the peer about every code point, so equal tables mean equal classes and normal forms."""
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, root / "tests/tools/unicode_tables.py", tmp_path], check=True)
    for name in ["unicode_tables.hpp", "nfc_tables.hpp"]:
        assert (tmp_path / name).read_text() == (root / "include/quern/text/unicode" / name).read_text(), name


def check_in_transformers(encode, folder, vocab_size):
    LlamaConfig(vocab_size=vocab_size).save_pretrained(folder)
    peer = AutoTokenizer.from_pretrained(folder)
    assert len(peer) == vocab_size
    samples = [texts.PROSE[:3000], *texts.SCRIPTS, "a  1 <|im_end|><s></s><unk><|endoftext|> <|tool|>"]
    for text, ours in zip(samples, encode(folder, samples), strict=True):
        assert_same(ours["special"], peer(text).input_ids, text)
    return peer


def test_trained_tokenizer(driver, encode, tmp_path):
    corpus, folder = "\n".join(texts.corpus()), tmp_path / "trained"
    (tmp_path / "corpus.txt").write_bytes(corpus.encode())
    driver("train", tmp_path / "corpus.txt", 2503, folder)
    check(encode, folder)
    peer = check_in_transformers(encode, folder, 2503)
    assert (peer.eos_token, peer.eos_token_id) == ("<|endoftext|>", 2500)

    # The peer's trainer, given the same words, differs only in how it breaks ties.
    rival = byte_level(pre.Split(Regex(LLAMA3), "isolated"))
    rival.model = models.BPE()
    alphabet = pre.ByteLevel.alphabet()
    rival.train_from_iterator(
        [corpus], trainers.BpeTrainer(vocab_size=2500, initial_alphabet=alphabet, show_progress=False)
    )
    assert len(peer(corpus).input_ids) == pytest.approx(len(rival.encode(corpus).ids), rel=0.002)
    ours = json.loads((folder / "tokenizer.json").read_text())["model"]["merges"]
    assert ours[:20] == [" ".join(pair) for pair in json.loads(rival.to_str())["model"]["merges"][:20]]


def test_saved_bytes(driver, encode, tmp_path):
    driver("save", "bytes", tmp_path / "bytes")
    check(encode, tmp_path / "bytes")
    peer = check_in_transformers(encode, tmp_path / "bytes", 256)
    assert peer(" é\x00\n").input_ids == list(" é\x00\n".encode())
    assert not peer.all_special_ids


@pytest.mark.parametrize(("name", "size", "eos"), [(GPT2, 50257, 50256), (SMOLLM2, 49152, 2)])
def test_saved_with_a_new_control_token(driver, encode, tmp_path, name, size, eos):
    source = download(name)
    driver("save", source, tmp_path / "saved", "<|endoftext|>", "<|tool|>")
    peer = check_in_transformers(encode, tmp_path / "saved", size + 1)
    assert (peer.eos_token_id, peer("<|tool|>").input_ids) == (eos, [size])
    assert peer.chat_template == json.loads((source / "tokenizer_config.json").read_text()).get("chat_template")


def test_named_chat_templates_survive_saving(driver, tmp_path):
    templates = {"default": "{{ 'plain' }}", "tool_use": "{{ 'tools' }}"}
    driver("save", "bytes", tmp_path / "bytes")
    AutoTokenizer.from_pretrained(tmp_path / "bytes", chat_template=templates).save_pretrained(tmp_path / "theirs")
    assert (tmp_path / "theirs/additional_chat_templates/tool_use.jinja").exists()
    driver("save", tmp_path / "theirs", tmp_path / "ours")
    assert AutoTokenizer.from_pretrained(tmp_path / "ours").chat_template == templates


def write_folder(folder, file, **config):
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(file))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **config}))
    return len(file["model"]["vocab"])


@pytest.mark.parametrize("case", ["only listed", "not normalized", "strips"])
def test_configuration_lists_added_tokens(driver, encode, tmp_path, case):
    file = json.loads(llama2(normalized=case == "not normalized").to_str())
    listed = {str(token.pop("id")): token for token in json.loads(json.dumps(file["added_tokens"]))}
    listed["2"].update(normalized=False, lstrip=case == "strips")
    if case == "only listed":
        del file["added_tokens"][2]
    file["post_processor"] = None
    size = write_folder(tmp_path / "source", file, added_tokens_decoder=listed)
    driver("save", tmp_path / "source", tmp_path / "saved", "<s>")
    samples = ["a</s>b", "a  </s> b <s></s>"]
    for folder in [tmp_path / "source", tmp_path / "saved"]:
        peer = check_in_transformers(encode, folder, size)
        assert [ours["special"] for ours in encode(folder, samples)] == peer(samples).input_ids
        assert 2 in peer(samples[0]).input_ids


@pytest.mark.parametrize(("newer", "eos"), [({}, "<s>"), ({"added_tokens_decoder": {}}, "</s>")])
def test_special_tokens_map(driver, tmp_path, newer, eos):
    source = tmp_path / "source"
    write_folder(source, json.loads(llama2().to_str()), eos_token="</s>", **newer)
    (source / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<s>", "pad_token": {"content": "<unk>"}}))
    driver("save", source, tmp_path / "saved")
    before, after = AutoTokenizer.from_pretrained(source), AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert (after.eos_token, after.pad_token) == (before.eos_token, before.pad_token)
    assert before.eos_token == eos


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer_config.json", {"additional_special_tokens": ["<|tool|>", "<|b|>"], "pad_token": "<|a|>"}),
        (
            "tokenizer_config.json",
            {"extra_special_tokens": [{"__type": "AddedToken", "content": "<|tool|>", "lstrip": True}]},
        ),
        ("tokenizer_config.json", {"extra_special_tokens": {"tool_token": "<|tool|>"}, "mask_token": "▁the"}),
        ("tokenizer_config.json", {"tool_token": "<|tool|>"}),
        ("special_tokens_map.json", {"additional_special_tokens": ["<|tool|>"], "sep_token": "<|a|>"}),
        ("added_tokens.json", None),
    ],
)
def test_a_token_that_is_only_named_beside_tokenizer_json(encode, tmp_path, name, content):
    folder = tmp_path / "source"
    size = write_folder(folder, json.loads(llama2().to_str()))
    earlier = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
    (folder / name).write_text(json.dumps(earlier | (content or {"<|tool|>": size, "<s>": 1})))
    peer, samples = AutoTokenizer.from_pretrained(folder), ["a <|tool|> b<|a|><|b|>x▁they"]
    assert len(peer) > size
    assert [ours["processed"] for ours in encode(folder, samples)] == peer(samples).input_ids


@pytest.mark.parametrize("command", ["train", "finetune"])
def test_trained_llama2_keeps_its_ids_in_transformers(bin_dir, encode, tmp_path, command):
    """LlamaTokenizer would give text after a control token other ids than those that the model has just learnt."""
    base, text = tmp_path / "base", "a</s>b"
    size = write_folder(base, json.loads(llama2().to_str()), tokenizer_class="LlamaTokenizer", eos_token="</s>")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=size, **sizes)).save_pretrained(base)
    ours = encode(base, [text])[0]["processed"]
    assert AutoTokenizer.from_pretrained(base)(text).input_ids != ours

    def run(*args):
        subprocess.run([bin_dir / "quern", *args, "--steps", "1", "--seq", "32"], cwd=tmp_path, check=True)

    (tmp_path / "rows").write_text('{"prompt": "a", "completion": "b"}\n' * 200)
    if command == "train":
        run("train", "--init-from", base, "--text", "rows", "--out", "run")
    else:  # With the template that the first run wrote, nothing but the class needs to change.
        run("finetune", "--model", base, "--data", "rows", "--chat-format", "plain", "--out", "first")
        config = json.loads((tmp_path / "first/model/tokenizer_config.json").read_text())
        del config["padding_side"]
        (base / "tokenizer_config.json").write_text(json.dumps({**config, "tokenizer_class": "LlamaTokenizer"}))
        run("finetune", "--model", base, "--data", "rows", "--out", "run")
    peer = AutoTokenizer.from_pretrained(tmp_path / "run/model")
    assert (peer(text).input_ids, peer.padding_side) == (ours, "left")


def test_tokenize_command(bin_dir, tmp_path):
    folder = download(GPT2)
    peer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def tokenize(data, *args, tokenizer=folder):
        return subprocess.run(
            [bin_dir / "quern", "tokenize", "--tokenizer", tokenizer, *args], input=data, capture_output=True
        )

    text = "\ufeff" + texts.PROSE * 6 + "\r\n<|endoftext|>"  # longer than one read
    (tmp_path / "text").write_bytes(text.encode())
    assert_same(json.loads(tokenize(b"", tmp_path / "text", "--special").stdout), peer.encode(text).ids, text)
    peer.encode_special_tokens = True
    assert int(tokenize(text.encode(), "--count").stdout) == len(peer.encode(text).ids)
    assert tokenize(b"").stdout == b"[]\n"
    assert json.loads(tokenize(b"\xff\r\n\x00", tokenizer="bytes").stdout) == [255, 13, 10, 0]

    Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")])).save(str(tmp_path / "small.json"))
    lossy = tokenize(b"a?b", tokenizer=tmp_path / "small.json")
    assert lossy.stdout == b"[2]\n" and b"no token for 1 of the bytes" in lossy.stderr
    missing = tokenize(b"", tmp_path / "absent")
    assert (missing.returncode, missing.stdout) == (2, b"") and b"absent" in missing.stderr
