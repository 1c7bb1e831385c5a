// The AdamW update rule.
#pragma once

#include <array>
#include <cmath>
#include <span>
#include <string_view>
#include <vector>

#include "quern/optim/rule.hpp"

namespace quern {

/// PyTorch's AdamW: decoupled decay first, bias correction, and eps outside the root.
struct AdamW {
  double lr = 3e-3;
  std::array<double, 2> betas{0.9, 0.95};
  double eps = 1e-8;
  double weight_decay = 0;

  friend bool operator==(const AdamW&, const AdamW&) = default;

  static constexpr std::string_view name = "adamw";
  static constexpr bool needs_matrices = false;
  static constexpr bool elementwise = true;
  static int affinity(Role /*role*/) { return 1; }

  static std::vector<StateSpec> state_for(const Shape& shape, DType dtype) {
    return {{"mean", shape, dtype}, {"variance", shape, dtype}, {"steps", {}, DType::i32}};
  }

  void check() const {
    detail::require_not_negative(name, "lr", lr);
    detail::require_not_negative(name, "weight_decay", weight_decay);
    for (const double beta : betas) detail::require_fraction(name, "each beta", beta, false);
    // With none, a weight whose gradient is zero would become 0 / 0.
    detail::require(eps >= 1e-37 && std::isfinite(eps), name, ": eps must be positive in f32, not ", eps);
  }

  template <Backend B>
  void update(const Op<B>& op, std::span<const UpdateSlot<B>> slots, const UpdateControls<B>& controls) const {
    const double rate = lr * controls.lr_scale;
    const std::vector<double> settings{
        rate, 1 - rate * weight_decay, 1 - betas[0], 1 - betas[1], std::log(betas[0]), std::log(betas[1]), eps};
    const auto array = [&](const Tensor<B>& tensor) { return op.input(name, tensor); };
    const DType dtype = controls.gradient_scale.dtype();
    kernel::AdamWUpdate work{{},
                             array(detail::upload_numbers(op, settings, {kernel::AdamWUpdate::setting_count}, dtype)),
                             array(controls.gradient_scale),
                             array(controls.enabled)};
    for (const auto& [weight, gradient, state, precision] : slots) {
      work.slots.push_back({array(weight), array(gradient), array(state[0]), array(state[1]), array(state[2])});
    }
    op.run(work);
  }
};

}  // namespace quern
