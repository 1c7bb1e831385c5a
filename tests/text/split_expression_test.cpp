// Split expressions other than the built-in ones. The parity tests compare them with Oniguruma.
#include "io/refusal.hpp"
#include "quern/text/tokenizer/gguf_splitters.hpp"
#include "quern/text/tokenizer/split_automaton.hpp"
#include "text/small_tokenizers.hpp"

namespace quern::test::split_expression {

/// The pieces, with a bar after each.
template <class Scanner>
std::string pieces_of(Scanner scanner, std::string_view text) {
  std::string pieces;
  for (std::size_t start = 0, end = 0; start < text.size(); start = end) {
    end = scanner.word_end(start);
    pieces.append(text.substr(start, end - start)).append("|");
  }
  return pieces;
}

std::string split(const detail::SplitAutomaton& automaton, std::string_view text) {
  return pieces_of(detail::ExpressionScanner(automaton, text), text);
}

TEST_CASE("an expression finds the matches that a backtracking matcher would, and the gaps between them", "[text]") {
  for (const auto& [expression, text, pieces] : {std::array{"a|ab", "abab", "a|b|a|b|"},
                                                 {"ab|a", "abxxa", "ab|xx|a|"},
                                                 {"a+?b?", "aaab", "a|a|ab|"},
                                                 {R"(\d{2,3})", "1234567", "123|456|7|"},
                                                 {R"(a++a|\s+(?!\S))", "aa   b", "aa|  | b|"},
                                                 {"(?i:'s|k)", "'Sx'ſK", "'S|x|'ſ|K|"},
                                                 {R"(\p{Lu}\p{Ll}*)", "ÉcoleЖук", "École|Жук|"},
                                                 {R"([^a-c\]]+$)", "xy\nabz", "xy|\nab|z|"}}) {
    CHECK(split(detail::SplitAutomaton(expression), text) == pieces);
  }
}

TEST_CASE("the automaton splits as the built-in scanners do", "[text]") {
  const std::string text = mixed_text(1, 20000);
  for (const auto pattern : {detail::SplitPattern::gpt2, detail::SplitPattern::llama3, detail::SplitPattern::qwen}) {
    const detail::SplitAutomaton automaton{std::string(detail::split_expressions[static_cast<int>(pattern)])};
    CHECK((split(automaton, text) == pieces_of(detail::WordScanner(pattern, text), text)));
    CHECK(automaton.covers_all_text());
  }
}

TEST_CASE("where an expression always splits, the two sides split alone as they do together", "[text]") {
  for (const detail::GgufSplitter& known : detail::gguf_splitters) {
    const detail::SplitAutomaton automaton{std::string(known.expression)};
    const std::string text = mixed_text(2, 300) + "aBC/\n'LL";
    int cuts = 0;
    for (std::size_t at = detail::utf8::character_at(text, 0).size; at < text.size();
         at += detail::utf8::character_at(text, at).size) {
      if (!automaton.always_splits(detail::utf8::character_before(text, at).code,
                                   detail::utf8::character_at(text, at).code))
        continue;
      CHECK(split(automaton, text.substr(0, at)) + split(automaton, text.substr(at)) == split(automaton, text));
      ++cuts;
    }
    CHECK(cuts > 50);
  }
}

TEST_CASE("searches that read far and fail do not make the time quadratic", "[text]") {
  // Reading to the end from each letter would be 2 * 10^10 steps, which no test run would outlast.
  const std::string text(200'000, 'a');
  CHECK(split(detail::SplitAutomaton("a+b|a"), text).size() == 2 * text.size());
  CHECK(split(detail::SplitAutomaton("(?:aa)+b"), text).size() == text.size() + 1);
}

TEST_CASE("what an automaton cannot run is refused by name", "[text]") {
  for (const auto& [expression, cause] : {std::pair("(a)\\1", "a reference to a group"),
                                          {"(?<=a)b", "(?<="},
                                          {"a(?!bc)", "a lookahead of other than one character"},
                                          {"\\p{Han}+", "\\p{Han}"},
                                          {"[a&&b]", "a class within a class"},
                                          {"a*", "no text at all"},
                                          {"(a?)+b", "a repeat of what may be empty"},
                                          {"(?i:ss)", "one character can stand for"},
                                          {"(a|b", "an unclosed bracket"},
                                          {"[ab]*a[ab]{12}", "more than 1024 states"},
                                          {"(?:a{1000}){1000}", "too many repeats"}}) {
    check_refused([text = expression] { return detail::SplitAutomaton(text); }, {cause});
  }
}

}  // namespace quern::test::split_expression
