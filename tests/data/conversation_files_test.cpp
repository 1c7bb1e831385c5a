// Reading conversations from files, as people save them.
#include "data/ids.hpp"

namespace quern::test::conversation_files {

using enum ChatRole;

const std::string first =
    R"({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "é]"}]})";
const std::string second = R"({"prompt": "Two\n\nand \"two\"", "completion": "4"})";
const Conversation first_turns{{user, "Hi"}, {assistant, "é]"}};
const Conversation second_turns{{user, "Two\n\nand \"two\""}, {assistant, "4"}};

const ChatFormat& format() {
  static const ChatFormat chatml = ChatFormat::named("chatml", Tokenizer::bytes());
  return chatml;
}

ConversationDataset opened(const std::string& text, bool skip = false) {
  const TempDir folder;
  return {folder.write("chat.jsonl", text), format(), {.sequence_length = 128, .skip_bad_rows = skip}};
}

void check_reads_as(const std::string& text, const std::vector<Conversation>& expected) {
  INFO(text);
  const ConversationDataset read = opened(text), clean(expected, format(), {.sequence_length = 128});
  REQUIRE(read.size() == clean.size());
  for (Index index = 0; index < read.size(); ++index) CHECK(read.sample(index) == clean.sample(index));
  CHECK(fingerprint(read) == fingerprint(clean));
}

TEST_CASE("however a file was saved, it gives the clean file's samples") {
  const std::string mark = "\xEF\xBB\xBF";
  const auto pretty = [](const std::string& row) { return detail::Json::parse(row).dump(2); };
  const std::string ascii = detail::Json::parse(first).dump(-1, ' ', true) + "\r\n" + second;
  std::string utf16 = "\xFF\xFE";
  for (const char letter : ascii) utf16 += {letter, '\0'};
  const std::vector<std::string> files{
      first + "\n" + second + "\n",          mark + first + "\r\n\r\n  \t\r\n" + mark + second,
      first + "\r" + second + "\r",          first + ",\n" + second + ",\n",
      "[" + first + "," + second + "]",      mark + pretty("[" + first + "," + second + "]") + "\n",
      pretty(first) + "\n" + pretty(second), utf16,
  };
  for (const std::string& text : files) check_reads_as(text, {first_turns, second_turns});
}

TEST_CASE("every style of row gives its conversation") {
  for (
      const char* row : {
          R"({"id": 7, "score": NaN, "Messages": [{"Role": "User ", "content": "Hi", "name": "x"},)"
          R"( {"role": "ASSISTANT", "content": "é]", "tool_calls": null, "weight": 1}], "prompt": "unused"})",
          R"({"messages": [{"role": "user", "content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]},)"
          R"( {"role": "assistant", "content": ["é]"]}]})",
          R"({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "é]"}], "system": ""})",
          R"({"messages": null, "instruction": "Hi", "input": "", "output": "é]"})",
          R"({"prompt": [{"role": "user", "content": "Hi"}], "completion": [{"role": "assistant", "content": "é]"}]})",
          R"({"question": "Hi", "answer": "é]"})",
      }) {
    check_reads_as(row, {first_turns});
  }
  check_reads_as(R"([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "é]"}])"
                 "\n" +
                     second,
                 {first_turns, second_turns});
  check_reads_as(R"({"instruction": "Two", "input": "and \"two\"", "output": 4})", {second_turns});
  check_reads_as(R"({"system": "S", "history": [["U", "A"]], "instruction": "V", "output": "NaN"})",
                 {{{system, "S"}, {user, "U"}, {assistant, "A"}, {user, "V"}, {assistant, "NaN"}}});
}

TEST_CASE("no key that holds a part of the conversation is lost") {
  for (const char* row : {
           R"({"question": "Q", "context": "C", "answer": "A"})",
           R"({"prompt": "Q", "input": "C", "output": "A", "response": ""})",
           R"({"instruction": "Q", "question": "C", "answer": "A"})",
           R"({"instruction": "Q", "input": "", "context": "C", "output": "A"})",
           R"({"messages": [{"role": "user", "content": "Q\n\nC"}], "completion": "A"})",
       }) {
    check_reads_as(row, {{{user, "Q\n\nC"}, {assistant, "A"}}});
  }
  CHECK_THAT(opened(R"({"prompt": "Q", "output": " "})").report().summary(),
             ContainsSubstring("1 with an empty reply"));
}

TEST_CASE("a reply in a prompt, or of weight 0, is not trained") {
  const std::string turns = R"({"role": "user", "content": "U"}, {"role": "assistant", "content": "AAAA")";
  CHECK(opened(R"({"prompt": [)" + turns + R"(}, {"role": "user", "content": "V"}], "completion": "B"})")
            .report()
            .supervised == 2);
  CHECK(opened(R"({"messages": [)" + turns + R"(, "weight": 0}, {"role": "assistant", "content": "B"}]})")
            .report()
            .supervised == 2);
}

TEST_CASE("a broken row is refused by its line, or skipped and counted") {
  const auto check = [](const std::string& row, const std::string& cause) {
    const std::string text = first + "\n\n" + row + "\n" + second + "\n";
    check_refused([&] { opened(text); }, {"chat.jsonl, line 3", cause, "`skip_bad_rows`"});
    const ConversationDataset rest = opened(text, true);
    CHECK(rest.report().skipped == 1);
    CHECK_THAT(rest.report().faults.at(0), ContainsSubstring(cause));
    CHECK(fingerprint(rest) == fingerprint(opened(first + "\n" + second)));
  };
  check(first.substr(0, 50), "invalid JSON");
  check(R"({"prompt": "Q", "answer": "A", "response": "B"})", R"(both "response" and "answer")");
  check(R"({"prompt": "Q", "completion": "A", "label": false})", "label is false");
  const std::string messages = R"({"messages": [{"role": "assistant", "content": "A"}], )";
  check(messages + R"("label": false})", "label is false");
  check(messages + R"("images": ["1.jpg"]})", "images is not supported");
  CHECK(opened(messages + R"("label": true, "image": "", "videos": []})").report().kept == 1);
  check(R"({"question": "Q", "answer": ["1972", "December 1972"]})", "answer lists 2 replies");
  check(R"({"prompt": "Q", "completion": "A", "history": "earlier"})", "history must be a list");
  check(R"({"messages": [{"role": "assistant", "content": "A", "weight": 0.5}]})", "weight must be 0, 1");
  check(first + first, "invalid JSON");
  check("\"text\"", "must be an object");
  check(R"({"text": "a"})", R"(its keys are "text")");
  check(R"({"messages": "a"})", "messages must be a list");
  check(R"({"messages": [{"role": "tool", "content": "a"}]})", R"(messages[0].role is "tool")");
  check(R"({"messages": [{"role": "user", "content": null}]})", R"(messages[0] has no "content")");
  check(R"({"messages": [{"role": "user", "content": "a"}]})", "no reply");
  check(R"({"messages": [{"role": "assistant", "tool_calls": [1]}]})", "calls a tool");
  check(R"({"prompt": [{"type": "image_url"}], "completion": "a"})", "image_url");
  check("{\"prompt\": \"caf\xE9\", \"completion\": \"a\"}", "invalid UTF-8");
}

TEST_CASE("a file with nothing to learn from is refused") {
  check_refused([] { opened("\n\n"); }, {"chat.jsonl has no rows"});
  check_refused([] { opened("{a\nb\n", true); }, {"every row", "line 1"});
  for (const char* text : {"A book\n[Illustration]\nof {sets}\n", "prompt,answer\nQ,A\n", R"(["Q", "A"])"}) {
    check_refused([&] { opened(text); }, {"chat.jsonl: no row is a JSON object", "`TokenSource`"});
  }
  check_refused([] { opened("[\n" + first + ",\n" + second, true); }, {"line 3", "never closed"});
  check_refused([] { opened("[\n" + first + ",\n{\n\"prompt\": 'a'}]"); }, {"line 4", "invalid JSON"});
  check_refused([] { opened("\x1F\x8B\x08rest"); }, {"gzip"});
}

TEST_CASE("rows are read when they are needed, from several files, and a change is noticed") {
  const TempDir folder;
  std::string many;
  for (int row = 0; row < 300; ++row) many += first + "\n";
  folder.write("a.jsonl", many);
  folder.write("b.jsonl", second);
  Index checked = 0;
  const ConversationDataset data(
      folder / "*.jsonl", format(),
      {.sequence_length = 64, .threads = 2, .on_progress = [&](Index done, Index) { checked = done; }});
  CHECK(checked == 301);
  CHECK(data.sample(300) == opened(second).sample(0));
  folder.write("b.jsonl", R"({"prompt": "Two\n\nand \"two\"", "completion": "5"})");
  check_refused([&] { data.sample(300); }, {"b.jsonl, line 1 has changed"});
}

TEST_CASE("the example's conversations are whole") {
  const ConversationDataset data(QUERN_SOURCE_DIR "/examples/chat.jsonl", format(), {.sequence_length = 256});
  CHECK(data.report().kept > 50);
  CHECK(data.report().cut + data.report().dropped == 0);
}

}  // namespace quern::test::conversation_files
