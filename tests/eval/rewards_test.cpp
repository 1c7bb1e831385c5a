#include "quern/eval/rewards.hpp"

#include <limits>

#include "quern/eval/estimate.hpp"
#include "quern/eval/reward_command.hpp"
#include "quern/io/json.hpp"
#include "quern/io/mapped_file.hpp"
#include "support/catch.hpp"
#include "support/temp_dir.hpp"

namespace quern::test::rewards {

Completion written(const std::string& text, const std::string& answer = "42") {
  return {std::make_shared<const Prompt>(Prompt{.text = "Q", .answers = {answer}, .row = R"({"level": 3})"}),
          {1, 2},
          text,
          true};
}

double scored(const Reward& reward, const Completion& completion) {
  return apply_reward(reward, {&completion, 1}).at(0);
}

TEST_CASE("the final number is found as people write it") {
  const std::vector<std::pair<const char*, double>> cases{{"3 and 4 make 7.", 7},
                                                          {"it costs $1,250.50", 1250.5},
                                                          {"1,2,3", 3},
                                                          {"from 3-5", 5},
                                                          {"x = -4", -4},
                                                          {"2.5e3", 2500},
                                                          {"3 eggs", 3},
                                                          {"7e", 7},
                                                          {"-$8", -8},
                                                          {"about .5", 0.5},
                                                          {"done.5 left", 5},
                                                          {"3/4 of it", 0.75},
                                                          {"6 #### 72 in 2 days", 72},
                                                          {"\\boxed{9}, not 3", 9},
                                                          {"\\boxed{-\\frac{1}{2}}", -0.5}};
  for (const auto& [text, number] : cases) {
    INFO(text);
    CHECK(final_number(text) == number);
  }
  CHECK_FALSE(final_number("none"));
}

TEST_CASE("the built-in rewards look at what follows the reasoning") {
  CHECK(scored(reward_named("exact_match"), written("<think>41?</think> 42\n")) == 1);
  CHECK(scored(reward_named("exact_match"), written("42.")) == 0);
  CHECK(scored(reward_named("final_number"), written("It is 42.0.", "6 * 7 #### 42")) == 1);
  CHECK(scored(reward_named("final_number"), written("<think>42</think>no idea")) == 0);
  CHECK_THROWS_WITH(scored(reward_named("final_number"), written("1", "many")),
                    ContainsSubstring("\"many\" has no number"));
  CHECK(scored(reward_named("final_number"), written("0.00001", "1e-05")) == 1);
  CHECK_THROWS_WITH(prompts_for({reward_named("final_number")}, 1).check_answer("many"),
                    ContainsSubstring("no number"));
  CHECK(scored(reward_named("valid_json"), written(R"( {"a": [1]} )")) == 1);
  for (const std::string& text : std::vector<std::string>{"42", "{\"a\": 1} and so", "{'a': 1}", "", {"{}\0x", 4}})
    CHECK(scored(reward_named("valid_json"), written(text)) == 0);
  const Reward broken =
      reward_each("broken", [](const Completion&) { return std::numeric_limits<double>::quiet_NaN(); });
  CHECK_THROWS_WITH(scored(broken, written("")), ContainsSubstring("\"broken\" gave the score nan"));
}

TEST_CASE("a reward's command gets a model's text only as data") {
  const TempDir folder;
  const std::string seen = folder / "seen", planted = folder / "planted";
  const std::string text = "'\"; touch " + planted + " $(touch " + planted + ")\n1\n\u2028\\";
  const std::vector completions{written(text), written("\xFF"), written(std::string(1 << 20, 'x'))};
  const Reward reward = reward_command("cat > " + seen + R"(; printf '0.5\r\n\n{"reward": -2}\ntrue')");
  CHECK(apply_reward(reward, completions) == std::vector{0.5, -2.0, 1.0});
  const std::string lines = read_file(seen);
  CHECK(std::ranges::count(lines, '\n') == 3);
  const detail::Json expected{{"prompt", "Q"},    {"completion", text}, {"ids", {1, 2}},
                              {"finished", true}, {"answer", "42"},     {"row", {{"level", 3}}}};
  CHECK(detail::parse_json(lines.substr(0, lines.find('\n')), seen) == expected);
  CHECK_FALSE(std::filesystem::exists(planted));
  CHECK(apply_reward(reward_command("echo 1; echo 2; echo 3"), completions).size() == 3);  // It need not read.
}

TEST_CASE("a command that fails, hangs or answers nonsense is an error with the cause") {
  const auto fails = [](const char* command, const char* cause, double timeout = 60) {
    CHECK_THROWS_WITH(scored(reward_command(command, timeout), written("")), ContainsSubstring(cause));
  };
  fails("echo 1; exit 3", "exited with status 3");
  fails("no-such-program 2>/dev/null", "not found");
  fails("kill -9 $$", "signal 9");
  fails("echo well done", "\"well done\", but must be a number");
  fails("echo NaN", "must be a number");
  fails("echo 1e999", "must be a number");
  fails("true", "gave 0 scores for 1");
  fails("echo 1; echo 2", "gave 2 scores for 1");
  fails("yes 1", "printed more than");
  fails("sleep 100", "had not ended after 0.05 seconds", 0.05);
  fails("exec >&-; sleep 100", "had not ended", 0.05);
  CHECK(scored(reward_command("sleep 100 & echo 1"), written("")) == 1);  // What it leaves behind is not waited for.
}

TEST_CASE("standard errors are those of a mean, and of a ratio of sums") {
  const Estimate mean = estimate_mean(std::vector{1.0, 0.0, 1.0, 1.0});
  CHECK(mean.mean == 0.75);
  CHECK_THAT(mean.standard_error, WithinRel(0.25, 1e-12));
  const Estimate ratio = estimate_ratio(std::vector{2.0, 10.0}, std::vector{1.0, 3.0});
  CHECK(ratio.mean == 3);
  CHECK_THAT(ratio.standard_error, WithinRel(0.5, 1e-12));
  CHECK(std::isnan(estimate_mean(std::vector{1.0}).standard_error));
}

}  // namespace quern::test::rewards
