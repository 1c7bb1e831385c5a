// The definitions for conversation_dataset.hpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "quern/core/compiled.hpp"
#include "quern/data/conversations/conversation_dataset.hpp"
#include "quern/data/conversations/packing.hpp"
#include "quern/data/conversations/row_index.hpp"

namespace quern {

QUERN_INLINE ConversationDataset::ConversationDataset(const Paths& paths, const ChatFormat& format,
                                                      const ConversationOptions& options)
    : ConversationDataset(detail::rows_in_files(paths, format, options), with_ids_of(format.tokenizer(), options)) {}

QUERN_INLINE ConversationDataset::ConversationDataset(std::vector<Conversation> rows, const ChatFormat& format,
                                                      const ConversationOptions& options)
    : ConversationDataset(detail::rows_in_memory(std::move(rows), format), with_ids_of(format.tokenizer(), options)) {}

QUERN_INLINE ConversationDataset::ConversationDataset(std::vector<ChatTokens> rows, const ConversationOptions& options)
    : ConversationDataset(detail::rows_in_memory(std::move(rows)), options) {}

QUERN_INLINE std::span<const Index> ConversationDataset::rows_of(Index index) const {
  const std::span<const Index> sequences = sequences_of(index);
  return std::span(plan_->packed_rows).subspan(sequences.data() - plan_->packed.data(), sequences.size());
}

QUERN_INLINE std::string ConversationDataset::place(Index row) const { return index_->rows().place(row); }

QUERN_INLINE bool ConversationDataset::uses(TokenId id) const { return index_->uses(id); }

QUERN_INLINE std::span<const Index> ConversationDataset::sequences_of(Index index) const {
  detail::check_sequence_index(index, size());
  const Index* start = &plan_->starts[index % (std::ssize(plan_->starts) - 1)];
  return std::span(plan_->packed).subspan(start[0], start[1] - start[0]);
}

QUERN_INLINE Sample ConversationDataset::sample(Index index) const {
  Sample all;
  for (const Index sequence : sequences_of(index)) {
    const Sample part = index_->sample(sequence);
    all.inputs.insert(all.inputs.end(), part.inputs.begin(), part.inputs.end());
    all.labels.insert(all.labels.end(), part.labels.begin(), part.labels.end());
    for (std::int32_t at = 0; layout().packed && at < std::ssize(part.inputs); ++at) all.positions.push_back(at);
  }
  return all;
}

QUERN_INLINE PaddedSample ConversationDataset::padded(Index index) const {
  auto [tokens, labels, positions] = sample(index);
  const Index length = sequence_length(), used = std::ssize(tokens);
  const TokenId pad = options().pad.value_or(0);
  std::vector<std::int32_t> mask(length);
  for (Index at = 0; at < used; ++at) mask[at] = labels[at] != ignored_label ? 1 : 0;
  tokens.resize(length, pad);
  if (options().append_eod) labels.pop_back();  // the label of the last eod is the first padding
  labels.resize(length, options().append_eod ? pad : ignored_label);
  while (std::ssize(positions) < length) positions.push_back(positions.empty() ? 0 : positions.back() + 1);
  return {std::move(tokens), std::move(labels), std::move(mask), std::move(positions)};
}

QUERN_INLINE ConversationDataset ConversationDataset::select(std::vector<Index> rows,
                                                             std::optional<Index> sample_count) const {
  for (const Index row : rows) {
    detail::require(row >= 0 && row < index_->rows().count, index_->rows().name, " has no row ", row);
  }
  ConversationDataset part = *this;
  part.arrange(std::move(rows), sample_count);
  return part;
}

QUERN_INLINE std::vector<ConversationDataset> ConversationDataset::split(const std::vector<double>& shares,
                                                                         std::optional<std::uint64_t> seed) const {
  const std::vector<Index>& kept = plan_->kept;
  const Index count = std::ssize(kept);
  const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
  detail::require(total > 0 && std::isfinite(total) && *std::min_element(shares.begin(), shares.end()) >= 0,
                  "the shares of a split cannot be negative, and one must be above 0");
  Index unserved = std::count_if(shares.begin(), shares.end(), [](double share) { return share > 0; });
  detail::require(count >= unserved, "cannot split ", count, " conversations into ", unserved, " parts");
  std::vector<ConversationDataset> parts;
  Index at = 0;
  for (double so_far = 0; const double share : shares) {
    so_far += share;
    unserved -= share > 0 ? 1 : 0;
    const Index end =
        share > 0 ? std::clamp<Index>(std::llround(so_far / total * count), at + 1, count - unserved) : at;
    std::vector<Index> rows;
    for (; at < end; ++at) rows.push_back(kept[seed ? FeistelPermutation()(*seed, 0, count, at) : at]);
    if (seed) std::sort(rows.begin(), rows.end());
    parts.push_back(select(std::move(rows)));
  }
  return parts;
}

QUERN_INLINE std::string ConversationDataset::locate(Index index, Index offset) const {
  std::span<const Index> rest = sequences_of(index);
  for (; rest.size() > 1 && offset >= (*index_)[rest[0]].inputs; rest = rest.subspan(1))
    offset -= (*index_)[rest[0]].inputs;
  return detail::message(index_->rows().place((*index_)[rest[0]].row), ", token ", offset);
}

QUERN_INLINE void ConversationDataset::check_ids(Index vocab) const {
  for (const Index sequence : plan_->packed) {
    const detail::RowIndex::Entry& entry = (*index_)[sequence];
    if (entry.largest_id < vocab || vocab == 0) continue;
    detail::fail(index_->rows().place(entry.row), ": id ", entry.largest_id, " is outside the vocabulary of ", vocab);
  }
}

QUERN_INLINE std::uint64_t ConversationDataset::fingerprint() const {
  detail::Digest digest;
  for (const Index part : {size(), sequence_length(), static_cast<Index>(options().keep_part)}) digest.add(part);
  digest.add(options().append_eod ? *options().eod : -1);
  for (const Index start : plan_->starts) digest.add(start);
  for (const Index sequence : plan_->packed) digest.add((*index_)[sequence].digest);
  return digest.value();
}

QUERN_INLINE ConversationDataset::ConversationDataset(detail::ChatRows rows, const ConversationOptions& options)
    : index_(std::make_shared<const detail::RowIndex>(std::move(rows), options)) {
  std::vector<Index> all(index_->rows().count);
  std::iota(all.begin(), all.end(), 0);
  arrange(std::move(all), std::nullopt);
  if (size() == 0) refuse_empty();
}

QUERN_INLINE ConversationOptions ConversationDataset::with_ids_of(const Tokenizer& tokenizer,
                                                                  ConversationOptions options) {
  if (!options.eod) options.eod = tokenizer.end_of_text();
  if (!options.pad) options.pad = tokenizer.padding() ? tokenizer.padding() : tokenizer.end_of_text();
  return options;
}

QUERN_INLINE const ConversationOptions& ConversationDataset::options() const { return index_->options(); }

QUERN_INLINE void ConversationDataset::arrange(std::vector<Index> rows, std::optional<Index> sample_count) {
  Plan plan{.report = index_->findings()};
  ConversationReport& report = plan.report;
  report.rows = std::ssize(rows);
  std::vector<Index> sequences, sizes;
  for (const Index row : rows) {
    const Index first = index_->first_sequence(row), end = index_->first_sequence(row + 1);
    const std::size_t before = sequences.size();
    bool is_cut = false;
    for (Index sequence = first; sequence < end; ++sequence) {
      const detail::RowIndex::Entry& entry = (*index_)[sequence];
      report.longest = std::max<Index>(report.longest, entry.whole);
      is_cut = is_cut || entry.whole > sequence_length();
      if (entry.supervised == 0) continue;
      report.tokens += entry.inputs;
      report.supervised += entry.supervised;
      sequences.push_back(sequence);
      sizes.push_back(entry.inputs);
    }
    ++(first == end ? report.skipped : sequences.size() == before ? report.dropped : report.kept);
    report.unwritable += first == end && index_->is_unwritable(row) ? 1 : 0;
    if (sequences.size() == before) continue;
    report.cut += is_cut ? 1 : 0;
    report.empty_replies += (*index_)[first].empty_reply ? 1 : 0;
    plan.kept.push_back(row);
  }
  report.sequences = std::ssize(sequences);
  if (report.skipped == 0) report.faults.clear();

  const std::vector<Index> samples = detail::pack(sizes, sequence_length(), options().packing);
  std::vector<Index> order(samples.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](Index a, Index b) { return std::pair(samples[a], a) < std::pair(samples[b], b); });
  for (const Index at : order) {
    plan.packed.push_back(sequences[at]);
    plan.packed_rows.push_back((*index_)[sequences[at]].row);
    plan.starts.resize(samples[at] + 2);
    plan.starts.back() = std::ssize(plan.packed);
  }
  plan.size = sample_count.value_or(std::ssize(plan.starts) - 1);
  detail::require(plan.size == 0 || (plan.size > 0 && report.kept > 0), "cannot make ", plan.size, " samples of ",
                  report.kept, " conversations");
  plan_ = std::make_shared<const Plan>(std::move(plan));
}

QUERN_INLINE void ConversationDataset::refuse_empty() const {
  const std::string& name = index_->rows().name;
  if (report().dropped == 0) detail::fail("every row of ", name, " was skipped; the first: ", report().faults.front());
  detail::require(report().longest > sequence_length(), "no row of ", name, " has a token to learn");
  detail::fail("all ", report().dropped, " rows of ", name, " were dropped, since at a sequence length of ",
               sequence_length(), " none has a token of its reply left; try `sequence_length` ", report().longest,
               ", which holds every row");
}

}  // namespace quern
