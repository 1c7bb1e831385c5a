// What quern generate continues: a prompt, a file of them, or a file of requests.
#pragma once

#include <algorithm>
#include <iostream>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "containers.hpp"
#include "quern/data/conversations/chat_rows.hpp"

namespace program {

struct Request {
  std::string text{};
  std::string place{};                           ///< for messages
  std::optional<quern::detail::ChatRow> chat{};  ///< in place of the text
};

inline std::vector<Request> read_prompts(const std::string& file) {
  using quern::detail::require;
  std::string text = quern::read_text(file, {.containers = containers()});
  if (text.find('\n') >= text.size() - 1) std::ranges::replace(text, '\r', '\n');
  text.erase(text.find_last_not_of('\n') + 1);
  require(!text.empty(), file, " has no prompts");
  std::vector<Request> prompts;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    prompts.push_back({line, quern::detail::message(file, ", line ", prompts.size() + 1)});
    require(!line.empty(), prompts.back().place, ": the prompt is empty");
  }
  const auto is_object = [](const Request& one) {
    return one.text.starts_with('{') && quern::detail::Json::accept(one.text);
  };
  require(!std::ranges::all_of(prompts, is_object), file,
          " is JSONL, and --prompts would continue its braces and keys; give it as --requests");
  return prompts;
}

inline Request read_request(const quern::detail::jinja::Value& value, quern::detail::jinja::Arena& arena,
                            std::set<std::string>& unused) {
  using namespace quern::detail;
  if (const RowField row(value, arena);
      row.is_object() && !RowObject(row).take_filled({"messages", "conversations", "conversation"})) {
    RowObject object(row);
    const std::optional<RowField> prompt = object.take({"prompt"});
    if (!prompt) row.refuse(R"(needs a "prompt" or "messages")");
    if (!prompt->is_list()) {
      object.list_unused(unused);
      return {std::string(prompt->text())};
    }
  }
  const bool has_prompt =
      value.is(jinja::Type::dictionary) && value.find("messages") == nullptr && value.find("prompt") != nullptr;
  ChatRow row = RowReader::read(value, arena, {.field = has_prompt ? "prompt" : ""});
  require(!row.conversation.empty() && row.conversation.back().role != quern::ChatRole::assistant,
          "the conversation must end with a message that the assistant can answer");
  unused = row.unused_keys;
  return {.chat = std::move(row)};
}

inline std::vector<Request> read_requests(const std::string& file) {
  const quern::detail::RowFile rows(file, containers());
  quern::detail::require(rows.size() > 0, file, " has no requests");
  std::vector<Request> requests;
  quern::ConversationReport report;
  for (quern::Index row = 0; row < rows.size(); ++row) {
    quern::detail::jinja::Arena arena;
    const quern::detail::jinja::Value value = rows.read(row, arena);
    std::set<std::string> unused;
    try {
      requests.push_back(read_request(value, arena, unused));
    } catch (...) {
      quern::detail::rethrow_at(rows.place(row));
    }
    requests.back().place = rows.place(row);
    for (const std::string& key : unused) ++report.unused_keys[key];
  }
  for (const std::string& warning : report.warnings()) std::cerr << "warning: " << warning << '\n';
  return requests;
}

}  // namespace program
