// The output head's log-probabilities, with a cap on the logits and a temperature.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "quern/backend/cpu/array/math.hpp"
#include "quern/backend/cpu/cross_entropy.hpp"

namespace QUERN_CPU_NAMESPACE {

/// As score_row, for the scores `height` tanh(logit / cap). The gradient is that of the scores times tanh's slope.
inline RowLoss score_capped_row(float* logits, Index vocab, Index label, float cap, float height, bool with_gradient) {
  Floats maxima(-1.0F);
  const float inverse_cap = 1 / cap;
  for_each_vector(vocab, [&](auto vector) {
    const Floats squashed = arrays::tanh(vector.load(logits, -infinity) * inverse_cap);
    vector.store(logits, squashed);
    maxima = xsimd::max(maxima, squashed);
  });
  const float largest = xsimd::reduce_max(maxima);
  const float truth = label < vocab ? logits[label] : std::numeric_limits<float>::quiet_NaN();
  double total = 0;
  for (Index first = 0; first < vocab; first += 64 * lanes) {  // Short runs keep a large vocabulary's sum accurate.
    Floats sums(0.0F);
    for_each_vector(std::min(64 * lanes, vocab - first), [&, run = logits + first](auto vector) {
      const Floats squashed = vector.load(run, -infinity);
      const Floats power = bounded_exp((squashed - largest) * height);
      if (with_gradient) vector.store(run, power * xsimd::fnma(squashed, squashed, Floats(1.0F)));
      sums += power;
    });
    total += xsimd::reduce_add(sums);
  }
  if (label < vocab) logits[label] -= static_cast<float>(total * (1 - double{truth} * truth));
  return {(double{largest} - truth) * height + std::log(total), static_cast<float>(total)};
}

inline void execute(Context& context, const kernel::LinearLogProbabilities& work) {
  const Index vocab = work.weight.shape[0];
  const auto sharpness = static_cast<float>(1 / work.temperature), cap = static_cast<float>(work.cap);
  const bool with_gradient = work.x_gradient || work.weight_gradient;
  std::fill_n(host_data<float>(work.out), work.out.size(), 0.0F);
  score_head(context, {{}, work.x_gradient, work.weight_gradient, work.x, work.weight, work.labels},
             [&](Index row, float* logits, float* factor) {
               const Index label = host_data<std::int32_t>(work.labels)[row];
               if (cap == 0 && sharpness != 1) scale_run(logits, vocab, sharpness);
               const RowLoss result = cap > 0
                                          ? score_capped_row(logits, vocab, label, cap, cap * sharpness, with_gradient)
                                          : score_row(logits, vocab, label);
               host_data<float>(work.out)[row] = static_cast<float>(-result.loss);
               *factor = -(work.factors ? host_data<float>(work.factors)[row] : 1) * sharpness / result.total;
             });
}

}  // namespace QUERN_CPU_NAMESPACE
