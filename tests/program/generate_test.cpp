#include "support/catch.hpp"
#include "support/program.hpp"

namespace quern::test::generate_command {

/// Holds a model that has learnt one sentence by heart.
struct Workspace : ProgramDir {
  Workspace() {
    std::string text;
    for (int i = 0; i < 200; ++i) text += "a quern grinds €5 of corn. ";
    write("text.txt", text);
    REQUIRE(
        quern("train --text text.txt --out run --layers 1 --width 64 --seq 64 --batch 4 --steps 150 --recipe classic")
            .status == 0);
  }

  Outcome generate(const std::string& arguments, const std::string& model = "run/model") const {
    return quern("generate --temperature 0 --model " + model + " " + arguments);
  }
};

TEST_CASE("generate continues one prompt or a file of them, and refuses bad input") {
  const Workspace here;
  CHECK(here.generate("--prompt 'a quern' --stop corn").out == " grinds €5 of \n");
  CHECK(here.generate("--prompt 'a quern' --stop '[r,i]' --stop corn --stop '[s]'").out == " grinds €5 of \n");

  here.write("prompts",
             "\xEF\xBB\xBF"
             "a quern grinds\r\na quern\r\n\r\n");
  REQUIRE(here.quern("convert --model run/model --quantize q8 --out q8").status == 0);
  for (const char* model : {"run/model", "q8"}) {
    const auto results = json_lines(here.generate("--prompts prompts --max-tokens 5 --json", model).out);
    REQUIRE(results.size() == 2);
    CHECK(results[0]["text"] == " €5");
    CHECK(results[1]["ids"] == detail::Json{' ', 'g', 'r', 'i', 'n'});
    CHECK((results[1]["prefill_tokens_per_s"] > 0 && results[1]["decode_tokens_per_s"] > 0));
  }

  const Outcome longer = here.generate("--prompt 'a quern' --max-tokens 100 --context 64 --json");
  CHECK(json_lines(longer.out).at(0)["ids"].size() == 100);
  CHECK_THAT(longer.errors, ContainsSubstring("outgrew the context"));

  const std::string command = "generate --model run/model ";
  here.write("gap", "a\n\nb\n");
  here.write("long", "a\n" + std::string(65, 'a'));
  CHECK(here.refuses(command + "--prompt ''", "empty"));
  CHECK(here.refuses(command + "--prompt a --adapter ''", "--adapter"));
  CHECK(here.refuses(command, "either --prompt or --prompts"));
  CHECK(here.refuses(command + "--prompts gap", "gap, line 2: the prompt is empty"));
  CHECK(here.refuses(command + "--prompts long --context 64", "line 2: generate: the prompt has 65 tokens"));
  CHECK(here.refuses(command + "--prompt a --top-p 2", "top_p must be from 0 to 1"));
  CHECK(here.quern("generate --model run --prompt a").out == here.quern("generate --model run/model --prompt a").out);
  CHECK(here.refuses("chat --model run/model < gap", "fine-tune it on conversations"));
  here.write("run/model/model.safetensors", here.weights("run").substr(0, 9000));
  CHECK(here.refuses(command + "--prompt a", "model.safetensors"));
}

TEST_CASE("chat swaps adapters, and says when it drops old turns") {
  const Workspace here;
  for (const std::string answer : {"yes", "no"}) {
    std::string rows;
    for (int i = 0; i < 16; ++i) rows += detail::message(R"({"prompt": "well?", "completion": ")", answer, "\"}\n");
    here.write(answer + ".jsonl", rows);
  }
  const std::string tune = "finetune --steps 60 --adamw-lr 0.01 --chat-format chatml ";
  REQUIRE(here.quern(tune + "--model run/model --data yes.jsonl --out yes").status == 0);
  REQUIRE(here.quern(tune + "--model yes/model --data no.jsonl --out no --lora-rank 8").status == 0);

  const std::string command = "chat --model yes/model --temperature 0 --max-tokens 8 ";
  here.write("swaps", "well?\r\n\n/help\n/clear\n/adapter\nwell?\n/clear\n/adapter no/adapter\nwell?\n/exit\nwell?\n");
  CHECK(here.quern(command + "--adapter no/adapter < swaps").out == "no\nyes\nno\n");
  here.write("turns", "well?\nwell?\nwell?\n");
  const Outcome crowded = here.quern(command + "--context 48 < turns");
  CHECK(crowded.out == "yes\nyes\nyes\n");
  CHECK_THAT(crowded.errors, ContainsSubstring("dropped the oldest 1 turn"));
  here.write("typo", "/adaptor no/adapter\n");
  CHECK(here.refuses(command + "< typo", "no command /adaptor"));
  REQUIRE(
      here.quern("finetune --steps 1 --chat-format plain --model yes/model --data no.jsonl --out plain --lora-rank 1")
          .status == 0);
  here.write("other", "/adapter plain/adapter\n");
  CHECK_THAT(here.quern(command + "< other").errors, ContainsSubstring("format is now plain"));
  here.write("long", std::string(65, 'a'));
  CHECK(here.refuses(command + "--context 64 < long", "but the context is 64"));
}

TEST_CASE("generate and chat follow a JSON schema") {
  const Workspace here;
  here.write(
      "schema.json",
      "\xEF\xBB\xBF"
      R"({"type": "object", "required": ["z", "a"], "properties": {"z": {"const": 1}, "a": {"enum": ["corn"]}}})");
  CHECK(here.refuses("generate --model run/model --prompt a --json-schema schema.json", "has a stop token"));
  here.write("rows.jsonl", R"({"prompt": "well?", "completion": "yes"})");
  REQUIRE(
      here.quern("finetune --steps 1 --chat-format chatml --model run/model --data rows.jsonl --out tuned").status ==
      0);

  const auto without_spaces = [](std::string text) {
    std::erase_if(text, [](char byte) { return byte <= ' '; });
    return text;
  };
  const std::string flags = " --model tuned/model --max-tokens 300 --json-schema ", document = R"({"z":1,"a":"corn"})";
  const Outcome whole = here.quern("generate --prompt a" + flags + "schema.json");
  CHECK(without_spaces(whole.out) == document);
  CHECK_THAT(whole.errors, !ContainsSubstring("cut short"));
  here.write("turns", "well?\n/clear\nwell?\n");
  CHECK(without_spaces(here.quern("chat" + flags + "schema.json < turns").out) == document + document);
  CHECK_THAT(here.generate("--prompt a --json-schema schema.json --max-tokens 3", "tuned/model").errors,
             ContainsSubstring("the JSON was cut short by --max-tokens"));

  here.write("not.json", R"({"items": {"not": {}}})");
  here.write("broken.json", "{\n\"type\" 1}");
  CHECK(here.refuses("generate --prompt a" + flags + "not.json", R"(not.json: "not" at #/items/not)"));
  CHECK(here.refuses("chat" + flags + "broken.json < turns", "broken.json, line 2"));
  CHECK(here.refuses("generate --prompt a --ignore-eos" + flags + "schema.json", "--ignore-eos"));
}

}  // namespace quern::test::generate_command
