// What llama.cpp knows of a tokenizer by name alone. It names each way to split text after the first model that used
// it.
#pragma once

#include <algorithm>
#include <array>
#include <cctype>
#include <string>
#include <string_view>

#include "quern/text/tokenizer/split_patterns.hpp"

namespace quern::detail {

struct GgufSplitter {
  std::string_view names;  ///< the one that is written, and then others that mean the same, each followed by a space
  std::string_view expression;
  bool ignores_merges = false;  ///< for a word that is a token
  bool digits_first = false;    ///< Digits are split off one by one before the expression runs.
};

inline constexpr std::array<GgufSplitter, 8> gguf_splitters{{
    {"gpt-2 phi-2 olmo granite-docling ", split_expressions[0]},
    {"smollm refact starcoder ", split_expressions[0], false, true},
    {"llama-bpe llama3 llama-v3 falcon3 pixtral lfm2 ", split_expressions[1], true},
    {"dbrx smaug-bpe ", split_expressions[1]},
    {"qwen2 deepseek-r1-qwen stablelm2 ", split_expressions[2]},
    {"qwen35 ", R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|)"
                R"( ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)"},
    {"tekken ",
     R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|)"
     R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|)"
     R"(\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
     true},
    {"gpt-4o ",
     R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
     R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
     R"(\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)"},
}};

/// In a file with such a name, added tokens take the spaces after them along, as Phi-3's do.
inline bool names_phi3(std::string name) {
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return name.find("phi3") != std::string::npos || name.find("phi-3") != std::string::npos;
}

/// The exceptions. llama.cpp fails to load such a file without them, or without "</s>".
inline constexpr std::array<std::string_view, 3> phi3_plain_tokens{"<unk>", "<s>", "<|endoftext|>"};

inline bool strips_right_in_phi3(std::string_view token) { return std::ranges::count(phi3_plain_tokens, token) == 0; }

/// The values of tokenizer.ggml.token_type.
struct GgufToken {
  enum : int { normal = 1, unknown, control, user_defined, unused, byte };
};

}  // namespace quern::detail
