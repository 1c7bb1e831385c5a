// Reading conversations from files, as people save them.
#include "data/ids.hpp"
#include "quern/data/conversations/row_styles.hpp"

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
  const std::string rest = R"(}, {"role": "assistant", "content": "B"}])";
  for (const std::string mark : {R"("weight": 0)", R"("train": false)", R"("loss_mask": 0)", R"("training": "False")",
                                 R"("loss": false)", R"("masked": true)", R"("step_loss_mask": 0)"}) {
    INFO(mark);
    CHECK(opened(detail::message(R"({"messages": [)", turns, ", ", mark, rest, "}")).report().supervised == 2);
  }
  CHECK(opened(R"({"messages": [)" + turns + rest + R"(, "loss_mask": [0, 0, 1]})").report().supervised == 2);
}

TEST_CASE("data that is not text is written as JSON, in its own order") {
  check_reads_as(R"({"prompt": [{"type": "text", "value": "b"}], "output": {"name": "Bob", "age": 3.0}})",
                 {{{user, "b"}, {assistant, R"({"name": "Bob", "age": 3.0})"}}});
  check_reads_as(R"({"prompt": "b", "output": {"text": "a", "score": 1}})",
                 {{{user, "b"}, {assistant, R"({"text": "a", "score": 1})"}}});
  check_reads_as(R"({"prompt": [1, "a"], "output": [{"text": "a", "id": 1}]})",
                 {{{user, R"([1, "a"])"}, {assistant, R"([{"text": "a", "id": 1}])"}}});
  check_reads_as(R"({"prompt": "b", "output": "[{\"role\": \"assistant\", \"content\": \"a\"}]"})",
                 {{{user, "b"}, {assistant, "a"}}});
  CHECK_THAT(opened(R"({"prompt": ["a", "b"], "output": "c"})").report().warnings().at(0), ContainsSubstring("joined"));
  check_reads_as(R"({"prompt": "b", "output": [{"id": 1}]})", {{{user, "b"}, {assistant, R"([{"id": 1}])"}}});
}

TEST_CASE("whatever a row has that is not trained on is counted") {
  const std::string row =
      R"({"messages": [{"role": "user", "content": "Q", "train": true, "name": "ann"}, {"role": "assistant", )"
      R"("content": "A", "thinking": "T", "score": 1, "none": null}], "chosen": "B", "system": "", "choices": [1]})";
  CHECK(opened(row + "\n" + first + "\n" + row).report().warnings() ==
        std::vector<std::string>{
            "keys that were not used: choices (2 rows); chosen (2 rows); messages[].score (2 rows); messages[].train "
            "(2 rows)",
            "left out, since the chat format has no place for it: a message's name (2 rows); reasoning (2 rows)"});
  CHECK(opened(first + "\n" + second).report().warnings().empty());
}

detail::ChatRow read_row(const std::string& json, const detail::RowStyle& style = {}) {
  detail::jinja::Arena arena;
  return detail::RowReader::read(detail::jinja::ValueReader::read(arena, json, 0, "row"), arena, style);
}

TEST_CASE("tools, calls and results are the same in every shape") {
  const std::string function = R"({"name": "f", "parameters": {"z": 1, "a": 2}})",
                    call = R"({"name": "f", "arguments": {"z": 1, "a": "é"}})";
  const std::string tools = R"([{"type": "function", "function": )" + function + "}]",
                    arguments = R"({"z": 1, "a": "é"})";
  const Conversation expected{
      {user, "Q"}, {.role = assistant, .reasoning = "T", .tool_calls = {{"f", arguments}}}, {tool, R"({"r": [1]})"}};
  const auto quoted = [](const std::string& text) { return detail::print_json(text); };
  const auto open_ai = [&](const std::string& calls, const std::string& result, const std::string& rest) {
    return R"({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": null, "reasoning": "T", )" +
           calls + "}, " + result + "], " + rest + "}";
  };
  const std::string result = R"({"role": "tool", "content": {"r": [1]}})";
  for (const std::string& json :
       {open_ai(R"("tool_calls": [{"type": "function", "function": )" + call + "}]", result, R"("tools": )" + tools),
        open_ai(R"("tool_calls": [{"function": {"name": "f", "arguments": "{\"z\":1,\"a\":\"\\u00e9\"}"}}])", result,
                R"("tools": )" + quoted(tools)),
        open_ai(R"("function_call": )" + call, R"({"role": "function", "content": "{\"r\": [1]}"})",
                R"("functions": [)" + function + "]"),
        R"({"conversations": [{"from": "human", "value": "Q"}, {"from": "function_call", "value": )" +
            quoted("<think>T</think>" + call) + R"(}, {"from": "observation", "value": "{\"r\": [1]}"}], "tools": )" +
            quoted("[" + function + "]") + "}"}) {
    INFO(json);
    const detail::ChatRow row = read_row(json);
    CHECK(row.conversation == expected);
    CHECK(row.context.tools == tools);
    CHECK(row.unused_keys.empty());
    check_refused([&] { read_row(json, {.as_first_release = true}); }, {"calls a tool"});
  }
}

TEST_CASE("rows with tools are refused by a format that has no place for them, and never skipped") {
  const std::string rows = first + "\n" + first.substr(0, first.size() - 1) + R"(, "tools": [{"name": "f"}]})";
  for (const bool skip : {false, true}) {
    CHECK_THROWS_AS(opened(rows, skip), UnsupportedConversation);
    CHECK_THROWS_WITH(opened(rows, skip),
                      ContainsSubstring("line 2: the chatml chat format has no place for a list of tools") &&
                          !ContainsSubstring("skip"));
  }
}

TEST_CASE("valid rows that are left out on request are not called broken") {
  const TempDir folder;
  const std::string text = first + "\n" + first.substr(0, first.size() - 1) + R"(, "tools": [{"name": "f"}]})";
  const ConversationDataset data(folder.write("a", text), format(),
                                 {.sequence_length = 128, .skip_unwritable_rows = true});
  CHECK_THAT(data.report().summary(),
             ContainsSubstring("1 skipped as the chat format cannot") && !ContainsSubstring("broken"));
}

TEST_CASE("a table gives the conversations of its rows") {
  const TempDir folder;
  const auto open = [&](const char* name, const std::string& text, const std::string& field = {}) {
    return ConversationDataset(folder.write(name, text), format(), {.sequence_length = 128, .field = field});
  };
  const std::uint64_t clean = fingerprint(opened(second));
  CHECK(fingerprint(open(
            "a.csv", "\xEF\xBB\xBFprompt,completion,label\r\n\"Two\n\nand \"\"two\"\"\",4,TRUE\r\n,,\r\n")) == clean);
  CHECK(fingerprint(open(
            "a.tsv",
            "talk\tid\n\"" +
                std::string(
                    R"([{""role"": ""user"", ""content"": ""Hi""}, {""role"": ""assistant"", ""content"": ""é]""}])") +
                "\"\t7",
            "talk")) == fingerprint(opened(first)));
  CHECK(fingerprint(open("a.csv", second)) == clean);
  check_refused([&] { open("a.csv", "prompt,completion\n\"a\nb\",c\nd,e,f\n"); }, {"a.csv, line 4", "3 cells"});
  check_refused([&] { open("a.csv", "prompt,completion,label\na,b,FALSE\n"); }, {"line 2", "label is false"});
  check_refused([&] { open("a.jsonl", second, "talk"); }, {R"(has no "talk")"});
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
  for (const char* mark : {R"("masked": true})", R"("loss": false})", R"("loss_mask": "[0]"})", R"("weight": 0})"})
    check(messages + mark, "no reply");
  check(messages + R"("kto_tag": false})", "kto_tag is false");
  check(messages + R"("loss_mask": [0, 1]})", "a 0 or 1 for each of the 1 messages");
  check(R"({"messages": [{"role": "assistant", "content": "A", "mask": 1}]})", R"(use "train" instead)");
  check(R"({"messages": [{"role": "assistant", "content": "A", "train_detail": [{}]}]})", "only a part");
  check(R"({"messages": [{"role": "assistant", "function_call": {"name": "f", "arguments": "{a"}}]})", "invalid JSON");
  check(first + first, "invalid JSON");
  check("\"text\"", "must be an object");
  check(R"({"text": "a"})", R"(a document, not a conversation; its keys are "text")");
  check(R"({"title": "a"})", R"(its keys are "title")");
  check(R"({"messages": "a"})", "messages must be a list");
  check(R"({"messages": [{"role": "narrator", "content": "a"}]})", R"(messages[0].role is "narrator")");
  check(R"({"messages": [{"role": "user", "content": null}]})", R"(messages[0] has no "content")");
  check(R"({"messages": [{"role": "user", "content": "a"}]})", "no reply");
  check(R"({"messages": [{"role": "assistant", "tool_calls": [1]}]})", "tool_calls[0] must be an object");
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
