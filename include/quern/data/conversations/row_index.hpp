// One pass over every conversation, which checks it and notes what packing needs. The ids are not kept.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "quern/core/thread_pool.hpp"
#include "quern/data/conversations/options.hpp"
#include "quern/data/conversations/row_file.hpp"
#include "quern/data/conversations/row_styles.hpp"
#include "quern/data/input_files.hpp"
#include "quern/data/prepare/digest.hpp"
#include "quern/data/sources/sample_source.hpp"
#include "quern/text/chat_format.hpp"

namespace quern::detail {

/// Numbered conversations, wherever they are.
struct ChatRows {
  struct Row {
    ChatTokens tokens;
    std::uint64_t digest;
    bool empty_reply = false;
  };

  Index count = 0;
  std::string name = "the list of conversations";
  std::function<Row(Index)> read{};
  std::function<std::string(Index)> place = [](Index row) { return message("conversation ", row); };
};

/// The digest is of the messages and targets, not of the prompt's ids, in which Llama 3.2's template has today's date.
inline ChatRows::Row encode_row(const Conversation& conversation, const ChatFormat& format, const std::string& place) {
  const auto is_reply = [](const ChatMessage& turn) { return turn.role == ChatRole::assistant && turn.supervised; };
  require(std::any_of(conversation.begin(), conversation.end(), is_reply), place,
          ": there is no reply from the assistant to learn from");
  ChatTokens tokens;
  try {
    tokens = format.encode(conversation);
  } catch (const InputError& error) {
    fail(place, ": ", error.what());
  }
  Digest digest;
  digest.add(tokens.targets);
  for (const ChatMessage& turn : conversation) {
    digest.add(name_of(turn.role));
    digest.add(turn.content);
  }
  const auto is_empty = [&](const ChatMessage& turn) { return is_reply(turn) && strip(turn.content).empty(); };
  return {std::move(tokens), digest.value(), std::any_of(conversation.begin(), conversation.end(), is_empty)};
}

inline ChatRows rows_in_files(const Paths& paths, const ChatFormat& format) {
  auto files = std::make_shared<std::vector<RowFile>>();
  std::vector<Index> starts{0};
  std::string name;
  for (const std::filesystem::path& pattern : paths) {
    if (name.size() < 200)
      name.append(name.empty() ? "" : ", ").append(pattern.string());
    else if (!name.ends_with(" and others"))
      name += " and others";
    for (const auto& path : find_input_files(pattern, {.keep_clutter = true, .walk_folders = false}).files) {
      starts.push_back(starts.back() + files->emplace_back(path).size());
    }
  }
  const auto find = [files, starts](Index row) {
    const Index file = std::upper_bound(starts.begin(), starts.end(), row) - starts.begin() - 1;
    return std::pair(&(*files)[file], row - starts[file]);
  };
  const auto place = [find](Index row) { return find(row).first->place(find(row).second); };
  const auto read = [find, format](Index row) {
    const auto [file, number] = find(row);
    const std::string where = file->place(number);
    return encode_row(read_conversation(file->read(number), where), format, where);
  };
  return {starts.back(), name.empty() ? "the list of files" : name, read, place};
}

inline ChatRows rows_in_memory(std::vector<Conversation> conversations, const ChatFormat& format) {
  ChatRows rows{.count = std::ssize(conversations)};
  rows.read = [all = std::move(conversations), format, place = rows.place](Index row) {
    return encode_row(all[row], format, place(row));
  };
  return rows;
}

inline ChatRows rows_in_memory(std::vector<ChatTokens> tokenized) {
  ChatRows rows{.count = std::ssize(tokenized)};
  rows.read = [all = std::move(tokenized), place = rows.place](Index row) -> ChatRows::Row {
    const auto& [ids, targets] = all[row];
    const auto fits = [](TokenId id, TokenId target) { return id >= 0 && (target == id || target == ignored_label); };
    require(std::equal(ids.begin(), ids.end(), targets.begin(), targets.end(), fits), place(row),
            ": each id needs a target, which is the id itself or ", ignored_label, ", and no id may be negative");
    Digest digest;
    digest.add(ids);
    digest.add(targets);
    return {all[row], digest.value()};
  };
  return rows;
}

class RowIndex {
 public:
  struct Entry {
    std::uint64_t digest = 0;
    std::int32_t inputs = 0, supervised = 0;  // of what is kept
    std::int32_t whole = 0;                   // the sequence length that keeps every id
    TokenId largest_id = 0;
    bool broken = false, empty_reply = false;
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
  const Entry& operator[](Index row) const { return entries_[row]; }
  const std::vector<std::string>& faults() const { return faults_; }

  Sample sample(Index row) const {
    ChatRows::Row found = rows_.read(row);
    require(found.digest == entries_[row].digest, rows_.place(row), " has changed since the file was opened");
    return cut(std::move(found.tokens));
  }

 private:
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
    const auto labels = tokens.targets.begin() + 1;
    return {tokens.ids, {labels, labels + std::ssize(tokens.ids)}};
  }

  Entry measure(const ChatRows::Row& row) const {
    const auto is_target = [](TokenId id) { return id != ignored_label; };
    const Index size = std::ssize(row.tokens.ids);
    const Sample kept = cut(row.tokens);
    Entry entry{
        .digest = row.digest,
        .inputs = static_cast<std::int32_t>(kept.inputs.size()),
        .supervised = static_cast<std::int32_t>(std::count_if(kept.labels.begin(), kept.labels.end(), is_target)),
        .whole = static_cast<std::int32_t>(options_.append_eod ? size + 1 : size - 1)};
    entry.empty_reply = row.empty_reply;
    for (const auto* ids : {&kept.inputs, &kept.labels}) {
      for (const TokenId id : *ids) entry.largest_id = std::max(entry.largest_id, id);
    }
    return entry;
  }

  void scan() {
    constexpr Index round = 4096, faults_kept = 5;
    entries_.resize(rows_.count);
    ThreadPool pool(rows_.count < 256 ? 1 : options_.threads);
    for (Index first = 0; first < rows_.count; first += round) {
      std::vector<std::string> faults(std::min(round, rows_.count - first));
      pool.for_each(std::ssize(faults), [&](Index at, int) {
        try {
          entries_[first + at] = measure(rows_.read(first + at));
        } catch (const InputError& error) {
          require(options_.skip_bad_rows, error.what(), "; `skip_bad_rows` leaves such rows out");
          entries_[first + at].broken = true;
          faults[at] = error.what();
        }
      });
      for (const std::string& fault : faults) {
        if (!fault.empty() && std::ssize(faults_) < faults_kept) faults_.push_back(fault);
      }
      if (options_.on_progress) options_.on_progress(first + std::ssize(faults), rows_.count);
    }
  }

  ChatRows rows_;
  ConversationOptions options_;
  std::vector<Entry> entries_;
  std::vector<std::string> faults_;
};

}  // namespace quern::detail
