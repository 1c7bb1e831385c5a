// Draws documents from noise under JSON schemas, and says which texts the schemas allow, for test_json_schema.py.
// Usage: schema_driver TOKENIZER JOBS, where JOBS is a JSON list of {schema (as text), samples, texts}.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>
#include <string>
#include <vector>

#include "quern/infer/json_schema.hpp"
#include "quern/io/json.hpp"

namespace quern::test::schema_driver {

using detail::Json;
using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

/// A model that knows no JSON. It likes single bytes and punctuation, so that it splits characters, escapes, and ends.
class NoiseModel {
 public:
  explicit NoiseModel(const Tokenizer& tokenizer) : bias_(tokenizer.vocab()), noise_(2 * bias_.size()) {
    for (TokenId id = 0; id < tokenizer.vocab(); ++id) {
      const std::string_view bytes = tokenizer.contains(id) ? tokenizer.token_bytes(id) : "";
      bias_[id] = (bytes.size() == 1 ? 5.0F : 0) + (bytes.find_first_of("\"\\]},@.:") != std::string::npos ? 3.5F : 0);
    }
    // The largest of logits with Gumbel noise is a draw from their softmax.
    for (float& value : noise_) value = static_cast<float>(-std::log(-std::log(random_.uniform() + 1e-300)));
  }

  void fill(std::vector<float>& logits) {
    const float* noise = &noise_[random_.below(bias_.size())];
    for (std::size_t id = 0; id < logits.size(); ++id) logits[id] = bias_[id] + noise[id];
  }

 private:
  std::vector<float> bias_, noise_;
  Random random_{1};
};

class Driver {
 public:
  explicit Driver(const Tokenizer& tokenizer)
      : tokenizer_(tokenizer),
        stop_(*tokenizer.end_of_text()),
        vocabulary_(tokenizer, {stop_}),
        model_(tokenizer),
        logits_(tokenizer.vocab()) {}

  Json run(const Json& job) {
    const Clock::time_point start = Clock::now();
    Json result{{"samples", Json::array()}, {"allowed", Json::array()}};
    try {
      const JsonSchema schema(job.at("schema").get<std::string>(), vocabulary_);
      result["compile_seconds"] = seconds_since(start);
      hook_seconds_ = 0;
      hook_calls_ = 0;
      for (const std::string text : job.value("texts", Json::array()))
        result["allowed"].push_back(allows(schema, text));
      for (int sample = 0; sample < job.value("samples", 0); ++sample) result["samples"].push_back(draw(schema));
      result["hook_seconds"] = hook_seconds_;
      result["hook_calls"] = hook_calls_;
    } catch (const InputError& error) {
      return {{"error", error.what()}, {"compile_seconds", seconds_since(start)}};
    }
    return result;
  }

 private:
  void constrain(const LogitsHook& hook, std::span<const TokenId> drawn) {
    model_.fill(logits_);
    const Clock::time_point start = Clock::now();
    hook(drawn, logits_);
    hook_seconds_ += seconds_since(start);
    ++hook_calls_;
  }

  /// Null if the document does not end.
  Json draw(const JsonSchema& schema) {
    const LogitsHook hook = schema.hook();
    for (std::vector<TokenId> ids; ids.size() < 5000;) {
      constrain(hook, ids);
      TokenId best = 0;
      float highest = logits_[0];
      for (TokenId id = 1; id < std::ssize(logits_); ++id) {
        if (logits_[id] > highest) highest = logits_[best = id];
      }
      if (!std::isfinite(highest)) throw Error("a dead end after " + tokenizer_.decode(ids));
      if (best == stop_) return tokenizer_.decode(ids, {.continues = true});
      ids.push_back(best);
    }
    return nullptr;
  }

  bool allows(const JsonSchema& schema, const std::string& text) {
    const LogitsHook hook = schema.hook();
    std::vector<TokenId> ids = tokenizer_.encode(text, {.continues = true});
    ids.push_back(stop_);
    for (std::size_t at = 0; at < ids.size(); ++at) {
      constrain(hook, std::span(ids).first(at));
      if (!std::isfinite(logits_[ids[at]])) return false;
    }
    return true;
  }

  Tokenizer tokenizer_;
  TokenId stop_;
  TokenVocabulary vocabulary_;
  NoiseModel model_;
  std::vector<float> logits_;
  double hook_seconds_ = 0;
  Index hook_calls_ = 0;
};

}  // namespace quern::test::schema_driver

int main(int count, char** arguments) try {
  quern::detail::require(count == 3, "usage: schema_driver TOKENIZER JOBS");
  quern::test::schema_driver::Driver driver(quern::Tokenizer::load(arguments[1]));
  // Unlike print_json, dump throws on a sample that is not UTF-8.
  for (const auto& job : quern::detail::read_json(arguments[2])) std::cout << driver.run(job).dump() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
