// The activation functions and the causal convolution.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "quern/backend/reference/arithmetic.hpp"
#include "quern/tensor/kernels/fused.hpp"

namespace quern::detail::reference {

inline double softplus(double x) { return larger(x, 0) + std::log1p(std::exp(-std::abs(x))); }
inline double normal_cdf(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }

inline double apply(kernel::Activate::Kind kind, double x) {
  using Kind = kernel::Activate::Kind;
  switch (kind) {
    case Kind::relu: return x <= 0 ? 0 : x;
    case Kind::relu_squared: return x <= 0 ? 0 : x * x;
    case Kind::silu: return x * sigmoid(x);
    case Kind::softplus: return softplus(x);
    case Kind::log_sigmoid: return -softplus(-x);
    default: return x * normal_cdf(x);
  }
}

inline double gradient_of(kernel::Activate::Kind kind, double gradient, double x) {
  using Kind = kernel::Activate::Kind;
  switch (kind) {
    case Kind::relu: return x <= 0 ? 0 : gradient;
    case Kind::relu_squared: return x <= 0 ? 0 : 2 * x * gradient;
    case Kind::silu: return gradient * sigmoid(x) * (1 + x * sigmoid(-x));
    case Kind::softplus: return gradient * sigmoid(x);
    case Kind::log_sigmoid: return gradient * sigmoid(-x);
    default: return gradient * (normal_cdf(x) + x * std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi));
  }
}

inline void execute(const kernel::Activate& work) {
  for (Index at = 0; at < work.x.size(); ++at) store(work.out, at, apply(work.kind, load(work.x, at)));
}

inline void execute(const kernel::ActivateBackward& work) {
  for (Index at = 0; at < work.x.size(); ++at)
    store(work.x_gradient, at, gradient_of(work.kind, load(work.gradient, at), load(work.x, at)));
}

/// Calls visit(output, input, weight) with the places of each product of a convolution.
template <std::invocable<Index, Index, Index> Visit>
void for_each_tap(const Array& x, const Array& weight, const Array& positions, const Visit& visit) {
  const Index length = x.shape[1], channels = x.shape[2], taps = weight.shape[1];
  for (Index at = 0; at < x.size(); ++at) {
    const Index token = at / channels;
    const Index position = positions ? std::max<Index>(load_integer(positions, token), 0) : length;
    for (Index distance = 0; distance <= std::min({taps - 1, token % length, position}); ++distance)
      visit(at, at - distance * channels, at % channels * taps + taps - 1 - distance);
  }
}

inline void execute(const kernel::CausalConvolution& work) {
  std::vector<double> sums(work.x.size());
  for (Index at = 0; work.bias && at < work.x.size(); ++at) sums[at] = load(work.bias, at % work.bias.size());
  for_each_tap(work.x, work.weight, work.positions, [&](Index output, Index input, Index tap) {
    sums[output] += load(work.x, input) * load(work.weight, tap);
  });
  store_all(work.out, sums);
}

inline void execute(const kernel::CausalConvolutionBackward& work) {
  std::vector<double> x_gradient(work.x.size()), weight_gradient(work.weight.size());
  for_each_tap(work.x, work.weight, work.positions, [&](Index output, Index input, Index tap) {
    x_gradient[input] += load(work.gradient, output) * load(work.weight, tap);
    weight_gradient[tap] += load(work.gradient, output) * load(work.x, input);
  });
  store_all(work.x_gradient, x_gradient);
  store_all(work.weight_gradient, weight_gradient);
}

}  // namespace quern::detail::reference
