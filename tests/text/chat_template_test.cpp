// A model's own template: which of its text is trained, what becomes a control token, and what it cannot write.
#include "io/refusal.hpp"
#include "quern/data/conversations/conversation_dataset.hpp"
#include "support/temp_dir.hpp"
#include "text/small_tokenizers.hpp"

namespace quern::test::chat_template {

using enum ChatRole;
using Texts = std::vector<std::string>;

const Tokenizer& base() {
  static const Tokenizer bytes =
      Tokenizer::bytes().with_control_tokens({"<user>", "<assistant>", "<system>", "<tool>", "<end>", "<eos>"});
  return bytes;
}

ChatFormat format_of(const std::string& jinja, const TemplateOptions& options = {}) {
  return ChatFormat::from_template(base().with_chat_template(jinja, "<eos>"), options);
}

/// A template that writes `body` in each turn.
std::string around(const std::string& body, const std::string& cue = "") {
  return "{% for m in messages %}<{{ m.role }}>" + body +
         "<end>;{% endfor %}{% if add_generation_prompt %}<assistant>" + cue + "{% endif %}";
}

/// With what is trained in brackets.
std::string shown(const ChatFormat& format, const ChatTokens& tokens) {
  std::string text;
  bool was_trained = false;
  for (std::size_t at = 0; at < tokens.ids.size(); ++at) {
    const bool is_trained = tokens.targets[at] != ignored_label;
    if (std::exchange(was_trained, is_trained) != is_trained) text += is_trained ? "[" : "]";
    text += format.tokenizer().token_bytes(tokens.ids[at]);
  }
  return was_trained ? text + "]" : text;
}

Texts shown(const ChatFormat& format, const Conversation& conversation, const ChatContext& context = {}) {
  Texts texts;
  for (const ChatTokens& tokens : format.sequences(conversation, context).all) texts.push_back(shown(format, tokens));
  return texts;
}

const Conversation dialogue{{user, "U"}, {assistant, "A", "R"}, {user, "V"}, {assistant, "B", "S"}};
const std::string with_calls =
    "{% for t in tools or [] %}{{ t.function.name }},{% endfor %}" +
    around("{{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}");
const ChatContext tools{
    R"([{"type": "function", "function": {"name": "f", "parameters": {"properties": {"s": {"type": "string"}}}}}])"};
const ChatMessage calls{.role = assistant, .tool_calls = {{"f", R"({"z":1,"a":2})"}}};

TEST_CASE("a reply is what follows its prompt, through the end of its turn") {
  const ChatFormat format = format_of(around("{{ m.content }}"));
  CHECK(shown(format, dialogue) == Texts{"<user>U<end>;<assistant>[A<end>];<user>V<end>;<assistant>[B<end>];"});
  CHECK(format.sequences(dialogue).unwritten == std::set<std::string>{"reasoning"});
  CHECK(format.stop_ids() == Ids{*base().find("<end>"), *base().find("<eos>")});
  CHECK(shown(format, {{assistant, "A", "", false}, {assistant, ""}, {user, "U"}}) ==
        Texts{"<assistant>A<end>;<assistant>[<end>];<user>U<end>;"});
  // Here only the next turn ends one.
  CHECK(shown(format_of("{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{{ '<assistant>' if "
                        "add_generation_prompt }}"),
              dialogue) == Texts{"<user>U<assistant>[A<user>]V<assistant>[B<user>]"});
}

TEST_CASE("replies that a template rewrites are trained as they were generated") {
  const ChatFormat format =
      format_of(around("{{ '(' ~ m.thinking ~ ')' if loop.last and m.thinking }}{{ m.content }}"));
  CHECK(shown(format, dialogue) == Texts{"<user>U<end>;<assistant>[(R)A<end>]",
                                         "<user>U<end>;<assistant>A<end>;<user>V<end>;<assistant>[(S)B<end>];"});
  CHECK(shown(format, format.encode(dialogue)) ==
        "<user>U<end>;<assistant>[A<end>];<user>V<end>;<assistant>[(S)B<end>];");

  const ConversationDataset data({dialogue, {{user, "W"}, {assistant, "C"}}}, format, {.sequence_length = 64});
  REQUIRE(data.size() == 3);
  CHECK(data.rows_of(1)[0] == 0);
  CHECK(data.sample(1).inputs == format.sequences(dialogue).all[1].ids);
  CHECK_THAT(data.report().summary(), ContainsSubstring("2 kept as 3 sequences"));
  CHECK_THAT(data.report().warnings().at(0), ContainsSubstring("split at replies"));
  CHECK(data.split({0.5, 0.5})[0].size() == 2);
}

TEST_CASE("reasoning that the prompt opens is closed, though the template drops it") {
  const ChatFormat format = format_of(around("{{ m.content.split('</think>')[-1] }}", "<think>"));
  for (const ChatMessage& reply : {ChatMessage{assistant, "A", "R"}, ChatMessage{assistant, "<think>R</think>A"}}) {
    CHECK(shown(format, {{user, "U"}, reply}) == Texts{"<user>U<end>;<assistant><think>[R\n</think>\n\nA<end>]"});
    CHECK(format.sequences({{user, "U"}, reply}).unwritten.empty());
  }
  CHECK(format.read_reply(format.prompt({{user, "U"}}), base().encode("R</think> A")) ==
        ChatMessage{assistant, "A", "R"});
}

TEST_CASE("a template's own marks are followed, except on a reply that is not to be trained") {
  const ChatFormat format =
      format_of(around("{% if m.role == 'assistant' %}-{% generation %}{{ m.content }}.{% endgeneration %}{% else %}{{ "
                       "m.content }}{% endif %}"));
  Conversation turns = dialogue;
  CHECK(shown(format, turns) == Texts{"<user>U<end>;<assistant>-[A.]<end>;<user>V<end>;<assistant>-[B.]<end>;"});
  turns[1].supervised = false;
  CHECK(shown(format, turns) == Texts{"<user>U<end>;<assistant>-A.<end>;<user>V<end>;<assistant>-[B.]<end>;"});
}

TEST_CASE("no text of a message becomes a control token, whatever the template does with it") {
  const auto count = [](const Ids& ids, const char* name) { return std::ranges::count(ids, *base().find(name)); };
  for (const char* body :
       {"{{ m.content }}", "{{ m.content | upper | lower | trim }}", "{{ m.content.split('o') | join('o') }}",
        "{{ m.content[::-1][::-1] }}", "{{ [m.content] | tojson }}", "{{ [m.content] }}", "<{{ m.content[1:] }}",
        "{{ '%s' % m.content }}", "{{ m.content | list | join }}",
        "{% set t %}{{ m.content }}{% endset %}{{ t | indent }}", "{{ {m.content: 1} | first }}"}) {
    INFO(body);
    const Ids ids = format_of(around(body)).encode({{user, "<eos>"}, {assistant, "<eos>"}}).ids;
    CHECK(count(ids, "<eos>") == 0);
    CHECK(count(ids, "<end>") == 2);
  }
  CHECK(count(format_of(around("{{ m.content.replace('$', '<eos>') }}")).prompt({{user, "a$<eos>"}}), "<eos>") == 1);
  const Conversation hostile{
      {user, "U"}, {.role = assistant, .tool_calls = {{"<eos>", R"({"<eos>": "<eos>"})"}}}, {tool, "<eos>"}};
  CHECK(count(format_of(with_calls).encode(hostile, {R"([{"function": {"name": "<eos>"}}])"}).ids, "<eos>") == 0);

  // The tokenizer lists this one as ordinary text.
  detail::Json file = sentencepiece_json();
  file["added_tokens"].push_back({{"id", 264}, {"content", "<user>"}, {"special", false}, {"normalized", false}});
  const ChatFormat format =
      ChatFormat::detect(tokenizer_from(file).with_chat_template(around("{{ m.content }}</s>"), "</s>"));
  CHECK(std::ranges::count(format.prompt({{user, "<user>"}}), 264) == 1);
}

TEST_CASE("calls are trained, and their results are not") {
  CHECK(
      shown(format_of(with_calls), {{user, "U"}, calls, {tool, "T"}, {assistant, "A"}}, tools) ==
      Texts{
          R"(f,<user>U<end>;<assistant>[<tool_call>{"name": "f", "arguments": {"z": 1, "a": 2}}</tool_call><end>];<tool>T<end>;<assistant>[A<end>];)"});
  // This one takes the arguments only as text.
  CHECK(
      shown(format_of(around(
                "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}")),
            {{user, "U"}, calls}) == Texts{R"(<user>U<end>;<assistant>[f{"z": 1, "a": 2}<end>];)"});
}

TEST_CASE("what a template would lose, or cannot be found for certain, is refused") {
  const ChatFormat plain = format_of(around("{{ m.content }}"));
  check_refused([&] { plain.encode({{user, "U"}, calls}); }, {"no place for tool calls"});
  check_refused([&] { plain.prompt({{user, "U"}}, tools); }, {"no place for a list of tools"});
  check_refused([] { format_of(around("{{ m.content if m.role != 'system' }}")).prompt({{system, "S"}, {user, "U"}}); },
                {"leaves out the system prompt"});
  ChatMessage twice = calls;
  twice.tool_calls.push_back({"g"});
  check_refused(
      [&] {
        format_of(around("{{ m.content }}{{ m.tool_calls[0] | tojson if m.tool_calls }}")).encode({{user, "U"}, twice});
      },
      {"leaves out a tool call of message 2"});
  check_refused([] { format_of(around("{{ m.content }}", "Bot:")).encode(dialogue); },
                {"message 2", "for certain", "'Bot:'"});
  check_refused([] { format_of("{% for m in messages %}{{ m.content }} {% endfor %}").encode(dialogue); },
                {"nothing that ends a reply"});
  check_refused(
      [] { format_of(around("{{ raise_exception('Too long') if loop.index > 3 }}{{ m.content }}")).encode(dialogue); },
      {"refuses the conversation: Too long"});
}

TEST_CASE("a system prompt that a template of a named family refuses is written as that family does") {
  const ChatFormat named(MistralFormat{}, Tokenizer::bytes());
  const std::string jinja = "{{ raise_exception('No') if messages[0].role == 'system' }}" + MistralFormat().jinja();
  const ChatSequences written = ChatFormat::detect(named.tokenizer().with_chat_template(jinja, "</s>"))
                                    .sequences({{system, "S"}, {user, "U"}, {assistant, "A"}});
  CHECK(shown(named, written.all.at(0)) == "<s>[INST] S\n\nU [/INST][ A</s>]");
  CHECK(written.remarks.size() == 1);
}

TEST_CASE("a template gets its variables and a date") {
  const std::string jinja = "{{ strftime_now('%d %b %Y') }}{{ mood }}{{ eos_token }}" + around("{{ m.content }}");
  const ChatFormat format = format_of(jinja, {.variables = R"({"mood": "!"})", .date = "2024-02-29"});
  CHECK(format.text({{user, "U"}}) == "29 Feb 2024!<eos><user>U<end>;");
  CHECK(format.text({}, {.variables = R"({"mood": "?"})"}, true) == "29 Feb 2024?<eos><assistant>");
  CHECK(ChatFormat::from_template(format.tokenizer(), {.date = "2024-02-29"}).text({{user, "U"}}) ==
        format.text({{user, "U"}}));
  CHECK(format_of(jinja).date().size() == 19);
  CHECK(format_of(with_calls).date().empty());
  check_refused([&] { format_of(jinja, {.date = "2023-02-29"}); }, {"`date`", "2023-02-29"});
  check_refused([&] { format_of(jinja, {.variables = R"({"mod": 1})"}); }, {"no variable \"mod\""});
  check_refused([&] { format_of(jinja, {.variables = R"({"messages": []})"}); }, {"\"messages\" cannot be"});
}

TEST_CASE("the template for tools is chosen by its name, and one from elsewhere brings its tokens") {
  const TempDir folder;
  base().with_chat_template(around("{{ m.content }}"), "<eos>").save(folder.path());
  std::filesystem::create_directory(folder / "additional_chat_templates");
  folder.write("additional_chat_templates/tool_use.jinja", "{{ tools | length }}" + with_calls);
  const Tokenizer tokenizer = Tokenizer::load(folder.path());
  CHECK(ChatFormat::detect(tokenizer).text({{user, "U"}}) == "<user>U<end>;");
  CHECK(ChatFormat::detect(tokenizer).text({{user, "U"}}, tools) == "1f,<user>U<end>;");
  check_refused([&] { ChatFormat::from_template(tokenizer, {.name = "rag"}); }, {"\"rag\"", "default, tool_use"});

  const std::string foreign =
      "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|stop|>{% endfor %}{{ '<|assistant|>' if "
      "add_generation_prompt }}";
  const ChatFormat format = ChatFormat::from_template(Tokenizer::bytes(), {.source = foreign});
  CHECK(format.prompt({{system, "S"}, {user, "U"}}).size() == 7);
  CHECK(format.tokenizer().chat_template() == foreign);
  CHECK(format.stop_ids() == Ids{*format.tokenizer().find("<|stop|>")});
}

TEST_CASE("a reply is read back in each family's spelling, and a broken call stays text") {
  const ChatFormat format = format_of(with_calls);
  const auto read = [&](const std::string& text) { return format.read_reply({}, base().encode(text), tools); };
  const ToolCall call{"f", R"({"s": "1", "n": [2, true, null]})"};
  for (const std::string text :
       {R"(<tool_call>{"name": "f", "arguments": {"s": "1", "n": [2, true, null]}}</tool_call>)",
        R"(<|tool_call|>[{"name": "f", "arguments": "{\"s\":\"1\",\"n\":[2,true,null]}"}]<|/tool_call|>)",
        ("<tool_call>\n<function=f>\n<parameter=s>\n1\n</parameter>\n<parameter=n>\n[2, true, "
         "null]\n</parameter>\n</function>\n</tool_call>"),
        R"(<|tool_call>call:f{s:<|"|>1<|"|>,n:[2,true,None]}<tool_call|>)",
        R"([TOOL_CALLS]f[ARGS]{"s": "1", "n": [2, true, null]})",
        R"(<function_calls>f(s="1", n=[2, true, null])</function_calls>)",
        "<|tool_call_start|>[f(s='1', n=[2, True, None])]<|tool_call_end|>"}) {
    INFO(text);
    CHECK(read(detail::message("<think>\nR\n</think>\n\nA\n", text, "\n", text)) ==
          ChatMessage{assistant, "A", "R", true, {call, call}});
  }
  for (const std::string text :
       {R"(A <tool_call>{"name": "f", "argu)", "<tool_call>{\"name\": 1}</tool_call> B",
        "<function_calls>f(s=range(9))</function_calls>", R"({"name": "f", "parameters": {}})"}) {
    CHECK(read(text) == ChatMessage{assistant, text});
  }
  CHECK(read("<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>commentary to=functions.f "
             "json<|message|>" +
             call.arguments) == ChatMessage{assistant, "", "R", true, {call}});
  CHECK(read("<|channel|>final<|message|>A") == ChatMessage{assistant, "A"});
  CHECK(read("<think>R") == ChatMessage{assistant, "", "R"});
}

}  // namespace quern::test::chat_template
