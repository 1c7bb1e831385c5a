// One gradient rule for an op with several results, on a tape whose nodes each have one.
#pragma once

#include <algorithm>
#include <concepts>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/tensor/ops/interface.hpp"

namespace quern::detail {

/// As Op::record. The rule gets every result's gradient: zeros where none arrived, and undefined for an integer result.
/// Each result hands its gradient to a shared node, which is older and so runs after them all.
template <Backend B, std::invocable<Backward<B>&, const std::vector<Tensor<B>>&> Rule>
std::vector<Tensor<B>> record_results(const Op<B>& op, std::string_view name, std::vector<Tensor<B>> results,
                                      const std::vector<Tensor<B>>& inputs, Rule rule) {
  if (std::ranges::none_of(inputs, [&](const Tensor<B>& input) { return op.records(input); })) return results;
  const auto arrived = std::make_shared<std::vector<Tensor<B>>>(results.size());
  std::vector<std::pair<Shape, DType>> types;
  types.reserve(results.size());
  for (const Tensor<B>& result : results) types.emplace_back(result.shape(), result.dtype());
  const Tensor<B> shared = op.record(name, op.zeros({}), inputs, [arrived, types, rule](Backward<B>& back) {
    std::vector<Tensor<B>> gradients = std::move(*arrived);
    for (std::size_t i = 0; i < types.size(); ++i) {
      if (!gradients[i] && is_float(types[i].second)) gradients[i] = back.op.zeros(types[i].first, types[i].second);
    }
    rule(back, gradients);
  });
  for (std::size_t i = 0; i < results.size(); ++i) {
    results[i] = op.record(name, std::move(results[i]), {shared}, [arrived, i](Backward<B>& back) {
      (*arrived)[i] = std::move(back.gradient);
      back.add(0, back.op.zeros({}));
    });
  }
  return results;
}

}  // namespace quern::detail
