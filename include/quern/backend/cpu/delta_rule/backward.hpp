// The gradients of the gated delta rule. A worker goes through a document forward, keeping the state before each chunk,
// and then backward. `to_x` is the gradient of x.
#pragma once

#include <algorithm>
#include <deque>
#include <vector>

#include "quern/backend/cpu/delta_rule/chunk.hpp"

namespace QUERN_CPU_NAMESPACE {
namespace delta {

class Backward {
 public:
  /// `to_qkv` is the work's gradient of qkv in f32, and `longest` the most tokens in a document.
  Backward(Context& context, const kernel::GatedDeltaRuleBackward& work, float* to_qkv, Index longest)
      : work_(work),
        in_(work.inputs),
        to_qkv_(to_qkv),
        space_(context),
        states_(space_.make(ceil_div(longest, chunk_tokens) * key_size_, value_size_)),
        residuals_(space_.make(longest, value_size_)) {}

  void run(Range document, Index head) {
    const Index chunks = ceil_div(document.size(), chunk_tokens);
    const auto load = [&](Index number) {
      const Index first = document.first + number * chunk_tokens;
      chunk_.load({first, std::min(first + chunk_tokens, document.last)}, head);
    };
    const auto state = [&](Index number) { return states_.from(number * key_size_); };
    std::fill(states_[0], states_[key_size_], 0.0F);
    for (Index number = 0; number < chunks; ++number) {
      load(number);
      chunk_.solve(state(number), residuals_.from(number * chunk_tokens));
      if (number + 1 < chunks) chunk_.advance(state(number), state(number + 1));
    }
    std::fill(to_state_[0], to_state_[key_size_], 0.0F);
    for (Index number = chunks - 1; number >= 0; --number) {
      if (number + 1 < chunks) load(number);
      chunk_.load_queries();
      const Matrix residuals = residuals_.from(number * chunk_tokens);
      scale_rows(chunk_.corrections, residuals, chunk_.strengths.data(), chunk_.count, value_size_);
      find_values(residuals);
      find_through_states(state(number));
      find_within_chunk();
      store_queries_and_keys();
      if (number > 0) find_earlier_state();
    }
  }

 private:
  Index token_at(Index i) const { return chunk_.tokens.first + i; }
  float& scalar_of(const Array& array, Index i) const {
    return host_data<float>(array)[token_at(i) * in_.heads() + chunk_.head];
  }

  /// The gradients of the values and the strengths, by back substitution.
  void find_values(Matrix residuals) {
    const Index count = chunk_.count;
    for (Index i = 0; i < count; ++i)
      load_floats(work_.gradient, (token_at(i) * in_.heads() + chunk_.head) * value_size_, value_size_, to_out_[i]);
    set_product(to_values_, chunk_.keys.view(), to_state_, count, value_size_, key_size_);
    scale_rows(to_values_, to_values_, chunk_.until_end(), count, value_size_);
    add_upper_times(to_values_, chunk_.scores, to_out_, count, value_size_);
    for (Index first = (count - 1) / tile_rows * tile_rows; first >= 0; first -= tile_rows) {
      const Index last = std::min(first + tile_rows, count);
      if (last < count) {
        add_product(to_values_.from(first), chunk_.overlaps.transposed().from(first, last), to_values_.from(last),
                    last - first, value_size_, count - last);
      }
      for (Index i = last - 1; i >= first; --i) {
        for (Index j = i + 1; j < last; ++j)
          add_scaled(to_values_[i], to_values_[j], chunk_.overlaps[j][i], value_size_);
        scalar_of(work_.strength_gradient, i) = dot(to_values_[i], residuals[i], value_size_);
        scale_run(to_values_[i], value_size_, chunk_.strengths[i]);
        std::copy_n(to_values_[i], value_size_, to_qkv_ + token_at(i) * in_.channels() + in_.value_at(chunk_.head));
      }
    }
  }

  /// What the queries, keys and decays get by reading the state before the chunk, and by writing the one after it.
  /// A decay gets the terms whose spans cover it. Summing those, and not differences, keeps a tiny gradient exact.
  void find_through_states(Matrix state) {
    const Index count = chunk_.count;
    transpose(state_columns_, state, key_size_, value_size_);
    set_product(to_queries_, to_out_.view(), state_columns_, count, key_size_, value_size_);
    set_product(to_keys_, to_values_.view(), state_columns_, count, key_size_, value_size_);
    float reads = 0;
    for (Index i = count - 1; i >= 0; --i) {
      scale_run(to_queries_[i], key_size_, chunk_.since_start[i]);
      scale_run(to_keys_[i], key_size_, -chunk_.since_start[i]);
      reads += dot(to_queries_[i], chunk_.queries[i], key_size_) + dot(to_keys_[i], chunk_.keys[i], key_size_);
      scalar_of(work_.log_decay_gradient, i) = reads;
    }
    transpose(state_columns_, to_state_, key_size_, value_size_);
    set_product(written_, chunk_.corrections.view(), state_columns_, count, key_size_, value_size_);
    float writes = 0;
    for (Index row = 0; row < key_size_; ++row) writes += dot(state[row], to_state_[row], value_size_);
    writes *= chunk_.whole_decay();
    for (Index i = 0; i < count; ++i) {
      scalar_of(work_.log_decay_gradient, i) += writes;
      writes += chunk_.until_end()[i] * dot(written_[i], chunk_.keys[i], key_size_);
      add_scaled(to_keys_[i], written_[i], chunk_.until_end()[i], key_size_);
    }
  }

  /// What they get from the pairs of tokens in the chunk.
  void find_within_chunk() {
    const Index count = chunk_.count;
    transpose(correction_columns_, chunk_.corrections, count, value_size_);
    set_lower_product(to_scores_, to_out_, correction_columns_, ones_, count, value_size_, true);
    set_lower_product(to_overlaps_, to_values_, correction_columns_, ones_, count, value_size_, false);
    PerToken spans{};  // [j]: the terms of the pairs from token j to this one or a later one
    for (Index i = count - 1; i >= 0; --i) {
      for_each_vector(round_up(i + 1, lanes), [&](auto vector) {
        const Floats to_score = vector.load(to_scores_[i]), to_overlap = vector.load(to_overlaps_[i]);
        const Floats terms =
            xsimd::fma(to_score, vector.load(chunk_.scores[i]), to_overlap * vector.load(chunk_.overlaps[i]));
        vector.store(spans.data(), vector.load(spans.data()) + terms);
        vector.store(to_scores_[i], to_score * vector.load(chunk_.decays[i]));
        vector.store(to_overlaps_[i], -to_overlap * vector.load(chunk_.decays[i]));
      });
      scalar_of(work_.log_decay_gradient, i) += dot(spans.data(), ones_[0], i);
    }
    add_lower_times(to_queries_, to_scores_, chunk_.keys, count, key_size_);
    add_upper_times(to_keys_, to_scores_, chunk_.queries, count, key_size_);
    add_lower_times(to_keys_, to_overlaps_, chunk_.keys, count, key_size_);
    add_upper_times(to_keys_, to_overlaps_, chunk_.keys, count, key_size_);
  }

  /// Through their normalization. The heads that share them add up, in order.
  void store_queries_and_keys() const {
    const bool is_first = chunk_.head % (in_.heads() / in_.key_heads) == 0;
    const auto store = [&](float* to_scaled, const float* scaled, float squared_length, float factor, float* target) {
      add_scaled(to_scaled, scaled, -dot(to_scaled, scaled, key_size_) / squared_length, key_size_);
      (is_first ? set_scaled : add_scaled)(target, to_scaled, factor, key_size_);
    };
    for (Index i = 0; i < chunk_.count; ++i) {
      float* row = to_qkv_ + token_at(i) * in_.channels();
      store(to_queries_[i], chunk_.queries[i], 1 / static_cast<float>(key_size_), chunk_.query_factors[i],
            row + in_.query_at(chunk_.head));
      store(to_keys_[i], chunk_.keys[i], 1, chunk_.key_factors[i], row + in_.key_at(chunk_.head));
    }
  }

  /// It spends the gradients of the outputs and the values.
  void find_earlier_state() const {
    const Index count = chunk_.count;
    for (Index row = 0; row < key_size_; ++row) scale_run(to_state_[row], value_size_, chunk_.whole_decay());
    for (Index i = 0; i < count; ++i) {
      scale_run(to_out_[i], value_size_, chunk_.since_start[i]);
      scale_run(to_values_[i], value_size_, -chunk_.since_start[i]);
    }
    add_product(to_state_, chunk_.queries.transposed(), to_out_, key_size_, value_size_, count);
    add_product(to_state_, chunk_.key_columns.view(), to_values_, key_size_, value_size_, count);
  }

  /// Every row is the same one.
  Matrix make_ones() {
    float* row = space_.make(1, chunk_tokens).data;
    std::fill_n(row, chunk_tokens, 1.0F);
    return {row, 0};
  }

  const kernel::GatedDeltaRuleBackward& work_;
  const kernel::DeltaRuleInputs& in_;
  float* to_qkv_;
  Index key_size_ = in_.key_size, value_size_ = in_.value_size();
  Matrices space_;
  Matrix states_, residuals_;
  Chunk chunk_{space_, in_};
  Matrix to_state_ = space_.make(key_size_, value_size_), state_columns_ = space_.make(value_size_, key_size_);
  Matrix to_out_ = space_.make(chunk_tokens, value_size_), to_values_ = space_.make(chunk_tokens, value_size_);
  Matrix to_queries_ = space_.make(chunk_tokens, key_size_), to_keys_ = space_.make(chunk_tokens, key_size_);
  Matrix written_ = space_.make(chunk_tokens, key_size_), correction_columns_ = space_.make(value_size_, chunk_tokens);
  Matrix to_scores_ = space_.make(chunk_tokens, chunk_tokens), to_overlaps_ = space_.make(chunk_tokens, chunk_tokens);
  Matrix ones_ = make_ones();
};

}  // namespace delta

inline void execute(Context& context, const kernel::GatedDeltaRuleBackward& work) {
  if (work.gradient.size() == 0) return;
  const kernel::DeltaRuleInputs& in = work.inputs;
  const std::vector<Range> documents = delta::documents_in(in, {0, in.batch() * in.length()});
  const WideOutput to_qkv(context, work.qkv_gradient);
  const Index longest = std::ranges::max(documents, {}, &Range::size).size(), sharing = in.heads() / in.key_heads;
  std::deque<delta::Backward> workers;
  for (int worker = 0; worker < context.threads.size(); ++worker)
    workers.emplace_back(context, work, to_qkv.data(), longest);
  context.threads.for_each(std::ssize(documents) * in.key_heads, [&](Index task, int worker) {
    [[maybe_unused]] const FlushSubnormals flush;
    for (Index head = 0; head < sharing; ++head)
      workers[worker].run(documents[task / in.key_heads], task % in.key_heads * sharing + head);
  });
  to_qkv.finish();
}

}  // namespace QUERN_CPU_NAMESPACE
