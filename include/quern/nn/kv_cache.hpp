// The keys and values of the tokens that a model has read, and the forward pass that adds to them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "quern/data/batch.hpp"
#include "quern/nn/specs.hpp"
#include "quern/tensor/buckets.hpp"
#include "quern/tensor/op.hpp"

namespace quern {

/// How a KvCache stores and takes tokens.
struct KvCacheOptions {
  DType dtype = DType::f32;  ///< f32, f16 or bf16
  Index chunk = 256;         ///< the most tokens that one pass adds to a sequence, which sizes a window's ring
};

/// New tokens for the sequence in one slot of a cache.
struct CacheFeed {
  Index slot = 0;
  std::span<const TokenId> ids{};
  Index outputs = 1;  ///< after how many of the last ids the logits are wanted
  /// How many more ids of the prompt will follow. It matters where RoPE's frequencies depend on a sequence's length.
  Index following = 0;
};

namespace detail {

/// One layer's keys and values, [slots, capacity, kv_heads, head_size].
template <Backend B>
struct LayerCache {
  CacheLayer layer;
  Tensor<B> keys{}, values{};
};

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
    const detail::LayerCache<B>& cache = store(layer, keys, values);
    return Op<B>(ids_.backend())
        .sliding_attention_batch(queries, cache.keys, cache.values,
                                 {.window = cache.layer.window, .lengths = lengths_, .cached = true, .scale = scale});
  }

  /// Only stores them, which is all that the last layer owes a pass with no outputs.
  void remember(Index layer, const Tensor<B>& keys, const Tensor<B>& values) const { store(layer, keys, values); }

 private:
  friend class KvCache<B>;

  const detail::LayerCache<B>& store(Index layer, const Tensor<B>& keys, const Tensor<B>& values) const {
    detail::require(layer >= 0 && layer < std::ssize(layers_), "the cache has no layer ", layer, ", only ",
                    layers_.size(), "; cache_layers() must list each layer that attends");
    const Op<B> op(ids_.backend());
    op.update_cache(layers_[layer].keys, keys, lengths_);
    op.update_cache(layers_[layer].values, values, lengths_);
    return layers_[layer];
  }

  std::span<const detail::LayerCache<B>> layers_;
  Tensor<B> ids_, positions_, outputs_;
  SequenceLengths<B> lengths_;
  std::vector<Index> whole_lengths_;
  TokenId lowest_id_ = 0, highest_id_ = 0;
};

/// Holds a sequence in each of its numbered slots. It grows with the slots and tokens that are used, never with the
/// model's context, and a windowed layer stops growing at a ring of window + chunk - 1 tokens.
template <Backend B>
class KvCache {
 public:
  explicit KvCache(const std::vector<CacheLayer>& layers, const KvCacheOptions& options = {},
                   B& backend = default_backend<B>())
      : op_(backend), options_(options) {
    detail::require(is_float(options.dtype), "a cache holds floats, not ", options.dtype);
    detail::require(options.chunk > 0 && options.chunk <= longest, "a chunk cannot be ", options.chunk, " tokens");
    for (const CacheLayer& layer : layers) {
      detail::require(layer.kv_heads > 0 && layer.head_size > 0 && layer.window >= 0, "a cache layer cannot have ",
                      layer.kv_heads, " heads of ", layer.head_size, " and a window of ", layer.window);
      const Shape nothing{0, 0, layer.kv_heads, layer.head_size};
      layers_.push_back({layer, op_.empty(nothing, options.dtype), op_.empty(nothing, options.dtype)});
    }
  }
  KvCache(KvCache&&) noexcept = default;
  KvCache& operator=(KvCache&&) noexcept = default;

  /// How many tokens the sequence in a slot has.
  Index length(Index slot) const { return slot >= 0 && slot < std::ssize(slots_) ? slots_[slot].length : 0; }

  Index bytes() const {
    Index total = 0;
    for (const auto& cache : layers_) total += 2 * bytes_of(options_.dtype, cache.keys.size());
    return total;
  }

  /// Makes room for so many slots of so many tokens at once, which spares copies as they grow.
  void reserve(Index slots, Index tokens) {
    detail::require(slots >= 0 && slots <= longest && tokens >= 0 && tokens <= longest, "a cache cannot hold ", slots,
                    " sequences of ", tokens, " tokens");
    tokens = std::min(bucket_above<B>(tokens), longest);
    if (slots <= std::ssize(slots_) && tokens <= tokens_) return;
    slots = std::max<Index>(slots, std::ssize(slots_));
    tokens = std::max(tokens, tokens_);
    for (auto& cache : layers_) {
      // A ring wraps only at its full size, so one that grows still has position i in row i.
      const Index capacity = std::min(tokens, full_ring(cache.layer));
      const auto larger = [&](const Tensor<B>& rings) { return grown(grown(rings, 1, capacity), 0, slots); };
      cache = {cache.layer, larger(cache.keys), larger(cache.values)};  // both or, out of memory, neither
    }
    slots_.resize(slots);
    tokens_ = tokens;
  }

  /// Whether the windows still hold what a sequence needs to go on from its first `length` tokens.
  bool can_rewind(Index slot, Index length) const {
    if (length < 0 || length > this->length(slot)) return false;
    return length == 0 || std::all_of(layers_.begin(), layers_.end(), [&](const auto& cache) {
             return slots_[slot].furthest - full_ring(cache.layer) <=
                    std::max<Index>(length - cache.layer.window + 1, 0);
           });
  }

  /// Forgets all but the first `length` tokens of a sequence.
  void rewind(Index slot, Index length) {
    detail::require(can_rewind(slot, length), "cannot rewind a sequence of ", this->length(slot), " tokens to ", length,
                    ", since the cache does not hold them; rewind to 0 and feed them again");
    if (this->length(slot) > 0) slots_[slot] = {length, length == 0 ? 0 : slots_[slot].furthest};
  }

  /// Counts the new tokens as held, and gives the pass that a model must now run to store them. The feeds are equally
  /// long, except that one which starts a sequence may be shorter. Their outputs come in order.
  CachedPass<B> feed(std::span<const CacheFeed> feeds) {
    const Index most = checked_length(feeds);
    const bool all_start =
        std::ranges::all_of(feeds, [&](const CacheFeed& one) { return this->length(one.slot) == 0; });
    const Index length = all_start ? std::min(bucket_above<B>(most), options_.chunk) : most;
    const Index sequences = std::ssize(feeds);
    std::vector<TokenId> ids(sequences * length);
    std::vector<std::int32_t> positions(ids.size()), outputs, lengths, slots;
    CachedPass<B> pass;
    for (Index i = 0; i < sequences; ++i) {
      const auto& [slot, fed, wanted, following] = feeds[i];
      const Index end = (i + 1) * length;
      const Index total = this->length(slot) + std::ssize(fed);
      std::copy_backward(fed.begin(), fed.end(), ids.begin() + end);
      for (Index back = 1; back <= std::ssize(fed); ++back)
        positions[end - back] = static_cast<std::int32_t>(total - back);
      for (Index row = end - wanted; row < end; ++row) outputs.push_back(static_cast<std::int32_t>(row));
      lengths.push_back(static_cast<std::int32_t>(total));
      slots.push_back(static_cast<std::int32_t>(slot));
      pass.whole_lengths_.push_back(total + following);
    }
    pass.lengths_ = op_.sequence_lengths(lengths, slots);
    pass.ids_ = op_.upload(ids, {sequences * length});
    pass.positions_ = op_.upload(positions, {sequences, length});
    if (!outputs.empty()) pass.outputs_ = op_.upload(outputs, {std::ssize(outputs)});
    pass.layers_ = layers_;
    const Index needed = std::max<Index>(std::ranges::max(lengths), length);
    pass.lowest_id_ = std::ranges::min(ids);
    pass.highest_id_ = std::ranges::max(ids);
    // Growing by a share keeps the copies, and the shapes that a tracing backend sees, few.
    reserve(*std::max_element(slots.begin(), slots.end()) + Index{1},
            needed <= tokens_ ? tokens_ : std::min(detail::round_up(std::max(needed, tokens_ * 3 / 2), 64), longest));
    for (Index i = 0; i < sequences; ++i) {
      slots_[slots[i]] = {lengths[i], std::max<Index>(lengths[i], slots_[slots[i]].furthest)};
    }
    return pass;
  }

 private:
  static constexpr Index longest = std::numeric_limits<std::int32_t>::max();

  struct Slot {
    Index length = 0;
    Index furthest = 0;  // the length before any rewind, which says what the rings have overwritten
  };

  Index full_ring(const CacheLayer& layer) const {
    return layer.window > 0 ? std::min(layer.window, longest) + options_.chunk - 1 : longest;
  }

  Tensor<B> grown(const Tensor<B>& rings, int axis, Index extent) const {
    if (extent <= rings.shape()[axis]) return rings;
    Tensor<B> larger = op_.empty(rings.shape().with(axis, extent), rings.dtype());
    if (rings.size() > 0) op_.update_slice(larger, rings, axis, 0);
    return larger;
  }

  Index checked_length(std::span<const CacheFeed> feeds) const {
    detail::require(!feeds.empty(), "a pass needs at least one sequence");
    Index most = 0;
    for (const CacheFeed& feed : feeds) most = std::max<Index>(most, std::ssize(feed.ids));
    detail::require(most <= options_.chunk, "cannot feed ", most, " tokens at once: the cache's chunk is ",
                    options_.chunk);
    for (const auto& [slot, ids, outputs, following] : feeds) {
      detail::require(slot >= 0 && slot < longest && following >= 0 && following <= longest - length(slot) - most,
                      "cannot feed slot ", slot);
      detail::require(!ids.empty() && outputs >= 0 && outputs <= std::ssize(ids), "cannot feed ", ids.size(),
                      " tokens for ", outputs, " outputs");
      // Padding lies before the new tokens, where it would overwrite earlier ones.
      detail::require(std::ssize(ids) == most || length(slot) == 0, "slot ", slot, " is fed ", ids.size(),
                      " tokens and another ", most, "; only a feed that starts a sequence may be shorter");
    }
    return most;
  }

  Op<B> op_;
  KvCacheOptions options_;
  std::vector<detail::LayerCache<B>> layers_;
  std::vector<Slot> slots_;
  Index tokens_ = 0;  // that each slot has room for
};

}  // namespace quern
