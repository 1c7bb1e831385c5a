#include "quern/testing/primitives_only.hpp"
#include "support/tensors.hpp"

namespace quern::test::random_ops {

template <Backend B>
std::vector<std::vector<double>> draws(B& backend, std::uint64_t seed, std::uint64_t stream = 0) {
  const Op op(backend);
  op.seed(seed, stream);
  std::vector<std::vector<double>> all;
  for (const Tensor<B>& x : {op.random_bits({33}), op.random_uniform({40'001}), op.random_bernoulli({5, 7}, 0.3),
                             op.dropout(op.full({40'001}, 3, DType::bf16), 0.25)})
    all.push_back(x.template to_vector<double>());
  return all;
}

TEST_CASE("a seed gives the same numbers on every backend and at any thread count") {
  Cpu one({.threads = 1}), three({.threads = 3});
  PrimitivesOnly<Cpu> composed;
  const auto expected = draws(default_backend<Reference>(), 7);
  CHECK((draws(one, 7) == expected));
  CHECK((draws(three, 7) == expected));
  CHECK((draws(composed, 7) == expected));
  CHECK((draws(one, 8) != expected));
  CHECK((draws(one, 7, 1) != expected));
}

TEST_CASE("random tensors have their distributions' moments, and successive ones are uncorrelated") {
  Cpu cpu;
  const Op op(cpu);
  const Shape shape{1 << 18};
  // Within five standard errors, for a variable of this variance.
  const auto has_mean = [&](const Tensor<Cpu>& x, double mean, double variance) {
    return std::abs(op.mean(op.cast(x, DType::f32)).item() - mean) < 5 * std::sqrt(variance / 0x1p18);
  };
  const auto uniform = op.random_uniform(shape), normal = op.random_normal(shape);
  CHECK(op.min(uniform).item() >= 0);
  CHECK(op.max(uniform).item() < 1);
  CHECK(has_mean(uniform, 0.5, 1.0 / 12));
  CHECK(has_mean(normal, 0, 1));
  CHECK(has_mean(normal * normal, 1, 2));
  CHECK(has_mean(op.power(normal, 4), 3, 96));
  CHECK(has_mean(normal * op.random_normal(shape), 0, 1));
  CHECK(has_mean(normal * op.roll(normal, 1, 0), 0, 1));
  CHECK(has_mean(op.random_bernoulli(shape, 0.1), 0.1, 0.09));
  CHECK(has_mean(op.dropout(op.full(shape, 1), 0.2), 1, 0.25));
}

TEST_CASE("the innermost guard decides whether dropout is on") {
  Cpu cpu;
  const Op op(cpu);
  const auto drops = [&] { return op.min(op.dropout(op.full({100}, 1), 0.5)).item() == 0; };
  {
    const EvaluationMode evaluating(cpu);
    CHECK_FALSE(drops());
  }
  CHECK(drops());
  const NoGradients guard(cpu);
  CHECK_FALSE(drops());
  const TrainingMode training(cpu);
  CHECK(drops());
}

TEST_CASE("recomputed repeats its random numbers, nested too, and leaves the stream as it was") {
  const auto results = [](bool recomputes) {
    Cpu cpu;
    const Op op(cpu);
    const auto inner = [op](const Tensor<Cpu>& x) { return op.dropout(x * x, 0.5); };
    const auto outer = [=](const Tensor<Cpu>& x) {
      const auto noisy = x * op.random_normal(x.shape());
      return op.dropout(recomputes ? recomputed(noisy, inner) : inner(noisy), 0.25);
    };
    const auto x = normal_tensor(op, {64}, 1).tracked();
    const auto y = op.dropout(recomputes ? recomputed(x, outer) : outer(x), 0.1);
    op.sum(y).backward();
    return std::array{y.to_vector(), x.gradient().to_vector(), op.random_uniform({4}).to_vector()};
  };
  CHECK(results(true) == results(false));
}

}  // namespace quern::test::random_ops
