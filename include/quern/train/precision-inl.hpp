// The definitions for precision.hpp.
#pragma once

#include <algorithm>

#include "quern/core/compiled.hpp"
#include "quern/tensor/kernels/int8.hpp"
#include "quern/train/precision.hpp"
#include "quern/train/training_bytes.hpp"

namespace quern {
namespace detail {

/// The time of a step, as the FLOPs that an f32 product would do in it. The constants come from profiles on AVX2.
QUERN_INLINE double step_cost(Precision precision, const DecoderConfig& config, const StepSizes& step,
                              const ProductSpeeds& speeds) {
  constexpr double per_rounding = 100, per_activation = 100, per_update = 130, per_muon_weight_and_width = 13;
  const DecoderCounts counts(config, {.rank = 0});
  const auto width = static_cast<double>(config.width), layers = static_cast<double>(config.layers);
  const double tokens = static_cast<double>(step.tokens) * static_cast<double>(step.passes);
  const double weights = counts.hidden - counts.experts + counts.head, trained = step.adapts ? 0 : weights;
  const double active_share =
      static_cast<double>(config.experts.per_token) / static_cast<double>(std::max<Index>(config.experts.count, 1));
  const double activations =
      tokens * (layers * (7 * width + 3 * static_cast<double>(config.ffn)) + static_cast<double>(config.vocab));
  const double float_speed = activation_type(precision, speeds) == DType::bf16 ? speeds.bf16 : 1;

  const auto keys = static_cast<double>(config.window > 0 ? std::min(2 * config.window, step.length) : step.length);
  const double attention = 9 * tokens * (layers - static_cast<double>(config.recurrent_layers.size())) * keys *
                           static_cast<double>(config.heads * config.head_size);
  const double muon = step.muon && !step.adapts ? per_muon_weight_and_width * width * counts.hidden : 0;
  const double experts = (step.adapts ? 4 : 6) * tokens * active_share * counts.experts;  // never in int8
  // Muon takes half as many FLOPs again in bf16.
  const double rest = (attention + experts) / float_speed + muon / std::max(float_speed / 1.5, 1.0) +
                      per_activation * activations / 2 + per_update * (step.adapts ? 0 : weights + counts.experts);
  if (precision != Precision::int8) return rest + 2 * tokens * (2 * weights + trained) / float_speed;

  const auto padding = [](Index depth) {
    return static_cast<double>(round_up(depth, kernel::Int8Factor::run)) / static_cast<double>(depth);
  };
  const double products = 2 * tokens * (2 * weights * padding(config.width) + trained * padding(step.tokens));
  return rest + products / speeds.int8 + per_rounding * (activations + trained);
}

}  // namespace detail

QUERN_INLINE double expected_speedup(Precision precision, const DecoderConfig& sizes, const StepSizes& step,
                                     const ProductSpeeds& speeds) {
  detail::require(step.length > 0 && step.tokens > 0 && step.passes > 0 && speeds.bf16 > 0 && speeds.int8 > 0,
                  "expected_speedup: the sizes of a step and the speeds must be positive");
  const DecoderConfig config = sizes.resolved();
  return detail::step_cost(Precision::f32, config, step, speeds) / detail::step_cost(precision, config, step, speeds);
}

QUERN_INLINE Precision fastest_precision(const DecoderConfig& sizes, const StepSizes& step,
                                         const ProductSpeeds& speeds) {
  Precision best = Precision::f32;
  for (const Precision coarser : {Precision::bf16, Precision::int8}) {
    if (expected_speedup(coarser, sizes, step, speeds) > 1.1 * expected_speedup(best, sizes, step, speeds))
      best = coarser;
  }
  return best;
}

}  // namespace quern
