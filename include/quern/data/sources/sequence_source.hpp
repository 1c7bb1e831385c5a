// What training reads from: numbered sequences of one length.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "quern/data/batch.hpp"

namespace quern {

/// `size()` sequences. `read(index, ids)` gives the `sequence_length() + 1` ids of one, and may be called from several
/// threads. Views keep a copy of their source, so a copy should be a cheap handle. A source may also have:
/// - `locate(index, offset)`: a string that says where an id is stored, for errors;
/// - `document_end()`: the optional id after which positions start again;
/// - `check_ids(vocab)`: a better way to scan all its ids than sequence by sequence.
template <class Source>
concept SequenceSource =
    std::copy_constructible<Source> && requires(const Source& source, Index index, std::span<TokenId> ids) {
      { source.size() } -> std::convertible_to<Index>;
      { source.sequence_length() } -> std::convertible_to<Index>;
      source.read(index, ids);
    };

namespace detail {

template <std::copy_constructible Source>
std::string locate_in(const Source& source, Index index, Index offset) {
  if constexpr (requires { source.locate(index, offset); }) {
    return source.locate(index, offset);
  } else {
    return message("sequence ", index, ", position ", offset);
  }
}

template <SequenceSource Source>
std::optional<TokenId> document_end_of(const Source& source) {
  if constexpr (requires { source.document_end(); }) {
    return source.document_end();
  } else {
    return std::nullopt;
  }
}

inline void check_sequence_index(Index index, Index size) {
  require(index >= 0 && index < size, "there is no sequence ", index, " in a source of ", size);
}

/// The offset of the first id that is negative or not below `bound`, or else the number of ids.
inline Index first_id_outside(std::span<const TokenId> ids, Index bound) {
  std::uint32_t largest = 0;  // a loop with no exit, so that it is vectorised
  for (const TokenId id : ids) largest = std::max(largest, static_cast<std::uint32_t>(id));
  if (largest < std::min(bound, Index{1} << 31)) return std::ssize(ids);
  return std::find_if(ids.begin(), ids.end(), [&](TokenId id) { return id < 0 || id >= bound; }) - ids.begin();
}

/// Refuses an id that is negative, or outside a vocabulary other than 0. `locate` names the place of an offset.
template <std::invocable<Index> Locate>
void check_id_range(std::span<const TokenId> ids, Index vocab, const Locate& locate) {
  const Index offset = first_id_outside(ids, vocab > 0 ? vocab : std::numeric_limits<Index>::max());
  if (offset == std::ssize(ids)) return;
  if (ids[offset] < 0) fail(locate(offset), ": id ", ids[offset], " is negative");
  fail(locate(offset), ": id ", ids[offset], " is outside the vocabulary of ", vocab);
}

/// floor(value * numerator / denominator), for non-negative numbers whose product may not fit in 64 bits.
constexpr Index scale_down(Index value, Index numerator, Index denominator) {
  __extension__ using Wide = unsigned __int128;
  return static_cast<Index>(static_cast<Wide>(value) * static_cast<Wide>(numerator) / static_cast<Wide>(denominator));
}

}  // namespace detail

/// Reads the whole source, and refuses the first id outside the vocabulary by its file and position.
template <SequenceSource Source>
void check_ids(const Source& source, Index vocab) {
  if constexpr (requires { source.check_ids(vocab); }) {
    source.check_ids(vocab);
  } else {
    std::vector<TokenId> ids(source.sequence_length() + 1);
    for (Index index = 0; index < static_cast<Index>(source.size()); ++index) {
      source.read(index, ids);
      detail::check_id_range(ids, vocab, [&](Index offset) { return detail::locate_in(source, index, offset); });
    }
  }
}

/// Holds a source of any type, for choices that are made at run time.
class AnySequenceSource {
 public:
  template <class Source>
    requires(!std::same_as<Source, AnySequenceSource>) && SequenceSource<Source>
  AnySequenceSource(Source source) : held_(std::make_shared<const Holder<Source>>(std::move(source))) {}

  Index size() const { return held_->size(); }
  Index sequence_length() const { return held_->sequence_length(); }
  void read(Index index, std::span<TokenId> ids) const { held_->read(index, ids); }
  std::string locate(Index index, Index offset) const { return held_->locate(index, offset); }
  std::optional<TokenId> document_end() const { return held_->document_end(); }
  void check_ids(Index vocab) const { held_->check_ids(vocab); }

 private:
  struct Interface {
    virtual ~Interface() = default;
    virtual Index size() const = 0;
    virtual Index sequence_length() const = 0;
    virtual void read(Index index, std::span<TokenId> ids) const = 0;
    virtual std::string locate(Index index, Index offset) const = 0;
    virtual std::optional<TokenId> document_end() const = 0;
    virtual void check_ids(Index vocab) const = 0;
  };

  template <SequenceSource Source>
  struct Holder final : Interface {
    explicit Holder(Source held) : source(std::move(held)) {}
    Index size() const override { return source.size(); }
    Index sequence_length() const override { return source.sequence_length(); }
    void read(Index index, std::span<TokenId> ids) const override { source.read(index, ids); }
    std::string locate(Index index, Index offset) const override { return detail::locate_in(source, index, offset); }
    std::optional<TokenId> document_end() const override { return detail::document_end_of(source); }
    void check_ids(Index vocab) const override { quern::check_ids(source, vocab); }

    Source source;
  };

  std::shared_ptr<const Interface> held_;
};

}  // namespace quern
