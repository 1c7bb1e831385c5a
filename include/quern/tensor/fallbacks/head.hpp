// The output head and its loss, composed of primitives.
#pragma once

#include <algorithm>
#include <vector>

#include "quern/tensor/fallbacks/support.hpp"
#include "quern/tensor/ops/elementwise.hpp"

namespace quern::kernel {

template <Backend B>
void fallback(const Op<B>& op, const CrossEntropy& work) {
  const Tensor<B> logits = detail::tensor_of(op, work.logits);
  const Tensor<B> labels = op.reshape(detail::tensor_of(op, work.labels), {logits.shape()[0], 1});
  const Tensor<B> scored = op.greater_equal(labels, 0);
  const Tensor<B> log_probabilities = logits - detail::log_sum_exp(op, logits);
  const Tensor<B> truth = op.cast(op.equal(op.iota({1, logits.shape()[1]}, 1), labels), logits.dtype());
  detail::store(op, work.losses, op.select(scored, op.negate(op.take_along_axis(log_probabilities, labels, 1)), 0));
  detail::store(op, work.logits, op.select(scored, op.exp(log_probabilities) - truth, 0));
}

template <Backend B>
void fallback(const Op<B>& op, const LinearLogProbabilities& work) {
  const Tensor<B> weight = detail::widened(op, work.weight);
  const Index rows = work.x.shape[0];
  const Index vocab = weight.shape()[0];
  const Index chunk = std::max<Index>((Index{1} << 24) / vocab, 1);  // bounds the logits that exist at once
  Tensor<B> weight_gradient = work.weight_gradient ? op.zeros(weight.shape(), weight.dtype()) : Tensor<B>();
  std::vector<Tensor<B>> scores, x_gradients;
  for (Index first = 0; first < rows; first += chunk) {
    const Index count = std::min(chunk, rows - first);
    const auto part_of = [&](const Array& array) { return op.slice(detail::tensor_of(op, array), 0, first, count); };
    const Tensor<B> labels = op.reshape(part_of(work.labels), {count, 1});
    const Tensor<B> scored = op.greater_equal(labels, 0);
    const Tensor<B> x = op.select(scored, op.cast(part_of(work.x), weight.dtype()), 0);
    Tensor<B> logits = op.matmul(x, weight, {.transpose_b = true});
    const Tensor<B> squashed = work.cap > 0 ? op.tanh(logits / work.cap) : Tensor<B>();
    if (squashed) logits = squashed * work.cap;
    if (work.temperature != 1) logits /= work.temperature;
    const Tensor<B> log_probabilities = logits - detail::log_sum_exp(op, logits);
    scores.push_back(op.select(scored, op.take_along_axis(log_probabilities, labels, 1), 0));
    if (!work.x_gradient && !work.weight_gradient) continue;

    const Tensor<B> truth = op.cast(op.equal(op.iota({1, vocab}, 1), labels), weight.dtype());
    Tensor<B> errors = truth - op.exp(log_probabilities);
    if (work.factors) errors = std::move(errors) * op.reshape(part_of(work.factors), {count, 1});
    if (work.temperature != 1) errors /= work.temperature;
    if (squashed) errors *= 1 - squashed * squashed;
    errors = op.select(scored, errors, 0);
    if (work.x_gradient) x_gradients.push_back(op.matmul(errors, weight));
    if (weight_gradient)
      weight_gradient = op.matmul(errors, x, {.transpose_a = true, .addend = std::move(weight_gradient)});
  }
  if (!scores.empty()) detail::store(op, work.out, op.concat(scores, 0));
  if (!x_gradients.empty()) detail::store(op, work.x_gradient, op.concat(x_gradients, 0));
  if (weight_gradient) detail::store(op, work.weight_gradient, weight_gradient);
}

template <Backend B>
void fallback(const Op<B>& op, const LinearCrossEntropy& work) {
  const Tensor<B> scores = op.empty(work.labels.shape, work.loss.dtype);
  const Tensor<B> signs = op.full(scores.shape(), -1, scores.dtype());
  fallback(op, LinearLogProbabilities{op.input(work.name, scores), work.x_gradient, work.weight_gradient, work.x,
                                      work.weight, work.labels, op.input(work.name, signs)});
  detail::store(op, work.loss, 0 - op.sum(scores));
}

}  // namespace quern::kernel
