// One head's chunk of tokens, in the chunked form that docs/hybrid-models.md derives.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

#include "quern/backend/cpu/delta_rule/matrices.hpp"
#include "quern/backend/cpu/gemm/division.hpp"
#include "quern/tensor/kernels/delta_rule.hpp"

namespace QUERN_CPU_NAMESPACE::delta {

inline bool starts_document(const kernel::DeltaRuleInputs& in, Index token) {
  return in.positions && host_data<std::int32_t>(in.positions)[token] <= 0;
}

/// Some whole sequences, cut where a document starts. Chunks count from there, so packing changes no bit.
inline std::vector<Range> documents_in(const kernel::DeltaRuleInputs& in, Range tokens) {
  std::vector<Range> documents;
  for (Index token = tokens.first; token < tokens.last; ++token) {
    if (token % in.length() == 0 || starts_document(in, token)) documents.push_back({token, token});
    ++documents.back().last;
  }
  return documents;
}

/// Loads a query or a key with the given length, and returns what it was multiplied by.
inline float load_normalized(const kernel::DeltaRuleInputs& in, Index first, float length, float* target) {
  load_floats(in.qkv, first, in.key_size, target);
  const float factor = length / std::sqrt(dot(target, target, in.key_size) + static_cast<float>(in.eps));
  scale_run(target, in.key_size, factor);
  return factor;
}

inline float query_length(const kernel::DeltaRuleInputs& in) { return static_cast<float>(1 / std::sqrt(in.key_size)); }

using PerToken = std::array<float, chunk_tokens>;

struct Chunk {
  Chunk(Matrices& space, const kernel::DeltaRuleInputs& inputs)
      : in(inputs),
        key_size(in.key_size),
        value_size(in.value_size()),
        queries(space.make(chunk_tokens, key_size)),
        keys(space.make(chunk_tokens, key_size)),
        key_columns(space.make(key_size, chunk_tokens)),
        decays(space.make(chunk_tokens, chunk_tokens)),
        overlaps(space.make(chunk_tokens, chunk_tokens)),
        scores(space.make(chunk_tokens, chunk_tokens)),
        corrections(space.make(chunk_tokens, value_size)) {}

  /// The keys, their decays and their overlaps.
  void load(Range chunk, Index own_head) {
    tokens = chunk;
    head = own_head;
    count = chunk.size();
    for (Index i = 0; i < count; ++i) {
      const Index token = tokens.first + i, scalar = token * in.heads() + head;
      if (i + 2 < count) prefetch_row(token + 2, in.key_at(head), key_size);
      key_factors[i] = load_normalized(in, token * in.channels() + in.key_at(head), 1, keys[i]);
      strengths[i] = host_data<float>(in.strengths)[scalar];
      // Products of the tokens' own decays keep the low bits that differences of running sums would lose.
      const float decay = std::exp(host_data<float>(in.log_decays)[scalar]);
      since_start[i] = i == 0 ? decay : since_start[i - 1] * decay;
      if (i > 0) set_scaled(decays[i], decays[i - 1], decay, round_up(i, lanes));
      std::fill(decays[i] + i, decays[i] + round_up(i + 1, lanes), 1.0F);
    }
    transpose(key_columns, keys, count, key_size);
    set_lower_product(overlaps, keys, key_columns, decays, count, key_size, false);
    for (Index i = 1; i < count; ++i) scale_run(overlaps[i], round_up(i, lanes), -1);
  }

  /// The queries and their scores.
  void load_queries() {
    for (Index i = 0; i < count; ++i) {
      if (i + 2 < count) prefetch_row(tokens.first + i + 2, in.query_at(head), key_size);
      const Index first = (tokens.first + i) * in.channels() + in.query_at(head);
      query_factors[i] = load_normalized(in, first, query_length(in), queries[i]);
    }
    set_lower_product(scores, queries, key_columns, decays, count, key_size, true);
  }

  /// Finds each value less what the state predicts for its key, by forward substitution, and so the corrections.
  void solve(Matrix state, Matrix residuals) const {
    for (Index i = 0; i < count; ++i) prefetch_row(tokens.first + i, in.value_at(head), value_size);
    set_product(corrections, keys.view(), state, count, value_size, key_size);
    for (Index i = 0; i < count; ++i) {
      load_floats(in.qkv, (tokens.first + i) * in.channels() + in.value_at(head), value_size, residuals[i]);
      add_scaled(residuals[i], corrections[i], -since_start[i], value_size);
    }
    for (Index first = 0; first < count; first += tile_rows) {
      const Index last = std::min(first + tile_rows, count);
      add_product(residuals.from(first), overlaps.from(first).view(), corrections, last - first, value_size, first);
      for (Index i = first; i < last; ++i) {
        for (Index j = first; j < i; ++j) add_scaled(residuals[i], corrections[j], overlaps[i][j], value_size);
        set_scaled(corrections[i], residuals[i], strengths[i], value_size);
      }
    }
  }

  void read_out(Matrix state, Matrix out) const {
    set_product(out, queries.view(), state, count, value_size, key_size);
    scale_rows(out, out, since_start.data(), count, value_size);
    add_lower_times(out, scores, corrections, count, value_size);
  }

  /// Writes the state after the chunk, which may replace the one before it. It spends the corrections.
  void advance(Matrix before, Matrix after) const {
    for (Index row = 0; row < key_size; ++row) set_scaled(after[row], before[row], whole_decay(), value_size);
    scale_rows(corrections, corrections, until_end(), count, value_size);
    add_product(after, key_columns.view(), corrections, key_size, value_size, count);
  }

  float whole_decay() const { return since_start[count - 1]; }
  const float* until_end() const { return decays[count - 1]; }

  const kernel::DeltaRuleInputs& in;
  Index key_size, value_size;
  Range tokens{};
  Index head = 0, count = 0;
  PerToken strengths{}, since_start{}, query_factors{}, key_factors{};
  Matrix queries, keys, key_columns;
  Matrix decays;    ///< [i][j]: from after token j to after token i
  Matrix overlaps;  ///< minus key i times key j, decayed
  Matrix scores;    ///< query i times key j, decayed
  Matrix corrections;

 private:
  /// A head's rows lie too far apart for the processor to foresee.
  void prefetch_row(Index token, Index first, Index size) const {
    const std::byte* row = host_data(in.qkv) + bytes_of(in.qkv.dtype, token * in.channels() + first);
    prefetch_run(reinterpret_cast<const float*>(row), bytes_of(in.qkv.dtype, size) / 4);
  }
};

}  // namespace QUERN_CPU_NAMESPACE::delta
