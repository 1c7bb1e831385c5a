// A model whose replies a test dictates, and a running service or server around it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "quern/backend/cpu.hpp"
#include "quern/serve/service.hpp"
#include "quern/tensor/op.hpp"
#include "support/catch.hpp"

namespace quern::test::serving {

using detail::Json;
using detail::message;

inline const std::string template_with_tools =
    "{% if tools %}<system>{{ tools | tojson }}<end>{% endif %}{% for m in messages %}<{{ m.role }}>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% if enable_thinking %}<think>{% endif %}{% endif %}";

inline ChatFormat format_of(const std::string& jinja = template_with_tools) {
  static const Tokenizer tokenizer = Tokenizer::bytes().with_control_tokens(
      {"<system>", "<user>", "<assistant>", "<tool>", "<end>", "<think>", "</think>", "<tool_call>", "</tool_call>"});
  return ChatFormat::from_template(tokenizer.with_chat_template(jinja, "<end>"));
}

/// Replies with the user's last message, in which it reads control tokens, and continues any other text with "abc...".
/// Where it may not say that, it prefers whatever ends a JSON value. The messages "nan" and "throw" make it fail.
class Parrot {
 public:
  static Cpu& backend() { return default_backend<Cpu>(); }
  static std::vector<Parameter<Cpu>> parameters() { return {}; }
  static Loss<Cpu> loss(const Batch&) { throw Error("a parrot does not learn"); }
  static Index context() { return 1 << 20; }
  Index vocab() const { return tokenizer_.vocab(); }

  Tensor<Cpu> next_logits(std::span<const TokenId> ids) const {
    pass_gate();
    std::vector<float> logits(vocab(), -30);
    for (float logit = -10; const char closer : std::string_view("\"}]1:,")) logits[closer] = logit--;
    const auto after_last = [&](const char* token) {
      return std::find(ids.rbegin(), ids.rend(), *tokenizer_.find(token)).base();
    };
    if (const auto question = after_last("<user>"); question == ids.begin()) {
      logits[ids.back() >= 'a' && ids.back() < 'z' ? ids.back() + 1 : 'a'] = 10;
    } else {
      const TokenId end = *tokenizer_.end_of_text();
      const std::string text = tokenizer_.decode({question, std::find(question, ids.end(), end)});
      if (text == "throw") throw OutOfMemoryError("the parrot is out of memory");
      const std::vector<TokenId> reply = tokenizer_.encode(text, {.allow_special = true});
      const Index said = ids.end() - after_last("<assistant>");
      logits[said < std::ssize(reply) ? reply[said] : end] = text == "nan" ? std::nanf("") : 10;
    }
    return Op<Cpu>(backend()).upload(logits, {vocab()});
  }

  /// From now on it runs only so many more passes, and then waits for another call.
  void allow(Index passes = std::numeric_limits<Index>::max()) {
    const std::lock_guard lock(mutex_);
    allowed_ = passes;
    changed_.notify_all();
  }

 private:
  void pass_gate() const {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return allowed_ > 0; });
    --allowed_;
  }

  Tokenizer tokenizer_ = format_of().tokenizer();
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  mutable Index allowed_ = std::numeric_limits<Index>::max();
};

inline ModelCatalog catalog_of(const Parrot& parrot, Index context = 1000) {
  ModelCatalog catalog;
  catalog.add("parrot", parrot, format_of(), {.context = context});
  catalog.add("toolless", parrot,
              format_of("{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
                        "{{ '<assistant>' if add_generation_prompt }}"));
  return catalog;
}

/// A chat request with one message, and these fields.
inline Json saying(const std::string& text, const Json& fields = Json::object()) {
  Json request{{"messages", Json::array({{{"role", "user"}, {"content", text}}})}, {"temperature", 0}};
  request.update(fields);
  return request;
}

/// The data of server-sent events. The closing [DONE] is a string.
inline std::vector<Json> events_in(std::string_view body) {
  std::vector<Json> events;
  for (const std::string_view event : detail::split_at(body, "\n\n")) {
    if (!event.empty()) events.push_back(event == "data: [DONE]" ? Json("[DONE]") : Json::parse(event.substr(6)));
  }
  return events;
}

/// What the chunks of a chat's stream add up to under one key of the delta.
inline std::string joined(const std::vector<Json>& events, const char* key) {
  std::string text;
  for (const Json& event : events) {
    if (!event.contains("choices") || event["choices"].empty()) continue;
    const Json piece = event["choices"][0]["delta"].value(key, Json());
    if (piece.is_string()) text += piece.get<std::string>();
  }
  return text;
}

/// Waits for something that another thread is bound to bring about. The limit only keeps a bug from hanging the tests.
template <std::predicate Condition>
bool eventually(const Condition& holds) {
  for (int tries = 0; tries < 60'000; ++tries) {
    if (holds()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

/// A Service whose engine runs, with no sockets.
class Desk {
 public:
  explicit Desk(ModelCatalog catalog, ServerOptions options = {})
      : service(std::move(catalog), std::move(options)), engine_([this] { service.engine().run(); }) {}
  ~Desk() {
    service.engine().drain();
    engine_.join();
  }

  /// The status is added to the body, and a stream's events are under "events".
  Json ask(const Json& request) {
    const auto response = service.complete(request.dump(), request.contains("messages"), [] { return false; });
    std::string body = response.body;
    if (response.stream) response.stream([&](std::string_view bytes) { return !(body += bytes).empty(); });
    Json json = response.stream ? Json{{"events", events_in(body)}} : Json::parse(body);
    json["status"] = response.status;
    return json;
  }

  Json reply_to(const Json& request) {
    const Json response = ask(request);
    INFO(response);
    REQUIRE(response["status"] == 200);
    return response["choices"][0]["message"];
  }

  detail::serve::Service service;

 private:
  std::thread engine_;
};

}  // namespace quern::test::serving
