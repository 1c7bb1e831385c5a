// The output head and its loss, with both gradients, a chunk of rows at a time.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include "quern/backend/cpu/array/drivers.hpp"
#include "quern/backend/cpu/floats.hpp"
#include "quern/backend/cpu/packed/tiles.hpp"
#include "quern/backend/cpu/softmax.hpp"
#include "quern/tensor/kernels/fused.hpp"

namespace QUERN_CPU_NAMESPACE {

struct RowLoss {
  double loss;
  float total;
};

/// Turns a row of logits into their gradient times the `total` that it returns.
inline RowLoss score_row(float* logits, Index vocab, Index label) {
  const bool known = label < vocab;
  const double truth = known ? logits[label] : std::numeric_limits<double>::quiet_NaN();
  const Exponentials sums = exponentiate(logits, vocab);
  if (known) logits[label] -= sums.total;
  return {sums.largest - truth + std::log(double{sums.total}), sums.total};
}

inline void execute(Context& context, const kernel::CrossEntropy& work) {
  const Index vocab = work.logits.shape[1];
  for_each_range(context, work.labels.size(), items_per_task(vocab), [&](Index first, Index last, int) {
    [[maybe_unused]] const FlushSubnormals flush;
    for (Index row = first; row < last; ++row) {
      float* logits = host_data<float>(work.logits) + row * vocab;
      const Index label = host_data<std::int32_t>(work.labels)[row];
      const RowLoss scored = label < 0 ? RowLoss{0, 1} : score_row(logits, vocab, label);
      host_data<float>(work.losses)[row] = static_cast<float>(scored.loss);
      label < 0 ? std::fill(logits, logits + vocab, 0.0F) : scale_run(logits, vocab, 1 / scored.total);
    }
  });
}

/// The products of a head's weights [vocab, width], in f32 or in bf16.
class Head {
 public:
  Head(Context& context, const Array& weights)
      : context_(context),
        weights_(weights.dtype == DType::bf16 ? weights : WideInput(context, weights).array()),
        vocab_(weights.shape[0]),
        width_(weights.shape[1]) {}

  /// Whether f32 factors are rounded to bf16.
  bool rounds() const { return has_fast_bf16 && weights_.dtype == DType::bf16; }

  /// Rows times the weights, or times their transpose.
  void multiply_rows(const MatrixView& rows, Index count, bool transposed, const Destination& c) const {
    const Index columns = transposed ? vocab_ : width_, depth = transposed ? width_ : vocab_;
    if (weights_.dtype == DType::f32) {
      const MatrixView matrix{host_data<float>(weights_), width_};
      return multiply(context_, {rows, transposed ? matrix.transposed() : matrix, c, count, columns, depth});
    }
    const packed::Bf16Factor matrix(packed::FloatRows::of(weights_, 0), columns, depth, transposed ? width_ : 1,
                                    transposed ? 1 : width_);
    packed::multiply_factors(context_, packed::Bf16Factor(rows, count, depth), matrix, c, count, columns);
  }

  void add_gradient(const MatrixView& errors, const MatrixView& inputs, Index count, const Destination& c) const {
    const Product product{errors.transposed(), inputs, c, vocab_, width_, count};
    rounds() ? packed::multiply_as_bf16(context_, product) : multiply(context_, product);
  }

 private:
  Context& context_;
  Array weights_;
  Index vocab_, width_;
};

/// Makes the logits of the labelled rows, and then the gradients. Between the two, score(row, logits, factor) replaces
/// a row's logits with their gradient over a factor, which it sets.
inline void score_head(Context& context, const kernel::LinearCrossEntropy& work,
                       arrays::Callback<Index, float*, float*> score) {
  const Head head(context, work.weight);
  const WideOutput x_gradient(context, work.x_gradient);
  const auto* labels = host_data<std::int32_t>(work.labels);
  const Index vocab = work.weight.shape[0];
  const Index width = work.weight.shape[1];
  Destination to_weight{host_data<float>(work.weight_gradient), width};

  std::vector<Index> scored;  // Rows without a label cost nothing.
  for (Index row = 0; row < work.labels.size(); ++row) {
    if (labels[row] >= 0) scored.push_back(row);
    if (labels[row] < 0 && work.x_gradient) std::fill_n(x_gradient.data() + row * width, width, 0.0F);
  }

  // A chunk pays for packing the whole head three times, so it is as large as 64 MiB of logits allows, within reason.
  const Index most_rows = std::clamp<Index>((Index{1} << 24) / vocab, 256, 512);
  const Index capacity = std::min(most_rows, work.labels.size());
  const Index stride =
      round_up(vocab, line_floats) | line_floats;  // An odd number of cache lines avoids set conflicts.
  const Scratch logit_memory(context, capacity * stride, 1);
  const Scratch row_memory(context, capacity * width, 2);
  float* logits = logit_memory[0];
  float* inputs = row_memory[0];
  float* pulled = row_memory[1];
  std::vector<float> factors(capacity);

  const Index chunks = std::max<Index>(ceil_div(std::ssize(scored), most_rows), 1);
  for (Index chunk = 0; chunk < chunks; ++chunk) {
    const Range part = part_of(std::ssize(scored), 1, chunks, chunk);
    const Index count = part.size();
    const auto for_each_row = [&](Index elements, const auto& body) {
      for_each_range(context, count, items_per_task(elements), [&](Index first, Index last, int) {
        for (Index i = first; i < last; ++i) body(i, scored[part.first + i]);
      });
    };
    for_each_row(width, [&](Index i, Index row) { load_floats(work.x, row * width, width, inputs + i * width); });
    head.multiply_rows({inputs, width}, count, true, {logits, stride});

    // A row's factor goes into the much narrower operands, unless they would then be rounded a second time.
    for_each_row(vocab, [&](Index i, Index row) {
      score(row, logits + i * stride, &factors[i]);
      if (head.rounds()) scale_run(logits + i * stride, vocab, std::exchange(factors[i], 1.0F));
      scale_run(inputs + i * width, width, factors[i]);
    });

    const MatrixView errors{logits, stride};
    if (work.x_gradient) {
      head.multiply_rows(errors, count, false, {pulled, width});
      for_each_row(width, [&](Index i, Index row) {
        for_each_vector(width, [&](auto vector) {
          vector.store(x_gradient.data() + row * width, vector.load(pulled + i * width) * factors[i]);
        });
      });
    }
    if (work.weight_gradient) head.add_gradient(errors, {inputs, width}, count, to_weight);
    to_weight = to_weight.accumulating();
  }
  x_gradient.finish();
}

inline void execute(Context& context, const kernel::LinearCrossEntropy& work) {
  std::vector<double> losses(work.labels.size());
  score_head(context, work, [&](Index row, float* logits, float* factor) {
    const RowLoss result = score_row(logits, work.weight.shape[0], host_data<std::int32_t>(work.labels)[row]);
    losses[row] = result.loss;
    *factor = 1 / result.total;
  });
  *host_data<float>(work.loss) = static_cast<float>(std::accumulate(losses.begin(), losses.end(), 0.0));
}

}  // namespace QUERN_CPU_NAMESPACE
