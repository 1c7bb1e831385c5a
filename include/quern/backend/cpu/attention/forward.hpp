// Flash-style attention: a block of queries passes over the blocks of keys that it sees, with a running softmax.
#pragma once

#include <cmath>
#include <limits>

#include "quern/backend/cpu/attention/blocks.hpp"
#include "quern/backend/cpu/attention/decode.hpp"

namespace QUERN_CPU_NAMESPACE {

class AttentionForward {
 public:
  AttentionForward(const kernel::Attention& work, const Array& pages, const float* queries, float* out)
      : work_(work), layout_(work, pages), queries_(queries), out_(out), sums_(host_data<float>(work.log_sum_exp)) {}

  const AttentionLayout& layout() const { return layout_; }

  Index scratch_floats(Index rows) const {
    return (2 * key_block + tile_columns) * layout_.padded_size + key_block * tile_columns +
           ceil_div(rows, tile_columns) * panel_floats();
  }

  void attend_block(Index sequence, Range rows, Index head, float* scratch, const AttentionProducts& products) const {
    [[maybe_unused]] const FlushSubnormals flush;
    clear_padding(sequence, rows, head);
    const QueryBlock block(layout_, sequence, rows, head);
    Carver memory(scratch);
    float* keys = memory.take(key_block * layout_.padded_size);
    float* values = memory.take(key_block * layout_.padded_size);
    float* by_row = memory.take(tile_columns * layout_.padded_size);
    float* scores = memory.take(key_block * tile_columns);
    const auto for_each_panel = [&, first = memory.take(0)](const auto& body) {
      for (Index i = 0; i < std::ssize(block.panels); ++i)
        body(block.panels[i], progress_at(first + i * panel_floats()));
    };

    for_each_panel([&](const QueryPanel& panel, const Progress& progress) {
      if (&panel != &block.panels.back()) (&panel + 1)->prefetch(queries_);
      panel.pack(queries_, products.query_factor(), by_row, progress.queries);
      std::fill(progress.out, progress.largest, 0.0F);
      // Not -infinity, so that a query that sees nothing in its first block subtracts no infinity from another.
      std::fill_n(progress.largest, tile_columns, std::numeric_limits<float>::lowest());
    });
    for (Range part{0, block.keys.first}; part.last < block.keys.last;) {
      part = keys_from(part.last, block.keys);
      gather_keys(layout_, work_.keys, sequence, part, head, keys);
      gather_keys(layout_, work_.values, sequence, part, head, values);
      for_each_panel([&](const QueryPanel& panel, const Progress& progress) {
        const Range seen = part.within(panel.keys);
        const Index skipped = (seen.first - part.first) * layout_.padded_size;
        if (seen.size() > 0) attend(panel, progress, seen, keys + skipped, values + skipped, scores, products);
      });
    }
    for_each_panel([&](const QueryPanel& panel, const Progress& progress) { finish(panel, progress); });
  }

 private:
  /// A panel's queries and outputs [size, tile_columns], and its running softmax.
  struct Progress {
    float *queries, *out, *total, *largest;
  };

  Index panel_floats() const { return (2 * layout_.size + 2) * tile_columns; }
  Progress progress_at(float* start) const {
    Carver memory(start);
    const Index floats = layout_.size * tile_columns;
    return {memory.take(floats), memory.take(floats), memory.take(tile_columns), memory.take(tile_columns)};
  }

  void attend(const QueryPanel& panel, const Progress& progress, Range seen, const float* keys, const float* values,
              float* scores, const AttentionProducts& products) const {
    const Index size = layout_.size, stride = layout_.padded_size;
    products.multiply<false>({keys, stride}, progress.queries, tile_columns, seen.size(), panel.columns, size, scores,
                             tile_columns, true);
    panel.hide(seen, scores, tile_columns);
    for (Index at = 0; at < panel.columns; at += lanes) {
      const WholeVector vector{at};
      const Floats before = vector.load(progress.largest);
      const Floats raised = largest_in_column(scores + at, seen.size(), before);
      const Floats fade = bounded_exp(before - raised);
      const Floats added = exponentiate_column(scores + at, seen.size(), raised);
      vector.store(progress.largest, raised);
      vector.store(progress.total, xsimd::fma(vector.load(progress.total), fade, added));
      if (xsimd::any(before != raised)) scale_column(progress.out + at, size, fade);
    }
    products.multiply<true>({values, 1, stride}, scores, tile_columns, size, panel.columns, seen.size(), progress.out,
                            tile_columns);
  }

  void finish(const QueryPanel& panel, const Progress& progress) const {
    for (Index at = 0; at < panel.columns; at += lanes)
      scale_column(progress.out + at, layout_.size, divided(1.0F, WholeVector{at}.load(progress.total)));
    panel.unpack(progress.out, out_);
    for (Index i = 0; sums_ != nullptr && i < panel.count; ++i)
      sums_[panel.sum_place + i] = progress.largest[i] + std::log(progress.total[i]);
  }

  void clear_padding(Index sequence, Range rows, Index head) const {
    const Range real = layout_.real_rows(sequence, rows);
    for (Index row = rows.first; row < rows.last; ++row) {
      if (row >= real.first && row < real.last) continue;
      std::fill_n(out_ + layout_.query_at(sequence, row, head), layout_.size, 0.0F);
      if (sums_ != nullptr) sums_[layout_.sum_at(sequence, row, head)] = 0;
    }
  }

  static Floats largest_in_column(const float* column, Index count, Floats so_far) {
    Floats other = so_far;  // A second chain hides the latency.
    for (Index i = 0; i < count; i += 2) {
      so_far = xsimd::max(so_far, WholeVector{i * tile_columns}.load(column));
      other = xsimd::max(other, WholeVector{std::min(i + 1, count - 1) * tile_columns}.load(column));
    }
    return xsimd::max(so_far, other);
  }

  [[gnu::flatten]] static Floats exponentiate_column(float* column, Index count, Floats largest) {
    Floats total(0.0F);
    for_each_exponential(column, count, tile_columns, largest, [&](WholeVector vector, Floats weight) {
      vector.store(column, weight);
      total += weight;
    });
    return total;
  }

  const kernel::Attention& work_;
  AttentionLayout layout_;
  const float* queries_;
  float* out_;
  float* sums_;
};

inline void attend(Context& context, const kernel::Attention& work, const Array& pages) {
  if (work.out.size() == 0) return;
  const WideInput queries(context, work.queries);
  const WideOutput out(context, work.out);
  const AttentionForward attention(work, pages, queries.data(), out.data());
  const AttentionLayout& layout = attention.layout();
  if (layout.rows <= (work.mask.cached ? most_exact_rows : lanes / 4)) {
    AttentionDecode(work, pages, queries.data(), out.data()).run(context);
  } else {
    // A longer block of queries gathers its keys less often, and a shorter one spreads better over many threads.
    const Index heads = layout.batch * layout.heads;
    Index block = 256;
    while (block > tile_columns && heads * ceil_div(layout.rows, block) < Index{4} * context.threads.size()) block /= 2;
    const Scratch scratch(context, attention.scratch_floats(block));
    const PackingSpace packing(context);
    const Index blocks = ceil_div(layout.rows, block);
    context.threads.for_each(heads * blocks, [&](Index task, int worker) {
      const Index head = task % heads;
      const Index first = (blocks - 1 - task / heads) * block;  // the longest first
      attention.attend_block(head / layout.heads, {first, std::min(first + block, layout.rows)}, head % layout.heads,
                             scratch[worker], {work, packing[worker]});
    });
  }
  out.finish();
}

inline void execute(Context& context, const kernel::Attention& work) { attend(context, work, {}); }
inline void execute(Context& context, const kernel::PagedAttention& work) {
  attend(context, work.attention, work.pages);
}

/// Stores each real token of `work.update` in the page of the cache that page_of(sequence, position) gives.
template <std::invocable<Index, Index> PageOf>
void store_tokens(Context& context, const kernel::UpdateCache& work, const PageOf& page_of) {
  const WideInput update(context, work.update);
  const Index rows = work.update.shape[1];
  const Index page_tokens = work.cache.shape[1];
  const Index width = work.cache.shape.product(2, 4);
  for_each_range(context, work.update.shape[0] * rows, items_per_task(width), [&](Index first, Index last, int) {
    for (Index token = first; token < last; ++token) {
      const Index sequence = token / rows;
      const Index position = host_data<std::int32_t>(work.lengths)[sequence] - rows + token % rows;
      if (position < 0) continue;
      const Index row = page_of(sequence, position) * page_tokens + position % page_tokens;
      store_floats(work.cache, row * width, width, update.data() + token * width);
    }
  });
}

inline void execute(Context& context, const kernel::UpdateCache& work) {
  store_tokens(context, work, [&](Index sequence, Index /*position*/) -> Index {
    return work.slots ? host_data<std::int32_t>(work.slots)[sequence] : sequence;
  });
}

inline void execute(Context& context, const kernel::UpdatePages& work) {
  const Index width = work.pages.shape[1];
  store_tokens(context, {work.pool, work.update, work.lengths}, [&](Index sequence, Index position) -> Index {
    return host_data<std::int32_t>(work.pages)[sequence * width + position / work.pool.shape[1] % width];
  });
}

}  // namespace QUERN_CPU_NAMESPACE
