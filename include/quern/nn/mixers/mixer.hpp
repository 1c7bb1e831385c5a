// What a decoder asks of the part of a layer that moves information between tokens.
#pragma once

#include "quern/nn/kv_cache.hpp"

namespace quern {

/// An attention layer's, as [sequences, length, heads, size].
template <Backend B>
struct KeysAndValues {
  Tensor<B> keys{}, values{};
};

namespace detail {

/// The paths of a PrefixTree on a backend. They are undefined if no tokens are shared.
template <Backend B>
struct TokenPaths {
  Tensor<B> tokens{}, positions{}, reach{};  ///< i32 [1, places]
  Tensor<B> first_places{};                  ///< i32 [tokens]
};

}  // namespace detail

/// How rows of tokens make up sequences. One serves all the layers of a forward pass that share their angles.
template <Backend B>
struct SequenceLayout {
  Index sequences = 0;
  Index length = 0;
  RopeAngles<B> angles{};                ///< undefined if positions are not rotary
  Tensor<B> document_positions{};        ///< i32 [sequences, length], if documents are packed
  const CachedPass<B>* cache = nullptr;  ///< if the sequences go on from a cache
  RopeAngles<B> query_angles{};          ///< if they differ from those of the keys
  /// Without a cache: where attention finds the keys and values that it shares, or else leaves its own.
  KeysAndValues<B>* shared = nullptr;
  Tensor<B> counted{};  ///< f32 [tokens, 1], 0 for padding, if the load of the experts is wanted
  detail::TokenPaths<B> paths{};
};

namespace detail {

/// A mixer over rows [tokens, width]. Only `mix` needs every token, so the last layer can drop rows after it.
template <Backend B>
class Mixer {
 public:
  virtual ~Mixer() = default;

  /// What it keeps in a cache.
  virtual CacheLayer cache_layer() const = 0;

  virtual Tensor<B> mix(const Tensor<B>& x, const SequenceLayout<B>& layout) const = 0;
  /// The same, for tokens that several sequences share.
  virtual Tensor<B> mix_along_paths(const Tensor<B>& x, const SequenceLayout<B>& layout) const {
    const Op<B> op(x.backend());
    const TokenPaths<B>& paths = layout.paths;
    const SequenceLayout<B> whole{.sequences = 1, .length = paths.tokens.size(), .document_positions = paths.positions};
    return op.embedding(mix(op.embedding(x, op.reshape(paths.tokens, {-1})), whole), paths.first_places);
  }
  /// The output projection of what `mix` gave, plus an optional residual.
  virtual Tensor<B> output(const Tensor<B>& mixed, Tensor<B> residual) const = 0;
  /// Only adds the tokens to the layout's cache.
  virtual void remember(const Tensor<B>& x, const SequenceLayout<B>& layout) const { mix(x, layout); }
};

}  // namespace detail
}  // namespace quern
