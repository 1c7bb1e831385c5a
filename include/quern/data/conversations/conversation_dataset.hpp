// Conversations as samples for supervised fine-tuning.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "quern/core/thread_pool.hpp"
#include "quern/data/conversations/options.hpp"
#include "quern/data/input_files.hpp"
#include "quern/data/sampling/permutation.hpp"
#include "quern/data/sources/sample_source.hpp"
#include "quern/io/mapped_file.hpp"
#include "quern/text/chat_format.hpp"

namespace quern {
namespace detail {

struct ChatRows;
class RowIndex;

}  // namespace detail

/// A LabelledSource that trains the assistant's replies. Every row is checked as it opens; after that a row is read
/// and tokenized when a sample needs it. Copies and parts share what was found.
class ConversationDataset {
 public:
  /// JSONL files, JSON arrays or tables, in the order given. "-" is standard input.
  ConversationDataset(const Paths& paths, const ChatFormat& format, const ConversationOptions& options);

  ConversationDataset(std::vector<Conversation> rows, const ChatFormat& format, const ConversationOptions& options);
  ConversationDataset(std::vector<ChatTokens> rows, const ConversationOptions& options);

  /// The number of samples.
  Index size() const { return plan_->size; }
  Index sequence_length() const { return options().sequence_length; }
  SampleLayout layout() const { return {options().length_multiple, options().packing != Packing::none}; }
  const ConversationReport& report() const { return plan_->report; }

  /// The rows that a sample holds, numbered from 0 over all the files, without blank lines.
  std::span<const Index> rows_of(Index index) const;

  Sample sample(Index index) const;
  PaddedSample padded(Index index) const;

  /// The dataset of these rows, in this order. With a `sample_count`, its samples repeat or stop to make that many.
  ConversationDataset select(std::vector<Index> rows, std::optional<Index> sample_count = {}) const;

  /// Deals the rows that were kept into parts of these relative sizes, such as {0.8, 0.1, 0.1}: consecutive ones, or
  /// with a seed a random choice. A part with a share above 0 has at least one row.
  std::vector<ConversationDataset> split(const std::vector<double>& shares,
                                         std::optional<std::uint64_t> seed = {}) const;

  /// The file and line of a row.
  std::string place(Index row) const;

  std::string locate(Index index, Index offset) const;
  void check_ids(Index vocab) const;

  /// Whether any row of the files has this id.
  bool uses(TokenId id) const;

  /// Covers every message and how it is cut and packed, but not the file's name or the way that it was saved.
  std::uint64_t fingerprint() const;

 private:
  struct Plan {
    std::vector<Index> kept{};         // rows, in the order given
    std::vector<Index> packed{};       // their sequences, sample by sample
    std::vector<Index> packed_rows{};  // the row of each of those
    std::vector<Index> starts{0};      // of each sample in `packed`, and then the end
    Index size = 0;
    ConversationReport report{};
  };

  ConversationDataset(detail::ChatRows rows, const ConversationOptions& options);
  static ConversationOptions with_ids_of(const Tokenizer& tokenizer, ConversationOptions options);
  const ConversationOptions& options() const;
  std::span<const Index> sequences_of(Index index) const;
  void arrange(std::vector<Index> rows, std::optional<Index> sample_count);
  [[noreturn]] void refuse_empty() const;

  std::shared_ptr<const detail::RowIndex> index_;
  std::shared_ptr<const Plan> plan_;
};

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/data/conversations/conversation_dataset-inl.hpp"
#endif
