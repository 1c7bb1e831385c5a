// Checks an op's gradient rule against finite differences.
#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <iomanip>
#include <string>
#include <vector>

#include "quern/core/random.hpp"
#include "quern/tensor/op.hpp"

namespace quern {

/// The outcome of a check, which is true if it passed.
struct [[nodiscard]] CheckResult {
  std::string failure{};  ///< what was wrong; empty if nothing was

  explicit operator bool() const { return failure.empty(); }
};

/// The directions that check_gradients tries.
struct GradientCheckOptions {
  int directions = 2;  ///< random directions for each input, at four forward passes each
  std::uint64_t seed = 0;
};

namespace detail {

/// Normal draws, scaled to the root mean square of the finite values.
std::vector<double> direction_like(const std::vector<double>& values, Random& random);

/// A sum of products, and the sum of their magnitudes, which its rounding error is proportional to.
struct Projection {
  double value = 0, magnitude = 0;

  Projection(const std::vector<double>& values, const std::vector<double>& weights);
};

}  // namespace detail

/// Compares the tape's gradients of `function(inputs)` with central differences, along random directions. The tracked
/// inputs are checked, and must be f64, which Reference has; the others are constants. Elements of the result that are
/// not finite are left out. The inputs and their gradients are left as they were.
template <Backend B, std::invocable<const std::vector<Tensor<B>>&> Function>
CheckResult check_gradients(const Function& function, std::vector<Tensor<B>> inputs,
                            const GradientCheckOptions& options = {}) {
  bool any_tracked = false;
  for (Tensor<B>& input : inputs) {
    if (!input.is_tracked()) continue;
    detail::require(input.dtype() == DType::f64, "check_gradients: finite differences need f64, not ", input,
                    "; cast it on the Reference backend");
    input = input.tracked();
    any_tracked = true;
  }
  detail::require(any_tracked, "check_gradients: no input is tracked, so there is nothing to check");
  detail::require(options.directions > 0, "check_gradients: needs a direction or more, not ", options.directions);

  detail::RandomState& draws = std::ranges::find_if(inputs, &Tensor<B>::is_tracked)->backend().random_state();
  const detail::RandomState first_draws = draws;
  const Tensor<B> result = function(inputs);
  detail::require(result && result.dtype() == DType::f64, "check_gradients: the result must be f64, not ", result);
  const Op<B> op(result.backend());
  Random random(options.seed);
  std::vector<double> weights = op.template download<double>(result);
  if (!weights.empty() && std::none_of(weights.begin(), weights.end(), [](double x) { return std::isfinite(x); })) {
    return {"the result has no finite element"};
  }
  for (double& weight : weights) weight = std::isfinite(weight) ? random.normal() : 0;
  if (result.is_tracked()) result.backward(op.upload(weights, result.shape()));

  const NoGradients no_gradients(op.backend());
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    if (!inputs[index].is_tracked()) continue;
    const auto values = op.template download<double>(inputs[index]);
    const Tensor<B> gradient = inputs[index].gradient();
    for (int round = 0; round < options.directions; ++round) {
      const auto direction = detail::direction_like(values, random);
      const auto moved_by = [&](double step) {
        auto moved = values;
        for (std::size_t i = 0; i < moved.size(); ++i) moved[i] += step * direction[i];
        auto arguments = inputs;
        arguments[index] = op.upload(moved, inputs[index].shape());
        const detail::Replaced replay(draws, first_draws);  // so that dropout keeps its mask
        return detail::Projection(op.template download<double>(function(arguments)), weights);
      };
      // A step near the cube root of the unit roundoff balances truncation against rounding. The truncation error is
      // a third of the change that doubling the step makes. Rounding is allowed 256 roundoffs in each value.
      constexpr double step = 0x1p-17;
      const detail::Projection ahead = moved_by(step);
      const double slope = (ahead.value - moved_by(-step).value) / (2 * step);
      const double coarse_slope = (moved_by(2 * step).value - moved_by(-2 * step).value) / (4 * step);
      const detail::Projection taped(gradient ? op.template download<double>(gradient) : std::vector<double>(),
                                     direction);
      const double tolerance =
          2 * std::abs(slope - coarse_slope) + 256 * 0x1p-53 / step * (ahead.magnitude + taped.magnitude);
      if (std::isfinite(tolerance) && std::abs(taped.value - slope) <= tolerance) continue;
      return {detail::message(std::setprecision(12), "the gradient of input ", index, ", ", inputs[index],
                              ", gives the slope ", taped.value, " but finite differences give ", slope, " +- ",
                              tolerance, gradient ? "" : "; no gradient reached it")};
    }
  }
  return {};
}

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/testing/gradients-inl.hpp"
#endif
