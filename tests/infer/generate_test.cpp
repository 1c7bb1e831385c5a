#include "quern/infer/generate.hpp"

#include <set>

#include "support/tensors.hpp"

namespace quern::test::generation {

/// Gives the same logits after any text.
struct FixedModel {
  std::vector<float> logits;
  static Cpu& backend() { return default_backend<Cpu>(); }
  static std::vector<Parameter<Cpu>> parameters() { return {}; }
  static Loss<Cpu> loss(const Batch&) { return {}; }
  static Index context() { return 3; }
  Index vocab() const { return std::ssize(logits); }
  Tensor<Cpu> next_logits(std::span<const TokenId> ids) const {
    detail::require(std::ssize(ids) <= context(), "past the context");
    return Op<Cpu>().upload(logits, {vocab()});
  }
};

std::vector<TokenId> sample(const FixedModel& model, const GenerateOptions& options) {
  return generate(model, std::vector<TokenId>{0}, options);
}

std::set<TokenId> kinds(const std::vector<TokenId>& ids) { return {ids.begin(), ids.end()}; }

TEST_CASE("a draw from a large vocabulary is the one that exact weights give") {
  std::vector<float> logits = normal_values(1000, 1, 3);
  logits[64] = logits[999] = detail::no_logit;
  for (const double temperature : {1e-30, 0.05, 0.8, 1e9}) {
    std::vector<double> running;
    running.reserve(logits.size());
    for (const double best = std::ranges::max(logits); const float logit : logits)
      running.push_back((running.empty() ? 0 : running.back()) + std::exp((logit - best) / temperature));
    for (std::uint64_t seed = 0; seed < 200; ++seed) {
      Random random(seed);
      // The weights are within 1e-6, so a draw may fall that far outside its id's share.
      const double drawn = Random(seed).uniform() * running.back(), slack = 1e-6 * running.back();
      const TokenId id = sample_token(logits, {}, {.temperature = temperature}, random);
      REQUIRE(
          (drawn < running.at(id) + slack && drawn >= (id > 0 ? running[id - 1] : 0) - slack && id != 64 && id != 999));
    }
  }
}

TEST_CASE("sampling follows the softmax at its temperature, and its seed") {
  const FixedModel model{{0, std::log(2.0F)}};
  for (const auto& [temperature, share] : {std::pair(1.0, 2.0 / 3), std::pair(0.5, 0.8), std::pair(0.0, 1.0)}) {
    const auto ids = sample(model, {.max_tokens = 10000, .temperature = temperature});
    CHECK_THAT(std::count(ids.begin(), ids.end(), 1),
               WithinAbs(10000 * share, 5 * std::sqrt(10000 * share * (1 - share))));
  }
  CHECK(sample(model, {.seed = 1}) == sample(model, {.seed = 1}));
  CHECK(sample(model, {.seed = 1}) != sample(model, {.seed = 2}));
}

TEST_CASE("top-k, stop ids and spare rows limit what is drawn") {
  const FixedModel model{{0, 0.5, 0, 0, 0.5, 0, 9, 9}};
  CHECK(kinds(sample(model, {.max_tokens = 500, .vocab = 6})) == std::set{0, 1, 2, 3, 4, 5});
  CHECK(kinds(sample(model, {.top_k = 2, .vocab = 6})) == std::set{1, 4});
  const auto whole = sample(model, {.vocab = 6});
  const auto stop = std::find_if(whole.begin(), whole.end(), [](TokenId id) { return id == 2 || id == 5; });
  CHECK(sample(model, {.stop_ids = {2, 5}, .vocab = 6}) == std::vector(whole.begin(), stop));
  for (const TokenId likeliest : {2, 5}) {
    FixedModel stopping = model;
    stopping.logits[likeliest] = 1;
    CHECK(sample(stopping, {.temperature = 0, .stop_ids = {2, 5}, .vocab = 6}).empty());
  }
}

TEST_CASE("top-p and min-p keep the likeliest ids, in their proportions") {
  // The long tail of impossible ids takes the search through whole blocks.
  FixedModel model{std::vector<float>(300, -std::numeric_limits<float>::infinity())};
  for (const auto& [id, probability] : {std::pair(299, 0.5F), {70, 0.25F}, {3, 0.15F}, {130, 0.1F}}) {
    model.logits[id] = std::log(probability);
  }
  CHECK(kinds(sample(model, {})) == std::set{3, 70, 130, 299});
  CHECK(kinds(sample(model, {.top_p = 0})) == std::set{299});
  CHECK(kinds(sample(model, {.top_p = 0.74})) == std::set{70, 299});
  CHECK(kinds(sample(model, {.top_p = 0.76})) == std::set{3, 70, 299});
  CHECK(kinds(sample(model, {.top_k = 3, .top_p = 0.8})) == std::set{70, 299});  // 0.75 of the 0.9 that is left
  CHECK(kinds(sample(model, {.min_p = 0.29})) == std::set{3, 70, 299});
  CHECK(kinds(sample(model, {.temperature = 0.5, .min_p = 0.24})) == std::set{70, 299});
  CHECK(kinds(sample(model, {.temperature = 1e-300, .min_p = 1})) == std::set{299});
  CHECK(kinds(sample(model, {.temperature = 1e300})) == std::set{3, 70, 130, 299});
  const auto ids = sample(model, {.max_tokens = 9000, .top_p = 0.7});
  CHECK_THAT(std::count(ids.begin(), ids.end(), 70), WithinAbs(3000, 5 * std::sqrt(2000)));
}

TEST_CASE("the repetition penalty counts an id once, on either side of zero") {
  const GenerateOptions options{.max_tokens = 3, .temperature = 0, .repetition_penalty = 2};
  CHECK(sample({{4, 3, 1.5}}, options) == std::vector{1, 0, 0});
  CHECK(sample({{-1, -1.5, -2.5}}, options) == std::vector{1, 0, 0});
}

TEST_CASE("a bad prompt or broken logits are an error") {
  CHECK_THROWS_WITH(generate(FixedModel{{0}}, {}), ContainsSubstring("prompt is empty"));
  CHECK_THROWS_WITH(generate(FixedModel{{0}}, std::vector<TokenId>(4)), ContainsSubstring("context is 3"));
  CHECK_THROWS_WITH(sample({{0, std::nanf("")}}, {}), ContainsSubstring("not finite"));
  FixedModel wide{std::vector<float>(200, 1)};
  wide.logits[100] = std::nanf("");
  CHECK_THROWS_WITH(sample(wide, {.temperature = 0}), ContainsSubstring("not finite"));
  CHECK_THROWS_WITH(generate(FixedModel{{0}}, std::vector{0, 1}), ContainsSubstring("position 1 is 1"));
  CHECK_THROWS_WITH(sample({{0}}, {.top_p = 1.5}), ContainsSubstring("top_p must be from 0 to 1, not 1.5"));
  CHECK_THROWS_WITH(sample({{0}}, {.stop_strings = {"x"}}), ContainsSubstring("has a tokenizer"));
}

}  // namespace quern::test::generation
