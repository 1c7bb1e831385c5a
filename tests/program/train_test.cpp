// quern train and quern eval.
#include <cmath>
#include <numbers>

#include "quern/io/json.hpp"
#include "support/catch.hpp"
#include "support/program.hpp"

namespace quern::test::train_command {

struct Workspace : ProgramDir {
  Workspace() {
    for (int i = 0; i < 200; ++i) text += "line " + std::to_string(i % 7) + " of a caf\xC3\xA9\n";
    write("text.txt", text);
    std::string shard;
    for (int i = 0; i < 3000; ++i) shard += {static_cast<char>(i % 100), static_cast<char>(1)};  // ids 256 to 355
    write("ids.bin", shard);
  }

  Outcome train(const std::string& arguments) const {
    return quern("train --layers 1 --width 32 --seq 16 --batch 4 --steps 30 " + arguments);
  }

  std::string text;
};

TEST_CASE("train writes metrics and a model, which eval reads") {
  const Workspace here;
  const Outcome trained = here.train("--text text.txt --out run --eval-every 20 --sample-tokens 5");
  REQUIRE(trained.status == 0);
  CHECK_THAT(trained.out, ContainsSubstring("step 30  loss") && ContainsSubstring("sample:"));
  CHECK_THAT(trained.errors, ContainsSubstring("parameters to train") && ContainsSubstring("B of memory"));
  CHECK_THAT(read_file(here / "run/report.html"), ContainsSubstring("Finished") && ContainsSubstring("text.txt") &&
                                                      ContainsSubstring("<b>Step 20</b>") &&
                                                      ContainsSubstring("<b>Step 30</b>"));
  const auto steps = here.metrics("run");
  REQUIRE(steps.size() == 30);
  // The recipe has 0.018 for a width of 256 and 2,048 tokens a step.
  CHECK_THAT(steps[5]["lr"].get<double>(), WithinRel(0.018 * std::sqrt(256 / 32) * std::pow(64.0 / 2048, 0.25), 1e-6));
  for (int i = 1; i <= 30; ++i) {
    const detail::Json& step = steps[i - 1];
    CHECK((step["step"] == i && step["tokens"] == 64 && step["seconds"] > 0 && step["grad_norm"] > 0));
    CHECK(step.contains("val_loss") == (i == 20 || i == 30));
  }
  CHECK(steps.back()["val_loss"].get<double>() < steps[0]["loss"].get<double>() / 2);

  const auto result = detail::parse_json(here.quern("eval --model run/model --text text.txt --json").out, "eval");
  const auto loss = result["loss"].get<double>();
  CHECK(result["tokens"].get<std::size_t>() == (here.text.size() - 1) / 16 * 16);
  CHECK_THAT(loss, WithinRel(steps.back()["val_loss"].get<double>(), 0.05));  // The text repeats.
  CHECK_THAT(result["bits_per_byte"].get<double>(), WithinRel(loss / std::numbers::ln2, 1e-6));

  here.write("brief.txt", "line 1");
  CHECK(detail::parse_json(here.quern("eval --model run/model --text brief.txt --json").out, "eval")["tokens"] == 5);
  CHECK(here.refuses("eval --model run/model --text brief.txt --seq 16", "too short"));

  const std::string weights = here.weights("run");
  const Outcome again = here.train("--text text.txt --out run --seed 1");
  CHECK(again.status == 2);
  CHECK_THAT(again.errors, ContainsSubstring("already holds a run"));
  CHECK((here.weights("run") == weights && here.metrics("run") == steps));
}

TEST_CASE("the thread count and the way a text was saved change nothing, and the seed does") {
  const Workspace here;
  std::string windows = "\xEF\xBB\xBF";
  for (const char c : here.text) windows += c == '\n' ? "\r\n" : std::string(1, c);
  here.write("windows.txt", windows);
  REQUIRE(here.train("--text text.txt --out one --threads 1").status == 0);
  REQUIRE(here.train("--text windows.txt --out two --threads 2").status == 0);
  REQUIRE(here.train("--text text.txt --out seeded --seed 1").status == 0);
  CHECK((here.weights("one") == here.weights("two")));
  CHECK((here.weights("one") != here.weights("seeded")));
}

TEST_CASE("raw shards need only a vocabulary, and prepared ones nothing") {
  const Workspace here;
  REQUIRE(here.train("--data 'id*.bin' --vocab 356 --val-data ids.bin --optimizer adamw --precision bf16 --out raw")
              .status == 0);
  const auto result = detail::parse_json(
      here.quern("eval --model raw/model --data ids.bin --precision bf16 --pread --json").out, "eval");
  CHECK_THAT(result["loss"].get<double>(), WithinRel(here.metrics("raw").back()["val_loss"].get<double>(), 1e-6));
  CHECK_FALSE(result.contains("bits_per_byte"));
  CHECK_THAT(here.quern("eval --model raw/model --text text.txt").errors, ContainsSubstring("has no tokenizer"));

  REQUIRE(here.quern("prepare --input text.txt --vocab 270 --out shards").status == 0);
  REQUIRE(here.train("--data shards --separate-documents --val-fraction 0 --out prepared").status == 0);
  CHECK_FALSE(here.metrics("prepared").back().contains("val_loss"));
  CHECK(here.quern("eval --model prepared/model --text text.txt").status == 0);
  CHECK_THAT(here.train("--data shards --tokenizer bytes --out mixed").errors, ContainsSubstring("another tokenizer"));
}

TEST_CASE("documents are separated by the token that prepare used, and JSONL given as text draws a warning") {
  const Workspace here;
  std::string rows;
  for (int row = 0; row < 100; ++row) rows += R"({"text": "row )" + std::to_string(row) + "\"}\n";
  here.write("rows.jsonl", rows);
  REQUIRE(here.quern("prepare --input rows.jsonl --vocab 262 --end-of-text '<|im_end|>' --out shards").status == 0);
  REQUIRE(here.train("--data shards --out run").status == 0);
  const auto loss = [&](const std::string& flag) {
    return detail::parse_json(here.quern("eval --model run/model --data shards --json " + flag).out, "eval").at("loss");
  };
  CHECK(loss("--separate-documents") != loss(""));
  const detail::Json stops = detail::read_json(here / "run/model/generation_config.json").at("eos_token_id");
  CHECK(stops == detail::Json::array({259, 261}));
  CHECK_THAT(here.quern("eval --model run/model --text rows.jsonl").errors,
             ContainsSubstring("warning: rows.jsonl is taken as plain text"));
}

TEST_CASE("flags that would not do what they seem to are pointed out") {
  const Workspace here;
  CHECK(here.refuses("train --text text.txt --tokenizer '' --out run", "--tokenizer: the value is empty"));
  CHECK(here.refuses("convert --model run --merge '' --out merged", "--merge: the value is empty"));
  CHECK_THAT(here.train("--data '*.bin' --val-data ./ids.bin --vocab 356 --out base").errors,
             ContainsSubstring("ids.bin is in --data as well as --val-data"));
  CHECK_THAT(here.quern("train --init-from base/model --data ids.bin --seq 32 --steps 1 --out longer").errors,
             ContainsSubstring("will keep the context of 16"));

  const std::string run = "train --text text.txt --layers 1 --seq 16 --batch 2 --warmup 50 --out early --resume ";
  CHECK_THAT(here.quern(run + "--steps 99 --max-time 0.000001").errors,
             ContainsSubstring("--resume --steps 1 to write"));
  CHECK(here.quern(run + "--steps 1").status == 0);
  CHECK(std::filesystem::exists(here / "early/model/config.json"));
}

TEST_CASE("bad input is named, with status 2, before anything is written") {
  const Workspace here;
  here.write("odd.bin", "\x01\x01\x02");
  here.write("short.txt", "too short");
  const auto refusal = [&](const std::string& arguments, const char* words) {
    INFO(arguments);
    const Outcome outcome = here.quern("train --out run " + arguments);
    CHECK(outcome.status == 2);
    CHECK_THAT(outcome.errors, ContainsSubstring(words));
    CHECK_FALSE(std::filesystem::exists(here / "run"));
  };
  refusal("", "--text or --data");
  refusal("--text missing.txt", "missing.txt");
  refusal("--text short.txt --seq 16", "takes 17 tokens, but short.txt has 9");
  refusal("--data odd.bin --vocab 999", "odd.bin");
  refusal("--data 'part-*.bin' --vocab 9", "no file matches part-*.bin");
  refusal("--data ids.bin", "--vocab");
  refusal("--data ids.bin --vocab 355 --layers 1", "ids.bin, position 99: id 355 is outside the vocabulary of 355");
  refusal("--text text.txt --vocab 100", "smaller than the tokenizer");
  refusal("--text text.txt --width 100 --heads 3", "not a multiple");
  refusal("--text text.txt --layers 9000", "of memory");
  refusal("--text text.txt --batch 99999999 --micro-batch 99999999", "MB with --micro-batch 1");
  refusal("--text '\x1B[2J\xC2\x9B.txt'", "\\u001b[2J\\u009b.txt");
  refusal("--text text.txt --steps 0", "--steps");
  refusal("--text text.txt --batch 1e3", "--batch");
  refusal("--text text.txt --val-fraction 1", "fraction");
  for (const std::string flag : {"--muon-lr", "--adamw-lr", "--weight-decay", "--clip", "--val-fraction"}) {
    for (const char* value : {" 0,01", " ''", " nan", " -1"}) refusal("--text text.txt " + flag + value, flag.c_str());
  }
}

TEST_CASE("a run that is stopped by the clock resumes to the same weights, wherever its data has moved") {
  const Workspace here;
  REQUIRE(here.train("--text text.txt --out unbroken").status == 0);
  const Outcome stopped = here.train("--text text.txt --out run --resume --max-time 0.000001");
  CHECK(stopped.status == 75);
  CHECK_THAT(stopped.errors, ContainsSubstring("starts afresh") && ContainsSubstring("stopped after step 1 of 30"));
  CHECK(here.refuses("eval --text text.txt --model run/model", "has not written its model"));
  for (const std::string model : {"run", "run/checkpoints/step-00000001"})
    CHECK_THAT(here.quern("eval --text text.txt --model " + model).out, ContainsSubstring("nats a token"));
  // The first release's checkpoints do not describe their model.
  CHECK(here.refuses("eval --text text.txt --model " QUERN_SOURCE_DIR "/tests/fixtures/checkpoint-v1",
                     "has not written its model"));

  const auto refusal = [&](const std::string& arguments, const char* words) {
    const Outcome outcome = here.train("--out run --resume " + arguments);
    CHECK(outcome.status == 2);
    CHECK_THAT(outcome.errors, ContainsSubstring(words));
  };
  here.write("edited.txt", "L" + here.text.substr(1));
  refusal("--text edited.txt", "the training data was");
  refusal("--text text.txt --ffn 96", "the feed-forward size was 128, and is now 96");
  refusal("--text text.txt --optimizer adamw", "--optimizer was muon, and is now adamw");
  refusal("--text text.txt --max-time 10:00", "is not a length of time");

  std::filesystem::rename(here / "text.txt", here / "moved.txt");
  REQUIRE(here.train("--text moved.txt --out run --resume --threads 1 --recompute").status == 0);
  CHECK((here.weights("run") == here.weights("unbroken") && here.metrics("run").size() == 30));
  const Outcome longer = here.quern(
      "train --layers 1 --width 32 --seq 16 --batch 4 --steps 32 --muon-lr 0.01 --text moved.txt --out run --resume");
  CHECK_THAT(longer.errors, ContainsSubstring("--muon-lr was 0.0214057, and is now 0.01"));
  CHECK((longer.status == 0 && here.metrics("run").size() == 32));
}

TEST_CASE("--init-from starts where a model ended, with its sizes and tokenizer") {
  const Workspace here;
  REQUIRE(here.train("--text text.txt --out base").status == 0);
  const std::string more = "train --init-from base/model --text text.txt --batch 4 --steps 5 ";
  REQUIRE(here.quern(more + "--seq 16 --out more").status == 0);
  CHECK(here.metrics("more")[0]["initial_val_loss"] == here.metrics("base").back()["val_loss"]);
  CHECK(here.metrics("more").back()["val_loss"] < here.metrics("base").back()["val_loss"]);
  CHECK(here.quern("eval --model more/model --text text.txt").status == 0);
  CHECK_THAT(here.quern(more + "--width 64 --out wider").errors, ContainsSubstring("excludes"));
  CHECK_THAT(here.quern(more + "--tokenizer bytes --out mixed").errors, ContainsSubstring("has its own tokenizer"));
  CHECK_THAT(here.quern(more + "--resume --out base").errors, ContainsSubstring("would write into"));
}

TEST_CASE("a run that diverges ends with status 1") {
  const Workspace here;
  for (const std::string steps : {"1", "3", "30"}) {
    const Outcome outcome = here.quern(detail::message(
        "train --text text.txt --layers 1 --seq 8 --val-fraction 0 --muon-lr 1e30 --steps ", steps, " --out ", steps));
    CHECK(outcome.status == 1);
    CHECK_THAT(outcome.errors, ContainsSubstring("diverged"));
    CHECK_FALSE(here.weights(steps).empty());
  }
}

TEST_CASE("a resumed run that diverges, or has lost its checkpoints, spoils nothing of the earlier one") {
  const Workspace here;
  REQUIRE(here.train("--text text.txt --out run").status == 0);
  const std::string weights = here.weights("run");
  const Outcome diverged = here.quern(
      "train --layers 1 --width 32 --seq 16 --batch 4 --steps 60 --text text.txt --out run --resume --save-every 2 "
      "--adamw-lr 1e6 --muon-lr 1e6");
  CHECK_THAT(diverged.errors, ContainsSubstring("diverged"));
  CHECK((here.weights("run") == weights && here.weights("run/failed") != weights));
  CHECK(std::filesystem::exists(here / "run/checkpoints/step-00000030"));

  std::filesystem::remove_all(here / "run/checkpoints");
  REQUIRE(here.train("--text text.txt --out run --resume --seed 1").status == 0);
  CHECK((read_file(here / "run/model.unused-1/model.safetensors") == weights));
  CHECK(std::filesystem::exists(here / "run/metrics.jsonl.unused-1"));
}

TEST_CASE(
    "the weights are saved although the output's reader leaves or a sample fails, and samples avoid ids with no "
    "token") {
  const Workspace here;
  here.train("--text text.txt --out piped | true");
  REQUIRE(here.train("--text text.txt --out plain").status == 0);
  CHECK((here.weights("piped") == here.weights("plain")));

  // Half of this vocabulary is a gap, which a barely trained model would draw and the tokenizer cannot decode.
  detail::Json tokenizer = detail::read_json(here / "plain/model/tokenizer.json");
  tokenizer["model"]["vocab"]["far"] = 500;
  here.write("gaps.json", tokenizer.dump());
  const Outcome outcome =
      here.train("--text text.txt --tokenizer gaps.json --muon-lr 0 --adamw-lr 0 --sample-tokens 50 --out sampled");
  CHECK_THAT(outcome.out, ContainsSubstring("sample:"));
  CHECK(here.quern("eval --model sampled/model --text text.txt").status == 0);

  // These shards have ids in the gap, so the prompt itself cannot be decoded.
  const Outcome failed = here.train("--data ids.bin --tokenizer gaps.json --out unsampled");
  CHECK(failed.status == 0);
  const std::size_t warned = failed.errors.find("step 30 has no sample");
  REQUIRE(warned != std::string::npos);
  CHECK(failed.errors.find("saved unsampled/model") < warned);
  CHECK(here.quern("eval --model unsampled/model --data ids.bin").status == 0);
}

TEST_CASE("every command's help has an example") {
  const Workspace here;
  for (const std::string command : {"", "train", "eval", "prepare", "tokenize", "inspect"}) {
    const Outcome outcome = here.quern(command + " --help");
    CHECK(outcome.status == 0);
    CHECK_THAT(outcome.out, ContainsSubstring("Example") && ContainsSubstring("quern " + command));
  }
  CHECK(here.quern("").status == 2);
  CHECK_THAT(
      here.quern("help train").out,
      ContainsSubstring("quern train --text book.txt --layers 2 --seq 64 --batch 32 --steps 300 --out runs/book"));
}

TEST_CASE("a newcomer's slips are named, with what was meant") {
  const Workspace here;
  CHECK(here.refuses("trian", "trian was not expected; did you mean train?"));
  CHECK(here.refuses("finetune --modle small", "did you mean --model?"));
  CHECK(here.refuses("train --lr=0.1", "did you mean --muon-lr or --adamw-lr?"));
  CHECK(here.refuses("train --zzzzz", "--zzzzz was not expected; see quern train --help"));
  CHECK(here.refuses("chat --model owner/name", "quern pull"));
  CHECK(here.refuses("chat --model small.gguf", "cannot open small.gguf"));
}

}  // namespace quern::test::train_command
