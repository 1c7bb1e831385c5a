#include "quern/nn/divergence.hpp"

#include <catch2/generators/catch_generators.hpp>

#include "support/families.hpp"

namespace quern::test::divergence_of_heads {

TEST_CASE("the divergence and its gradients are those of the formula, over several chunks") {
  const Op<Reference> op;
  constexpr Index tokens = 530;
  DecoderConfig padded = tiny_decoder;
  padded.vocab = GENERATE(11, 13);
  Decoder<Reference> student = scrambled<Reference>(padded, {.precision = DType::f64});
  const Decoder<Reference> teacher(tiny_decoder, {.seed = 1, .precision = DType::f64});
  // A head that trains, one that is frozen, and one with trained rows each take another path.
  const int adapted = GENERATE(0, 1, 2);
  if (adapted > 0) student.add_adapter({.rank = 2, .tokens = std::vector<TokenId>(adapted - 1, 3)});
  const DivergenceOptions options = GENERATE(DivergenceOptions{}, DivergenceOptions{KlDirection::forward, 2, 0.25},
                                             DivergenceOptions{KlDirection::reverse, 1, 0.5});
  const double cap = options.temperature == 1 ? 0 : 1.5;
  const auto x = op.cast(normal_tensor(op, {tokens, 16}, 1), DType::f64).tracked();
  const auto y = op.cast(normal_tensor(op, {tokens, 16}, 2, 20), DType::f64);
  std::vector<TokenId> ids = random_ids(tokens, 11, 3);
  ids[7] = ids[520] = ignored_label;
  const auto labels = op.upload(ids, {tokens});
  const auto results = [&](const Tensor<Reference>& loss, const Tensor<Reference>& rows) {
    (loss * 3).backward();
    std::vector<double> all = rows.gradient().to_vector<double>();
    all.push_back(loss.item());
    for (const auto& parameter : student.parameters()) {
      if (parameter.gradient()) std::ranges::copy(parameter.gradient().to_vector<double>(), std::back_inserter(all));
      parameter.clear_gradient();
    }
    return all;
  };

  const auto again = x.detached().tracked(), column = op.reshape(labels, {tokens, 1});
  const auto logits = detail::capped(op.slice(student.head().multiply(again), 1, 0, 11), cap);
  const auto ours = op.log_softmax(logits / options.temperature, 1);
  const auto theirs =
      op.log_softmax(detail::capped(teacher.head().multiply(y), cap).detached() / options.temperature, 1);
  const auto terms =
      options.direction == KlDirection::forward ? op.exp(theirs) * (theirs - ours) : op.exp(ours) * (ours - theirs);
  const auto kl = op.sum(op.select(column >= 0, terms, 0));
  const auto usual =
      0 - op.sum(op.select(column >= 0, op.take_along_axis(op.log_softmax(logits, 1), op.maximum(column, 0), 1), 0));
  const auto expected = results(
      kl * ((1 - options.label_weight) * options.temperature * options.temperature) + usual * options.label_weight,
      again);

  const Divergence found = divergence<Reference>({student.head(), x, cap}, {teacher.head(), y, cap}, labels, options);
  CHECK(distance(results(found.loss, x), expected) < 1e-12 * length(expected));
  CHECK_THAT(found.kl.item(), WithinRel(kl.item(), 1e-12));
  CHECK_THAT(found.cross_entropy.item(), WithinRel(usual.item(), 1e-12));
  CHECK_FALSE(teacher.head().parameter()->gradient());
}

TEST_CASE("the divergence never holds all the logits of either head") {
  Cpu cpu({.threads = 2});
  const Op op(cpu);
  constexpr Index rows = 16384, vocab = 1024;
  Decoder<Cpu> model({.vocab = vocab, .layers = 1, .width = 8, .heads = 1}, {}, cpu);
  if (GENERATE(false, true)) model.add_adapter({.rank = 2, .tokens = {3}});
  const auto x = normal_tensor(op, {rows, 8}, 1).tracked();
  divergence<Cpu>({model.head(), x}, {model.head(), x * 2}, op.zeros({rows}, DType::i32)).loss.backward();
  CHECK(cpu.memory().peak < bytes_of(DType::f32, rows * vocab) / 2);
}

}  // namespace quern::test::divergence_of_heads
