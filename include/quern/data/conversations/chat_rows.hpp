// Numbered conversations as ids, wherever they are: in files, in memory, or tokenized already.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "quern/data/conversations/options.hpp"
#include "quern/data/conversations/row_files.hpp"
#include "quern/data/conversations/row_kind.hpp"
#include "quern/data/conversations/row_styles.hpp"
#include "quern/data/input_files.hpp"
#include "quern/data/prepare/digest.hpp"
#include "quern/text/chat_format.hpp"

namespace quern::detail {

struct ChatRows {
  struct Row {
    ChatSequences sequences{};
    std::vector<std::uint64_t> digests{};  ///< of each sequence
    std::set<std::string> unused_keys{};
    bool empty_reply = false;
  };

  Index count = 0;
  std::string name = "the list of conversations";
  /// With `only`, just that sequence of the row need be filled in.
  std::function<Row(Index row, std::optional<Index> only)> read{};
  std::function<std::string(Index)> place = [](Index row) { return message("conversation ", row); };
};

/// It is of the messages and targets, not of the prompt's ids, in which a template may have today's date. What the
/// first release did not read adds nothing where it is absent, so that its checkpoints still fit.
inline std::uint64_t digest_of(const ChatRow& row, const ChatTokens& tokens) {
  Digest digest;
  digest.add(tokens.targets);
  for (const ChatMessage& turn : row.conversation) {
    digest.add(name_of(turn.role));
    digest.add(turn.content);
    for (const ToolCall& call : turn.tool_calls) digest.add(call.name + call.arguments);
  }
  for (const std::string* part : {&row.context.tools, &row.context.variables}) {
    if (!part->empty()) digest.add(*part);
  }
  return digest.value();
}

inline ChatRows::Row encode_row(const ChatRow& row, const ChatFormat& format, std::optional<Index> only = {}) {
  const auto is_reply = [](const ChatMessage& turn) { return turn.role == ChatRole::assistant && turn.supervised; };
  const auto is_empty = [&](const ChatMessage& turn) {
    return is_reply(turn) && turn.tool_calls.empty() && strip(turn.content).empty();
  };
  require(std::ranges::any_of(row.conversation, is_reply), "there is no reply from the assistant to learn from");
  ChatRows::Row encoded{.sequences = format.sequences(row.conversation, row.context, only),
                        .unused_keys = row.unused_keys,
                        .empty_reply = std::ranges::any_of(row.conversation, is_empty)};
  encoded.sequences.remarks.insert(row.remarks.begin(), row.remarks.end());
  for (const ChatTokens& tokens : encoded.sequences.all) encoded.digests.push_back(digest_of(row, tokens));
  return encoded;
}

inline ChatRows rows_in_files(const Paths& paths, const ChatFormat& format, const ConversationOptions& options) {
  const RowFiles files(paths, options.containers);
  const RowStyle style{options.field, options.as_first_release};
  const auto read = [files, format, style](Index row, std::optional<Index> only) {
    jinja::Arena arena;
    const jinja::Value value = files.read(row, arena);
    try {
      ChatRow read_row = RowReader::read(value, arena, style);
      if (files.is_doubtful(row)) read_row.remarks.insert(message("from rows where ", doubtful_quotes));
      return encode_row(read_row, format, only);
    } catch (...) {
      rethrow_for_kind(files.place(row), RowField(value, arena), RowKind::conversation);
    }
  };
  return {files.size(), files.name(), read, [files](Index row) { return files.place(row); }};
}

inline ChatRows rows_in_memory(std::vector<Conversation> conversations, const ChatFormat& format) {
  ChatRows rows{.count = std::ssize(conversations)};
  rows.read = [all = std::move(conversations), format, place = rows.place](Index row, std::optional<Index> only) {
    try {
      return encode_row({all[row]}, format, only);
    } catch (...) {
      rethrow_at(place(row));
    }
  };
  return rows;
}

inline ChatRows rows_in_memory(std::vector<ChatTokens> tokenized) {
  ChatRows rows{.count = std::ssize(tokenized)};
  rows.read = [all = std::move(tokenized), place = rows.place](Index row, std::optional<Index>) -> ChatRows::Row {
    const auto& [ids, targets] = all[row];
    const auto fits = [](TokenId id, TokenId target) { return id >= 0 && (target == id || target == ignored_label); };
    require(std::equal(ids.begin(), ids.end(), targets.begin(), targets.end(), fits), place(row),
            ": each id needs a target, which is the id itself or ", ignored_label, ", and no id may be negative");
    Digest digest;
    digest.add(ids);
    digest.add(targets);
    return {{.all = {all[row]}}, {digest.value()}};
  };
  return rows;
}

}  // namespace quern::detail
