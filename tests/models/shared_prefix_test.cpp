// Scoring samples whose starts are computed once.
#include "quern/models/scoring.hpp"
#include "support/families.hpp"

namespace quern::test::shared_prefix {

/// Nested starts, a repeat, a sample that is the start of another, one with no label, and packed documents.
std::vector<Sample> branching_samples() {
  const std::vector<TokenId> prompt = random_ids(13, 11, 1);
  std::vector<TokenId> longer = prompt;
  longer.insert(longer.end(), {3, 1, 4});
  const auto reply = [](const std::vector<TokenId>& start, std::vector<TokenId> ids) {
    return reply_sample(start, ids);
  };
  return {reply(longer, {1, 5, 9}), reply(prompt, {2, 6}),       reply(random_ids(5, 11, 2), {5, 3}),
          reply(prompt, {3, 1}),    reply(longer, {8, 9, 7, 9}), reply(prompt, {2, 6}),
          reply(prompt, {}),        reply(prompt, {7}),          {{1, 2, 3, 1, 2}, {2, 3, 4, 2, 5}, {0, 1, 2, 0, 1}}};
}

/// A model of a user's, which scores only whole batches.
template <Backend B>
struct Plain {
  Decoder<B> model;
  B& backend() const { return model.backend(); }
  std::vector<Parameter<B>> parameters() const { return model.parameters(); }
  Index vocab() const { return model.vocab(); }
  Loss<B> loss(const Batch& batch) const { return model.loss(batch); }
  Tensor<B> log_probabilities(const Batch& batch, double temperature) const {
    return model.log_probabilities(batch, temperature);
  }
};

TEST_CASE("a tree has each shared token once") {
  const auto as_is = [](Index count) { return count; };
  const detail::PrefixTree tree(branching_samples(), 11, as_is);
  // The prompt, its longer form and two replies to that, one more token, the other prompt, and the documents.
  CHECK(tree.ids.size() == 13 + 3 + 2 + 3 + 1 + 6 + 3);
  CHECK(tree.labels.size() == 21);
  const std::vector apart{reply_sample(random_ids(20, 11, 1), std::vector{1}),
                          reply_sample(random_ids(20, 11, 2), std::vector{1})};
  CHECK(detail::PrefixTree(apart, 11, as_is).path_tokens.empty());
  CHECK_THROWS_WITH(detail::PrefixTree(apart, 5, as_is), ContainsSubstring("outside the vocabulary of 5"));
}

TEST_CASE("sharing changes no family's scores or gradients") {
  const Op<Reference> op;
  const std::vector<Sample> samples = branching_samples();
  for (bool recomputes = false; const DecoderConfig& config : every_family()) {
    INFO(name_of(config.family));
    Decoder<Reference> model = scrambled<Reference>(config, {.precision = DType::f64});
    model.recompute_activations(recomputes = !recomputes);
    const auto results = [&](const Tensor<Reference>& scores) {
      scores.backward(op.cast(normal_tensor(op, scores.shape(), 1), DType::f64));
      std::vector<double> all = scores.to_vector<double>();
      for (const auto& parameter : model.parameters()) {
        if (!parameter.frozen()) std::ranges::copy(parameter.gradient().to_vector<double>(), std::back_inserter(all));
        parameter.clear_gradient();
      }
      return all;
    };
    const auto expected = results(score_labels(Plain<Reference>{model}, samples, 0.7));
    CHECK(distance(results(score_labels(model, samples, 0.7)), expected) < 1e-11 * length(expected));
  }
}

TEST_CASE("a sample's score is the sum of its labels'") {
  const Decoder<Cpu> model = scrambled<Cpu>(every_family()[0]);
  const std::vector<Sample> samples = branching_samples();
  std::vector<float> expected;
  expected.reserve(samples.size());
  for (const auto& [inputs, labels, positions] : samples)
    expected.push_back(
        static_cast<float>(-model.loss(Batch{1, std::ssize(inputs), inputs, labels, positions}).sum.item()));
  CHECK(same_within_rounding(score_samples(model, samples).to_vector(), expected));
}

}  // namespace quern::test::shared_prefix
