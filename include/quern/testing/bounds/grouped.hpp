// Error bounds of the grouped products: those of each group's own product.
#pragma once

#include <algorithm>
#include <concepts>

#include "quern/backend/host/groups.hpp"
#include "quern/testing/bounds/arithmetic.hpp"

namespace quern::detail::conformance {

/// What is past all the groups is exact.
template <std::invocable<const RowGroup&> BoundsOf>
Bounds joined_bounds(const Array& sizes, Index rows, const Array& out, const BoundsOf& bounds_of) {
  Values all;
  for (const RowGroup& group : row_groups(sizes, rows)) {
    const Values own = bounds_of(group).front();
    all.insert(all.end(), own.begin(), own.end());
  }
  all.resize(out.size());
  return {all};
}

template <OneOf<kernel::GroupedMatmul, kernel::GroupedWeightGradient> K>
Bounds error_bounds(const K& work, const K& exact) {
  return joined_bounds(work.sizes, work.x.shape[0], work.out,
                       [&](const RowGroup& group) { return error_bounds(group.product(work), group.product(exact)); });
}

inline Bounds error_bounds(const kernel::GroupedQuantizedMatmul& work, const kernel::GroupedQuantizedMatmul& exact) {
  const auto of = [](const auto& product) { return error_bounds(product, product); };
  return joined_bounds(work.sizes, work.x.shape[0], work.out, [&](const RowGroup& group) {
    const Array out = group.rows(exact.out), x = group.rows(work.x);
    if (work.codes.codes && work.backward) return of(kernel::QuantizedMatmulBackward{out, x, group.matrix(work.codes)});
    if (work.codes.codes)
      return of(kernel::QuantizedMatmul{out, x, group.matrix(work.codes), {}, work.int8_activations});
    if (!work.backward) return of(kernel::BlockMatmul{out, x, group.matrix(work.blocks), work.int8_activations});
    // Expanding a weight rounds it once, and then comes the sum.
    const Index depth = x.shape[1];
    const Array weights =
        host_array(DType::f64, {depth, out.shape[1]}, reference::load_weights(group.matrix(work.blocks)));
    return Bounds{reference::multiply(magnitudes(x, static_cast<double>(depth + 2) * wide_roundoff(x)), false,
                                      magnitudes(weights), false, group.count, out.shape[1], depth)};
  });
}

}  // namespace quern::detail::conformance
