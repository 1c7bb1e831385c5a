// What a ConversationDataset takes and gives.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "quern/core/index.hpp"
#include "quern/io/containers.hpp"
#include "quern/text/token_id.hpp"

namespace quern {

/// The part of a conversation that is kept if it is too long.
enum class KeepPart : std::uint8_t { start, end };

/// How whole conversations share a sample. `in_order` keeps their order, and `best_fit` leaves the least padding.
enum class Packing : std::uint8_t { none, in_order, best_fit };

/// How conversations become samples.
struct ConversationOptions {
  Index sequence_length = 0;  ///< must be given
  KeepPart keep_part = KeepPart::start;
  Packing packing = Packing::none;
  bool append_eod = false;       ///< Megatron-LM's layout: each conversation is followed by `eod`, as a target
  std::optional<TokenId> eod{};  ///< by default the tokenizer's end of text
  std::optional<TokenId> pad{};  ///< of a PaddedSample; by default the tokenizer's padding, else its end of text
  Index length_multiple = 1;     ///< of a batch's length; sequence_length gives every batch one shape
  bool skip_bad_rows = false;    ///< counts broken rows, where the first would be an error
  int threads = 0;               ///< that check the rows as the dataset opens; 0 for all cores
  std::function<void(Index done, Index rows)> on_progress{};  ///< called on the caller's thread meanwhile
  std::string field{};  ///< the key or column that holds a row's messages, if it has none of the usual names
  Containers containers{};
  /// Reads rows as the first release did, for a run that began with it: no tools, and only `weight` as a mark.
  bool as_first_release = false;
  bool skip_unwritable_rows =
      false;  ///< counts valid rows that the chat format cannot write, such as two calls at once
};

/// What became of a dataset's rows: rows = kept + dropped + skipped.
struct ConversationReport {
  Index rows = 0;
  Index kept = 0;
  Index cut = 0;      ///< of those kept
  Index dropped = 0;  ///< no target was left after cutting
  Index skipped = 0;  ///< broken
  Index tokens = 0;   ///< the inputs of the rows kept
  Index supervised = 0;
  Index empty_replies = 0;            ///< rows kept that have one
  Index longest = 0;                  ///< the sequence length at which no row is cut
  std::vector<std::string> faults{};  ///< of the first few rows skipped
  Index sequences = 0;                ///< of the rows kept; more than those if some were split
  Index unwritable = 0;               ///< of those skipped, the ones that are not broken
  /// With the number of rows, in the whole of the files: keys that were not read, and what ChatSequences lists.
  std::map<std::string, Index> unused_keys{}, unwritten{}, remarks{};

  /// One line.
  std::string summary() const;

  /// Those three, a line for each that is not empty.
  std::vector<std::string> warnings() const;
};

namespace detail {

/// Each row may have keys of its own, so only so many names are kept.
inline void count_names(const std::set<std::string>& names, std::map<std::string, Index>& counts) {
  for (const std::string& name : names) ++counts[counts.size() < 100 || counts.contains(name) ? name : "others"];
}

}  // namespace detail

/// A sample of the full sequence length.
struct PaddedSample {
  std::vector<TokenId> tokens{};
  std::vector<TokenId> labels{};  ///< on padding ignored_label, or in Megatron-LM's layout the pad id
  std::vector<std::int32_t> loss_mask{};
  std::vector<std::int32_t> position_ids{};

  /// [query * length + key], true where attention is forbidden: to a later token, or to another conversation.
  std::vector<bool> attention_mask() const;

  /// The four lists as an object, on one line.
  std::string json() const;
};

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/data/conversations/options-inl.hpp"
#endif
