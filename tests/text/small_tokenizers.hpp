// Small tokenizers for the tests, as JSON that a test can change.
#pragma once

#include <string>
#include <vector>

#include "quern/text/bpe/bpe_model.hpp"
#include "quern/text/bpe_trainer.hpp"

namespace quern::test {

using Ids = std::vector<std::int32_t>;

inline Tokenizer tokenizer_from(const detail::Json& file) { return Tokenizer::from_json(file.dump()); }

/// The tokens a, b and ab, and nothing around the model.
inline detail::Json tiny_json() {
  return detail::Json::parse(R"({"model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}})");
}

/// Llama 2's pipeline. The bytes have the ids 3 to 258; then come the space mark, a, b, mark + a and mark + ab.
inline detail::Json sentencepiece_json() {
  detail::Json file = detail::Json::parse(R"({
    "added_tokens": [{"id": 0, "content": "<unk>", "special": true}, {"id": 1, "content": "<s>", "special": true},
                     {"id": 2, "content": "</s>", "special": true}],
    "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"},
                   {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
    "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [1]}},
                       "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
    "decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"}, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
    "model": {"type": "BPE", "unk_token": "<unk>", "byte_fallback": true, "merges": [["▁", "a"], ["▁a", "b"]],
              "vocab": {"<unk>": 0, "<s>": 1, "</s>": 2, "▁": 259, "a": 260, "b": 261, "▁a": 262, "▁ab": 263}}})");
  for (int byte = 0; byte < 256; ++byte) file["model"]["vocab"][detail::fallback_spelling(byte)] = 3 + byte;
  return file;
}

/// Words, spaces, other scripts, control tokens' names and broken UTF-8, in a seeded order.
inline std::string mixed_text(std::uint64_t seed, int fragments) {
  static const std::vector<std::string> choices = {
      " ",   " ",    "  ",   "\n",       "\r\n",        "a",  "ab", "the", "ing", "'s",     "'",
      "l",   "1",    "23",   ".",        "é",           "語", "😀", "ж",   "\t",  "\u0301", "<|endoftext|>",
      "<s>", "\xFF", "\x80", "\xE2\x82", "\xED\xA0\x80"};
  Random random(seed);
  std::string text;
  for (int i = 0; i < fragments; ++i) text += choices[random.below(choices.size())];
  return text;
}

inline Tokenizer trained_on(std::string_view text, BpeTrainerOptions options) {
  BpeTrainer trainer(std::move(options));
  trainer.add(text);
  return trainer.train();
}

}  // namespace quern::test
