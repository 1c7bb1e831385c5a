// Writes a job's progress in OpenAI's shapes: as server-sent events, or as one object at the end.
#pragma once

#include <ctime>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/serve/logprobs.hpp"
#include "quern/serve/planner.hpp"

namespace quern::detail::serve {

inline std::string event_of(std::string_view data) { return std::string("data: ").append(data).append("\n\n"); }

class ResponseWriter {
 public:
  /// `model` must outlive it.
  ResponseWriter(const ApiRequest& request, const Plan& plan, const ServedModel& model)
      : format_(model.format),
        is_chat_(request.is_chat),
        streams_(request.streams),
        includes_usage_(request.includes_usage),
        has_logprobs_(request.options.top_scores.has_value()),
        allows_parallel_calls_(request.allows_parallel_calls),
        is_bound_(!request.schema.empty() || request.tool_choice.demands),
        n_(request.n),
        choices_(plan.order.texts()),
        unfinished_(plan.order.texts()) {
    const char* chat_object = streams_ ? "chat.completion.chunk" : "chat.completion";
    envelope_ = {{"id", (is_chat_ ? "chatcmpl-" : "cmpl-") + random_name(24)},
                 {"object", is_chat_ ? chat_object : "text_completion"},
                 {"created", std::time(nullptr)},
                 {"model", model.name}};
    if (streams_ && includes_usage_) envelope_["usage"] = nullptr;
    for (Index index = 0; Choice& choice : choices_) {
      if (is_chat_) {
        choice.stream =
            std::make_unique<ReplyStream>(plan.tools, plan.open_reasoning, plan.calls_are_bare_json, is_bound_);
      } else if (request.echoes) {
        const Prompt& prompt = request.prompts[index++ / n_];
        choice.unsent.content = prompt.text + format_.tokenizer().decode(prompt.ids);
      }
    }
  }

  bool is_finished() const { return unfinished_ == 0; }

  /// Takes what Job::take gave.
  void add(const std::vector<Progress>& news) {
    for (Index index = 0; index < std::ssize(news); ++index) {
      const auto& [text, scores, result] = news[index];
      Choice& choice = choices_[index];
      choice.scores.insert(choice.scores.end(), scores.begin(), scores.end());
      for (const TokenScores& place : scores) held_scores_ += 1 + std::ssize(place.likeliest);
      if (!streams_ && held_scores_ > most_held_scores)
        throw ApiError(400, message("a response that is not streamed has at most ", most_held_scores, " logprobs"), {},
                       "logprobs");
      if (!is_chat_) {
        choice.unsent.content += text;
      } else if (!text.empty()) {
        append(choice, choice.stream->push(std::exchange(choice.has_text, true) ? text : format_.reply_text(text)));
      }
      if (result) finish(index, *result);
    }
  }

  /// The events for what has been added since the last call, and the closing ones if it is finished.
  std::string events() {
    std::string text;
    // OpenAI's client needs the choices to open in order, and would count an opening chunk's logprobs twice.
    for (Index index = 0; is_chat_ && index < std::ssize(choices_); ++index) {
      if (std::exchange(choices_[index].is_open, true)) break;
      const Json opening{{"index", index},
                         {"delta", {{"role", "assistant"}, {"content", ""}}},
                         {"finish_reason", nullptr},
                         {"logprobs", nullptr}};
      envelope_["choices"] = Json::array({opening});
      text += event_of(print_json(envelope_));
    }
    for (Index index = 0; index < std::ssize(choices_); ++index) {
      Choice& choice = choices_[index];
      if (choice.is_closed || (choice.unsent == ChatMessage() && choice.finish.is_null())) continue;
      envelope_["choices"] = Json::array({take_choice(index)});
      text += event_of(print_json(envelope_));
    }
    if (!is_finished()) return text;
    if (includes_usage_) text += event_of(with_usage(Json::array()));
    return text + event_of("[DONE]");
  }

  /// The whole response, once it is finished.
  std::string whole() {
    Json choices = Json::array();
    for (Index index = 0; index < std::ssize(choices_); ++index) choices.push_back(take_choice(index));
    return with_usage(std::move(choices));
  }

 private:
  static constexpr Index most_held_scores = 1 << 19;  // Each takes about 500 bytes while it is being printed.

  struct Choice {
    std::unique_ptr<ReplyStream> stream;
    ChatMessage unsent;
    std::vector<TokenScores> scores;  // likewise unsent
    Index calls = 0, offset = 0;
    Json finish;
    bool has_text = false, is_open = false, is_closed = false;
  };

  std::string random_name(std::size_t size) {
    constexpr std::string_view letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    std::string name(size, ' ');
    for (char& letter : name) letter = letters[random_.below(letters.size())];
    return name;
  }

  void append(Choice& choice, ChatMessage added) {
    const auto has_enough = [&] { return !allows_parallel_calls_ && choice.calls > 0; };
    choice.unsent.reasoning += added.reasoning;
    choice.unsent.content += added.content;
    for (ToolCall& call : added.tool_calls) {
      if (has_enough()) return;
      call.id = random_name(9);  // Mistral's templates take no other length when the call is sent back.
      choice.unsent.tool_calls.push_back(std::move(call));
      ++choice.calls;
    }
  }

  void finish(Index index, const Generation& result) {
    Choice& choice = choices_[index];
    if (is_chat_) append(choice, choice.stream->finish());
    const bool is_cut = result.finish == FinishReason::max_tokens || result.finish == FinishReason::context ||
                        (is_bound_ && result.finish == FinishReason::stop_string);
    choice.finish = is_cut ? "length" : choice.calls > 0 ? "tool_calls" : "stop";
    completion_tokens_ += std::ssize(result.ids);
    if (index % n_ == 0) {
      prompt_tokens_ += result.prompt_tokens;
      cached_tokens_ += result.reused_tokens;
    }
    --unfinished_;
  }

  Json message_of(const Choice& choice) const {
    const ChatMessage& reply = choice.unsent;
    Json json = Json::object();
    if (!choice.is_open) json = {{"role", "assistant"}, {"content", reply.tool_calls.empty() ? Json("") : Json()}};
    if (!streams_) json["refusal"] = nullptr;
    if (!reply.content.empty()) json["content"] = reply.content;
    if (!reply.reasoning.empty()) json["reasoning_content"] = reply.reasoning;
    for (Index index = choice.calls - std::ssize(reply.tool_calls); const ToolCall& call : reply.tool_calls) {
      json["tool_calls"].push_back(
          {{"id", call.id}, {"type", "function"}, {"function", {{"name", call.name}, {"arguments", call.arguments}}}});
      if (streams_) json["tool_calls"].back()["index"] = index++;
    }
    return json;
  }

  Json take_choice(Index index) {
    Choice& choice = choices_[index];
    Json json{{"index", index}, {"finish_reason", choice.finish}, {"logprobs", nullptr}};
    if (is_chat_) {
      json[streams_ ? "delta" : "message"] = message_of(choice);
    } else {
      json["text"] = choice.unsent.content;
    }
    if (has_logprobs_) {
      json["logprobs"] = is_chat_ ? chat_logprobs(choice.scores, format_.tokenizer())
                                  : completion_logprobs(choice.scores, format_.tokenizer(), choice.offset);
    }
    choice.unsent = {};
    choice.scores.clear();
    choice.is_closed = !choice.finish.is_null();
    return json;
  }

  std::string with_usage(Json choices) {
    envelope_["choices"] = std::move(choices);
    envelope_["usage"] = {{"prompt_tokens", prompt_tokens_},
                          {"completion_tokens", completion_tokens_},
                          {"total_tokens", prompt_tokens_ + completion_tokens_},
                          {"prompt_tokens_details", {{"cached_tokens", cached_tokens_}}}};
    return print_json(envelope_);
  }

  const ChatFormat& format_;
  bool is_chat_, streams_, includes_usage_, has_logprobs_, allows_parallel_calls_;
  bool is_bound_;  // to a schema or a call
  Index n_;
  Random random_{unpredictable_bits()};
  Json envelope_;
  std::vector<Choice> choices_;
  Index unfinished_, prompt_tokens_ = 0, cached_tokens_ = 0, completion_tokens_ = 0, held_scores_ = 0;
};

}  // namespace quern::detail::serve
