// Attention for one token at a time, where a block of queries would leave most lanes empty. Memory sets the pace: the
// keys that a token sees are cut into spans, a thread streams a span for all the heads, and the softmaxes are merged.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "quern/backend/cpu/attention/blocks.hpp"
#include "quern/backend/cpu/row_dots.hpp"
#include "quern/backend/cpu/softmax.hpp"

namespace QUERN_CPU_NAMESPACE {

/// The floats of a head that `add_weighted_rows` sums at once.
inline constexpr Index head_strip = 4 * lanes;

/// out[i] += the sum over j of weights[i, j] * rows[j], for rows of `size`, a multiple of `head_strip`.
template <int Rows, StoredFloat T>
[[gnu::noinline]] void add_weighted_rows(const float* weights, Index weight_stride, const StreamedRows<T>& rows,
                                         Index size, float* out) {
  const T* upcoming = rows.data + rows.ahead;
  for (Index column = 0; column < size; column += head_strip) {
    Floats sums[Rows][4];
#pragma GCC unroll 16
    for (int at = 0; at < Rows * 4; ++at)
      sums[at / 4][at % 4] = Floats::load_aligned(out + at / 4 * size + column + at % 4 * lanes);
    const T* row = rows.data + column;
    for (Index j = 0; j < rows.count; ++j, row += rows.stride, upcoming += head_strip) {
#pragma GCC unroll 4
      for (Index at = 0; at < head_strip; at += rows.line) __builtin_prefetch(upcoming + at);
      Floats factors[Rows];
#pragma GCC unroll 4
      for (int i = 0; i < Rows; ++i) factors[i] = weights[i * weight_stride + j];
#pragma GCC unroll 4
      for (int v = 0; v < 4; ++v) {
        const Floats streamed = load_widened(row + v * lanes);
#pragma GCC unroll 4
        for (int i = 0; i < Rows; ++i) sums[i][v] = xsimd::fma(factors[i], streamed, sums[i][v]);
      }
    }
#pragma GCC unroll 16
    for (int at = 0; at < Rows * 4; ++at)
      sums[at / 4][at % 4].store_aligned(out + at / 4 * size + column + at % 4 * lanes);
  }
}

class AttentionDecode {
 public:
  AttentionDecode(const kernel::Attention& work, const Array& pages, const float* queries, float* out)
      : work_(work),
        layout_(work, pages),
        queries_(queries),
        out_(out),
        padded_(round_up(layout_.size, head_strip)),
        block_(static_cast<Index>(std::bit_floor(
            std::clamp<std::size_t>(block_bytes / bytes_of(work.keys.dtype, row_stride()), 8, longest_block)))) {}

  void run(Context& context) const {
    std::vector<Span> spans;
    std::vector<Index> starts{0};  // of each token's spans
    Index longest = 0;
    for (Index token = 0; token < layout_.batch * layout_.rows; ++token) {
      const Range seen = seen_by(token);
      const Index parts = spans_of(seen.size());
      for (Index part = 0; part < parts; ++part) {
        const Range keys = part_of(seen.size(), seen.size() < 256 ? 4 : longest_block, parts, part);
        spans.push_back({token, {seen.first + keys.first, seen.first + keys.last}});
        longest = std::max(longest, keys.size());
      }
      starts.push_back(std::ssize(spans));
    }
    const Scratch results(context, layout_.heads * (padded_ + 2), std::ssize(spans));
    const WarmScratch scratch(context,
                              (layout_.heads + longest_block) * padded_ + layout_.heads * score_stride(longest));
    context.threads.for_each(std::ssize(spans), [&](Index task, int worker) {
      attend(spans[task], scratch.floats()[worker], results[task]);
    });
    for_each_range(context, std::ssize(starts) - 1, items_per_task(4 * layout_.heads * padded_),
                   [&](Index first, Index last, int) {
                     for (Index token = first; token < last; ++token)
                       merge(token, results, {starts[token], starts[token + 1]});
                   });
  }

 private:
  /// Each head takes a block of keys in turn, so the block and the next stay in the first-level cache.
  static constexpr Index block_bytes = 6 << 10;
  static constexpr Index longest_block = 32;

  struct Span {
    Index token;
    Range keys;
  };

  /// It depends on the token alone, so neither the threads nor the rest of the batch can change a result's bits.
  static Index spans_of(Index keys) {
    return keys < 32 ? std::min<Index>(keys, 1) : std::min<Index>(2 * ceil_div(keys, 512), 64);
  }
  static Index score_stride(Index keys) { return round_up(keys + 3, lanes); }
  Index row_stride() const { return layout_.kv_heads * layout_.size; }

  Range seen_by(Index token) const {
    const Index row = token % layout_.rows;
    const bool real = layout_.real_rows(token / layout_.rows, {row, row + 1}).size() > 0;
    return real ? layout_.visible(token / layout_.rows, row) : Range{0, 0};
  }

  /// Writes each head's unscaled sum of values [heads, padded], and then its largest score and its total weight.
  void attend(const Span& span, float* scratch, float* result) const {
    const Index heads = layout_.heads;
    const Index stride = score_stride(span.keys.size());
    Carver memory(scratch);
    float* queries = memory.take(heads * padded_);
    float* widened = memory.take(longest_block * padded_);
    float* scores = memory.take(heads * stride);
    prefetch_start(work_.keys, span);
    if (padded_ > layout_.size) std::fill_n(scratch, (heads + longest_block) * padded_, 0.0F);
    for (Index head = 0; head < heads; ++head) {
      const float* query = queries_ + (span.token * heads + head) * layout_.size;
      for_each_vector(layout_.size,
                      [&](auto vector) { vector.store(queries + head * padded_, vector.load(query) * layout_.scale); });
    }
    stream(work_.keys, span, widened, [&](auto shared, Index head, Index key, const auto& rows) {
      dot_rows<shared.value>(queries + head * padded_, padded_, rows, scores + head * stride + key, stride);
    });

    prefetch_start(work_.values, span);
    for (Index head = 0; head < heads; ++head) {
      float* own = scores + head * stride;
      std::fill(own + span.keys.size(), own + stride, -infinity);
      const Exponentials sums = exponentiate(own, round_up(span.keys.size(), lanes));
      result[heads * padded_ + 2 * head] = sums.largest;
      result[heads * padded_ + 2 * head + 1] = sums.total;
    }
    std::fill_n(result, heads * padded_, 0.0F);
    stream(work_.values, span, widened, [&](auto shared, Index head, Index key, const auto& rows) {
      add_weighted_rows<shared.value>(scores + head * stride + key, stride, rows, padded_, result + head * padded_);
    });
  }

  void prefetch_start(const Array& array, const Span& span) const {
    const Index place = layout_.key_at(span.token / layout_.rows, span.keys.first, 0);
    prefetch_bytes(arrays::Elements(array).address(place), block_bytes);
  }

  /// Calls visit(how many heads, the first head, the first key in the span, rows) for each block of keys or values and
  /// each few heads that share it. Rows of an awkward size are padded in `widened`.
  template <std::invocable<std::integral_constant<int, 1>, Index, Index, StreamedRows<float>> Visit>
  void stream(const Array& array, const Span& span, float* widened, const Visit& visit) const {
    const Index sequence = span.token / layout_.rows;
    for (Index key = span.keys.first, start = layout_.key_at(sequence, key, 0); key < span.keys.last;) {
      const Index count = std::min({block_, span.keys.last - key, layout_.left_in_page(key)});
      const Index ahead = key + count < span.keys.last ? layout_.key_at(sequence, key + count, 0) - start : 0;
      for (Index kv_head = 0; kv_head < layout_.kv_heads; ++kv_head) {
        const Index place = start + kv_head * layout_.size;
        const auto visit_group = [&](const auto& rows) {
          for_each_shared_rows(layout_.group, [&](Index first, auto shared) {
            visit(shared, kv_head * layout_.group + first, key - span.keys.first, rows);
          });
        };
        if (padded_ == layout_.size) {
          // The heads fetch the next block in the order of its addresses, which the processor's prefetcher then
          // follows.
          with_stored_float(array.dtype, [&]<StoredFloat T>(T) {
            visit_group(StreamedRows<T>{host_data<T>(array) + place, row_stride(), count,
                                        ahead + kv_head * (count - 1) * layout_.size, layout_.size});
          });
          continue;
        }
        for (Index j = 0; j < count; ++j)
          load_floats(array, place + j * row_stride(), layout_.size, widened + j * padded_);
        visit_group(StreamedRows<float>{widened, padded_, count, 0});
      }
      key += count;
      start += ahead;
    }
  }

  /// A token without spans is padding, and gets zeros.
  void merge(Index token, const Scratch& results, Range spans) const {
    const Index heads = layout_.heads;
    std::fill_n(out_ + token * heads * layout_.size, heads * layout_.size, 0.0F);
    for (Index head = 0; head < heads; ++head) {
      float* out = out_ + (token * heads + head) * layout_.size;
      const Index sums = heads * padded_ + 2 * head;
      float largest = -infinity;
      float total = 0;
      for (Index span = spans.first; span < spans.last; ++span) largest = std::max(largest, results[span][sums]);
      for (Index span = spans.first; span < spans.last; ++span) {
        const float fade = std::exp(results[span][sums] - largest);
        const float* part = results[span] + head * padded_;
        total += fade * results[span][sums + 1];
        for_each_vector(layout_.size, [&](auto vector) {
          vector.store(out, xsimd::fma(vector.load(part), Floats(fade), vector.load(out)));
        });
      }
      if (spans.size() > 0) scale_run(out, layout_.size, 1 / total);
      if (!work_.log_sum_exp) continue;
      host_data<float>(work_.log_sum_exp)[layout_.sum_at(token / layout_.rows, token % layout_.rows, head)] =
          spans.size() > 0 ? largest + std::log(total) : 0;
    }
  }

  const kernel::Attention& work_;
  AttentionLayout layout_;
  const float* queries_;
  float* out_;
  Index padded_;  // a head's size, up to a whole strip
  Index block_;   // in keys
};

}  // namespace QUERN_CPU_NAMESPACE
