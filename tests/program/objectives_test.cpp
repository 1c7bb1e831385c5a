// The program's objectives, and finding out whether they worked.
#include "support/catch.hpp"
#include "support/program.hpp"

namespace quern::test::objective_commands {

using detail::Json;
using detail::message;

/// Holds a small model that says yes or no at random, and rows of each kind.
struct Workspace : ProgramDir {
  Workspace() {
    std::string text, chat, pairs, prompts, questions;
    for (int i = 0; i < 24; ++i) {
      text += "say yes and say no\n";
      chat += message(R"({"prompt": "say )", i / 2, R"(", "completion": ")", i % 2 == 0 ? "yes" : "no", "\"}\n");
      pairs += message(R"({"prompt": "say )", i, R"(", "chosen": "yes", "rejected": "no"})", '\n');
      prompts += message(R"({"prompt": "say )", i, R"(", "answer": "yes"})", '\n');
      questions += message(R"({"query": "say )", i % 2 == 0 ? "yes and" : "yes and say",
                           R"(", "choices": ["say", "no"], "gold": )", i % 2, "}\n");
    }
    write("text.txt", text + text);
    write("chat.jsonl", chat);
    write("pairs.jsonl", pairs);
    write("prompts.jsonl", prompts);
    write("questions.jsonl", questions);
    REQUIRE(quern("train --text text.txt --out text --layers 1 --width 32 --seq 64 --batch 4 --steps 60 --threads 1")
                .status == 0);
    REQUIRE(quern("finetune --model text --data chat.jsonl --chat-format chatml --out base --steps 80 --adamw-lr 0.01 "
                  "--threads 1")
                .status == 0);
  }

  Outcome finetune(const std::string& arguments) const {
    return quern("finetune --model base --threads 1 " + arguments);
  }

  Json eval(const std::string& arguments) const {
    const Outcome outcome = quern("eval --json --threads 1 " + arguments);
    INFO(outcome.errors);
    REQUIRE(outcome.status == 0);
    return detail::parse_json(outcome.out, arguments);
  }
};

const std::string grpo = "--objective grpo --data prompts.jsonl --max-tokens 6 --group 4 ";

TEST_CASE("DPO and GRPO teach what eval then finds, and report compares them") {
  const Workspace here;
  const std::string sampled = "--task generate --data prompts.jsonl --max-tokens 6 --temperature 1 --model ";
  CHECK(here.eval(sampled + "base")["exact_match"] < 0.75);

  const Outcome dpo =
      here.finetune("--objective dpo --data pairs.jsonl --beta 0.5 --steps 12 --adamw-lr 0.002 --out dpo");
  REQUIRE(dpo.status == 0);
  CHECK_THAT(dpo.out, ContainsSubstring("step 0  val_loss 0.6931") && ContainsSubstring("val_reward_accuracy 1.0000"));
  CHECK(here.metrics("dpo").back()["reward_margin"] > 0.1);
  CHECK(here.eval("--task preferences --data pairs.jsonl --model dpo")["accuracy"] == 1);

  REQUIRE(here.finetune(grpo + "--reward exact-match --lora-rank 4 --no-merge --steps 30 --adamw-lr 0.003 --out grpo")
              .status == 0);
  const Json after = here.eval(sampled + "grpo --each-row rows.jsonl");
  CHECK(after["exact_match"] > 0.85);
  CHECK(after["rows"] == 24);
  const auto rows = json_lines(read_file(here / "rows.jsonl"));
  CHECK(rows.at(23)["place"] == "prompts.jsonl, line 24");
  CHECK(std::ranges::count_if(rows, [](const Json& row) { return row["text"] == "yes"; }) ==
        std::lround(24 * after["exact_match"].get<double>()));

  REQUIRE(here.quern("report dpo grpo --out both.html").status == 0);
  const std::string page = read_file(here / "both.html");
  CHECK_THAT(page, ContainsSubstring("<tr><th>objective</th><td>dpo</td><td>grpo</td></tr>") &&
                       ContainsSubstring("<b>reward_margin</b>"));
  CHECK_THAT(page, !ContainsSubstring("<th>seed</th>"));
  CHECK(here.refuses("report dpo nowhere --out both.html", "nowhere is not the folder of a run"));
  CHECK(here.refuses("report dpo --out pairs.jsonl", "must end in .html"));
}

TEST_CASE("a report's command starts the same run again, and its first sample is from before any step") {
  const Workspace here;
  const std::string reward = R"x(--reward-command "sed 's/.*completion.:.y.*/1/; s/^{.*/0/'" )x";
  REQUIRE(here.finetune(grpo + reward + "--steps 3 --no-scale-rewards --adamw-lr 0.01 --out first").status == 0);
  const std::string page = read_file(here / "first/report.html"), start = "<pre class=\"command\">quern ";
  CHECK_THAT(page, ContainsSubstring("<b>Step 0</b>"));
  std::string command = page.substr(page.find(start) + start.size());
  command.resize(command.find('<'));
  for (std::size_t at = 0; (at = command.find("&#39;")) != std::string::npos;) command.replace(at, 5, "'");
  REQUIRE(here.quern(command + " --out again").status == 0);
  CHECK((here.weights("again") == here.weights("first")));
  CHECK((here.weights("again") != here.weights("base")));
}

TEST_CASE("a reward's command that breaks leaves a run that can be looked at and resumed") {
  const Workspace here;
  const std::string scorer = "sed 's/.*completion.:.y.*/1/; s/^{.*/0/'\n";
  const std::string flags =
      grpo + "--reward-command 'sh score.sh' --reward-timeout 2 --val-fraction 0 --steps 4 --out ";
  here.write("score.sh", scorer);
  REQUIRE(here.finetune(flags + "whole").status == 0);
  here.write("score.sh", "echo >> calls; [ $(wc -l < calls) -le 2 ] || sleep 100\n" + scorer);
  const Outcome broken = here.finetune(flags + "run");
  CHECK(broken.status == 1);
  CHECK_THAT(broken.errors, ContainsSubstring("--resume will go on after step 2") &&
                                ContainsSubstring("before step 3") && ContainsSubstring("--reward-timeout"));

  const Outcome looked = here.quern("generate --model run --prompt say --max-tokens 2");
  CHECK(looked.status == 0);
  CHECK_THAT(looked.errors, ContainsSubstring("using run/checkpoints/step-00000002"));
  REQUIRE(here.quern("convert --model run --out halfway").status == 0);
  CHECK(here.eval("--data chat.jsonl --model halfway") ==
        here.eval("--data chat.jsonl --model run/checkpoints/step-00000002"));

  REQUIRE(here.quern("finetune --model run --data chat.jsonl --steps 1 --out branch").status == 0);

  here.write("score.sh", scorer);
  REQUIRE(here.quern("finetune --resume --out run").status == 0);
  CHECK(here.quern("finetune --resume --out branch --steps 2").status == 0);  // from the checkpoint that it began with
  CHECK((here.weights("run") == here.weights("whole")));
  CHECK_THAT(here.quern("generate --model run --prompt say --max-tokens 2").errors, !ContainsSubstring("using"));
}

TEST_CASE("an adapter's checkpoint stands for itself on its base, which must not have changed") {
  const Workspace here;
  REQUIRE(here.finetune("--data chat.jsonl --lora-rank 2 --steps 4 --save-every 2 --adamw-lr 0.05 --out run").status ==
          0);
  const std::string second = "run/checkpoints/step-00000002", fourth = "run/checkpoints/step-00000004";
  const auto loss = [&](const std::string& model) {
    return here.eval("--data chat.jsonl --model " + model)["loss"].get<double>();
  };
  CHECK(loss(fourth) == loss("base --adapter run/adapter"));
  CHECK(loss(second) != loss(fourth));
  CHECK(here.refuses("finetune --model " + second + " --data chat.jsonl --out more", "merge it first"));
  REQUIRE(here.finetune("--data chat.jsonl --objective distill --steps 1 --out taught --teacher " + second).status ==
          0);
  CHECK(here.quern("finetune --resume --out taught --teacher " + fourth).errors.find("the teacher's adapter was") !=
        std::string::npos);
  std::filesystem::rename(here / "base", here / "away");
  std::filesystem::last_write_time(here / "run/model",
                                   std::filesystem::file_time_type::clock::now() - std::chrono::hours(1));
  CHECK(loss("run") == loss("run/model"));
  std::filesystem::rename(here / "away", here / "base");
  here.write(fourth + "/adapter_config.json", "{}");
  CHECK(here.refuses("eval --data chat.jsonl --model " + fourth, "is damaged: adapter_config.json"));
  REQUIRE(here.quern("finetune --resume --out base --steps 82").status == 0);
  CHECK(here.refuses("eval --data chat.jsonl --model " + second, "no longer the base"));
}

TEST_CASE("a student learns from a teacher, on text or on conversations") {
  const Workspace here;
  const Outcome small = here.quern(
      "train --text text.txt --teacher text --teacher-quantize q8 --layers 1 --width 16 --seq 32 --steps 80 --threads "
      "1 --out small");
  REQUIRE(small.status == 0);
  CHECK(here.metrics("small").back()["kl"] < here.metrics("small")[0]["kl"].get<double>() / 4);
  REQUIRE(
      here.finetune("--objective distill --teacher base --kl reverse --data chat.jsonl --steps 1 --out same").status ==
      0);
  CHECK_THAT(here.metrics("same")[0]["loss"].get<double>(), WithinAbs(0, 1e-6));
  CHECK(here.refuses("finetune --model base --objective distill --teacher text --data chat.jsonl --out other",
                     "the student's vocabulary"));
}

TEST_CASE("eval answers questions, with few-shot examples") {
  const Workspace here;
  const Json plain = here.eval("--task choices --data questions.jsonl --model text --limit 10");
  CHECK(plain["rows"] == 10);
  CHECK(plain["accuracy"] == 1);
  CHECK(plain["standard_error"] == 0);
  here.write("one.jsonl", R"({"query": "say", "choices": ["yes", "no"], "gold": 0})");
  // Half of the rows are the example itself.
  for (const std::string from : {"", " --shots-from questions.jsonl"})
    CHECK(here.eval("--task choices --data questions.jsonl --model text --shots 1" + from)["rows"] == 12);
  CHECK_THAT(here.quern("eval --model text --text text.txt --json").out, Catch::Matchers::StartsWith("{\"loss\": 0."));
  CHECK(here.eval("--task generate --data chat.jsonl --model base --shots 1 --max-tokens 4")["rows"] == 23);
  CHECK(here.refuses("eval --task choices --data questions.jsonl --model text --shots 2 --shots-from one.jsonl",
                     "only 1 examples"));
  CHECK(here.refuses("eval --task choices --data questions.jsonl --model text --each-row questions.jsonl",
                     "is an input"));
}

TEST_CASE("rows and flags for another objective are refused, with the one that fits") {
  const Workspace here;
  const auto refuses = [&](const std::string& arguments, const std::string& cause) {
    return here.refuses("finetune --model base --out run " + arguments, cause);
  };
  CHECK(refuses(
      "--data pairs.jsonl",
      "pairs.jsonl, line 1: the row has a chosen and a rejected reply, so it is for quern finetune --objective dpo"));
  CHECK(refuses("--objective dpo --data chat.jsonl", "--objective sft"));
  CHECK(refuses("--objective grpo --reward valid_json --data chat.jsonl", "--objective sft"));
  CHECK(here.refuses("eval --model base --data questions.jsonl", "--task choices"));
  CHECK(refuses("--data chat.jsonl --beta 0.1", "--beta is for --objective dpo or grpo, not sft"));
  CHECK(refuses(grpo, "needs a --reward"));
  CHECK_THAT(here.finetune(grpo + "--reward valid_json --steps 10 --out flat").errors,
             ContainsSubstring("nothing to learn from"));
  CHECK(refuses(grpo + "--reward valid_json --temperature 0", "--temperature of 0"));
  CHECK(refuses(grpo + "--reward valid_json --iterations 2 --steps 3", "multiple of --iterations"));
  CHECK(refuses("--objective distill --data chat.jsonl", "needs a --teacher"));
  CHECK_FALSE(std::filesystem::exists(here / "run"));
  CHECK_THAT(here.finetune("--objective dpo --data pairs.jsonl --dry-run --show").out,
             ContainsSubstring("assistant\n⟦no<|im_end|>\n⟧"));
}

}  // namespace quern::test::objective_commands
