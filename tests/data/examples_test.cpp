// Reading preference pairs, prompts and questions.
#include "quern/data/conversations/conversation_dataset.hpp"
#include "quern/data/examples/preferences.hpp"
#include "quern/data/examples/prompts.hpp"
#include "quern/data/examples/questions.hpp"
#include "support/catch.hpp"
#include "support/temp_dir.hpp"

namespace quern::test::example_rows {

struct Files : TempDir {
  ChatFormat format = ChatFormat::named("chatml", Tokenizer::bytes());

  ExampleSet<Preference> pairs(const std::string& rows, const ExampleOptions& options = {}) const {
    return read_preferences(write("rows.jsonl", rows), format, options);
  }
  ExampleSet<Prompt> prompts(const std::string& rows, const PromptOptions& wanted = {},
                             const ExampleOptions& options = {}) const {
    return read_prompts(write("rows.jsonl", rows), format, options, wanted);
  }
  Question question(const std::string& row) const { return read_questions(write("rows.jsonl", row))[0]; }

  /// The prompt, a bar, and the reply.
  std::string shown(const Sample& sample) const {
    const Index prompt = std::ssize(sample.labels) - supervised(sample) + 1;
    return format.tokenizer().decode(std::span(sample.inputs).first(prompt)) + '|' +
           format.tokenizer().decode(std::span(sample.labels).last(supervised(sample)));
  }
};

const std::string user = R"({"role": "user", "content": "Q"})", good = R"({"role": "assistant", "content": "good"})",
                  bad = R"({"role": "assistant", "content": "bad"})";

TEST_CASE("every shape of a preference pair gives the same ids") {
  const Files files;
  const std::string wholes = "\"chosen\": [" + user + ", " + good + "], \"rejected\": [" + user + ", " + bad + "]";
  // NOLINTBEGIN(bugprone-suspicious-missing-comma)
  const std::vector<std::string> rows{
      R"({"prompt": "Q", "chosen": "good", "rejected": "bad"})",
      "{\"prompt\": [" + user + "], \"chosen\": [" + good + "], \"rejected\": [" + bad + "]}",
      "{" + wholes + "}",
      R"({"prompt": "Q", "messages": [)" + user + ", " + good + "], " + wholes + "}",
      R"({"prompt": "Q", )" + wholes + "}",
      R"({"instruction": "Q", "input": "", "chosen": "good", "rejected": "bad"})",
      R"({"instruction": "Q", "output": ["good", "bad"]})",
      R"({"system": "", "question": "Q", "Chosen": "good", "Rejected": "bad"})",
      R"({"conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "good"},)"
      R"( "rejected": {"from": "gpt", "value": "bad"}})",
      "{\"messages\": [" + user + ", " + good + R"(], "rejected_response": "bad"})",
      R"({"query": "Q", "response": "good", "rejected_response": "bad"})",
      R"({"input": {"messages": [)" + user + "]}, \"preferred_output\": [" + good + "], \"non_preferred_output\": [" +
          bad + "]}"};
  // NOLINTEND(bugprone-suspicious-missing-comma)
  for (const std::string& row : rows) {
    INFO(row);
    const auto pairs = files.pairs(row);
    CHECK(files.shown(pairs[0].chosen) == "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n|good<|im_end|>\n");
    CHECK(files.shown(pairs[0].rejected).ends_with("Q<|im_end|>\n<|im_start|>assistant\n|bad<|im_end|>\n"));
    CHECK(pairs.report().warnings().empty());
  }
}

TEST_CASE("raw text gets no chat format, and two whole texts share their start") {
  const Files files;
  CHECK(files.shown(
            files.pairs(R"({"prompt": "It is", "chosen": " so", "rejected": " not"})", {.raw_text = true})[0].chosen) ==
        "It is| so<|im_end|>");
  CHECK(files.shown(files.pairs(R"({"chosen": "It is é", "rejected": "It is è"})")[0].rejected) ==
        "It is| è<|im_end|>");
  const auto formatted =
      files.pairs(R"({"prompt": "<|im_start|>user\nQ", "chosen": "a", "rejected": "a", "score": 3})");
  const std::vector<std::string> warnings = formatted.report().warnings();
  REQUIRE(warnings.size() == 2);
  CHECK_THAT(warnings[0], ContainsSubstring("score"));
  CHECK_THAT(warnings[1], ContainsSubstring("`raw_text`") && ContainsSubstring("equal replies"));
}

TEST_CASE("what the chat format leaves out of a pair is reported") {
  const auto pairs = Files().pairs(
      R"({"prompt": "Q", "chosen": {"role": "assistant", "content": "a", "reasoning": "so"}, "rejected": "b"})");
  CHECK(pairs.report().unwritten.contains("reasoning"));
}

TEST_CASE("a long pair is cut or dropped, and counted") {
  const Files files;
  const std::string rows = R"({"prompt": "abc", "chosen": "defgh", "rejected": "x"})"
                           "\n"
                           R"({"prompt": "abcdefg", "chosen": "h", "rejected": "x"})";
  const auto starts = files.pairs(rows, {.sequence_length = 5, .raw_text = true});
  CHECK(files.shown(starts[0].chosen) == "abc|def");
  CHECK(files.shown(starts[0].rejected) == "abc|x<|im_end|>");
  CHECK_THAT(starts.report().summary(),
             ContainsSubstring("2 rows: 1 kept, 1 cut, 1 dropped") && ContainsSubstring("length of 8"));
  CHECK(
      files.shown(files.pairs(rows, {.sequence_length = 5, .raw_text = true, .keep_part = KeepPart::end})[1].chosen) ==
      "defg|h<|im_end|>");
  CHECK_THROWS_WITH(files.pairs(rows, {.sequence_length = 2}), ContainsSubstring("all 2 rows"));
}

TEST_CASE("a pair that cannot be meant is refused with its line") {
  const Files files;
  const auto refuses = [&](const std::string& row, const char* cause) {
    CHECK_THROWS_WITH(files.pairs("\n" + row), ContainsSubstring("rows.jsonl, line 2") && ContainsSubstring(cause));
  };
  refuses(R"({"prompt": "Q", "chosen": "a"})", "needs a \"chosen\" and a \"rejected\"");
  refuses(R"({"prompt": "Q", "chosen": "a", "rejected": ""})", "rejected is empty");
  refuses(R"({"prompt": null, "chosen": "I will", "rejected": "It is"})", "prompt is empty");
  refuses(R"({"system": "Be brief", "chosen": "Q: a", "rejected": "Q: b"})", "system has no place");
  refuses(R"({"prompt": "Q", "answer": "A"})", "`Grpo`");
  refuses(R"({"chosen": "a", "rejected": "b"})", "has no \"prompt\"");
  refuses("{\"chosen\": [" + good + "], \"rejected\": [" + bad + "]}", "has no \"prompt\"");
  refuses("{\"chosen\": [" + user + "], \"rejected\": [" + user + "]}", "must end with a reply");
  refuses("{\"chosen\": [" + user + ", " + good + R"(], "rejected": [{"role": "user", "content": "R"}, )" + bad + "]}",
          "differ before their replies");
  refuses(R"({"prompt": "R", "chosen": [)" + user + ", " + good + "], \"rejected\": [" + user + ", " + bad + "]}",
          "another prompt");
  refuses("{\"messages\": [" + user + ", " + good + R"(], "chosen": "other", "rejected": "bad"})",
          "differs from the reply");
  const auto kept = files.pairs(R"({"prompt": "Q"})"
                                "\n"
                                R"({"prompt": "Q", "chosen": "a", "rejected": "b"})",
                                {.skip_bad_rows = true});
  CHECK(kept.report().skipped == 1);
  CHECK(kept.place(0).ends_with("line 2"));
  files.write("rows.jsonl", R"({"prompt": "Q"})"
                            "\n"
                            R"({"prompt": "Q", "chosen": "c", "rejected": "b"})");
  CHECK_THROWS_WITH(kept[0], ContainsSubstring("changed"));
}

TEST_CASE("a row of the wrong kind names the objective that fits") {
  const Files files;
  const std::vector<std::pair<std::string, const char*>> kinds{
      {"{\"messages\": [" + user + ", " + good + "]}", "`NextToken`"},
      {R"({"prompt": "Q", "completion": "A"})", "`NextToken`"},
      {R"({"prompt": "Q", "chosen": "a", "rejected": "b"})", "`Dpo`"},
      {R"({"prompt": "Q"})", "`Grpo`"},
      {"{\"messages\": [" + user + "]}", "`Grpo`"},
      {R"({"question": "Q", "choices": ["a", "b"], "gold": 0})", "`evaluate_choices`"},
      {R"({"query": "Q", "choices": ["a", "b"], "gold": 0})", "`evaluate_choices`"}};
  for (const auto& [row, fits] : kinds) {
    INFO(row);
    const std::string name = fits;
    const auto path = files.write("rows.jsonl", row);
    if (name != "`NextToken`")
      CHECK_THROWS_WITH(ConversationDataset(path, files.format, {64}),
                        ContainsSubstring("line 1") && ContainsSubstring(fits));
    if (name != "`Dpo`") CHECK_THROWS_WITH(files.pairs(row), ContainsSubstring("line 1") && ContainsSubstring(fits));
    if (name != "`Grpo`") CHECK_THROWS_WITH(files.prompts(row), ContainsSubstring("line 1") && ContainsSubstring(fits));
    if (name != "`evaluate_choices`")
      CHECK_THROWS_WITH(files.question(row), ContainsSubstring("line 1") && ContainsSubstring(fits));
  }
}

TEST_CASE("prompts have their answers, their rows and any few-shot examples") {
  const Files files;
  for (const std::string& row : std::vector<std::string>{
           R"({"prompt": "Q", "answer": 42})", R"({"problem": "Q", "solution": "42"})",
           R"({"question": "Q", "answers": ["42"]})", R"({"question": "Q", "answers": "[\"42\"]"})",
           R"({"question": "Q", "answers": {"text": ["42"], "answer_start": [1]}})",
           "{\"prompt\": [" + user + R"(], "reward_model": {"ground_truth": "42"}})"}) {
    const Prompt prompt = files.prompts(row, {.needs_answer = true})[0];
    CHECK(files.format.tokenizer().decode(prompt.ids) == "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n");
    CHECK(prompt.answers == std::vector<std::string>{"42"});
    CHECK(prompt.row == row);
  }
  CHECK_THROWS_WITH(files.prompts(R"({"prompt": "Q"})", {.needs_answer = true}),
                    ContainsSubstring("has no \"answer\""));
  CHECK_THROWS_WITH(files.prompts(R"({"prompt": "Q"})", {.reply_tokens = 4000}), ContainsSubstring("no room"));
  const Prompt shot = files.prompts("{\"messages\": [" + user + ", " + good + "]}", {.replies_are_answers = true})[0];
  const auto with_shot = [&](bool raw) {
    return files.format.tokenizer().decode(
        files.prompts(R"({"prompt": "R"})", {.shots = {shot}}, {.raw_text = raw})[0].ids);
  };
  CHECK(with_shot(true) == "Q good\n\nR");
  CHECK(with_shot(false).ends_with(
      "Q<|im_end|>\n<|im_start|>assistant\ngood<|im_end|>\n<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n"));
}

TEST_CASE("questions are read in the published shapes") {
  const Files files;
  for (const char* gold : {"1", "1.0", "\"1\"", "\"B\"", "\"two\""})
    CHECK(files.question(std::string(R"({"query": "Q", "choices": ["one", "two"], "gold": )") + gold + "}").gold == 1);
  for (const char* gold : {"2", "-1", "0.5", "\"\"", "\"three\""})
    CHECK_THROWS_WITH(files.question(std::string(R"({"query": "Q", "choices": ["one", "two"], "gold": )") + gold + "}"),
                      ContainsSubstring("line 1: gold is"));

  const Question arc{"Question: Q\nAnswer:", {"a", "b"}, 1};
  CHECK(files.question(R"({"question": "Q", "choices": {"text": ["a", "b"], "label": ["1", "2"]}, "answerKey": "2"})")
            .digest() == arc.digest());
  CHECK(
      files
          .question(
              R"({"question": {"stem": "Q", "choices": [{"text": "a", "label": "A"}, {"text": "b", "label": "B"}]}, "answerKey": "B"})")
          .digest() == arc.digest());

  const Question swag = files.question(
      R"({"activity_label": "Milling", "ctx_a": "[header] Grind [title] Turn it.", "ctx_b": "the Stone",)"
      R"( "endings": ["[step] turns.", "sings."], "label": "0"})");
  CHECK(swag.query == "Milling: Grind. Turn it. The stone");
  CHECK(swag.choices == std::vector<std::string>{" turns.", "sings."});

  const Question mmlu =
      files.question(R"({"question": "Q ", "subject": "old_mills", "choices": ["B", "A"], "answer": "A"})");
  CHECK(mmlu.introduction + mmlu.query ==
        "The following are multiple choice questions (with answers) about old mills.\n\nQ\nA. B\nB. A\nAnswer:");
  CHECK(mmlu.gold == 0);
  CHECK(read_questions(files.write("rows.csv", "question,A,B,answer,subject\nQ,B,A,A,old_mills\n"))[0].digest() ==
        mmlu.digest());
}

}  // namespace quern::test::example_rows
