// Attention over a cache in pages. Only KvCache calls it, and that keeps the page tables valid.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "quern/tensor/ops/attention.hpp"

namespace quern::detail {

/// As Op::update_cache, for a pool and the pages [batch, width] of kernel::PagedAttention.
template <Backend B>
void update_pages(const Op<B>& op, const Tensor<B>& pool, const Tensor<B>& update, const Tensor<B>& lengths,
                  const Tensor<B>& pages) {
  constexpr std::string_view name = kernel::UpdatePages::name;
  const Array rows = op.input(name, update);
  require(is_float(rows.dtype) && rows.shape.rank() == 4 && rows.shape[0] == pages.shape()[0] &&
              rows.shape[2] == pool.shape()[2] && rows.shape[3] == pool.shape()[3],
          name, ": ", update, " does not fit ", pages.shape()[0], " sequences in the pool ", pool,
          ", which is [pages, tokens, heads, size]");
  op.modify(name, pool, [&](const Array& target) {
    op.run(kernel::UpdatePages{target, rows, op.input(name, lengths), op.input(name, pages)});
  });
}

/// As Op::sliding_attention_batch over a cache, likewise.
template <Backend B>
Tensor<B> paged_attention(const Op<B>& op, const Tensor<B>& queries, const Tensor<B>& keys, const Tensor<B>& values,
                          const Tensor<B>& lengths, const Tensor<B>& pages, Index window, std::optional<double> scale) {
  constexpr std::string_view name = kernel::PagedAttention::name;
  kernel::Attention work{{}, {}, op.input(name, queries), op.input(name, keys), op.input(name, values)};
  check_attention_shapes(work.queries, work.keys, work.values, true);
  require(queries.shape()[0] == pages.shape()[0], name, ": the queries ", queries, " are not those of ",
          pages.shape()[0], " sequences");
  require(!op.records(queries), name, ": attention over a cache has no gradient; run it under NoGradients");
  Tensor<B> out = op.empty(queries.shape(), queries.dtype());
  work.out = op.input(name, out);
  work.mask.window = std::min(window, pages.shape()[1] * keys.shape()[1]);
  work.mask.lengths = op.input(name, lengths);
  work.mask.cached = true;
  work.scale = scale.value_or(1 / std::sqrt(static_cast<double>(queries.shape()[3])));
  op.run(kernel::PagedAttention{std::move(work), op.input(name, pages)});
  return out;
}

}  // namespace quern::detail
