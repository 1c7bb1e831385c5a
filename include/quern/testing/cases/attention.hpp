// Cases for attention over whole sequences and over ring caches. Its blocks are 64 rows.
#pragma once

#include "quern/tensor/ops/pages.hpp"
#include "quern/testing/cases/table.hpp"

namespace quern::detail::conformance {

struct AttentionCase {
  Shape queries{};
  Index kv_heads = 1;
  Index window = 0;
  std::vector<std::int32_t> lengths{};
  Index document = 0;  // the longest of the packed documents
  Index capacity = 0;  // of the cache
  std::optional<double> scale{};
  std::vector<std::int32_t> slots{};
  bool has_repeats = false;  // The first tokens of a document see only themselves, as those of a shared start do.

  std::string name() const {
    std::string text = "sliding_attention_batch";
    if (capacity > 0) text += " cached";
    if (window > 0) text += message(" window ", window);
    if (!lengths.empty()) text += " lengths";
    for (const std::int32_t length : lengths) text += message(' ', length);
    if (!slots.empty()) text += " slots";
    for (const std::int32_t slot : slots) text += message(' ', slot);
    if (document > 0) text += message(" documents up to ", document);
    if (has_repeats) text += " with repeats";
    return scale ? message(text, " scale ", *scale) : text;
  }

  bool is_small() const { return queries.size() < 999 && capacity < 64; }

  /// Normal values, with NaN in each row that holds no token.
  CaseInput padded(const Shape& shape, DType dtype, bool at_front = false) const {
    return {shape, dtype, [shape, at_front, counts = lengths](Random& random, Index at) {
              const Index token = at / (shape[2] * shape[3]);
              const Index row = at_front ? shape[1] - 1 - token % shape[1] : token % shape[1];
              return counts.empty() || row < counts[token / shape[1]] ? random.normal() : nan;
            }};
  }

  /// With slots, the last ring and some others belong to no sequence.
  CaseInput cache(DType dtype) const {
    AttentionCase by_ring = *this;
    if (!slots.empty()) by_ring.lengths.assign(*std::max_element(slots.begin(), slots.end()) + 2, 1);
    for (std::size_t i = 0; i < slots.size(); ++i) by_ring.lengths[slots[i]] = lengths[i];
    return by_ring.padded({std::ssize(by_ring.lengths), capacity, kv_heads, queries[3]}, dtype);
  }

  CaseInput positions() const {
    Random random(document);
    Values values;
    while (std::ssize(values) <= queries[0] * queries[1]) {
      const Index length = between(random, 1, std::max<Index>(document, 1));
      const Index repeats = has_repeats ? between(random, 0, length) : 0;
      for (Index at = 0; at < length; ++at) values.push_back(static_cast<double>(at < repeats ? 0 : at));
    }
    return listed({queries[0], queries[1]}, i32, values);
  }

  AttentionOptions<AnyBackend> options(const AnyOp& op, const AnyTensor& packed) const {
    return {window, document > 0 ? packed : AnyTensor(),
            lengths.empty() ? SequenceLengths<AnyBackend>() : op.sequence_lengths(lengths, slots), capacity > 0, scale};
  }
};

/// The result is multiplied by padded values, so that its gradient has NaN in the padding too.
[[gnu::cold]] inline void add_whole_sequences(Table& table, const AttentionCase& spec, DType dtype, bool gradients) {
  const CaseInput queries = spec.padded(spec.queries, dtype);
  CaseInput keys = spec.padded(spec.queries.with(2, spec.kv_heads), dtype);
  keys.tracked = gradients;
  table.add(spec.is_small() && (dtype == f32 ? gradients : spec.window == 3),
            spec.name() + when(!gradients, " without gradients"),
            {gradients ? tracked(queries) : queries, keys, keys, spec.positions(), queries},
            [spec](const AnyOp& op, Tensors& x) {
              return op.sliding_attention_batch(x[0], x[1], x[2], spec.options(op, x[3])) * x[4];
            });
}

[[gnu::cold]] inline void add_cached(Table& table, const AttentionCase& spec, DType dtype, DType cache_dtype) {
  const Shape keys = spec.queries.with(2, spec.kv_heads);
  const CaseInput cache = spec.cache(cache_dtype);
  const CaseInput update = spec.padded(keys, dtype, true);
  table.add_changing(spec.is_small() && dtype == f32, "update_cache and " + spec.name(),
                     {spec.padded(spec.queries, dtype, true), cache, cache, spec.positions(), update, update},
                     [spec](const AnyOp& op, Tensors& x) {
                       const auto options = spec.options(op, x[3]);
                       op.update_cache(x[1], x[4], options.lengths);
                       op.update_cache(x[2], x[5], options.lengths);
                       return op.sliding_attention_batch(x[0], x[1], x[2], options);
                     });
}

/// The rings lie in a pool, from its last page to its second.
[[gnu::cold]] inline void add_paged(Table& table, const AttentionCase& spec, Index page_tokens, DType cache_dtype) {
  const Index batch = spec.queries[0], width = ceil_div(spec.capacity, page_tokens), count = batch * width;
  const Index token_size = spec.kv_heads * spec.queries[3];
  const CaseInput pool{{count + 1, page_tokens, spec.kv_heads, spec.queries[3]},
                       cache_dtype,
                       [=, lengths = spec.lengths](Random& random, Index at) {
                         const Index listed_at = count - at / token_size / page_tokens;
                         const Index row = listed_at % width * page_tokens + at / token_size % page_tokens;
                         return listed_at < count && row < lengths[listed_at / width] ? random.normal() : nan;
                       }};
  const CaseInput pages{{batch, width}, i32, [count](Random&, Index at) { return static_cast<double>(count - at); }};
  const CaseInput update = spec.padded(spec.queries.with(2, spec.kv_heads), f32, true);
  table.add_changing(spec.is_small() && cache_dtype == f32, "update_pages and paged " + spec.name(),
                     {spec.padded(spec.queries, f32, true), pool, pool, pages, update, update},
                     [spec](const AnyOp& op, Tensors& x) {
                       const AnyTensor lengths = op.sequence_lengths(spec.lengths).tensor();
                       update_pages(op, x[1], x[4], lengths, x[3]);
                       update_pages(op, x[2], x[5], lengths, x[3]);
                       return paged_attention(op, x[0], x[1], x[2], lengths, x[3], spec.window, spec.scale);
                     });
}

[[gnu::cold]] inline void add_attention_cases(Table& table) {
  const std::vector<AttentionCase> whole{{{2, 7, 2, 8}, 2},
                                         {{1, 1, 1, 1}},
                                         {{2, 0, 2, 8}},
                                         {{0, 5, 2, 8}},
                                         {{2, 11, 4, 5}, 2, 3},
                                         {{1, 9, 3, 7}, 1, 1},
                                         {{1, 9, 2, 4}, 1, 1000},
                                         {{4, 9, 2, 6}, 1, 0, {9, 4, 0, 1}},
                                         {{2, 19, 2, 6}, 2, 0, {}, 7},
                                         {{2, 17, 4, 3}, 2, 3, {17, 12}, 6},
                                         {{1, 67, 1, 8}, 1, 0, {}, 0, 0, 12.0},
                                         {{1, 13, 1, 8}, 1, 0, {}, 0, 0, -0.5},
                                         {{1, 63, 2, 16}, 2},
                                         {{1, 64, 2, 64}, 1},
                                         {{2, 65, 3, 17}, 1},
                                         {{1, 129, 2, 33}, 2},
                                         {{1, 31, 2, 128}, 1},
                                         {{1, 19, 1, 257}},
                                         {{1, 193, 2, 8}, 1, 63},
                                         {{1, 193, 2, 8}, 1, 64},
                                         {{1, 193, 2, 8}, 1, 65},
                                         {{1, 263, 1, 15}, 1, 2},
                                         {{1, 263, 1, 16}, 1, 131},
                                         {{5, 131, 2, 8}, 1, 0, {63, 64, 65, 131, 0}},
                                         {{2, 197, 2, 8}, 2, 0, {}, 150},
                                         {{2, 131, 2, 8}, 1, 0, {}, 5},
                                         {{1, 23, 2, 4}, 1, 0, {}, 9, 0, {}, {}, true},
                                         {{1, 389, 2, 64}, 1, 0, {}, 200, 0, {}, {}, true},
                                         {{2, 197, 6, 12}, 2, 37, {190, 70}, 90}};
  for (const AttentionCase& spec : whole) {
    for (const bool gradients : {true, false}) add_whole_sequences(table, spec, f32, gradients);
    if (spec.window != 3 && spec.queries[1] != 65 && spec.queries[1] != 389 && spec.window != 37) continue;
    for (const DType dtype : {bf16, f16, f64}) add_whole_sequences(table, spec, dtype, true);
  }

  const std::vector<AttentionCase> cached{{{3, 1, 4, 8}, 2, 0, {1, 11, 0}, 0, 11},
                                          {{3, 1, 2, 5}, 1, 4, {13, 4, 2}, 0, 4},
                                          {{3, 5, 2, 6}, 2, 4, {3, 8, 21}, 0, 8},
                                          {{2, 4, 2, 4}, 1, 0, {9, 6}, 3, 13},
                                          {{2, 0, 2, 4}, 1, 0, {3, 0}, 0, 5},
                                          {{1, 1, 1, 1}, 1, 1, {7}, 0, 1},
                                          {{4, 1, 6, 64}, 2, 0, {63, 64, 65, 257}, 0, 257},
                                          {{1, 1, 9, 33}, 1, 0, {1031}, 0, 1100},
                                          {{2, 1, 2, 128}, 2, 65, {1000, 66}, 0, 65},
                                          {{2, 2, 4, 17}, 2, 100, {1000000, 131}, 0, 131},
                                          {{2, 65, 2, 16}, 1, 0, {65, 140}, 0, 149},
                                          {{3, 67, 4, 9}, 2, 63, {30, 129, 500}, 0, 129},
                                          {{1, 131, 1, 8}, 1, 5, {300}, 0, 137},
                                          {{1, 1, 2, 8}, 1, 0, {5}, 0, 7, {}, {2}},
                                          {{3, 3, 4, 4}, 2, 4, {2, 19, 6}, 0, 6, {}, {3, 0, 1}},
                                          {{3, 1, 9, 64}, 3, 0, {300, 17, 129}, 0, 300, {}, {1, 4, 0}},
                                          {{2, 70, 4, 16}, 2, 0, {70, 140}, 0, 149, {}, {2, 0}}};
  for (const AttentionCase& spec : cached) {
    for (const DType cache_dtype : {f32, f16, bf16}) add_cached(table, spec, f32, cache_dtype);
    add_cached(table, spec, bf16, bf16);
    if (!spec.slots.empty() || spec.document > 0) continue;
    add_paged(table, spec, 3, f32);
    add_paged(table, spec, 32, f16);
  }
}

}  // namespace quern::detail::conformance
