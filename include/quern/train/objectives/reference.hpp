// The model that DPO and GRPO keep close to, where that is the base of an adapter.
#pragma once

#include <algorithm>
#include <concepts>

#include "quern/models/model.hpp"
#include "quern/nn/module.hpp"

namespace quern::detail {

/// Whether an adapter is all that trains, so that the model without it never changes.
template <Model M>
bool trains_only_adapter(const M& model) {
  if constexpr (std::derived_from<M, Module<BackendOf<M>>>) {
    const auto own = model.attached_adapter().parameters();
    const auto is_fixed_or_own = [&](const auto& parameter) {
      return parameter.frozen() || std::ranges::count(own, parameter) > 0;
    };
    return !own.empty() && std::ranges::all_of(model.parameters(), is_fixed_or_own);
  } else {
    return false;
  }
}

/// `score()` of the base. Gradients stay on, though a frozen base records none, so that it multiplies in int8 when the
/// adapted model does. The two then round their weights alike.
template <Model M, std::invocable Score>
Tensor<BackendOf<M>> score_of_base(const M& model, const Score& score) {
  if constexpr (std::derived_from<M, Module<BackendOf<M>>>) {
    const WithoutAdapter base(model);
    const EvaluationMode no_dropout(model.backend());
    return score().detached();
  } else {
    fail("the model has no adapter");
  }
}

}  // namespace quern::detail
