// How attention is cut into blocks, and which keys a panel of queries sees.
//
// Scores are held transposed, a key to a row and a query to a lane, so the softmax never sums across a vector. Blocks
// of keys start at fixed positions, so a query's bits do not depend on which others it is taken with.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <utility>
#include <vector>

#include "quern/backend/cpu/floats.hpp"
#include "quern/backend/cpu/gemm/gemm.hpp"
#include "quern/backend/cpu/packed/tiles.hpp"
#include "quern/backend/cpu/row_dots.hpp"
#include "quern/tensor/kernels/fused.hpp"

namespace QUERN_CPU_NAMESPACE {

inline constexpr Index key_block = 16 * tile_rows;

/// The sizes and the mask of one Attention.
struct AttentionLayout {
  /// `page_table` is that of a PagedAttention.
  explicit AttentionLayout(const kernel::Attention& work, const Array& page_table = {})
      : mask(work.mask),
        batch(work.queries.shape[0]),
        rows(work.queries.shape[1]),
        heads(work.queries.shape[2]),
        size(work.queries.shape[3]),
        pages(host_data<std::int32_t>(page_table)),
        page_tokens(work.keys.shape[1]),
        ring_pages(page_table ? page_table.shape[1] : 1),
        kv_heads(work.keys.shape[2]),
        group(heads / kv_heads),
        padded_size(round_up(size, line_floats) | line_floats),
        scale(static_cast<float>(work.scale)) {}

  Index length(Index sequence) const { return mask.lengths ? host_data<std::int32_t>(mask.lengths)[sequence] : rows; }
  Index first_position(Index sequence) const { return mask.cached ? length(sequence) - rows : 0; }

  /// Those of the rows that are not padding.
  Range real_rows(Index sequence, Range among) const {
    const Index start = first_position(sequence);
    return {std::max(among.first, -start), std::min(among.last, length(sequence) - start)};
  }

  /// The positions that a real row sees.
  Range visible(Index sequence, Index row) const {
    const Index position = first_position(sequence) + row;
    Index reach = mask.window > 0 ? std::min(position, mask.window - 1) : position;
    if (mask.positions)
      reach = std::clamp<Index>(host_data<std::int32_t>(mask.positions)[sequence * rows + row], 0, reach);
    return {position - reach, position + 1};
  }

  Index query_at(Index sequence, Index row, Index head) const {
    return ((sequence * rows + row) * heads + head) * size;
  }
  /// A plain ring is a single page.
  Index page_of(Index sequence, Index position) const {
    if (pages != nullptr) return pages[sequence * ring_pages + position / page_tokens % ring_pages];
    return mask.slots ? host_data<std::int32_t>(mask.slots)[sequence] : sequence;
  }
  Index key_at(Index sequence, Index position, Index head) const {
    return ((page_of(sequence, position) * page_tokens + position % page_tokens) * kv_heads + head / group) * size;
  }
  /// How many keys from a position lie one after another.
  Index left_in_page(Index position) const { return page_tokens - position % page_tokens; }
  Index sum_at(Index sequence, Index row, Index head) const { return (sequence * heads + head) * rows + row; }

  const kernel::AttentionMask& mask;
  Index batch, rows, heads, size;
  const std::int32_t* pages;
  Index page_tokens, ring_pages, kv_heads, group;
  Index padded_size;  ///< an odd number of lines, so that rows spread over the sets of the cache
  float scale;
};

/// The products of one worker, whose operands are f32 in the cache. In bf16 and without a cache, they are rounded to
/// that where the processor is faster at it. The queries then carry no scale, which would round them a second time.
class AttentionProducts {
 public:
  AttentionProducts(const kernel::Attention& work, float* packing)
      : rounds_(has_fast_bf16 && work.queries.dtype == DType::bf16 && !work.mask.cached),
        scale_(static_cast<float>(work.scale)),
        packing_(packing) {}

  float query_factor() const { return rounds_ ? 1 : scale_; }

  /// As multiply_small. `of_queries` says that `b` is the queries, times their factor.
  template <bool Adds>
  void multiply(const MatrixView& a, const float* b, Index b_stride, Index rows, Index columns, Index depth, float* c,
                Index c_stride, bool of_queries = false) const {
    if (!has_fast_bf16 || !rounds_) return multiply_small<Adds>(a, b, b_stride, rows, columns, depth, c, c_stride);
    const Destination target{c, c_stride, Adds ? c : nullptr, of_queries ? scale_ : 1};
    packed::multiply_as_bf16(Part{packing_}, {a, {b, b_stride}, target, rows, columns, depth});
  }

 private:
  bool rounds_;
  float scale_;
  float* packing_;
};

/// The block of `keys` that starts at `first`.
inline Range keys_from(Index first, Range keys) {
  return {first, std::min(first - first % key_block + key_block, keys.last)};
}

/// Copies one head's keys or values as f32 rows [keys, padded_size], with zeros up to a whole vector. In place they
/// would lie too far apart to stay in the cache.
inline void gather_keys(const AttentionLayout& layout, const Array& array, Index sequence, Range keys, Index head,
                        float* rows) {
  const Index size = layout.size, whole = size / lanes * lanes, stride = layout.kv_heads * size;
  with_stored_float(array.dtype, [&]<StoredFloat T>(T) {
    for (Index key = keys.first; key < keys.last;) {
      const T* source = host_data<T>(array) + layout.key_at(sequence, key, head);
      const Index left = layout.left_in_page(key), last = std::min(key + left, keys.last);
      const T* next_page = host_data<T>(array) + layout.key_at(sequence, key + left, head);
      for (Index ahead = 2 * rows_ahead - left; key < last;
           ++key, ++ahead, source += stride, rows += layout.padded_size) {
        prefetch_bytes(ahead < 0 ? source + 2 * rows_ahead * stride : next_page + ahead * stride,
                       size * Index{sizeof(T)});
        for (Index at = 0; at < whole; at += lanes) load_widened(source + at).store_aligned(rows + at);
        for (Index at = whole; at < round_up(size, lanes); ++at)
          rows[at] = at < size ? static_cast<float>(source[at]) : 0;
      }
    }
  });
}

/// Up to `tile_columns` real rows of one head.
class QueryPanel {
 public:
  QueryPanel(const AttentionLayout& layout, Index sequence, Range rows, Index head)
      : count(rows.size()),
        columns(round_up(count, lanes)),
        place(layout.query_at(sequence, rows.first, head)),
        sum_place(layout.sum_at(sequence, rows.first, head)),
        keys(layout.visible(sequence, rows.first)),
        layout_(&layout),
        seen_by_all_(keys) {
    for (Index i = 0; i < columns; ++i) {
      const Range seen = layout.visible(sequence, rows.first + std::min(i, count - 1));
      first_[i] = static_cast<std::int32_t>(seen.first);
      last_[i] = static_cast<std::int32_t>(seen.last);
      keys = {std::min(keys.first, seen.first), seen.last};
      seen_by_all_.first = std::max(seen_by_all_.first, seen.first);
    }
  }

  /// Asks for the panel's rows of an array like the queries.
  void prefetch(const float* array) const {
    for (Index i = 0; i < count; ++i) prefetch_run(array + place + i * row_stride(), layout_->size);
  }

  /// Copies those rows, times `factor`, as [columns, padded_size] and as its transpose [size, tile_columns]. What lies
  /// past the real rows, and past the size up to a whole vector, is zero.
  void pack(const float* array, float factor, float* by_row, float* by_lane) const {
    const Index size = layout_->size, stride = layout_->padded_size;
    if (count < columns || size % lanes != 0) std::fill_n(by_row, columns * stride, 0.0F);
    for (Index i = 0; i < count; ++i) {
      const float* row = array + place + i * row_stride();
      for_each_vector(size, [&](auto vector) { vector.store(by_row + i * stride, vector.load(row) * factor); });
    }
    transpose_block(by_row, stride, columns, size, by_lane, tile_columns);
  }

  /// Writes [size, tile_columns] back as those rows.
  void unpack(const float* by_lane, float* array) const {
    transpose_block(by_lane, tile_columns, layout_->size, count, array + place, row_stride());
  }

  /// Sets to -infinity the scores [block, stride] of keys that a query does not see.
  void hide(Range block, float* scores, Index stride) const {
    if (block.first >= seen_by_all_.first && block.last <= seen_by_all_.last) return;
    for (Index key = block.first; key < block.last; ++key, scores += stride) {
      if (key >= seen_by_all_.first && key < seen_by_all_.last) continue;
      const Ints position(static_cast<std::int32_t>(key));
      for (Index at = 0; at < columns; at += lanes) {
        const auto seen =
            (position >= Ints::load_unaligned(first_ + at)) & (position < Ints::load_unaligned(last_ + at));
        const WholeVector vector{at};
        vector.store(scores,
                     xsimd::select(xsimd::batch_bool_cast<float>(seen), vector.load(scores), Floats(-infinity)));
      }
    }
  }

  Index count;
  Index columns;    ///< the count, up to a whole vector
  Index place;      ///< of the first row, in an array like the queries
  Index sum_place;  ///< and in the log-sum-exp
  Range keys;       ///< those that any of the rows sees; the others are never touched

 private:
  Index row_stride() const { return layout_->heads * layout_->size; }

  const AttentionLayout* layout_;
  Range seen_by_all_;
  std::int32_t first_[tile_columns]{}, last_[tile_columns]{};
};

/// The real ones of some rows, which start at a multiple of `tile_columns`.
struct QueryBlock {
  QueryBlock(const AttentionLayout& layout, Index sequence, Range rows, Index head) {
    const Range real = layout.real_rows(sequence, rows);
    panels.reserve(ceil_div(rows.size(), tile_columns));
    for (Index row = rows.first; row < rows.last; row += tile_columns) {
      const Range own = real.within({row, row + tile_columns});
      if (own.size() <= 0) continue;
      const Range seen = panels.emplace_back(layout, sequence, own, head).keys;
      keys = {panels.size() == 1 ? seen.first : std::min(keys.first, seen.first), seen.last};
    }
  }

  std::vector<QueryPanel> panels;
  Range keys{0, 0};  ///< those that any of the panels sees
};

/// Calls use(place, e^(score - shift)) for each of a column of `count` vectors of scores, in order.
template <std::invocable<WholeVector, Floats> Use>
[[gnu::always_inline]] inline void for_each_exponential(const float* column, Index count, Index stride, Floats shift,
                                                        const Use& use) {
  Index row = 0;
  for (; row + 4 <= count; row += 4) {
    Floats four[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) four[i] = WholeVector{(row + i) * stride}.load(column) - shift;
    bounded_exp(four);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) use(WholeVector{(row + i) * stride}, four[i]);
  }
  for (; row < count; ++row)
    use(WholeVector{row * stride}, bounded_exp(WholeVector{row * stride}.load(column) - shift));
}

inline void scale_column(float* column, Index count, Floats factor) {
#pragma GCC unroll 4
  for (Index i = 0; i < count; ++i) {
    const WholeVector vector{i * tile_columns};
    vector.store(column, vector.load(column) * factor);
  }
}

/// Hands out the consecutive parts of a worker's scratch memory.
class Carver {
 public:
  explicit Carver(float* memory) : next_(memory) {}
  float* take(Index count) { return std::exchange(next_, next_ + count); }

 private:
  float* next_;
};

}  // namespace QUERN_CPU_NAMESPACE
