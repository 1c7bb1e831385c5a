// The definitions for preferences.hpp.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "quern/core/compiled.hpp"
#include "quern/data/examples/preferences.hpp"
#include "quern/data/examples/prompt_reader.hpp"

namespace quern {
namespace detail {

/// The ids of the prompt alone, and of the prompt with each reply.
struct PairIds {
  std::vector<TokenId> prompt{};
  std::array<std::vector<TokenId>, 2> whole{};
};

class PreferenceReader : PromptReader {
 public:
  PreferenceReader(const RowField& field, ChatRow& row) : PromptReader(field, row) {}

  PairIds read(const ChatFormat& format, const ExampleOptions& options, RowNotes& notes) {
    read_prompt(options.field);
    read_replies();

    const bool is_raw = are_texts_ && (turns_.empty() || (options.raw_text && is_text_));
    if (is_raw && turns_.empty()) {
      take_shared_text();
      notes.remarks.emplace("pairs of whole texts, which get no chat format");
    }
    if (!is_raw) take_shared_turns();
    finish(format, is_raw, notes);
    return is_raw ? encode_text(format.tokenizer()) : encode_turns(format, notes);
  }

 private:
  void read_replies() {
    std::optional<RowField> chosen = object_.take_filled(chosen_keys), rejected = object_.take_filled(rejected_keys);
    const auto reply = chosen ? std::nullopt : object_.take_filled(reply_keys);
    if (reply && !rejected && reply->is_list() && reply->size() == 2 && (*reply)[0].value().is_string()) {
      chosen = (*reply)[0];  // LLaMA-Factory's older shape
      rejected = (*reply)[1];
    } else if (reply) {
      chosen = reply;
    }
    const bool ends_with_reply = !turns_.empty() && turns_.back().role == ChatRole::assistant;
    if (const auto blank = !rejected ? object_.peek(rejected_keys) : !chosen ? object_.peek(chosen_keys) : std::nullopt)
      blank->refuse("is empty");
    if (!rejected || (!chosen && !ends_with_reply))
      object_.field().refuse(R"(needs a "chosen" and a "rejected" reply; its keys are )", keys());
    replies_ = {chosen ? turns_in(*chosen) : Conversation{turns_.back()}, turns_in(*rejected)};
    if (!ends_with_reply) return;
    // The messages include the chosen reply.
    if (replies_[0].size() == 1 && replies_[0][0].content != turns_.back().content)
      chosen->refuse("differs from the reply that the messages end with");
    turns_.pop_back();
  }

  Conversation turns_in(const RowField& field) {
    Conversation prompt = std::exchange(turns_, {});
    const bool is_json = field.value().is_string() && field.text().starts_with('{') && Json::accept(field.text());
    const RowField parsed = is_json ? field.unquoted() : field;
    MessageReader::is_message(parsed) ? messages_.read_one(parsed) : read_side(field, ChatRole::assistant);
    are_texts_ = are_texts_ && field.value().is_string() && turns_.size() == 1 && turns_[0].content == field.text();
    if (turns_.back().role != ChatRole::assistant) field.refuse("must end with a reply from the assistant");
    if (!turns_.back().supervised) field.refuse("is marked as not to be trained");
    return std::exchange(turns_, std::move(prompt));
  }

  /// Two whole texts, parted as in TRL: a space stays with the word after it, and neither reply is empty.
  void take_shared_text() {
    for (const jinja::Entry& entry : object_.field().entries()) {
      const RowField field = object_.field().at(entry);
      if (is_one_of(entry.key.view(), {"prompt", "instruction", "question", "query"}) ||
          is_one_of(entry.key.view(), message_keys))
        field.refuse("is empty");
      if (is_one_of(entry.key.view(), {"system", "system_prompt"}) && entry.value.is_true())
        field.refuse("has no place in a pair of whole texts; give the row a \"prompt\"");
    }
    std::string &chosen = replies_[0][0].content, &rejected = replies_[1][0].content;
    std::size_t size = std::ranges::mismatch(chosen, rejected).in1 - chosen.begin();
    const bool is_prefix = size > 0 && size == std::min(chosen.size(), rejected.size());
    size -= is_prefix ? 1 : 0;
    while (size > 0 && utf8::is_continuation(utf8::byte_at(chosen, size))) --size;
    if (!is_prefix && size > 0 && chosen[size - 1] == ' ') --size;
    if (size == 0)
      object_.field().refuse(R"(has no "prompt", and its two texts do not start with one; its keys are )", keys());
    turns_ = {{ChatRole::user, chosen.substr(0, size)}};
    chosen.erase(0, size);
    rejected.erase(0, size);
  }

  /// Replies that are whole conversations bring their own prompt, which the row's other keys then only repeat.
  void take_shared_turns() {
    auto& [chosen, rejected] = replies_;
    const auto is_reply = [](const ChatMessage& turn) { return turn.role == ChatRole::assistant; };
    if (is_reply(chosen[0]) && is_reply(rejected[0])) {
      if (turns_.empty()) object_.field().refuse(R"(has no "prompt"; its keys are )", keys());
      return;
    }
    const Index shared =
        std::mismatch(chosen.begin(), chosen.end() - 1, rejected.begin(), rejected.end() - 1).first - chosen.begin();
    if (!is_reply(chosen[shared]) || !is_reply(rejected[shared]))
      object_.field().refuse("has a chosen and a rejected conversation that differ before their replies");
    const auto is_repeated = [&](const ChatMessage& turn) {
      return std::any_of(chosen.begin(), chosen.begin() + shared,
                         [&](const ChatMessage& other) { return strip(other.content) == strip(turn.content); });
    };
    std::erase_if(turns_, is_repeated);
    if (!turns_.empty() && turns_.back().role == ChatRole::user)
      object_.field().refuse("has another prompt than the one in its chosen and rejected conversations");
    turns_.insert(turns_.end(), chosen.begin(), chosen.begin() + shared);
    for (Conversation& turns : replies_) turns.erase(turns.begin(), turns.begin() + shared);
  }

  PairIds encode_text(const Tokenizer& tokenizer) const {
    const std::optional<TokenId> end = tokenizer.end_of_text();
    PairIds ids{encode_start(tokenizer, turns_[0].content, true)};
    for (const int side : {0, 1}) {
      std::vector<TokenId>& whole = ids.whole[side] =
          encode_start(tokenizer, turns_[0].content + replies_[side][0].content, true);
      if (end && (whole.empty() || whole.back() != *end)) whole.push_back(*end);
    }
    return ids;
  }

  PairIds encode_turns(const ChatFormat& format, RowNotes& notes) const {
    PairIds ids{format.prompt(turns_, row_.context)};
    for (const int side : {0, 1}) {
      Conversation whole = turns_;
      for (ChatMessage& turn : whole) turn.supervised = false;
      whole.insert(whole.end(), replies_[side].begin(), replies_[side].end());
      whole.back().supervised = true;
      ids.whole[side] = format.encode(whole, row_.context).ids;
      notes.unwritten.merge(format.sequences(whole, row_.context, -1).unwritten);  // -1 tokenizes none
    }
    return ids;
  }

  std::array<Conversation, 2> replies_;  // the chosen, and the rejected
  bool are_texts_ = true;
};

/// The replies start where either whole parts from the prompt, since a token may span the boundary.
inline Preference cut_pair(const PairIds& ids, const ExampleOptions& options, RowNotes& notes) {
  Index prompt = std::ssize(ids.prompt);
  for (const std::vector<TokenId>& whole : ids.whole) {
    prompt = std::min<Index>(
        {prompt, std::ranges::mismatch(ids.prompt, whole).in1 - ids.prompt.begin(), std::ssize(whole) - 1});
    notes.whole = std::max<Index>(notes.whole, std::ssize(whole) - 1);
  }
  require(prompt > 0, "the prompt has no token of its own");
  const Index excess = std::max<Index>(notes.whole - options.sequence_length, 0);
  const Index first = options.keep_part == KeepPart::end ? std::min(excess, prompt - 1) : 0;
  const Index room = options.sequence_length + 1 - (prompt - first);
  notes.is_dropped = room <= 0;
  if (notes.is_dropped) return {};
  const auto sample = [&](std::span<const TokenId> whole) {
    return reply_sample(whole.subspan(first, prompt - first),
                        whole.subspan(prompt, std::min<Index>(room, std::ssize(whole) - prompt)));
  };
  Preference pair{sample(ids.whole[0]), sample(ids.whole[1])};
  if (pair.chosen == pair.rejected)
    notes.remarks.emplace("pairs of equal replies, as far as they fit, which teach nothing");
  notes.supervised = supervised(pair.chosen) + supervised(pair.rejected);
  notes.tokens = prompt - first + notes.supervised;
  return pair;
}

}  // namespace detail

QUERN_INLINE std::uint64_t Preference::digest() const {
  detail::Digest all;
  for (const auto* ids : {&chosen.inputs, &chosen.labels, &rejected.inputs, &rejected.labels}) all.add(*ids);
  return all.value();
}

QUERN_INLINE ExampleSet<Preference> read_preferences(const Paths& paths, const ChatFormat& format,
                                                     const ExampleOptions& options) {
  using namespace detail;
  return scan_examples<Preference>(
      paths, options, RowKind::preference, [format, options](const RowField& field, RowNotes& notes) {
        ChatRow row;
        return cut_pair(PreferenceReader(field, row).read(format, options, notes), options, notes);
      });
}

}  // namespace quern
