// One pass over every conversation, which checks it and notes what packing needs. The ids are not kept.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "quern/core/thread_pool.hpp"
#include "quern/data/conversations/chat_rows.hpp"
#include "quern/data/sources/sample_source.hpp"

namespace quern::detail {

class RowIndex {
 public:
  /// A sequence. Most rows have one, and a broken row has none.
  struct Entry {
    std::uint64_t digest = 0;
    Index row = 0;
    std::int32_t inputs = 0, supervised = 0;  // of what is kept
    std::int32_t whole = 0;                   // the sequence length that keeps every id
    TokenId largest_id = 0;
    bool empty_reply = false;
  };

  RowIndex(ChatRows rows, ConversationOptions options) : rows_(std::move(rows)), options_(std::move(options)) {
    const Index length = options_.sequence_length, least = options_.append_eod ? 2 : 1;
    require(length >= least && length <= 1 << 24, "the sequence length must be from ", least, " to 2^24, not ", length);
    require(options_.length_multiple >= 1, "a batch's length cannot be a multiple of ", options_.length_multiple);
    require(options_.eod || !options_.append_eod, "append_eod needs the id that ends a document, as eod");
    require(options_.eod.value_or(0) >= 0 && options_.pad.value_or(0) >= 0, "the eod and pad ids cannot be negative");
    require(rows_.count > 0, rows_.name, " has no rows");
    scan();
    options_.on_progress = nullptr;
  }

  const ConversationOptions& options() const { return options_; }
  const ChatRows& rows() const { return rows_; }
  const Entry& operator[](Index sequence) const { return entries_[sequence]; }

  /// The row's sequences are those from this one to that of the next row.
  Index first_sequence(Index row) const { return starts_[row]; }

  /// Only `faults`, `unused_keys`, `unwritten` and `remarks` are set.
  const ConversationReport& findings() const { return findings_; }

  bool is_unwritable(Index row) const { return unwritable_.contains(row); }
  bool uses(TokenId id) const { return id >= 0 && id < std::ssize(used_ids_) && used_ids_[id] != 0; }

  Sample sample(Index sequence) const {
    const Index row = entries_[sequence].row, part = sequence - starts_[row];
    ChatRows::Row found = rows_.read(row, part);
    if (part >= std::ssize(found.digests) || found.digests[part] != entries_[sequence].digest)
      fail(rows_.place(row), " has changed since the file was opened");
    return cut(std::move(found.sequences.all[part]));
  }

 private:
  /// What the check of one row leaves.
  struct Checked {
    std::vector<Entry> entries{};
    std::set<std::string> unused_keys{}, unwritten{}, remarks{};
    std::string fault{};
    bool is_unwritable = false;
  };

  using IdSet = std::vector<std::uint8_t>;

  /// A sample of L inputs has room for L + 1 ids, since the last one is only a label.
  Sample cut(ChatTokens tokens) const {
    const Index length = options_.sequence_length;
    const Index excess = std::max<Index>(std::ssize(tokens.ids) - (options_.append_eod ? length - 1 : length + 1), 0);
    for (std::vector<TokenId>* ids : {&tokens.ids, &tokens.targets}) {
      const auto first = options_.keep_part == KeepPart::end ? ids->begin() : ids->end() - excess;
      ids->erase(first, first + excess);
      if (options_.append_eod) ids->push_back(*options_.eod);
    }
    tokens.ids.resize(std::min<Index>(std::ssize(tokens.ids), length));
    tokens.targets.push_back(ignored_label);
    tokens.targets.erase(tokens.targets.begin());
    tokens.targets.resize(tokens.ids.size());
    return {std::move(tokens.ids), std::move(tokens.targets)};
  }

  Entry measure(ChatTokens tokens, IdSet& used) const {
    constexpr TokenId largest_vocab = 1 << 22;
    const Index size = std::ssize(tokens.ids);
    const Sample kept = cut(std::move(tokens));
    Entry entry{.inputs = static_cast<std::int32_t>(kept.inputs.size()),
                .supervised =
                    static_cast<std::int32_t>(std::ssize(kept.labels) - std::ranges::count(kept.labels, ignored_label)),
                .whole = static_cast<std::int32_t>(options_.append_eod ? size + 1 : size - 1)};
    if (kept.inputs.empty()) return entry;
    entry.largest_id = std::max(std::ranges::max(kept.inputs), kept.labels.back());
    if (entry.largest_id >= largest_vocab) return entry;
    used.resize(std::max<std::size_t>(used.size(), entry.largest_id + 1));
    for (const TokenId id : kept.inputs) used[id] = 1;
    if (kept.labels.back() >= 0) used[kept.labels.back()] = 1;
    return entry;
  }

  Checked check(Index row, IdSet& used) const try {
    ChatRows::Row found = rows_.read(row, std::nullopt);
    Checked checked{
        {}, std::move(found.unused_keys), std::move(found.sequences.unwritten), std::move(found.sequences.remarks)};
    for (std::size_t part = 0; part < found.digests.size(); ++part) {
      Entry& entry = checked.entries.emplace_back(measure(std::move(found.sequences.all[part]), used));
      entry.digest = found.digests[part];
      entry.row = row;
      entry.empty_reply = found.empty_reply;
    }
    return checked;
  } catch (const UnsupportedConversation& error) {
    if (!options_.skip_unwritable_rows) throw;  // Nothing is wrong with the row, so skip_bad_rows does not cover it.
    return {.fault = error.what(), .is_unwritable = true};
  } catch (const InputError& error) {
    require(options_.skip_bad_rows, error.what(), "; `skip_bad_rows` leaves such rows out");
    return {.fault = error.what()};
  }

  void scan() {
    constexpr Index round = 4096, faults_kept = 5;
    entries_.reserve(rows_.count);
    starts_.reserve(rows_.count + 1);
    ThreadPool pool(rows_.count < 256 ? 1 : options_.threads);
    std::vector<IdSet> used(pool.size());
    for (Index first = 0; first < rows_.count; first += round) {
      std::vector<Checked> results(std::min(round, rows_.count - first));
      pool.for_each(std::ssize(results), [&](Index at, int worker) { results[at] = check(first + at, used[worker]); });
      for (const Checked& result : results) {
        if (result.is_unwritable) unwritable_.insert(std::ssize(starts_) - 1);
        entries_.insert(entries_.end(), result.entries.begin(), result.entries.end());
        starts_.push_back(std::ssize(entries_));
        count_names(result.unused_keys, findings_.unused_keys);
        count_names(result.unwritten, findings_.unwritten);
        count_names(result.remarks, findings_.remarks);
        if (!result.fault.empty() && std::ssize(findings_.faults) < faults_kept)
          findings_.faults.push_back(result.fault);
      }
      if (options_.on_progress) options_.on_progress(first + std::ssize(results), rows_.count);
    }
    for (const IdSet& ids : used) {
      used_ids_.resize(std::max(used_ids_.size(), ids.size()));
      for (std::size_t id = 0; id < ids.size(); ++id) used_ids_[id] |= ids[id];
    }
  }

  ChatRows rows_;
  ConversationOptions options_;
  std::vector<Entry> entries_;
  std::vector<Index> starts_{0};
  ConversationReport findings_;
  IdSet used_ids_;
  std::set<Index> unwritable_;
};

}  // namespace quern::detail
