// A decoder's hidden states, head and log-probabilities.
#include <catch2/generators/catch_generators.hpp>

#include "support/tensors.hpp"

namespace quern::test::log_probabilities_of_models {

TEST_CASE("a decoder's log-probabilities are those of its hidden states and head, with any upstream weights") {
  const Op<Reference> op;
  Decoder<Reference> model(tiny_decoder, {.precision = DType::f64});
  // With a frozen head the fused kernel takes another path, and with trained rows the head is composed of ops.
  const int adapted = GENERATE(0, 1, 2);
  if (adapted > 0)
    model.add_adapter({.rank = 2, .tokens = adapted == 2 ? std::vector<TokenId>{3} : std::vector<TokenId>{}});
  Batch batch = random_batch(2, 5, 11);
  batch.labels[3] = ignored_label;
  const auto labels = op.upload(batch.labels, {2, 5, 1});
  const auto results = [&](const Tensor<Reference>& scores) {
    scores.backward(op.cast(normal_tensor(op, {2, 5}, 1), DType::f64));
    std::vector<double> all = scores.to_vector<double>();
    for (const auto& parameter : model.parameters()) {
      if (parameter.frozen()) continue;
      std::ranges::copy(parameter.gradient().to_vector<double>(), std::back_inserter(all));
      parameter.clear_gradient();
    }
    return all;
  };
  const auto every_id = op.log_softmax(model.head().multiply(model.hidden_states(batch)) / 0.7, -1);
  const auto picked = op.select(labels >= 0, op.take_along_axis(every_id, op.maximum(labels, 0), -1), 0);
  const auto expected = results(op.reshape(picked, {2, 5}));
  CHECK(distance(results(model.log_probabilities(batch, 0.7)), expected) < 1e-12 * length(expected));
  CHECK_THAT(op.sum(model.log_probabilities(batch)).item(), WithinRel(-model.loss(batch).sum.item(), 1e-12));
}

TEST_CASE("capped log-probabilities never hold all the logits") {
  Cpu cpu({.threads = 2});
  const Op op(cpu);
  constexpr Index rows = 4096, vocab = 4096;
  const auto x = normal_tensor(op, {rows, 8}, 1).tracked(), head = normal_tensor(op, {vocab, 8}, 2).tracked();
  op.linear_log_probabilities(x, head, op.iota({rows}, 0), {.cap = 30}).backward(normal_tensor(op, {rows}, 3));
  CHECK(cpu.memory().peak < bytes_of(DType::f32, rows * vocab) / 4);
}

}  // namespace quern::test::log_probabilities_of_models
