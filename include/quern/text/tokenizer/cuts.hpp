// Finds places where a text can be cut, so that its pieces encode to the ids of the whole.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/text/tokenizer/pipeline.hpp"

namespace quern::detail {

/// A place is safe if it is safe for every stage, judged from the text near it. In doubt it is not.
class CutFinder {
 public:
  explicit CutFinder(const Pipeline& pipeline) : pipeline_(pipeline) {
    for (const AddedToken& token : pipeline.added_tokens) {
      reach_ = std::max(reach_, 4 * token.content.size() + least_reach);  // normalizing can shrink text fourfold
      strips_spaces_ = strips_spaces_ || token.strips_left || token.strips_right;
    }
    for (const Normalizer& stage : pipeline.normalizers) composes_ = composes_ || stage.kind == Normalizer::Kind::nfc;
    bool has_split = false;
    for (const PreTokenizer& stage : pipeline.pre_tokenizers) {
      if (stage.kind == Kind::prefix) prefixes_parts_ = prefixes_parts_ || has_split;
      has_split = has_split || (stage.kind != Kind::prefix && stage.kind != Kind::mark_spaces);
    }
  }

  /// Zero if there is none. The last bytes are never cut, since what follows them is not known.
  std::size_t last_cut(std::string_view text) {
    for (std::size_t at = text.size() - std::min(text.size(), reach_); at > 0; --at) {
      if (!utf8::is_continuation(utf8::byte_at(text, at)) && is_safe(text, at)) return at;
    }
    return text.size() > reach_ ? cut_in_last_word(text) : 0;
  }

 private:
  using Kind = PreTokenizer::Kind;

  static constexpr std::size_t least_reach = 16;

  bool is_safe(std::string_view text, std::size_t at) {
    const char32_t before = utf8::character_before(text, at).code;
    const auto [after, size] = utf8::character_at(text, at);
    if (composes_) {
      const Nfc& nfc = Nfc::get();
      const char32_t next = utf8::character_at(text, at + size).code;
      if (!nfc.is_settled(before) || !nfc.is_settled(after) || !nfc.is_settled(next)) return false;
    }
    const std::size_t context = std::min<std::size_t>(at, 3);
    const bool after_apostrophe = text.substr(at - context, context).find('\'') != std::string_view::npos;
    return words_allow(normalized(before), normalized(after), after_apostrophe) && !touches_added_token(text, at);
  }

  /// For a text that ends in an enormous run of letters or punctuation, which no stage but one pattern acts on.
  std::size_t cut_in_last_word(std::string_view text) const {
    const std::vector<PreTokenizer>& stages = pipeline_.pre_tokenizers;
    const auto is_digits = [](const PreTokenizer& stage) { return stage.kind == Kind::each_digit; };
    if (stages.empty() || stages.back().kind != Kind::pattern) return 0;
    if (!std::all_of(stages.begin(), stages.end() - 1, is_digits)) return 0;
    if (pipeline_.normalizers.size() > (composes_ ? 1U : 0U)) return 0;
    if (pipeline_.raw_tokens.occurs_in(text) || pipeline_.normalized_tokens.occurs_in(text)) return 0;

    const CharacterClasses& classes = CharacterClasses::get();
    const std::size_t known = text.size() - reach_;
    std::size_t run_start = 0;
    CharacterClass run_class = CharacterClass::space;
    for (std::size_t at = 0; at < known + 4; at += utf8::character_at(text, at).size) {
      const char32_t code = utf8::character_at(text, at).code;
      if (classes.is_digit(code) || (composes_ && !Nfc::get().is_settled(code))) return 0;
      if (std::exchange(run_class, classes.of(code)) != classes.of(code)) run_start = at;
    }
    if (run_class == CharacterClass::space) return 0;

    const WordScanner scanner(stages.back().pattern, text);
    std::size_t start = 0;
    for (std::size_t end = scanner.word_end(0); end < known; end = scanner.word_end(end)) start = end;
    const std::size_t size = pipeline_.model.settled_size(text.substr(start, known - start));
    return size > 0 && start + size > run_start + least_reach ? start + size : 0;
  }

  char32_t normalized(char32_t code) const {
    for (const Normalizer& stage : pipeline_.normalizers) {
      if (stage.kind == Normalizer::Kind::replace && code == code_of(stage.from)) code = code_of(stage.to);
    }
    return code;
  }

  static char32_t code_of(std::string_view character) { return utf8::character_at(character, 0).code; }

  /// Whether a pre-tokenizer splits here anyway, or else none minds and no merge reaches across.
  bool words_allow(char32_t before, char32_t after, bool after_apostrophe) {
    const CharacterClasses& classes = CharacterClasses::get();
    if (strips_spaces_ && classes.is_space(before)) return false;
    // A continuation gets no prefix, so where the whole's part would get one, it must already start with a space.
    if (prefixes_parts_ && after != ' ') return false;
    for (const PreTokenizer& stage : pipeline_.pre_tokenizers) {
      switch (stage.kind) {
        case Kind::pattern:
          if (always_ends_word(before, after)) return true;
          if (after_apostrophe || classes.of(before) != CharacterClass::letter) return false;
          break;  // inside a run of letters, which both pieces read as the whole does
        case Kind::expression:
          if (stage.automaton->always_splits(before, after)) return true;
          if (!stage.automaton->passes_over(before) || !stage.automaton->passes_over(after)) return false;
          break;  // inside a gap between matches
        case Kind::each_digit:
          if (classes.is_digit(before) || classes.is_digit(after)) return true;
          break;
        case Kind::digit_runs:
          if (classes.is_digit(before) != classes.is_digit(after)) return true;
          break;
        case Kind::mark_spaces:
          if (before == ' ') before = code_of(stage.mark);
          if (after == ' ') after = code_of(stage.mark);
          break;
        case Kind::split_at_marks:
          if (after == code_of(stage.mark)) return true;
          break;
        case Kind::prefix: break;
      }
    }
    window_.clear();
    utf8::append(window_, before);
    const std::size_t seam = window_.size();
    utf8::append(window_, after);
    return pipeline_.model.can_cut(window_, seam);
  }

  bool touches_added_token(std::string_view text, std::size_t at) {
    const std::size_t start = at - std::min(at, reach_);
    if (pipeline_.raw_tokens.touches(text.substr(start, at - start + reach_), at - start)) return true;
    std::string buffer;
    window_ = pipeline_.normalize(text.substr(start, at - start), true, buffer);
    const std::size_t seam = window_.size();
    window_ += pipeline_.normalize(text.substr(at, reach_), true, buffer);
    // A token that was normalized with a prefix takes the character before it along.
    return pipeline_.unprefixed_tokens.touches(window_, seam) || pipeline_.normalized_tokens.touches(window_, seam);
  }

  const Pipeline& pipeline_;
  std::size_t reach_ = least_reach;  // how many bytes on each side decide
  bool strips_spaces_ = false, composes_ = false, prefixes_parts_ = false;
  std::string window_;
};

}  // namespace quern::detail
