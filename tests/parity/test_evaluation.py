"""quern eval against lm-evaluation-harness, on local files in the published shapes and with its own task files."""

import json
from pathlib import Path

import lm_eval
import pytest
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from test_finetuning import write_rows
from transformers import PreTrainedTokenizerFast

TASKS = Path(lm_eval.__file__).parent / "tasks"
# A score is a sum of a few float32 log-probabilities, each behind 30 layers; test_models.py bounds logits likewise.
TOLERANCE = 5e-4
FACTS = [
    ("What is ground in a mill?", ["Glass", "Grain", "Rain water", "Wool"], 1),
    ("Which of these is a café drink? ", ["Crème brûlée", "Sand", "Coffee", "A long plank of oak"], 2),
    ("What turns a water wheel?", ["A stream", "A stone", "Silence", "Flour"], 0),
    ("How many stones has a quern?", ["9", "40", "0", "2"], 3),
    ("What is bread made from?", ["Iron", "Flour", "Flour and iron", "Ice"], 1),
    ("Where does wheat grow?", ["In caves", "At sea", "In fields", "In ovens"], 2),
]


def plain(question, choices, gold):
    return {"query": question, "choices": choices, "gold": gold}


def arc(question, choices, gold):
    return {
        "id": "x",
        "question": question,
        "choices": {"text": choices, "label": list("ABCD")},
        "answerKey": "ABCD"[gold],
    }


def hellaswag(question, choices, gold):
    start = {"activity_label": "Milling", "ctx_a": f"[header] Ask [title] {question}", "ctx_b": "the Answer is"}
    return {**start, "endings": [f"[step] {choice.lower()}.  Yes." for choice in choices], "label": str(gold)}


def mmlu(question, choices, gold):
    return {"question": question, "subject": "high_school_biology", "choices": choices, "answer": gold}


@pytest.fixture(scope="module")
def peer(smollm2):
    # The class that SmolLM2 names passes over the splitting of digits in its tokenizer.json.
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(smollm2 / "tokenizer.json"), eos_token="<|im_end|>")
    return HFLM(str(smollm2), tokenizer=tokenizer, device="cpu", dtype=torch.float32, batch_size=8)


def run_harness(peer, folder, settings, shots, **options):
    """Returns the metrics, and the rows in their order."""
    files = {name: str(folder / f"{name}.jsonl") for name in ("test", "dev")}
    settings |= {"task": "local", "tag": [], "dataset_path": "json", "dataset_name": None, "test_split": "test"}
    settings |= {"dataset_kwargs": {"data_files": files, "cache_dir": str(folder)}, "fewshot_split": "dev"}
    settings |= {"training_split": None, "validation_split": None, "fewshot_config": {"sampler": "first_n"}}
    (folder / "tasks").mkdir()
    (folder / "tasks/local.yaml").write_text(json.dumps(settings))
    manager = TaskManager(include_path=str(folder / "tasks"), include_defaults=False)
    found = lm_eval.simple_evaluate(peer, tasks=["local"], num_fewshot=shots, task_manager=manager, **options)
    return found["results"]["local"], sorted(found["samples"]["local"], key=lambda row: row["doc_id"])


def run_quern(quern, model, folder, rows, shots, *flags):
    data, examples = write_rows(folder / "test.jsonl", rows[2:]), write_rows(folder / "dev.jsonl", rows[:2])
    flags = [*flags, "--shots", shots, "--shots-from", examples, "--json", "--each-row", folder / "rows.jsonl"]
    summary = json.loads(quern("eval", "--model", model, "--data", data, *flags))
    return summary, [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]


PLAIN = {"output_type": "multiple_choice", "doc_to_text": "query", "doc_to_choice": "choices", "doc_to_target": "gold"}


@pytest.mark.parametrize(
    ("shape", "task", "shots"),
    [
        (plain, None, 0),
        (plain, None, 2),
        (arc, "arc/arc_easy.yaml", 1),
        (hellaswag, "hellaswag/hellaswag.yaml", 1),
        (mmlu, "mmlu/default/mmlu_high_school_biology.yaml", 2),
    ],
)
def test_multiple_choice(quern, smollm2, peer, tmp_path, shape, task, shots):
    ours, our_rows = run_quern(quern, smollm2, tmp_path, [shape(*fact) for fact in FACTS], shots, "--task", "choices")
    settings = {"include": str(TASKS / task)} if task else dict(PLAIN)
    settings["metric_list"] = [{"metric": "acc"}, {"metric": "acc_norm"}]
    theirs, their_rows = run_harness(peer, tmp_path, settings, shots)
    for mine, other in zip(our_rows, their_rows, strict=True):
        assert mine["log_probabilities"] == pytest.approx(
            [score for score, _ in other["filtered_resps"]], abs=TOLERANCE
        )
        assert (mine["correct"], mine["picked_norm"] == mine["gold"]) == (other["acc"], other["acc_norm"])
    assert ours["rows"] == 4
    for key, name in [("accuracy", "acc"), ("accuracy_norm", "acc_norm"), ("standard_error", "acc_stderr")]:
        assert ours[key] == pytest.approx(theirs[f"{name},none"])


def test_generation_with_exact_match(quern, smollm2, peer, tmp_path):
    sums = [(1, 1), (2, 3), (2, 2), (3, 1), (487, 356), (5, 5)]
    rows = [{"prompt": f"{a} + {b} =", "answer": str(a + b)} for a, b in sums]
    ours, our_rows = run_quern(quern, smollm2, tmp_path, rows, 2, "--task", "generate", "--raw-text", "--max-tokens", 6)
    settings = {"output_type": "generate_until", "doc_to_text": "prompt", "doc_to_target": "answer"}
    settings["generation_kwargs"] = {"until": ["\n\n"], "do_sample": False, "max_gen_toks": 6}
    settings["filter_list"] = [
        {"name": "none", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}
    ]
    theirs, their_rows = run_harness(peer, tmp_path, settings | {"metric_list": [{"metric": "exact_match"}]}, 2)
    assert [row["text"] for row in our_rows] == [row["resps"][0][0] for row in their_rows]
    assert 0 < ours["exact_match"] == theirs["exact_match,none"] < 1
