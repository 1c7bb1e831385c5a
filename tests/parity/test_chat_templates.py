"""Every chat template of which TRL keeps a copy, against transformers' apply_chat_template."""

import copy
import datetime
import importlib.metadata
import itertools
import json
import re
import subprocess

import pytest
from test_chat_formats import published, small_tokenizer, turns
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

FOLDER = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
CONTROL = re.compile(r"<\|[\w/\"]+\|?>|<\w+\|>|<｜[^<>\s]+｜>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?s>")

PROPERTIES = {
    "town": {"type": "string", "description": 'The town\'s "name", <é> & 世界.'},
    "days": {"type": "integer", "description": "How many."},
    "units": {"type": "array", "items": {"type": "string", "enum": ["C", "F"]}, "description": "Units."},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"Tells the {name}.", "parameters": parameters}}
    for name, parameters in [
        ("weather", {"type": "object", "properties": PROPERTIES, "required": ["town"]}),
        ("clock", {"type": "object", "properties": {}, "required": []}),
    ]
]


def call(name, identifier, **arguments):
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


ASK = says("user", "Query one")
WEATHER = call("weather", "abcdefgh1", town="Zürich", days=3, units=["C"], exact=True, margin=0.5)
CALLS = says("assistant", "", tool_calls=[WEATHER])
RESULT = says("tool", "Outcome one", tool_call_id="abcdefgh1")
ROWS = {
    "plain": {"messages": turns("Query one", "Reply one")},
    "spaces": {"messages": turns("\n  Query one, 世界 \u2003", "Reply one \n\n")},
    "system": {"messages": turns("Query one", "Reply one", system="Rules here")},
    "empty system": {"messages": turns("Query one", "Reply one", system="")},
    "turns": {"messages": turns("Query one", "Reply one", "Query two", "Reply two", system="Rules here")},
    "inline reasoning": {"messages": turns("Query one", "<think>\nThought one\n</think>\n\nReply one")},
    "reasoning": {
        "messages": [
            ASK,
            says("assistant", "Reply one", reasoning_content="Thought one"),
            says("user", "Query two"),
            says("assistant", "Reply two", reasoning_content="Thought two"),
        ]
    },
    "no thinking": {"messages": turns("Query one", "Reply one"), "chat_template_kwargs": {"enable_thinking": False}},
    "unused tools": {"messages": turns("Query one", "Reply one"), "tools": TOOLS},
    "call": {"messages": [ASK, CALLS], "tools": TOOLS},
    "result": {
        "messages": [says("system", "Rules here"), ASK, CALLS, RESULT, says("assistant", "Reply one")],
        "tools": TOOLS,
    },
    "two calls": {
        "messages": [
            ASK,
            says("assistant", "Reply one", tool_calls=[WEATHER, call("clock", "abcdefgh2")]),
            RESULT,
            says("tool", "Outcome two", tool_call_id="abcdefgh2"),
            says("assistant", "Reply two"),
        ],
        "tools": TOOLS,
    },
}
PHRASE = re.compile(r"(?:Query|Reply|Thought|Outcome) (?:one|two)|Rules here|Zürich|Tells the clock")

# Why a conversation that transformers writes may be refused: it would lose a part, or put one out of order.
LOSSES = "has no place for|leaves out|for certain"


def shapes_of(messages):
    """The usual shape first, and then the others that templates expect. quern finds a template's own."""
    keys = ["reasoning_content", "thinking", "reasoning", "part"]
    for key, parts, as_text, null in itertools.product(keys, *[[False, True]] * 3):
        shaped = copy.deepcopy(messages)
        for message in shaped:
            thought = message.pop("reasoning_content", None)
            if null and "tool_calls" in message and not message["content"]:
                message["content"] = None
            elif parts or (thought and key == "part"):
                message["content"] = [{"type": "text", "text": message["content"]}]
            if thought and key == "part":
                message["content"].insert(0, {"type": "thinking", "thinking": thought})
            elif thought:
                message[key] = thought
            for one in message.get("tool_calls", []) if as_text else []:
                one["function"]["arguments"] = json.dumps(one["function"]["arguments"], ensure_ascii=False)
        yield shaped


def apply(peer, row, messages, **options):
    variables = row.get("chat_template_kwargs", {})
    return peer.apply_chat_template(messages, tools=row.get("tools"), **variables, **options)


def best_shape(peer, row):
    """The first in which transformers writes most of the conversation, and that text. None if it writes none."""
    written = {}
    for shaped in shapes_of(row["messages"]):
        try:
            if (key := json.dumps(shaped)) not in written:
                written[key] = None
                written[key] = apply(peer, row, shaped, tokenize=False)
        except Exception:
            continue
    texts = [(json.loads(key), text) for key, text in written.items() if text is not None]
    is_dump = re.compile(r"""\{'(type|town)'|\{"type": "th""").search
    return max(texts, key=lambda one: (not is_dump(one[1]), len(set(PHRASE.findall(one[1])))), default=None)


def save_for(folder, template):
    tokenizer = Tokenizer.from_str(small_tokenizer("qwen"))
    names = sorted({*CONTROL.findall(template), "<s>", "</s>"})
    tokenizer.add_special_tokens([AddedToken(name, normalized=False) for name in names])
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in ["<think>", "</think>", "<tool_call>"]])
    peer = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template, bos_token="<s>", eos_token="</s>"
    )
    peer.save_pretrained(folder)
    return peer


def run_driver(bin_dir, folder, rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = [bin_dir / "tokenizer_driver", "chat", folder, folder / "rows.jsonl", "auto"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def trained_text(peer, sequences):
    return "".join(peer.decode([id for id in one["targets"] if id >= 0]) for one in sequences)


def bytes_marked(peer, ids, marks):
    """A mark for each byte, which does not depend on where the text was cut into tokens."""
    return [mark for token, mark in zip(peer.convert_ids_to_tokens(ids), marks, strict=True) for _ in token]


def check_marks(peer, row, messages, ours):
    theirs = apply(peer, row, messages, return_dict=True, return_assistant_tokens_mask=True)
    mask = [int(id >= 0) for id in ours["targets"]]
    if ours["ids"] == theirs["input_ids"]:
        assert mask == theirs["assistant_masks"]
        return
    # A token of transformers' spans the end of a prompt, which none can in generation. Only its first part differs.
    own, other = (
        bytes_marked(peer, ours["ids"], mask),
        bytes_marked(peer, theirs["input_ids"], theirs["assistant_masks"]),
    )
    spelling = "".join(peer.convert_ids_to_tokens(ours["ids"]))
    assert all(a == b or (b and letter in "ĊĠ>") for a, b, letter in zip(own, other, spelling, strict=True))


def check_found(peer, row, ours, stop_ids):
    trained = trained_text(peer, ours["sequences"])
    replies = json.dumps([one for one in row["messages"] if one["role"] == "assistant"], ensure_ascii=False)
    wanted = [one for one in PHRASE.findall(replies) if "reasoning" not in ours["unwritten"] or "Thought" not in one]
    assert sorted(one for one in PHRASE.findall(trained) if one in wanted or "Thought" not in one) == sorted(wanted)
    last, start = ours["sequences"][-1], len(ours["prompt"])
    if not any("without the" in remark or "enable_thinking" in remark for remark in ours["remarks"]):
        assert last["ids"][:start] == ours["prompt"]
        assert last["targets"][start - 1 : start + 1] == [-100, last["ids"][start]]
    ending = [id for id in last["targets"] if id >= 0][-1]
    assert ending in stop_ids or peer.decode([ending]).endswith(">")


@pytest.mark.parametrize("name", NAMES)
def test_template(bin_dir, tmp_path, name, subtests):
    template = published(name)
    peer = save_for(tmp_path, template)
    minute = datetime.datetime.now().minute
    rendered = run_driver(bin_dir, tmp_path, ROWS.values())
    shapes = [best_shape(peer, row) for row in ROWS.values()]
    if "strftime_now" in template and datetime.datetime.now().minute != minute:
        return test_template(bin_dir, tmp_path, name, subtests)
    assert "error" not in rendered["rows"][0]
    for (kind, row), ours, best in zip(ROWS.items(), rendered["rows"], shapes, strict=True):
        with subtests.test(kind):
            if best is None:
                assert "error" in ours["text"] and ("error" in ours or "system prompt" in ours["remarks"][0])
                continue
            messages, text = best
            if "error" in ours:
                assert re.search(LOSSES, ours["error"])
                assert (
                    set(PHRASE.findall(json.dumps(row, ensure_ascii=False))) != set(PHRASE.findall(text))
                    or kind == "two calls"
                )
                continue
            assert ours["text"] == text
            assert ours["cued"] == apply(peer, row, messages[:-1], tokenize=False, add_generation_prompt=True)
            if not ours["remarks"]:
                assert [peer.decode(one["ids"]) for one in ours["sequences"]] == [text]
            if re.search(r"\{%-?\s*generation\s*-?%\}", re.sub(r"(?s)\{#.*?#\}", "", template)):
                check_marks(peer, row, messages, ours)
            else:
                check_found(peer, row, ours, rendered["stop_ids"])


@pytest.mark.parametrize(
    "name",
    [
        "qwen2_5",
        "qwen3",
        "qwen3_5_think",
        "qwen3_coder",
        "llama3_2",
        "mistral_medium_3_5",
        "olmo3_instruct",
        "lfm2_2_5_v4",
        "gemma4",
        "gptoss",
    ],
)
def test_a_reply_is_read_back(bin_dir, tmp_path, name):
    save_for(tmp_path, published(name))
    rows = [ROWS["call"], ROWS["reasoning"], ROWS["unused tools"]]
    called, reasoned, plain = run_driver(bin_dir, tmp_path, rows)["rows"]
    assert [(name, json.loads(text)) for name, text in called["read"]["calls"]] == [
        ("weather", WEATHER["function"]["arguments"])
    ]
    assert called["read"]["content"] == ""
    thought = "" if "reasoning" in reasoned["unwritten"] else "Thought two"
    assert reasoned["read"] == {"content": "Reply two", "reasoning": thought, "calls": []}
    assert plain["read"] == {"content": "Reply one", "reasoning": "", "calls": []}
