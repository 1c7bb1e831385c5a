// A loss as a sum and a count, and the cross-entropy and log-probabilities of an output head.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/nn/weight_matrix.hpp"

namespace quern {

/// A further part of a Loss, such as a penalty. Like the loss it is a sum over the tokens.
template <Backend B>
struct LossTerm {
  std::string name{};
  Tensor<B> sum{};
  double weight = 1;  ///< in what is minimised; 0 for a term that is only logged
};

/// A quantity that is only logged, such as a reward. A step reports the total of its sums over that of its counts.
template <Backend B>
struct Measure {
  std::string name{};  ///< its key in the metrics
  Tensor<B> sum{};
  Index count = 0;
};

/// The loss of some tokens. It stays a sum until the optimizer's step, which divides once by the tokens of all the
/// micro-batches: a mean of their means would weight the tokens unequally.
template <Backend B>
struct Loss {
  Tensor<B> sum{};
  Index count = 0;
  /// They train too, and are logged apart and unweighted. The loss that is reported is `sum` alone.
  std::vector<LossTerm<B>> terms{};
  std::vector<Measure<B>> measures{};
  std::optional<Index> tokens{};  ///< for the throughput, if `count` is of something else, such as pairs

  /// Adds the gradients to the parameters, and tells their optimizer the count.
  void backward() const {
    detail::require(count >= 0, "a loss cannot be over ", count, " tokens");
    Tensor<B> total = sum;
    for (const auto& [name, term, weight] : terms) {
      detail::require(!name.empty() && term && term.size() == 1, "a term of a loss needs a name and one number, not \"",
                      name, "\" and ", term);
      const Op<B> op(sum.backend());
      if (weight != 0) total = total + op.reshape(op.cast(term, sum.dtype()), sum.shape()) * weight;
    }
    detail::Tape<B>::backward(total, {}, count, sum);
  }

  /// Waits for the backend. It is 0 if no token counts.
  double mean() const { return sum.item() / static_cast<double>(std::max<Index>(count, 1)); }
};

namespace detail {

/// cap * tanh(logits / cap), or the logits if the cap is 0.
template <Backend B>
Tensor<B> capped(Tensor<B> logits, double cap) {
  const Op<B> op(logits.backend());
  return cap == 0 ? logits : op.multiply(op.tanh(op.divide(std::move(logits), cap)), cap);
}

/// Whether a head is one matrix of floats, which is what the fused kernels take.
template <Backend B>
bool is_plain_head(const WeightMatrix<B>& head) {
  return head.parameter() && !head.is_adapted();
}

/// How many rows' logits exist at once in a loss that is composed of ops.
inline Index logit_chunk(Index vocab) { return std::clamp<Index>((Index{1} << 23) / vocab, 64, 512); }

/// The cross-entropy [tokens] of any other head, composed of ops. The backward pass makes each chunk's logits again.
template <Backend B>
Tensor<B> composed_losses(std::string_view name, const WeightMatrix<B>& head, const Tensor<B>& x,
                          const Tensor<B>& labels, const HeadOptions& options, bool allows_int8) {
  require(x.rank() == 2 && labels.shape() == Shape{x.shape()[0]}, name, ": ", x, " does not fit the labels ", labels);
  check_head_options(name, options);
  const Op<B> op(x.backend());
  const DType wide = accumulator_of(x.dtype());
  const Index chunk = logit_chunk(head.shape()[0]);
  std::vector<Tensor<B>> parts{op.zeros({0, 1}, wide)};
  for (Index first = 0; first < labels.size(); first += chunk) {
    const Index count = std::min(chunk, labels.size() - first);
    const auto losses_of = [op, head, wide, options, allows_int8,
                            truth = op.reshape(op.slice(labels, 0, first, count), {count, 1})](const Tensor<B>& rows) {
      Tensor<B> logits = allows_int8 ? head.multiply(rows) : MatrixAccess<B>::multiply_without_int8(head, rows);
      if (logits.dtype() != wide) logits = op.cast(logits, wide);
      logits = capped(std::move(logits), options.cap);
      if (options.temperature != 1) logits = op.divide(std::move(logits), options.temperature);
      const Tensor<B> largest = op.max(logits.detached(), along_rows);
      logits = op.subtract(std::move(logits), largest);
      const Tensor<B> picked = op.take_along_axis(logits, op.maximum(truth, 0), 1);
      const Tensor<B> losses = op.log(op.sum(op.exp(std::move(logits)), along_rows)) - picked;
      return op.select(op.greater_equal(truth, 0), losses, 0);
    };
    parts.push_back(recomputed(op.slice(x, 0, first, count), losses_of));
  }
  return op.reshape(op.concat(parts, 0), labels.shape());
}

}  // namespace detail

/// The summed cross-entropy of rows [tokens, width] times a head, against i32 labels [tokens]. A negative label carries
/// no weight. All the logits never exist at once. A `cap` above 0 first turns each into cap * tanh(logit / cap).
template <Backend B>
Tensor<B> cross_entropy(const WeightMatrix<B>& head, const Tensor<B>& x, const Tensor<B>& labels, double cap = 0) {
  const Op<B> op(x.backend());
  // The capped kernel's fallback multiplies in f32, where the composed ops keep the head's type.
  const bool is_fused = cap == 0 || Runs<B, kernel::LinearLogProbabilities>;
  if (is_fused && detail::is_plain_head(head) && !head.multiplies_in_int8())
    return op.linear_cross_entropy(x, head.parameter()->value(), labels, {.cap = cap});
  if (cap == 0 && !head.is_adapted() && head.multiplies_in_int8())
    return detail::MatrixAccess<B>::loss_in_int8(head, x, labels);
  return op.sum(detail::composed_losses("cross_entropy", head, x, labels, {.cap = cap}, true));
}

/// The same with a softmax over only the `ids` [candidates] of a head of floats. Each label is a place among them.
template <Backend B>
Tensor<B> sampled_cross_entropy(const WeightMatrix<B>& head, const Tensor<B>& ids, const Tensor<B>& x,
                                const Tensor<B>& labels, double cap = 0) {
  detail::require(detail::is_plain_head(head), "a sampled softmax needs a head of floats with no adapter");
  if (cap == 0 && head.multiplies_in_int8())
    return detail::MatrixAccess<B>::loss_in_int8(head, x, labels, head.rows(ids));
  return Op<B>(x.backend()).linear_cross_entropy(x, head.rows(ids), labels, {.cap = cap});
}

/// Each label's log-probability [tokens] under a head, which is 0 for a negative label. The head never multiplies in
/// int8 here, since objectives take differences of these, which its errors would swamp.
template <Backend B>
Tensor<B> log_probabilities(const WeightMatrix<B>& head, const Tensor<B>& x, const Tensor<B>& labels,
                            const HeadOptions& options = {}) {
  const Op<B> op(x.backend());
  if (detail::is_plain_head(head)) return op.linear_log_probabilities(x, head.parameter()->value(), labels, options);
  return op.subtract(0, detail::composed_losses("log_probabilities", head, x, labels, options, false));
}

}  // namespace quern
