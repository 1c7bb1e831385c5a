// The options of a generation that change or report its logits.
#include <cmath>

#include "io/refusal.hpp"
#include "quern/infer/generate.hpp"
#include "quern/infer/json_schema.hpp"
#include "support/tensors.hpp"

namespace quern::test::logit_options {

using Ids = std::vector<TokenId>;

/// Gives the same logits after any text.
struct FixedModel {
  std::vector<float> logits;
  static Cpu& backend() { return default_backend<Cpu>(); }
  static std::vector<Parameter<Cpu>> parameters() { return {}; }
  static Loss<Cpu> loss(const Batch&) { return {}; }
  static Index context() { return 1000; }
  Index vocab() const { return std::ssize(logits); }
  Tensor<Cpu> next_logits(std::span<const TokenId>) const { return Op<Cpu>().upload(logits, {vocab()}); }
};

const FixedModel model{{3, 2, 0.5}};
constexpr float ruled_out = -std::numeric_limits<float>::infinity();

Generation greedy(GenerateOptions options, Index tokens) {
  options.temperature = 0;
  options.max_tokens = tokens;
  return Generator(model).generate(Ids{0}, options);
}

TEST_CASE("a logit bias is added before the draw") {
  CHECK(greedy({.logit_bias = {{1, 0.9F}}}, 1).ids == Ids{0});
  CHECK(greedy({.logit_bias = {{1, 1.1F}}}, 1).ids == Ids{1});
  CHECK(greedy({.logit_bias = {{0, ruled_out}, {1, -100}}}, 1).ids == Ids{2});
}

TEST_CASE("the presence penalty counts once and the frequency penalty each time, and neither counts the prompt") {
  CHECK(greedy({.presence_penalty = 1.2}, 5).ids == Ids{0, 1, 0, 0, 0});
  // The logits of the ids drawn are 3, 2, 1.8, 0.8, 0.6 and 0.5.
  CHECK(greedy({.frequency_penalty = 1.2}, 6).ids == Ids{0, 1, 0, 1, 0, 2});
  check_refused([] { greedy({.presence_penalty = std::nan("")}, 1); }, {"presence_penalty"});
  check_refused([] { greedy({.frequency_penalty = 1e9}, 1); }, {"frequency_penalty"});
}

TEST_CASE("the hook sees the drawn ids and the biased logits, and each request has its own copy") {
  std::vector<Ids> seen;
  const LogitsHook count_up = [&seen, calls = 0](std::span<const TokenId> drawn, std::span<float> logits) mutable {
    CHECK((logits.size() == 3 && logits[2] == 1.5F));
    seen.emplace_back(drawn.begin(), drawn.end());
    logits[calls++] = 100;
  };
  const GenerateOptions options{.max_tokens = 3, .logit_bias = {{2, 1}}, .on_logits = count_up};
  for (const Generation& result : Generator(model).generate_batch({{0}, {1, 1}}, options))
    CHECK(result.ids == Ids{0, 1, 2});
  std::ranges::sort(seen);
  CHECK(seen == std::vector<Ids>{{}, {}, {0}, {0}, {0, 1}, {0, 1}});
}

TEST_CASE("scores are the model's own log-probabilities, and come before their token") {
  std::string calls;
  const Generation result = greedy({.on_token = [&](TokenId) { calls += 't'; },
                                    .logit_bias = {{2, 10}},
                                    .top_scores = 2,
                                    .on_scores = [&](const TokenScores&) { calls += 's'; }},
                                   2);
  CHECK(calls == "stst");
  REQUIRE(result.scores.size() == 2);
  const double log_total = std::log(std::exp(3) + std::exp(2) + std::exp(0.5));
  const auto check = [&](const ScoredId& scored, TokenId id) {
    CHECK(scored.id == id);
    // The weights are within 1e-6, and a float below 4 rounds by 2.4e-7.
    CHECK_THAT(scored.log_probability, WithinAbs(model.logits[id] - log_total, 2e-6));
  };
  check(result.scores[1].drawn, 2);
  REQUIRE(result.scores[1].likeliest.size() == 2);
  for (const TokenId id : {0, 1}) check(result.scores[1].likeliest[id], id);

  CHECK(greedy({}, 1).scores.empty());
  CHECK(greedy({.top_scores = 0}, 1).scores.at(0).likeliest.empty());
  CHECK(greedy({.top_scores = 9}, 1).scores.at(0).likeliest.size() == 3);
  check_refused([] { greedy({.on_scores = [](const TokenScores&) {}}, 1); }, {"on_scores needs top_scores"});
}

TEST_CASE("a schema's hook makes a model of noise write its documents, in a batch") {
  const Tokenizer tokenizer = Tokenizer::bytes().with_control_tokens({"</s>"});
  const FixedModel noise{std::vector<float>(300)};
  Generator generator(noise, tokenizer);
  const JsonSchema schema(R"({"type": "array", "minItems": 2, "maxItems": 2, "items": {"enum": [1, "é"]}})",
                          TokenVocabulary(tokenizer, generator.stop_ids()));
  for (const Generation& result :
       generator.generate_batch({{1}, {2}, {3}}, {.max_tokens = 200, .on_logits = schema.hook()})) {
    CHECK(result.finish == FinishReason::stop_id);
    const detail::Json items = detail::Json::parse(result.text);
    CHECK(items.size() == 2);
    for (const detail::Json& item : items) CHECK((item == 1 || item == "é"));
  }
}

}  // namespace quern::test::logit_options
