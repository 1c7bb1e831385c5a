// The stages of a tokenizer, as read from tokenizer.json. Nothing in a pipeline changes once it is built.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "quern/text/bpe/bpe_model.hpp"
#include "quern/text/tokenizer/added_tokens.hpp"
#include "quern/text/tokenizer/split_automaton.hpp"
#include "quern/text/tokenizer/split_patterns.hpp"
#include "quern/text/unicode/nfc.hpp"

namespace quern::detail {

/// U+2581, which stands for a space in SentencePiece vocabularies.
inline constexpr std::string_view space_mark = "\xE2\x96\x81";

inline void append_replaced(std::string_view text, std::string_view from, std::string_view to, std::string& out) {
  std::size_t done = 0;
  for (std::size_t at = text.find(from); at != std::string_view::npos; at = text.find(from, done)) {
    out.append(text, done, at - done).append(to);
    done = at + from.size();
  }
  out.append(text, done);
}

struct Normalizer {
  enum class Kind : std::uint8_t { nfc, prepend, replace };

  Kind kind = Kind::nfc;
  std::string from = {}, to = {};  // one character each; prepend has only `to`
};

struct PreTokenizer {
  enum class Kind : std::uint8_t { pattern, expression, each_digit, digit_runs, mark_spaces, prefix, split_at_marks };

  Kind kind = Kind::pattern;
  SplitPattern pattern = SplitPattern::gpt2;
  std::string mark = {};    // one character: what a space becomes, or what a piece must start with
  bool first_only = false;  // the prefix goes only on the piece that starts the text
  std::shared_ptr<const SplitAutomaton> automaton = {};  // for an expression that is none of the built-in patterns
};

struct Pipeline {
  std::vector<AddedToken> added_tokens = {};
  AddedTokenMatcher raw_tokens = {}, normalized_tokens = {};
  AddedTokenMatcher unprefixed_tokens = {};  // the normalized tokens, as they appear in the middle of a text
  std::vector<Normalizer> normalizers = {};
  std::vector<PreTokenizer> pre_tokenizers = {};
  BpeModel model = {};
  std::vector<std::int32_t> leading_ids = {}, trailing_ids = {};  // what the post-processor adds

  Vocabulary tokens = {};                     // the model's and the added ones
  std::vector<bool> special = {};             // by id
  std::vector<std::string> token_bytes = {};  // what each id decodes to
  bool strips_leading_space = false;          // when decoding, since encoding added one

  std::optional<std::int32_t> begin_of_text = {}, end_of_text = {}, padding = {};

  /// The result lies in `buffer` unless there are no normalizers. Text that continues another gets no prefix.
  std::string_view normalize(std::string_view text, bool continues, std::string& buffer) const {
    for (const Normalizer& stage : normalizers) {
      std::string out;
      out.reserve(text.size() + stage.to.size());
      switch (stage.kind) {
        case Normalizer::Kind::nfc: Nfc::get().append_normalized(text, out); break;
        case Normalizer::Kind::prepend:
          out.append(continues || text.empty() ? std::string_view() : stage.to).append(text);
          break;
        case Normalizer::Kind::replace: append_replaced(text, stage.from, stage.to, out); break;
      }
      text = buffer = std::move(out);
    }
    return text;
  }
};

}  // namespace quern::detail
