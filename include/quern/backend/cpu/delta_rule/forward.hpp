// The gated delta rule: in chunks for training and prompts, and one token at a time for decoding.
#pragma once

#include <algorithm>
#include <cmath>
#include <deque>
#include <vector>

#include "quern/backend/cpu/delta_rule/chunk.hpp"

namespace QUERN_CPU_NAMESPACE {
namespace delta {

/// One worker's space, and its way through a head.
class Forward {
 public:
  Forward(Context& context, const kernel::GatedDeltaRule& work)
      : work_(work),
        in_(work.inputs),
        space_(context),
        chunk_(space_, in_),
        state_(space_.make(in_.key_size, in_.value_size())),
        rows_(space_.make(chunk_tokens, in_.value_size())) {}

  /// `held` is the head's stored state, if there is one.
  void run(const std::vector<Range>& documents, Index head, Matrix held) {
    // A few tokens would not repay copying the state.
    const bool in_place = held.data != nullptr && in_.length() < fewest_chunked;
    const Matrix state = in_place ? held : state_;
    for (const Range document : documents) {
      const bool goes_on = held.data != nullptr && !starts_document(in_, document.first);
      if (!goes_on) std::fill(state[0], state[in_.key_size], 0.0F);
      if (goes_on && !in_place) copy_state(held, state);
      for (Index first = document.first; first < document.last; first += chunk_tokens) {
        const Range tokens{first, std::min(first + chunk_tokens, document.last)};
        if (tokens.size() >= fewest_chunked) {
          run_chunk(tokens, head, state);
        } else {
          for (Index token = first; token < tokens.last; ++token) run_token(token, head, state);
        }
      }
    }
    if (held.data != nullptr && !in_place) copy_state(state, held);
  }

 private:
  static constexpr Index fewest_chunked = 4;

  void copy_state(Matrix from, Matrix to) const {
    for (Index row = 0; row < in_.key_size; ++row) std::copy_n(from[row], in_.value_size(), to[row]);
  }

  void store_out(Index token, Index head, const float* row) const {
    store_floats(work_.out, (token * in_.heads() + head) * chunk_.value_size, chunk_.value_size, row);
  }

  void run_chunk(Range tokens, Index head, Matrix state) {
    chunk_.load(tokens, head);
    chunk_.load_queries();
    chunk_.solve(state, rows_);
    chunk_.read_out(state, rows_);
    chunk_.advance(state, state);
    for (Index i = 0; i < tokens.size(); ++i) store_out(tokens.first + i, head, rows_[i]);
  }

  /// Two passes over the state, in the order of its memory: one reads it with the key and the query, and one writes.
  void run_token(Index token, Index head, Matrix state) const {
    const Index key_size = chunk_.key_size, size = chunk_.value_size, row = token * in_.channels();
    float *query = chunk_.queries[0], *key = chunk_.keys[0];
    float *correction = rows_[0], *prediction = rows_[1], *out = rows_[2];
    load_normalized(in_, row + in_.query_at(head), query_length(in_), query);
    load_normalized(in_, row + in_.key_at(head), 1, key);
    load_floats(in_.qkv, row + in_.value_at(head), size, correction);
    std::fill(rows_[1], rows_[3], 0.0F);
    for (Index i = 0; i < key_size; ++i) {
      if (i + rows_ahead < key_size) prefetch_run(state[i + rows_ahead], size);
      for_each_vector(size, [=, own = state[i], k = Floats(key[i]), q = Floats(query[i])](auto vector) {
        const Floats held = vector.load(own);
        vector.store(prediction, xsimd::fma(held, k, vector.load(prediction)));
        vector.store(out, xsimd::fma(held, q, vector.load(out)));
      });
    }
    const float decay = std::exp(host_data<float>(in_.log_decays)[token * in_.heads() + head]);
    add_scaled(correction, prediction, -decay, size);
    scale_run(correction, size, host_data<float>(in_.strengths)[token * in_.heads() + head]);
    scale_run(out, size, decay);
    add_scaled(out, correction, dot(query, key, key_size), size);
    store_out(token, head, out);
    for (Index i = 0; i < key_size; ++i) {
      for_each_vector(size, [=, own = state[i], k = Floats(key[i])](auto vector) {
        vector.store(own, xsimd::fma(vector.load(correction), k, vector.load(own) * decay));
      });
    }
  }

  const kernel::GatedDeltaRule& work_;
  const kernel::DeltaRuleInputs& in_;
  Matrices space_;
  Chunk chunk_;
  Matrix state_, rows_;
};

}  // namespace delta

inline void execute(Context& context, const kernel::GatedDeltaRule& work) {
  if (work.out.size() == 0) return;
  const kernel::DeltaRuleInputs& in = work.inputs;
  const Index heads = in.heads(), length = in.length();
  std::deque<delta::Forward> workers;
  for (int worker = 0; worker < context.threads.size(); ++worker) workers.emplace_back(context, work);
  // A stored state belongs to a whole sequence. Without one, each document is a task of its own.
  const std::vector<Range> documents =
      work.states ? std::vector<Range>() : delta::documents_in(in, {0, in.batch() * length});
  context.threads.for_each((work.states ? in.batch() : std::ssize(documents)) * heads, [&](Index task, int worker) {
    [[maybe_unused]] const FlushSubnormals flush;
    const Index item = task / heads, head = task % heads;
    if (!work.states) return workers[worker].run({documents[item]}, head, {});
    const Index slot = work.slots ? host_data<std::int32_t>(work.slots)[item] : item;
    float* held = host_data<float>(work.states) + (slot * heads + head) * in.key_size * in.value_size();
    workers[worker].run(delta::documents_in(in, {item * length, (item + 1) * length}), head, {held, in.value_size()});
  });
}

}  // namespace QUERN_CPU_NAMESPACE
