// Cutting shards of ids into training sequences.
#pragma once

#include <algorithm>
#include <concepts>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "quern/data/shards/id_type.hpp"
#include "quern/data/sources/sample_source.hpp"
#include "quern/io/glob.hpp"
#include "quern/io/mapping.hpp"

namespace quern {

/// `count()` arrays of ids, each with a length and a name for errors. `read(shard, first, ids)` fills `ids` from
/// position `first`. It is asked only for ranges inside the shard, and may be called from several threads.
template <class Shards>
concept ShardsPolicy =
    std::move_constructible<Shards> && requires(const Shards& shards, Index shard, std::span<TokenId> ids) {
      { shards.count() } -> std::convertible_to<Index>;
      { shards.tokens(shard) } -> std::convertible_to<Index>;
      { shards.name(shard) } -> std::convertible_to<std::string>;
      shards.read(shard, Index{}, ids);
    };

/// How a TokenSource reads its shards.
struct TokenSourceOptions {
  Index sequence_length = 0;              ///< must be given
  Index vocab = 0;                        ///< every id that is read must be below it; 0 for no check
  std::optional<IdType> dtype{};          ///< the type of the ids in raw files; uint16 by default
  std::optional<TokenId> document_end{};  ///< an end-of-text id, after which a batch's positions start again
};

/// The sequences of some shards. With length L, sequence i of a shard is its L + 1 ids from i * L, so neighbours share
/// one id, and none spans two shards. Copies share the shards.
template <ShardsPolicy Shards>
class TokenSource {
 public:
  /// Opens a path, a glob, a folder or a list of them. The shards are ordered by name.
  TokenSource(const Paths& paths, const TokenSourceOptions& options)
    requires std::constructible_from<Shards, const Paths&, std::optional<IdType>>
      : TokenSource(Shards(paths, options.dtype), options) {}

  TokenSource(Shards shards, const TokenSourceOptions& options) : options_(options) {
    const Index length = options.sequence_length;
    detail::require(length >= 1, "the sequence length must be at least 1, not ", length);
    detail::require(options.vocab >= 0, "the vocabulary cannot have ", options.vocab, " ids");
    if (const auto end = options.document_end; end && (*end < 0 || (options.vocab > 0 && *end >= options.vocab))) {
      detail::fail("the id that ends documents, ", *end, ", is outside the vocabulary");
    }
    const Index count = shards.count();
    detail::require(count > 0, "there are no shards");
    std::vector<Index> starts{0};
    Index longest = 0;
    for (Index shard = 0; shard < count; ++shard) {
      const Index tokens = shards.tokens(shard);
      starts.push_back(starts.back() + std::max<Index>(tokens - 1, 0) / length);
      token_count_ += tokens;
      if (tokens > static_cast<Index>(shards.tokens(longest))) longest = shard;
    }
    if (starts.back() == 0) {
      detail::fail("the data is too short: a sequence of length ", length, " takes ", std::uint64_t{1} + length,
                   " tokens, but ", count > 1 ? "the longest shard, " : "", shards.name(longest), count > 1 ? "," : "",
                   " has ", shards.tokens(longest));
    }
    shared_ = std::make_shared<const Shared>(Shared{std::move(shards), std::move(starts)});
  }

  /// The number of sequences.
  Index size() const { return shared_->starts.back(); }
  Index sequence_length() const { return options_.sequence_length; }
  /// The number of ids in all shards.
  Index token_count() const { return token_count_; }
  std::optional<TokenId> document_end() const { return options_.document_end; }
  const Shards& shards() const { return shared_->shards; }

  /// Fills `ids` with the sequence_length() + 1 ids of a sequence.
  void read(Index index, std::span<TokenId> ids) const {
    detail::require(std::ssize(ids) - 1 == sequence_length(), "a sequence has ", sequence_length() + 1, " ids, not ",
                    ids.size());
    read_checked(place_of(index), ids, options_.vocab);
  }

  std::vector<TokenId> operator[](Index index) const {
    std::vector<TokenId> ids(sequence_length() + 1);
    read(index, ids);
    return ids;
  }

  /// The shard and position of one id of a sequence, in words.
  std::string locate(Index index, Index offset) const { return describe(place_of(index), offset); }

  /// Checks every id of every shard, those after its last sequence too.
  void check_ids(Index vocab) const {
    std::vector<TokenId> ids;
    for (Index shard = 0; shard < static_cast<Index>(shards().count()); ++shard) {
      const Index tokens = shards().tokens(shard);
      detail::CheckedReads::together([&] {
        for (Index first = 0; first < tokens; first += std::ssize(ids)) {
          ids.resize(std::min<Index>(tokens - first, 1 << 13));
          read_checked({shard, first}, ids, vocab);
        }
      });
    }
  }

 private:
  struct Shared {
    Shards shards;
    std::vector<Index> starts;  // the first sequence of each shard, and then the number of all
  };
  struct Place {
    Index shard, first;
  };

  Place place_of(Index index) const {
    detail::check_sequence_index(index, size());
    const std::vector<Index>& starts = shared_->starts;
    const Index shard = std::upper_bound(starts.begin(), starts.end(), index) - starts.begin() - 1;
    return {shard, (index - starts[shard]) * sequence_length()};
  }

  std::string describe(Place place, Index offset) const {
    return detail::message(shards().name(place.shard), ", position ", place.first + offset);
  }

  void read_checked(Place place, std::span<TokenId> ids, Index vocab) const {
    shards().read(place.shard, place.first, ids);
    detail::check_id_range(ids, vocab, [&](Index offset) { return describe(place, offset); });
  }

  TokenSourceOptions options_;
  Index token_count_ = 0;
  std::shared_ptr<const Shared> shared_;
};

}  // namespace quern
