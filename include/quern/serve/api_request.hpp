// Parses the body of a request for a completion. It knows nothing of models or HTTP.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/infer/request.hpp"
#include "quern/serve/api_error.hpp"
#include "quern/serve/chat_fields.hpp"

namespace quern::detail::serve {

/// It has text or ids.
struct Prompt {
  std::string text{};
  std::vector<TokenId> ids{};
};

struct ApiRequest {
  bool is_chat = false;
  std::optional<std::string> model{};
  GenerateOptions options{};
  std::optional<Index> max_tokens{}, seed{};
  Index n = 1;
  bool streams = false, includes_usage = false;
  std::string schema{};  ///< of the reply; empty for any text

  std::vector<Prompt> prompts{};
  bool echoes = false;

  Conversation messages{};
  std::vector<Tool> tools{};
  ToolChoice tool_choice{};
  bool allows_parallel_calls = true;
  std::map<std::string, std::string> variables{};  ///< of the template, each as JSON
  std::string reasoning_effort{};
};

class RequestParser {
 public:
  /// Throws an ApiError that names the field at fault.
  static ApiRequest parse(std::string_view body, bool is_chat) {
    jinja::Arena arena;
    const RowField root = blaming("", [&] {
      require_strict_json(body, "the body");
      const RowField whole(jinja::ValueReader::read(arena, body, jinja::from_template, "the body"), arena);
      require(whole.is_object(), "the body must be a JSON object");
      return whole;
    });
    RequestParser parser;
    parser.request_.is_chat = is_chat;
    for (const jinja::Entry& entry : root.entries()) {
      const std::string_view key = entry.key.view();
      if (!entry.value.is_null()) blaming(std::string(key.substr(0, 40)), [&] { parser.read(key, root.at(entry)); });
    }
    parser.check_together();
    return std::move(parser.request_);
  }

 private:
  static constexpr Index most = std::numeric_limits<Index>::max(), most_texts = 128, most_scores = 20;

  void read(std::string_view key, const RowField& field) {
    constexpr std::array<std::string_view, 10> harmless{"user",
                                                        "metadata",
                                                        "store",
                                                        "service_tier",
                                                        "safety_identifier",
                                                        "prediction",
                                                        "cache_prompt",
                                                        "prompt_cache_key",
                                                        "prompt_cache_options",
                                                        "prompt_cache_retention"};
    const bool is_known = std::ranges::count(harmless, key) > 0 || read_sampling(key, field) ||
                          read_shared(key, field) ||
                          (request_.is_chat ? read_chat(key, field) : read_completion(key, field));
    if (!is_known) field.refuse("is not supported");
  }

  // clang-format off
  bool read_sampling(std::string_view key, const RowField& field) {
    GenerateOptions& options = request_.options;
    if (key == "temperature") options.temperature = read_number(field, 0, 2);
    else if (key == "top_p") options.top_p = read_number(field, 0, 1);
    else if (key == "top_k") options.top_k = std::max<Index>(read_integer(field, -1, most), 0);
    else if (key == "min_p") options.min_p = read_number(field, 0, 1);
    else if (key == "presence_penalty") options.presence_penalty = read_number(field, -2, 2);
    else if (key == "frequency_penalty") options.frequency_penalty = read_number(field, -2, 2);
    else if (key == "repetition_penalty") options.repetition_penalty = read_number(field, 0.01, 100);
    else if (key == "ignore_eos") options.ignore_eos = read_flag(field);
    else if (key == "logit_bias") read_biases(field);
    else if (key == "stop") read_stops(field);
    else return false;
    return true;
  }

  bool read_shared(std::string_view key, const RowField& field) {
    if (key == "model") request_.model = field.text();
    else if (key == "max_tokens" || key == "max_completion_tokens") read_max_tokens(field);
    else if (key == "seed") request_.seed = read_integer(field, -most - 1, most);
    else if (key == "n") request_.n = read_integer(field, 1, most_texts);
    else if (key == "stream") request_.streams = read_flag(field);
    else if (key == "stream_options") read_stream_options(field);
    else if (key == "response_format") request_.schema = read_response_format(field);
    else return false;
    return true;
  }

  bool read_completion(std::string_view key, const RowField& field) {
    if (key == "prompt") read_prompts(field);
    else if (key == "logprobs") request_.options.top_scores = read_integer(field, 0, most_scores);
    else if (key == "echo") request_.echoes = read_flag(field);
    else if (key == "best_of") best_of_ = read_integer(field, 1, most_texts);
    else return key == "suffix" && field.text().empty();
    return true;
  }

  bool read_chat(std::string_view key, const RowField& field) {
    if (key == "messages") request_.messages = read_messages(field);
    else if (key == "tools") request_.tools = read_tools(field);
    else if (key == "tool_choice") request_.tool_choice = read_tool_choice(field);
    else if (key == "parallel_tool_calls") request_.allows_parallel_calls = read_flag(field);
    else if (key == "logprobs") wants_logprobs_ = read_flag(field);
    else if (key == "top_logprobs") top_logprobs_ = read_integer(field, 0, most_scores);
    else if (key == "reasoning_effort") request_.reasoning_effort = field.text();
    else if (key == "chat_template_kwargs") read_variables(field);
    else if (key == "modalities") return field.size() == 1 && field[0].text() == "text";
    else return key == "verbosity" && field.text() == "medium";
    return true;
  }
  // clang-format on

  void read_max_tokens(const RowField& field) {
    const Index limit = read_integer(field, 0, most);
    require(request_.max_tokens.value_or(limit) == limit, "max_tokens and max_completion_tokens differ");
    request_.max_tokens = limit;
  }

  void read_biases(const RowField& field) {
    if (field.entries().size() > 4096) field.refuse("has more than 4096 ids");
    for (const jinja::Entry& entry : field.entries()) {
      const std::string_view key = entry.key.view();
      TokenId id = 0;
      const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), id);
      if (error != std::errc() || end != key.data() + key.size()) field.at(entry).refuse("is not a token's id");
      request_.options.logit_bias[id] = static_cast<float>(read_number(field.at(entry), -100, 100));
    }
  }

  void read_stops(const RowField& field) {
    const std::size_t count = field.is_list() ? field.size() : 1;
    if (count > 32) field.refuse("has more than 32 strings");
    for (std::size_t at = 0; at < count; ++at) {
      const RowField stop = field.is_list() ? field[at] : field;
      if (stop.text().empty() || stop.text().size() > 256) stop.refuse("must have from 1 to 256 bytes");
      request_.options.stop_strings.emplace_back(stop.text());
    }
  }

  void read_stream_options(const RowField& field) {
    Members members(field);
    if (const auto usage = members.take("include_usage")) request_.includes_usage = read_flag(*usage);
    members.finish({"include_obfuscation"});
  }

  void read_variables(const RowField& field) {
    for (const jinja::Entry& entry : field.entries())
      request_.variables.emplace(entry.key.view(), jinja::json_of(entry.value));
  }

  void read_prompt(const RowField& field) {
    Prompt& prompt = request_.prompts.emplace_back();
    if (!field.is_list()) prompt.text = field.text();
    for (std::size_t at = 0; field.is_list() && at < field.size(); ++at)
      prompt.ids.push_back(static_cast<TokenId>(read_integer(field[at], 0, std::numeric_limits<TokenId>::max())));
    if (prompt.text.empty() && prompt.ids.empty()) field.refuse("is empty");
  }

  void read_prompts(const RowField& field) {
    if (!field.is_list() || field.size() == 0 || field[0].value().is_number()) return read_prompt(field);
    if (field.size() > most_texts) field.refuse("has more than ", most_texts, " prompts");
    for (std::size_t at = 0; at < field.size(); ++at) read_prompt(field[at]);
  }

  void check_together() {
    const auto check = [](bool holds, const char* param, const std::string& text) {
      if (!holds) throw ApiError(400, text, {}, param);
    };
    const ToolChoice& choice = request_.tool_choice;
    if (wants_logprobs_) request_.options.top_scores = top_logprobs_;
    check(!request_.is_chat || !request_.messages.empty(), "messages", "the request has no messages");
    check(request_.is_chat || !request_.prompts.empty(), "prompt", "the request has no prompt");
    check(wants_logprobs_ || top_logprobs_ == 0, "top_logprobs", "top_logprobs needs logprobs to be true");
    check(best_of_.value_or(request_.n) == request_.n, "best_of", "a best_of other than n is not supported");
    check(!request_.echoes || !request_.options.top_scores, "echo", "the logprobs of a prompt are not supported");
    check(!choice.demands || !request_.tools.empty(), "tool_choice",
          "tool_choice demands a call, but there are no tools");
    for (const std::string& name : choice.names) {
      check(std::ranges::count(request_.tools, name, &Tool::name) > 0, "tool_choice",
            message("tool_choice names \"", name.substr(0, 128), "\", which is not among the tools"));
    }
  }

  ApiRequest request_;
  std::optional<Index> best_of_;
  Index top_logprobs_ = 0;
  bool wants_logprobs_ = false;
};

}  // namespace quern::detail::serve
