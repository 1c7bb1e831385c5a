// Runs the tokenizer and chat templates for the parity tests, and times them for bench/text/.
#include <chrono>
#include <functional>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

#include "quern/data/conversations/chat_rows.hpp"
#include "quern/data/conversations/conversation_dataset.hpp"
#include "quern/text/bpe_trainer.hpp"
#include "quern/text/chat_format.hpp"
#include "quern/text/jinja/template.hpp"

namespace quern::test::tokenizer_driver {

/// Shows the tokenizer a little more text each time, and cuts wherever it allows.
std::vector<std::int32_t> streamed(const Tokenizer& tokenizer, TextEncoder& encoder, std::string_view text) {
  std::vector<std::int32_t> ids;
  std::size_t start = 0;
  for (std::size_t end = 0; end < text.size(); end += 1 + (end - start) / 256) {
    const std::size_t size = tokenizer.last_safe_cut(text.substr(start, end - start));
    encoder.append(text.substr(start, size), ids, {.allow_special = true, .continues = start > 0});
    start += size;
  }
  encoder.append(text.substr(start), ids, {.allow_special = true, .continues = start > 0});
  return ids;
}

/// Every way of encoding each text of a JSON list.
void encode(const Tokenizer& tokenizer, const std::string& path) {
  TextEncoder encoder(tokenizer);
  detail::Json results = detail::Json::array();
  for (const std::string text : detail::read_json(path)) {
    const std::vector<std::int32_t> special = tokenizer.encode(text, {.allow_special = true});
    results.push_back({{"plain", tokenizer.encode(text)},
                       {"special", special},
                       {"processed", tokenizer.encode(text, {.allow_special = true, .post_process = true})},
                       {"streamed", streamed(tokenizer, encoder, text)},
                       {"decoded", tokenizer.decode(special)}});
  }
  std::cout << detail::print_json(results);
}

/// What `work` gives, or its error.
detail::Json attempt(const std::function<detail::Json()>& work) try { return work(); } catch (const InputError& error) {
  return {{"error", error.what()}};
}

detail::Json json_of(const ChatTokens& tokens) { return {{"ids", tokens.ids}, {"targets", tokens.targets}}; }

/// Every way of writing one conversation. The prompt is that for its last reply.
detail::Json render_row(const ChatFormat& format, const Conversation& turns, const ChatContext& context) {
  const Conversation asked(turns.begin(), turns.end() - 1);
  detail::Json row = attempt([&] {
    detail::Json json = json_of(format.encode(turns, context));
    const ChatSequences sequences = format.sequences(turns, context);
    for (const ChatTokens& tokens : sequences.all) json["sequences"].push_back(json_of(tokens));
    const std::vector<TokenId> prompt = format.prompt(asked, context);
    json.update({{"prompt", prompt}, {"unwritten", sequences.unwritten}, {"remarks", sequences.remarks}});
    std::vector<TokenId> reply = sequences.all.back().targets;
    reply.erase(reply.begin(), reply.begin() + std::min(prompt.size(), reply.size()));
    std::erase(reply, ignored_label);
    reply.erase(std::ranges::find_first_of(reply, format.stop_ids()), reply.end());
    const ChatMessage read = format.read_reply(prompt, reply, context);
    json["read"] = {{"content", read.content}, {"reasoning", read.reasoning}, {"calls", detail::Json::array()}};
    for (const ToolCall& call : read.tool_calls) json["read"]["calls"].push_back({call.name, call.arguments});
    return json;
  });
  row["text"] = attempt([&] { return format.text(turns, context); });
  row["cued"] = attempt([&] { return format.text(asked, context, true); });
  return row;
}

void render(const ChatFormat& format, const std::string& path) {
  const detail::RowFile file(path);
  detail::Json rows = detail::Json::array();
  for (Index at = 0; at < file.size(); ++at) {
    detail::jinja::Arena arena;
    const detail::ChatRow row = detail::RowReader::read(file.read(at, arena), arena);
    rows.push_back(render_row(format, row.conversation, row.context));
  }
  std::cout << detail::print_json({{"name", format.name()}, {"rows", rows}, {"stop_ids", format.stop_ids()}});
}

/// Each of a JSON list of templates, with the variables in another file.
void run_templates(const std::string& templates, const std::string& variables) {
  detail::Json results = detail::Json::array();
  for (const std::string source : detail::read_json(templates)) {
    results.push_back(attempt([&] {
      const detail::jinja::Template code(source);
      detail::jinja::Arena arena;
      auto values = code.variables();
      for (const auto& [name, value] :
           detail::jinja::ValueReader::read(arena, read_file(variables), 1, variables).entries())
        code.set(values, name.view(), value);
      return std::string(code.render(arena, values).view());
    }));
  }
  std::cout << detail::print_json(results);
}

/// How long it takes to check a file of conversations, and how many tokens they have.
void time_conversations(const Tokenizer& tokenizer, const std::string& path) {
  const ChatFormat format = ChatFormat::detect(tokenizer);
  const auto start = std::chrono::steady_clock::now();
  const ConversationDataset data(path, format, {.sequence_length = 1 << 16});
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  std::cout << elapsed.count() << " " << data.report().tokens << "\n";
}

void train(const std::string& corpus, Index vocab_size, const std::string& folder) {
  BpeTrainer trainer({.vocab = vocab_size});
  trainer.add(read_file(corpus));
  trainer.train().save(folder);
}

/// The first and only text that this process encodes, so the cache of words starts empty.
void time_encoding(const Tokenizer& tokenizer, const std::string& path) {
  const std::string text = read_file(path);
  const auto start = std::chrono::steady_clock::now();
  const std::vector<std::int32_t> ids = tokenizer.encode(text);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  std::cout << elapsed.count() << " " << ids.size() << " " << std::accumulate(ids.begin(), ids.end(), Index{0}) << "\n";
}

void run(const std::vector<std::string>& args) {
  const std::string& command = args.at(0);
  if (command == "train") {
    train(args.at(1), std::stoll(args.at(2)), args.at(3));
    return;
  }
  if (command == "jinja") {
    run_templates(args.at(1), args.at(2));
    return;
  }
  const Tokenizer tokenizer = args.at(1) == "bytes" ? Tokenizer::bytes() : Tokenizer::load(args[1]);
  const std::string& path = args.at(2);
  if (command == "encode") {
    encode(tokenizer, path);
  } else if (command == "chat") {
    const ChatFormat format = ChatFormat::named(args.at(3), tokenizer);
    render(format, path);
    if (args.size() > 4) format.tokenizer().save(args[4]);
  } else if (command == "time-chat") {
    time_conversations(tokenizer, path);
  } else if (command == "time") {
    time_encoding(tokenizer, path);
  } else if (command == "save") {
    (args.size() > 3 ? tokenizer.with_control_tokens({args.begin() + 3, args.end()}) : tokenizer).save(path);
  } else {
    detail::fail("unknown command ", command);
  }
}

}  // namespace quern::test::tokenizer_driver

int main(int argc, char** argv) {
  try {
    quern::test::tokenizer_driver::run({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 2;
  }
}
