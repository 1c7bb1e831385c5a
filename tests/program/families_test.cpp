// Each family through the program: from scratch, fine-tuned, quantized, and to and from GGUF.
#include "quern/io/atomic_folder.hpp"
#include "quern/models/decoder_config.hpp"
#include "support/program.hpp"

namespace quern::test::program_families {

struct Workspace : ProgramDir {
  Workspace() {
    std::string text, rows;
    for (int i = 0; i < 200; ++i) text += "a quern grinds corn. ";
    for (int i = 0; i < 20; ++i)
      rows += R"({"prompt": "a", "completion": "mill"})"
              "\n";
    write("text", text);
    write("rows.jsonl", rows);
  }

  std::string succeeds(const std::string& arguments) const {
    const Outcome outcome = quern(arguments + " --threads 1");
    INFO(arguments << '\n' << outcome.errors);
    REQUIRE(outcome.status == 0);
    return outcome.out;
  }

  /// A hybrid's last layer attends.
  static std::string layers_for(const std::string& family) {
    return family == "lfm2" || family == "qwen3_5" ? "2" : "1";
  }

  void train(const std::string& family) const {
    succeeds("train --text text --family " + family + " --layers " + layers_for(family) +
             " --seq 48 --batch 2 --steps 60 --sample-tokens 0 --out run");
  }

  bool continues(const std::string& model) const {
    return succeeds("generate --prompt 'a quern gr' --temperature 0 --max-tokens 9 --model " + model) == "inds corn\n";
  }

  bool learns(const std::string& flags, const std::string& run) const {
    succeeds("finetune --data rows.jsonl --chat-format plain --steps 12 --batch 2 --sample-tokens 0 --out " + run +
             " " + flags);
    return metrics(run).back()["loss"].get<double>() < 0.9 * metrics(run).front()["loss"].get<double>();
  }
};

TEST_CASE("each family trains from scratch, is quantized, and still writes its text") {
  for (const std::string& family : family_names()) {
    CAPTURE(family);
    const Workspace here;
    here.train(family);
    CHECK(here.continues("run/model"));
    CHECK_THAT(here.succeeds("convert --model run/model --quantize q8 --out q8"),
               ContainsSubstring("KL divergence 0.0"));
    CHECK(here.continues("q8"));
    CHECK(here.refuses("train --text text --layers 1 --seq 48 --batch 2 --steps 61 --out run --resume --family " +
                           std::string(family == "qwen3" ? "qwen2" : "qwen3"),
                       "qwen"));
  }
}

TEST_CASE("each hybrid resumes exactly, goes to GGUF, and is fine-tuned from there") {
  for (const std::string family : {"lfm2", "qwen3_5", "qwen3_moe --experts 4", "gemma4 --window 8 --experts 3"}) {
    CAPTURE(family);
    const Workspace here;
    const std::string train =
        "train --text text --layers 2 --width 64 --seq 48 --batch 2 --steps 12 --save-every 4 "
        "--sample-tokens 0 --family " +
        family;
    here.succeeds(train + " --out run");
    here.succeeds(train + " --out again --resume-from " +
                  detail::list_folder(here / "run/checkpoints").front().string());
    CHECK((here.weights("again") == here.weights("run")));
    CHECK(here.metrics("run").back().contains("terms") == (family.find("experts") != std::string::npos));
    here.succeeds("convert --model run/model --quantize q8 --out m.gguf");
    CHECK(here.learns("--model m.gguf --lora-rank 4 --pack", "tuned"));
    here.succeeds("generate --prompt a --max-tokens 3 --model m.gguf --adapter tuned/adapter");
    CHECK(here.learns("--model run/model --precision bf16 --recompute", "full"));
  }
  CHECK(Workspace().refuses("train --text text --seq 8 --experts 4 --out run", "--experts needs --family"));
  CHECK(Workspace().refuses("train --text text --seq 8 --balancing-loss 0.1 --out run", "leave out --balancing-loss"));
}

TEST_CASE("a GGUF file is generated from, evaluated and fine-tuned") {
  const Workspace here;
  here.succeeds("prepare --input text --vocab 260 --out data");
  here.succeeds(
      "train --data data --family gemma3 --layers 1 --width 256 --ffn 256 --seq 48 --batch 2 --steps 40 "
      "--sample-tokens 0 --out run");
  here.succeeds("convert --model run/model --quantize q4_k_m --out m.gguf");
  const detail::Json report = json_lines(here.quern("inspect m.gguf --json").out).at(0);
  CHECK((report["dtype"] == "F32, Q4_K, Q6_K" && report["runs"] == true));
  CHECK_THAT(here.succeeds("generate --prompt 'a quern gr' --temperature 0 --model m.gguf"),
             ContainsSubstring("inds corn"));
  CHECK(json_lines(here.succeeds("eval --model m.gguf --text text --json")).at(0)["loss"] < 0.5);
  CHECK(here.learns("--model m.gguf --lora-rank 4", "tuned"));
  here.succeeds("convert --model m.gguf --merge tuned/adapter --quantize q8 --out tuned.gguf");
  CHECK(here.refuses("finetune --model m.gguf --data rows.jsonl --out full", "give --lora-rank"));
  CHECK(here.refuses("convert --model m.gguf --quantize q4_k_m --out folder", "end --out in .gguf"));
}

TEST_CASE("inspect says when quern cannot run a model") {
  const Workspace here;
  here.train("llama");
  here.write("run/model/config.json", R"({"model_type": "mamba"})");
  CHECK_THAT(here.quern("inspect run/model").out,
             ContainsSubstring("runs         false") && ContainsSubstring("model_type is \"mamba\""));
}

}  // namespace quern::test::program_families
