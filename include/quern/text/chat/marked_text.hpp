// A conversation's text with its control tokens and targets marked, and how that becomes ids.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "quern/text/chat/conversation.hpp"
#include "quern/text/tokenizer.hpp"
#include "quern/text/tokenizer/added_tokens.hpp"
#include "quern/text/unicode/strings.hpp"

namespace quern::detail {

struct ByteRange {
  std::size_t start, end;
};

struct PlacedToken {
  std::size_t start;
  const AddedToken* token;

  std::size_t end() const { return start + token->content.size(); }
};

/// Each list is in the text's order.
struct MarkedText {
  std::string text{};
  std::vector<PlacedToken> controls{};  ///< Nothing else becomes a control token.
  std::vector<std::size_t> cuts{};      ///< No token spans one, as none spans the end of a prompt in generation.
  std::vector<ByteRange> targets{};     ///< A token is trained if any of it lies in one.
};

/// The text between two control tokens or cuts is encoded as one, as transformers encodes a template's.
class MarkedEncoder {
 public:
  static ChatTokens encode(const MarkedText& marked, const Tokenizer& tokenizer) {
    MarkedEncoder encoder(marked, tokenizer);
    for (const PlacedToken& control : marked.controls) encoder.encode_up_to(control.start, control.token);
    encoder.encode_up_to(marked.text.size(), nullptr);
    return std::move(encoder.tokens_);
  }

 private:
  MarkedEncoder(const MarkedText& marked, const Tokenizer& tokenizer)
      : text_(marked.text), cuts_(marked.cuts), targets_(marked.targets), tokenizer_(tokenizer) {
    tokens_.ids.reserve(text_.size() / 3);
    tokens_.targets.reserve(text_.size() / 3);
  }

  void encode_up_to(std::size_t end, const AddedToken* after) {
    for (; !cuts_.empty() && cuts_[0] <= end; cuts_ = cuts_.subspan(1)) {
      if (cuts_[0] > done_) encode_text(cuts_[0], nullptr);
    }
    encode_text(end, after);
    if (after == nullptr) return;
    done_ += after->content.size();
    tokens_.ids.push_back(after->id);
    tokens_.targets.push_back(targets_in(end, done_).empty() ? ignored_label : after->id);
    place_ = {.continues = after->normalized, .after_token = true};
    before_ = after;
  }

  void encode_text(std::size_t end, const AddedToken* after) {
    std::string_view text = text_.substr(done_, end - done_);
    done_ = end;
    if (before_ != nullptr && before_->strips_right) text = strip_left(text);
    if (after != nullptr && after->strips_left) text = strip_right(text);
    if (text.empty()) return;
    const std::vector<TokenId> ids = tokenizer_.encode(text, place_);
    const std::size_t start = text.data() - text_.data(), first = tokens_.ids.size();
    tokens_.ids.insert(tokens_.ids.end(), ids.begin(), ids.end());
    tokens_.targets.resize(tokens_.ids.size(), ignored_label);
    for (const ByteRange& range : targets_in(start, start + text.size())) {
      const std::size_t from = range.start <= start ? 0 : count_before(text, range.start - start, ids, false);
      const std::size_t to =
          range.end >= start + text.size() ? ids.size() : count_before(text, range.end - start, ids, true);
      for (std::size_t at = from; at < to; ++at) tokens_.targets[first + at] = ids[at];
    }
    place_ = {.continues = true};
    before_ = nullptr;
  }

  std::span<const ByteRange> targets_in(std::size_t start, std::size_t end) {
    while (!targets_.empty() && targets_[0].end <= start) targets_ = targets_.subspan(1);
    return {targets_.begin(),
            std::ranges::find_if(targets_, [&](const ByteRange& range) { return range.start >= end; })};
  }

  /// How many of the text's ids lie before an offset, wholly or in part. Normalizing may change sizes, so the offset is
  /// measured in decoded bytes.
  std::size_t count_before(std::string_view text, std::size_t offset, std::span<const TokenId> ids,
                           bool in_part) const {
    Index left = 0;
    for (const TokenId id : tokenizer_.encode(text.substr(0, offset), place_))
      left += std::ssize(tokenizer_.token_bytes(id));
    std::size_t count = 0;
    while (count < ids.size() && left > 0) left -= std::ssize(tokenizer_.token_bytes(ids[count++]));
    return left < 0 && !in_part ? count - 1 : count;
  }

  std::string_view text_;
  std::span<const std::size_t> cuts_;
  std::span<const ByteRange> targets_;
  const Tokenizer& tokenizer_;
  ChatTokens tokens_;
  std::size_t done_ = 0;
  EncodeOptions place_;
  const AddedToken* before_ = nullptr;
};

}  // namespace quern::detail
