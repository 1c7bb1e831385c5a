#include "support/catch.hpp"
#include "support/program.hpp"

namespace quern::test::finetune_command {

/// Holds a small pretrained model with ChatML's tokens, and twenty conversations.
struct Workspace : ProgramDir {
  Workspace() {
    std::string text, chat;
    for (int i = 0; i < 200; ++i) text += "say " + std::to_string(i % 7) + " and it is said\n";
    for (int i = 0; i < 20; ++i) {
      chat += detail::message(R"({"prompt": "say )", i % 4, R"(", "completion": ")", i % 4, R"( is said"})", '\n');
    }
    write("text.txt", text);
    write("chat.jsonl", chat);
    const std::string sizes = " --layers 1 --width 32 --seq 64 --batch 4 --steps 20 --recipe classic";
    REQUIRE(quern("prepare --input text.txt --vocab 270 --out data").status == 0);
    REQUIRE(quern("train --data data --out base" + sizes).status == 0);
    REQUIRE(quern("train --text text.txt --out bytes" + sizes).status == 0);
  }

  Outcome finetune(const std::string& arguments, const std::string& model = "base/model") const {
    return quern("finetune --model " + model + " --data chat.jsonl " + arguments);
  }
  double loss(const std::string& model) const {
    return detail::parse_json(quern("eval --json --text text.txt --model " + model).out, model)["loss"];
  }
};

TEST_CASE("a dry run prints each row, and writes nothing") {
  const Workspace here;
  const Outcome dry = here.finetune("--dry-run --seq 40");
  CHECK_THAT(dry.errors, ContainsSubstring("20 rows: 20 kept, 0 cut, 0 dropped"));
  const auto rows = json_lines(dry.out);
  REQUIRE(rows.size() == 20);
  for (const char* key : {"tokens", "labels", "loss_mask", "position_ids"}) CHECK(rows[0][key].size() == 40);
  CHECK(rows[0] == rows[4]);
  CHECK(rows[0] != rows[1]);
  CHECK(json_lines(here.finetune("--dry-run --pack --seq 128").out).size() < 10);
}

TEST_CASE("finetune reports the held-out loss before and after, and its model chats") {
  const Workspace here;
  const Outcome tuned = here.finetune("--out run --epochs 80 --adamw-lr 0.01 --chat-format chatml", "bytes/model");
  REQUIRE(tuned.status == 0);
  CHECK_THAT(tuned.errors, ContainsSubstring("added to the tokenizer and the model: 2"));
  const auto steps = here.metrics("run");
  CHECK(steps.size() == 80 * 18 / 8);
  const double before = std::stod(tuned.out.substr(tuned.out.find("val_loss") + 8));
  CHECK(steps.back()["val_loss"] < before / 10);
  CHECK_THAT(read_file(here / "run/report.html"), ContainsSubstring(" is said</pre>"));
  here.write("question", "say 3\n");
  CHECK_THAT(here.quern("chat --model run/model --temperature 0 < question").out,
             Catch::Matchers::EndsWith(" is said\n"));
}

TEST_CASE("LoRA writes an adapter and the merged model, and resumes exactly") {
  const Workspace here;
  const std::string base = here.weights("base");
  const std::string flags = "--lora-rank 4 --steps 6 --adamw-lr 0.01 --save-every 3 ";
  REQUIRE(here.finetune(flags + "--out run").status == 0);
  CHECK(here.weights("base") == base);
  const double adapted = here.loss("base/model --adapter run/adapter");
  CHECK(std::abs(adapted - here.loss("base/model")) > 0.01);
  CHECK_THAT(here.loss("run/model"), WithinRel(adapted, 64 * 0x1p-24));
  CHECK(here.refuses("chat --model run/model --adapter run/adapter/ </dev/null", "already has run/adapter/ merged in"));
  CHECK(here.refuses("convert --model run/model/ --merge run/adapter --out twice", "merged in"));

  std::vector<std::filesystem::path> checkpoints(std::filesystem::directory_iterator(here / "run/checkpoints"), {});
  const std::string third = " --resume-from " + std::ranges::min(checkpoints).string();
  REQUIRE(here.finetune(flags + "--out again --recompute" + third).status == 0);
  CHECK(here.weights("again") == here.weights("run"));
  CHECK_THAT(here.finetune(flags + "--out other" + third, "run/model").errors, ContainsSubstring("the base model"));

  REQUIRE(here.finetune("--lora-rank 4 --steps 1 --adamw-lr 0 --out small --quantize q4").status == 0);
  CHECK(here.weights("small") == base);
  REQUIRE(here.finetune("--lora-rank 4 --steps 2 --out small --quantize q4 --no-merge --resume").status == 0);
  CHECK(std::filesystem::exists(here / "small/adapter/adapter_model.safetensors"));
  CHECK_FALSE(std::filesystem::exists(here / "small/model"));

  CHECK_THAT(here.finetune("--lora-rank 2 --optimizer muon --adamw-lr 0.1 --steps 1 --out muon").errors,
             ContainsSubstring("warning: --adamw-lr has no use"));
  REQUIRE(here.quern("convert --model base/model --quantize q8 --out q8").status == 0);
  CHECK_THAT(
      here.finetune("--lora-rank 4 --quantize q4 --val-data chat.jsonl --max-time 0.000001 --out odd", "q8").errors,
      ContainsSubstring("quantized already") && ContainsSubstring("as well as --val-data") &&
          ContainsSubstring("and no --epochs"));
}

TEST_CASE("--lora-dropout changes the run, is saved for PEFT, and resumes exactly") {
  const Workspace here;
  const std::string flags = "--lora-rank 4 --steps 6 --adamw-lr 0.01 --save-every 3 ";
  REQUIRE(here.finetune(flags + "--out plain").status == 0);
  REQUIRE(here.finetune(flags + "--lora-dropout 0.25 --out run").status == 0);
  CHECK(here.weights("run") != here.weights("plain"));
  CHECK(detail::read_json(here / "run/adapter/adapter_config.json")["lora_dropout"] == 0.25);

  std::vector<std::filesystem::path> checkpoints(std::filesystem::directory_iterator(here / "run/checkpoints"), {});
  const std::string third = " --resume-from " + std::ranges::min(checkpoints).string();
  REQUIRE(here.finetune(flags + "--lora-dropout 0.25 --out again --recompute" + third).status == 0);
  CHECK(here.weights("again") == here.weights("run"));
  CHECK_THAT(here.finetune(flags + "--out other" + third).errors, ContainsSubstring("--lora-dropout"));
  CHECK_THAT(here.finetune(flags + "--lora-dropout 1 --out all").errors, ContainsSubstring("must be below 1"));
}

TEST_CASE("LoRA adds control tokens by training their rows") {
  const Workspace here;
  const Outcome tuned = here.finetune(
      "--out run --steps 60 --adamw-lr 0.03 --chat-format chatml --lora-rank 8 --quantize q8", "bytes/model");
  REQUIRE(tuned.status == 0);
  CHECK_THAT(tuned.errors, ContainsSubstring("train too: <|im_start|>,<|im_end|>"));
  const auto loss = [&](const std::string& model) {
    return detail::parse_json(here.quern("eval --json --data chat.jsonl --model " + model).out, model)["loss"]
        .get<double>();
  };
  REQUIRE(here.quern("convert --model bytes/model --merge run/adapter --out merged").status == 0);
  CHECK(read_file(here / "merged/model.safetensors") == here.weights("run"));
  CHECK_THAT(loss("bytes/model --adapter run/adapter"), WithinRel(loss("run/model"), 64 * 0x1p-24));
  here.write("requests", R"({"messages": [{"role": "user", "content": "say 3"}]})"
                         "\n"
                         R"({"prompt": "say", "id": 1})");
  const std::string generate = "generate --requests requests --temperature 0 --max-tokens 20 --json --model ";
  const Outcome replies = here.quern(generate + "bytes/model --adapter run/adapter");
  CHECK(json_lines(replies.out).at(0)["ids"] == json_lines(here.quern(generate + "run/model").out).at(0)["ids"]);
  CHECK(json_lines(replies.out).at(0)["message"]["content"] == json_lines(replies.out).at(0)["text"]);
  CHECK(json_lines(replies.out).at(1)["prompt_tokens"] == 3);
  CHECK_THAT(replies.errors, ContainsSubstring("not used: id (1 row)"));
  CHECK(here.refuses("generate --model run/model --prompts requests", "give it as --requests"));
  here.write("lines", "a\rb\r");
  CHECK(json_lines(here.quern("generate --model run/model --prompts lines --max-tokens 1 --json").out).size() == 2);
}

TEST_CASE("a run resumes by its own config.toml, on its own date") {
  const Workspace here;
  here.write("dated.jinja",
             "{{ strftime_now('%H%M') }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}");
  here.write(
      "my.toml",
      "# mine\r\nsteps = 9\r\nchat_template = 'dated.jinja'\r\n[finetune]\r\ndata = [\r\n  \"chat.jsonl\",\r\n]\r\n"
      "model = \"base/model\"\r\npack = false\r\nsave-every = 2\r\n[train]\r\nlayers = 2\r\n");
  const Outcome shown = here.quern("finetune --config my.toml --template-date 1970-01-02 --dry-run --show");
  CHECK_THAT(shown.out, ContainsSubstring("chat.jsonl, line 2, token 0 <==\n") &&
                            ContainsSubstring("say 1<|endoftext|>⟦1 is said<|endoftext|>⟧\n"));

  REQUIRE(here.quern("finetune --config my.toml --steps 4 --out run").status == 0);
  CHECK_THAT(read_file(here / "run/config.toml"),
             ContainsSubstring("\nversion = \"") && ContainsSubstring("\nsteps = 4\n"));
  const std::string whole = here.weights("run");
  std::filesystem::remove_all(here / "run/model");
  std::filesystem::remove_all(here / "run/checkpoints/step-00000004");
  // Here it is always another hour than it was.
  const ProgramDir elsewhere;
  ::setenv("TZ", "FAR-23:17", 1);
  const Outcome resumed = elsewhere.quern("finetune --resume --out " + (here / "run").string());
  ::unsetenv("TZ");
  CHECK_THAT(resumed.errors, ContainsSubstring("resuming after step 2"));
  CHECK(here.weights("run") == whole);
  CHECK(here.refuses("train --resume --out run", "started by quern finetune"));
  CHECK(here.refuses("train --resume --out data", "data has no config.toml"));
}

TEST_CASE("a config.toml of version 1 is read, and a broken one is refused by its place") {
  const Workspace here;
  std::filesystem::create_directory(here / "run");
  here.write("run/config.toml", "mine");
  REQUIRE(here.quern("train --config " QUERN_SOURCE_DIR "/tests/fixtures/config-v1.toml --text text.txt --out run")
              .status == 0);
  CHECK(here.metrics("run").size() == 3);
  CHECK(read_file(here / "run/config.toml.unused-1") == "mine");
  for (const auto& [text, cause] : {std::pair{"step = 3", "no setting \"step\"; did you mean --steps"},
                                    {"steps: 3", "line 1: a setting must be like"},
                                    {"\ntext = [\"a\",", "cut short"},
                                    {"\nout = \"a", "line 2: a string never ends"},
                                    {"steps = 1\nsteps = 2", "one value"},
                                    {"recompute = 2", "true or false"},
                                    {"[trian]\nsteps = 1", "a command's name"},
                                    {"config-version = 2", "this quern reads 1"}}) {
    here.write("bad.toml", text);
    CHECK(here.refuses("train --config bad.toml", cause));
  }
}

TEST_CASE("a file of the wrong kind gets the right next command") {
  const Workspace here;
  here.write("docs.jsonl", "{\"text\": \"say 1 and it is said\"}\n");
  here.write("chat.parquet", std::string("PAR1\x15\0PAR1", 10));
  CHECK(here.refuses("train --data docs.jsonl --out run",
                     "tokenize documents with quern prepare, or train on conversations with quern finetune"));
  CHECK(here.refuses("finetune --model base/model --data docs.jsonl --out run", "read by quern prepare"));
  CHECK(here.refuses("train --data chat.parquet --out run", "quern prepare. That needs the preset arrow"));
  CHECK(here.refuses("prepare --input text.txt --field text --tokenizer bytes --out shards", "no input has rows"));
  CHECK(here.refuses("chat --model nobody/nothing </dev/null", "quern pull"));
  CHECK(detail::parse_json(here.quern("eval --json --model bytes/model --text docs.jsonl --field text").out,
                           "eval")["tokens"] == 19);
}

TEST_CASE("finetune refuses bad input before it trains") {
  const Workspace here;
  const auto refusal = [&](const std::string& arguments, const char* words, const char* model = "base/model") {
    const Outcome outcome = here.finetune(arguments, model);
    CHECK(outcome.status == 2);
    CHECK_THAT(outcome.errors, ContainsSubstring(words));
    CHECK_FALSE(std::filesystem::exists(here / "run/metrics.jsonl"));
  };
  refusal("", "--out");
  refusal("--out base --resume", "would write into", "base");
  refusal("--out base --resume", "would write into");
  refusal("--out base/model/run", "would write into");
  refusal("--out run --seq 2", "try --seq");
  refusal("--out run --seq 65", "context of 64");
  refusal("--out run --epochs 0", "--epochs");
  refusal("--out run --batch 9999999999 --micro-batch 9999999999", "of memory");
  refusal("--out run --batch 9999999999 --micro-batch 9999999999 --lora-rank 2 --quantize q4", "of memory");
  refusal("--out run --lora-rank 2 --lora-targets q_proj,query", "\"query\"");
  refusal("--out run --lora-rank 2 --chat-format chatml --lora-tokens none", "cannot be none", "bytes/model");
  refusal("--out run --lora-rank 2 --lora-tokens 3,nonsense", "no token nonsense");
  refusal("--out run --chat-format chatml --template-option a=1", "have no use");
  here.write("chat.jsonl", read_file(here / "chat.jsonl") + "{\"messages\": 3}\n");
  refusal("--out run", "line 21");
  CHECK_THAT(here.finetune("--out run --skip-bad-rows --steps 1").errors, ContainsSubstring("1 skipped as broken"));
}

}  // namespace quern::test::finetune_command
