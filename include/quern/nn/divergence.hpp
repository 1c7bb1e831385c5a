// The KL divergence between the predictions of two output heads, a chunk of rows at a time.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <tuple>
#include <utility>
#include <vector>

#include "quern/nn/loss.hpp"
#include "quern/tensor/fallbacks/support.hpp"

namespace quern {

/// Forward, the student must cover all that the teacher might say. Reverse, it must say nothing that the teacher would
/// not.
enum class KlDirection : std::uint8_t { forward, reverse };

/// The loss of a token is (1 - label_weight) temperature^2 KL + label_weight cross-entropy.
struct DivergenceOptions {
  KlDirection direction = KlDirection::forward;
  double temperature = 1;  ///< divides both heads' logits, for the KL alone
  double label_weight = 0;
};

/// A head, the rows [tokens, width] that it multiplies, and the cap on its logits, if any.
template <Backend B>
struct HeadInput {
  WeightMatrix<B> head;
  Tensor<B> rows{};
  double cap = 0;
};

/// Sums over the tokens. Only `loss` has a gradient.
template <Backend B>
struct Divergence {
  Tensor<B> loss{}, kl{}, cross_entropy{};
};

namespace detail {

inline void check_divergence_options(const DivergenceOptions& options) {
  check_head_options("distillation", {.temperature = options.temperature});
  require(options.label_weight >= 0 && options.label_weight <= 1, "`label_weight` must be from 0 to 1, not ",
          options.label_weight);
}

/// The logits of the first `vocab` ids, before any cap, in f32 or better.
template <Backend B>
Tensor<B> wide_logits(const WeightMatrix<B>& head, const Tensor<B>& rows, Index vocab) {
  const Op<B> op(rows.backend());
  const DType wide = accumulator_of(rows.dtype());
  Tensor<B> logits = is_plain_head(head)
                         ? op.matmul(rows, head.parameter()->value(), {.transpose_b = true, .dtype = wide})
                         : MatrixAccess<B>::multiply_without_int8(head, rows);
  if (logits.dtype() != wide) logits = op.cast(logits, wide);
  return vocab < head.shape()[0] ? op.slice(logits, 1, 0, vocab) : logits;
}

/// One chunk's sums, off the tape, and the loss's gradient for the student's logits if it is wanted.
template <Backend B>
std::pair<Divergence<B>, Tensor<B>> divergence_of_chunk(Tensor<B> logits, double cap, const HeadInput<B>& teacher,
                                                        const Tensor<B>& labels, const DivergenceOptions& options,
                                                        bool wants_gradient) {
  const NoGradients no_gradients(logits.backend());
  const Op<B> op(logits.backend());
  const auto& [direction, temperature, label_weight] = options;
  const auto softened = [&](Tensor<B> scores) {
    return op.log_softmax(
        options.temperature == 1 ? std::move(scores) : op.divide(std::move(scores), options.temperature), 1);
  };
  const Tensor<B> counted = op.cast(op.greater_equal(labels, 0), logits.dtype()), truth = op.maximum(labels, 0);
  Tensor<B> theirs = capped(wide_logits(teacher.head, teacher.rows, logits.shape()[1]), teacher.cap);
  theirs = softened(theirs.dtype() == logits.dtype() ? std::move(theirs) : op.cast(theirs, logits.dtype()));
  logits = capped(std::move(logits), cap);
  const Tensor<B> slope = cap > 0 && wants_gradient ? 1 - logits * logits / (cap * cap) : Tensor<B>();
  const Tensor<B> sharp = temperature == 1 ? Tensor<B>() : op.log_softmax(logits, 1);
  Tensor<B> ours = softened(std::move(logits));
  const Tensor<B> cross_entropy = op.negate(op.sum(op.take_along_axis(sharp ? sharp : ours, truth, 1) * counted));

  const bool is_forward = direction == KlDirection::forward;
  Tensor<B> log_ratio = is_forward ? theirs - ours : ours - theirs;
  const Tensor<B> student = op.exp(std::move(ours));
  Tensor<B> weights = is_forward ? op.exp(std::move(theirs)) : student;
  const Tensor<B> by_row = op.sum(weights * log_ratio, along_rows), kl = op.sum(by_row * counted);
  const double share = (1 - label_weight) * temperature;
  Divergence<B> sums{kl * (share * temperature) + cross_entropy * label_weight, kl, cross_entropy};
  if (!wants_gradient) return {sums, {}};

  Tensor<B> errors = is_forward ? op.subtract(student, std::move(weights))
                                : op.multiply(op.subtract(std::move(log_ratio), by_row), student);
  errors = op.multiply(std::move(errors), counted * share);
  if (label_weight > 0) {
    errors = op.add(std::move(errors), op.multiply(sharp ? op.exp(sharp) : student, counted * label_weight));
    errors = op.scatter_add(std::move(errors), truth, counted * -label_weight, 1);
  }
  return {sums, slope ? op.multiply(std::move(errors), slope) : errors};
}

/// Puts a scalar on the tape, given its gradient for each input that is tracked.
template <Backend B>
Tensor<B> with_gradients(Tensor<B> loss, const std::vector<Tensor<B>>& inputs, std::vector<Tensor<B>> gradients) {
  const Op<B> op(loss.backend());
  return op.record("divergence", std::move(loss), inputs, [known = std::move(gradients)](Backward<B>& back) mutable {
    for (int i = 0; i < std::ssize(known); ++i) {
      if (!back.needs(i)) continue;
      const Tensor<B> factor = back.op.cast(back.gradient, known[i].dtype());
      back.add(i, back.op.multiply(std::move(known[i]), factor));
    }
  });
}

}  // namespace detail

/// Compares the two heads' predictions at each row whose i32 label [tokens] is not negative. All the logits of neither
/// ever exist at once. If one head has more rows than the other, they are taken for padding and left out.
template <Backend B>
Divergence<B> divergence(const HeadInput<B>& student, const HeadInput<B>& teacher, const Tensor<B>& labels,
                         const DivergenceOptions& options = {}) {
  detail::check_divergence_options(options);
  const Tensor<B>& x = student.rows;
  const Index tokens = labels.size(), rows_of_head = student.head.shape()[0];
  detail::require(x.rank() == 2 && teacher.rows.rank() == 2 && x.shape()[0] == tokens &&
                      teacher.rows.shape()[0] == tokens && tokens > 0,
                  "divergence: ", x, " and ", teacher.rows, " do not fit the labels ", labels);
  const Op<B> op(x.backend());
  const DType wide = accumulator_of(x.dtype());
  const Index vocab = std::min(rows_of_head, teacher.head.shape()[0]), chunk = detail::logit_chunk(vocab);
  // A matrix of floats gets its gradients at once. Any other head makes its logits again in the backward pass.
  const Tensor<B> weights = detail::is_plain_head(student.head) ? student.head.parameter()->value() : Tensor<B>();
  std::vector<Tensor<B>> gradients{op.records(x) && weights ? op.empty(x.shape(), x.dtype()) : Tensor<B>(), {}};
  Divergence<B> total{op.zeros({}, wide), op.zeros({}, wide), op.zeros({}, wide)};
  for (Index first = 0; first < tokens; first += chunk) {
    const Index count = std::min(chunk, tokens - first);
    const auto compare =
        [options, cap = student.cap,
         part = HeadInput<B>{teacher.head, op.slice(teacher.rows.detached(), 0, first, count), teacher.cap},
         truth = op.reshape(op.slice(labels, 0, first, count), {count, 1})](Tensor<B> logits, bool wanted) {
          return detail::divergence_of_chunk(std::move(logits), cap, part, truth, options, wanted);
        };
    Divergence<B> sums;
    if (weights) {
      const bool trains_head = op.records(weights);
      const NoGradients no_gradients(op.backend());
      const Tensor<B> rows = op.slice(x, 0, first, count);
      Tensor<B> errors;
      std::tie(sums, errors) = compare(detail::wide_logits(student.head, rows, vocab), gradients[0] || trains_head);
      if (errors && vocab < rows_of_head) errors = op.pad(errors, 1, 0, rows_of_head - vocab);
      if (errors && errors.dtype() != x.dtype()) errors = op.cast(errors, x.dtype());
      if (gradients[0]) op.update_slice(gradients[0], op.matmul(errors, weights), 0, first);
      if (trains_head)
        gradients[1] = op.matmul(errors, rows, {.transpose_a = true, .addend = std::move(gradients[1]), .dtype = wide});
    } else {
      const auto sums_of = [op, compare, vocab, head = student.head](const std::vector<Tensor<B>>& rows) {
        const Tensor<B> logits = detail::wide_logits(head, rows[0], vocab);
        const auto [own, errors] = compare(logits.detached(), op.records(logits));
        return std::vector{detail::with_gradients<B>(own.loss, {logits}, {errors}), own.kl, own.cross_entropy};
      };
      const auto all = detail::recomputed_all(std::vector{op.slice(x, 0, first, count)}, sums_of);
      sums = {all[0], all[1], all[2]};
    }
    total = {total.loss + sums.loss, total.kl + sums.kl, total.cross_entropy + sums.cross_entropy};
  }
  if (weights) total.loss = detail::with_gradients<B>(std::move(total.loss), {x, weights}, std::move(gradients));
  return total;
}

}  // namespace quern
