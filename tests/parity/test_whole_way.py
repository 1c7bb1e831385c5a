"""From a folder of text in three scripts to a chat model that llama.cpp runs, through the program alone."""

import itertools
import json
import subprocess

from llama_client import Llama, call
from transformers import AutoTokenizer

CORPUS = {
    "ru.txt": (["Мельник", "Пекарь", "Сосед"], [" мелет ", " продаёт ", " везёт "], ["зерно.\n", "рожь.\n", "овёс.\n"]),
    "el.txt": (["Ο μύλος", "Η πέτρα", "Το νερό"], [" αλέθει ", " σπάει "], ["το σιτάρι.\n", "το κριθάρι.\n"]),
    "ja.txt": (["石臼は", "水車は", "農家は"], ["小麦を", "蕎麦を", "米を"], ["挽く。\n", "運ぶ。\n"]),
}
ANSWERS = {
    "Кто мелет зерно?": "Мельник мелет зерно.",
    "Τι αλέθει ο μύλος;": "Το σιτάρι 🌾",
    "石臼は何を挽く？": "小麦を挽く。",
}


def test_prepare_train_finetune_chat_and_gguf(bin_dir, tmp_path):
    def quern(arguments, typed=""):
        command = [bin_dir / "quern", *arguments.split()]
        done = subprocess.run(command, input=typed, capture_output=True, encoding="utf-8", cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    (tmp_path / "corpus").mkdir()
    for name, parts in CORPUS.items():
        (tmp_path / "corpus" / name).write_text("".join(map("".join, itertools.product(*parts))) * 10, "utf-8")
    rows = [json.dumps({"prompt": q, "completion": a}, ensure_ascii=False) + "\n" for q, a in ANSWERS.items()]
    (tmp_path / "chat.jsonl").write_text("".join(rows * 8), "utf-8")

    quern("prepare --input corpus --vocab 384 --out data")
    quern("train --data data --recipe fast --layers 2 --seq 96 --batch 4 --steps 100 --val-fraction 0 --out base")
    losses = [json.loads(line)["loss"] for line in (tmp_path / "base/metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0] / 10
    tuning = "--chat-format chatml --steps 80 --adamw-lr 0.003 --val-fraction 0"
    quern(f"finetune --model base/model --data chat.jsonl {tuning} --out tuned")
    typed = "".join(f"{question}\n/clear\n" for question in ANSWERS)
    assert quern("chat --model tuned/model --temperature 0", typed).splitlines() == list(ANSWERS.values())

    quern("convert --model tuned/model --quantize q8 --out chat.gguf")
    llama, tokenizer = Llama(tmp_path / "chat.gguf"), AutoTokenizer.from_pretrained(tmp_path / "tuned/model")
    template = call("model_chat_template", llama.model, None).decode()
    for question, answer in ANSWERS.items():
        messages = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, tokenize=False
        )
        prompt, reply = llama.tokenize(text), []
        while not call("vocab_is_eog", llama.vocab, token := int(llama.logits(prompt + reply)[-1].argmax())):
            reply.append(token)
            assert len(reply) < 40
        assert tokenizer.decode(reply) == answer
