// One forward pass over a cache, as a model sees it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "quern/data/batch.hpp"
#include "quern/nn/specs.hpp"
#include "quern/tensor/op.hpp"
#include "quern/tensor/ops/pages.hpp"

namespace quern {
namespace detail {

template <Backend B>
struct LayerCache {
  CacheLayer layer;
  Tensor<B> keys{}, values{};       ///< [slots, capacity, kv_heads, head_size], if it has heads
  std::vector<Tensor<B>> states{};  ///< [slots, ...]
  /// Unless it is negative, the keys and values are [pages, tokens, kv_heads, head_size], and this table lists them.
  Index table = -1;
};

/// The tensor, with unwritten room up to `extent` along an axis.
template <Backend B>
Tensor<B> grown(const Op<B>& op, const Tensor<B>& held, int axis, Index extent) {
  if (extent <= held.shape()[axis]) return held;
  Tensor<B> larger = op.empty(held.shape().with(axis, extent), held.dtype());
  if (held.size() > 0) op.update_slice(larger, held, axis, 0);
  return larger;
}

}  // namespace detail

template <Backend B>
class KvCache;

/// What a model sees of a cache: one forward pass of `sequences()` x `length()` tokens. KvCache::feed makes it, and it
/// is good until the cache is next used.
template <Backend B>
class CachedPass {
 public:
  Index sequences() const { return positions_.shape()[0]; }
  Index length() const { return positions_.shape()[1]; }
  /// i32 [sequences * length].
  const Tensor<B>& ids() const { return ids_; }
  /// i32 [sequences, length], never negative.
  const Tensor<B>& positions() const { return positions_; }
  /// i32 [n], rising: the rows whose logits are wanted; undefined if none is.
  const Tensor<B>& outputs() const { return outputs_; }
  /// How long each sequence is, with the ids that follow its feed.
  std::span<const Index> whole_lengths() const { return whole_lengths_; }

  /// Each sequence's length after this pass, and its slot.
  const SequenceLengths<B>& lengths() const { return lengths_; }

  /// Refuses an id outside the vocabulary and, if `positions` is not 0, a sequence longer than that.
  void check(Index vocab, Index positions = 0) const {
    detail::require(lowest_id_ >= 0 && highest_id_ < vocab, "the id ", lowest_id_ < 0 ? lowest_id_ : highest_id_,
                    " is outside the vocabulary of ", vocab);
    const Index longest = std::ranges::max(lengths_.values());
    detail::require(positions == 0 || longest <= positions, "the model has learned ", positions,
                    " positions, so it cannot read a sequence of ", longest);
  }

  /// Stores a layer's new keys and values, and attends over all that it holds. Heads are laid out as
  /// [sequences, length, heads, size].
  Tensor<B> attend(Index layer, const Tensor<B>& queries, const Tensor<B>& keys, const Tensor<B>& values,
                   std::optional<double> scale = {}) const {
    remember(layer, keys, values);
    return attend_to_held(layer, queries, scale);
  }

  /// Only stores them, which is all that the last layer owes a pass with no outputs.
  void remember(Index layer, const Tensor<B>& keys, const Tensor<B>& values) const {
    const detail::LayerCache<B>& cache = cache_of(layer);
    const auto store = [&](const Tensor<B>& held, const Tensor<B>& update) {
      if (cache.table < 0) return op().update_cache(held, update, lengths_);
      detail::require(update.rank() != 4 || update.shape()[1] <= length(), "the pass has ", length(),
                      " tokens for each sequence, fewer than ", update);
      detail::update_pages(op(), held, update, lengths_.tensor(), pages_[cache.table]);
    };
    store(cache.keys, keys);
    store(cache.values, values);
  }

  /// Only attends, over a layer whose new keys and values have been stored.
  Tensor<B> attend_to_held(Index layer, const Tensor<B>& queries, std::optional<double> scale = {}) const {
    const detail::LayerCache<B>& cache = cache_of(layer);
    if (cache.table >= 0) {
      detail::require(queries.rank() != 4 || queries.shape()[1] <= length(), "the pass has ", length(),
                      " tokens for each sequence, fewer than the queries ", queries);
      return detail::paged_attention(op(), queries, cache.keys, cache.values, lengths_.tensor(), pages_[cache.table],
                                     cache.layer.window, scale);
    }
    return op().sliding_attention_batch(
        queries, cache.keys, cache.values,
        {.window = cache.layer.window, .lengths = lengths_, .cached = true, .scale = scale});
  }

  /// One of a layer's states in all the slots, [slots, ...], for an op to advance in place. A sequence that starts in
  /// this pass finds anything there, and has padding before it, so a recurrence must restart at each position of 0.
  const Tensor<B>& states(Index layer, Index state) const {
    const std::vector<Tensor<B>>& all = cache_of(layer).states;
    detail::require(state >= 0 && state < std::ssize(all), "the cache's layer ", layer, " has no state ", state);
    return all[state];
  }

  /// A copy of that state for this pass's sequences, [sequences, ...].
  Tensor<B> recall(Index layer, Index state, DType dtype) const {
    const Tensor<B>& all = states(layer, state);
    const Tensor<B> picked = op().take_along_axis(op().reshape(all, {all.shape()[0], -1}),
                                                  op().reshape(lengths_.slot_tensor(), {-1, 1}), 0, {.checked = false});
    return op().reshape(dtype == all.dtype() ? picked : op().cast(picked, dtype), all.shape().with(0, sequences()));
  }

  /// Replaces what `recall` gave.
  void keep(Index layer, Index state, const Tensor<B>& values) const {
    const Tensor<B>& all = states(layer, state);
    detail::require(values.shape() == all.shape().with(0, sequences()), "the cache's layer ", layer, " has states ",
                    all, ", and cannot keep ", values, " for ", sequences(), " sequences");
    // A slot is a ring with room for one token.
    op().update_cache(op().reshape(all, {all.shape()[0], 1, 1, -1}), op().reshape(values, {sequences(), 1, 1, -1}),
                      lengths_);
  }

  /// The same pass over only as many of each sequence's last tokens as the outputs need, for layers that store nothing.
  CachedPass tail() const {
    CachedPass shorter = *this;
    const Index skipped = length() - std::max<Index>(most_outputs_, 1), kept = length() - skipped;
    if (skipped == 0) return shorter;
    shorter.positions_ = op().slice(positions_, 1, skipped, kept);
    shorter.ids_ = op().reshape(op().slice(op().reshape(ids_, positions_.shape()), 1, skipped, kept), {-1});
    for (std::int32_t& row : shorter.output_rows_) row -= static_cast<std::int32_t>((row / length() + 1) * skipped);
    if (outputs_) shorter.outputs_ = op().upload(shorter.output_rows_, outputs_.shape());
    return shorter;
  }

 private:
  friend class KvCache<B>;

  Op<B> op() const { return Op<B>(ids_.backend()); }

  const detail::LayerCache<B>& cache_of(Index layer) const {
    detail::require(layer >= 0 && layer < std::ssize(layers_), "the cache has no layer ", layer, ", only ",
                    layers_.size(), "; cache_layers() must list each layer that attends or has a state");
    return layers_[layer];
  }

  std::span<const detail::LayerCache<B>> layers_;
  Tensor<B> ids_, positions_, outputs_;
  SequenceLengths<B> lengths_;
  std::vector<Tensor<B>> pages_;  // by table
  std::vector<Index> whole_lengths_;
  std::vector<std::int32_t> output_rows_;
  Index most_outputs_ = 0;  // of any sequence
  TokenId lowest_id_ = 0, highest_id_ = 0;
};

}  // namespace quern
