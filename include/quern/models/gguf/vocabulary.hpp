// A tokenizer as GGUF's metadata. llama.cpp has a fixed list of pipelines, so one that it cannot match is refused.
#pragma once

#include <algorithm>
#include <cctype>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "quern/io/gguf.hpp"
#include "quern/text/tokenizer.hpp"
#include "quern/text/tokenizer/gguf_splitters.hpp"
#include "quern/text/tokenizer/pipeline.hpp"

namespace quern::detail {

[[noreturn]] inline void refuse_gguf_tokenizer(const char* what) {
  fail("llama.cpp has no tokenizer that ", what, " as this model's does, so a GGUF file would read text differently");
}

inline std::string gguf_splitter(const Pipeline& pipeline) {
  using Kind = PreTokenizer::Kind;
  const BpeDefinition& model = pipeline.model.definition();
  const std::vector<PreTokenizer>& stages = pipeline.pre_tokenizers;
  const auto is_nfc = [](const Normalizer& stage) { return stage.kind == Normalizer::Kind::nfc; };
  if (!std::all_of(pipeline.normalizers.begin(), pipeline.normalizers.end(), is_nfc)) {
    refuse_gguf_tokenizer("normalizes");
  }
  if (stages.empty() && model.merges.empty() && !model.ignore_merges) return "dbrx";  // any split gives the bytes
  const bool digits_first = stages.size() == 2 && stages[0].kind == Kind::each_digit;
  const bool has_expression =
      stages.size() == (digits_first ? 2U : 1U) && (stages.back().kind == Kind::pattern || stages.back().automaton);
  for (const GgufSplitter& known : gguf_splitters) {
    if (!has_expression || known.digits_first != digits_first || known.ignores_merges != model.ignore_merges) continue;
    const PreTokenizer& stage = stages.back();
    if (known.expression ==
        (stage.automaton ? stage.automaton->expression() : split_expressions[static_cast<int>(stage.pattern)]))
      return std::string(known.names.substr(0, known.names.find(' ')));
  }
  refuse_gguf_tokenizer("splits words");
}

inline void add_gguf_merges(const Pipeline& pipeline, GgufWriter& file) {
  std::vector<std::string> merges;
  for (const Merge& merge : pipeline.model.definition().merges) {
    merges.push_back(std::string(pipeline.tokens[merge.left]).append(" ").append(pipeline.tokens[merge.right]));
  }
  file.set("tokenizer.ggml.model", std::string("gpt2"));
  file.set("tokenizer.ggml.pre", gguf_splitter(pipeline));
  file.set("tokenizer.ggml.merges", merges);
}

/// SentencePiece merges the pair whose result scores highest, so a score is minus the rank of a token's first merge.
inline void add_gguf_scores(const Pipeline& pipeline, Index vocab, GgufWriter& file) {
  const BpeDefinition& model = pipeline.model.definition();
  bool marks_spaces = false, prefixed = false;
  for (const Normalizer& stage : pipeline.normalizers) {
    const bool prepends = stage.kind == Normalizer::Kind::prepend;
    if (stage.to != space_mark || (!prepends && stage.from != " ")) refuse_gguf_tokenizer("normalizes");
    (prepends ? prefixed : marks_spaces) = true;
  }
  for (const PreTokenizer& stage : pipeline.pre_tokenizers) {
    if (stage.mark != space_mark) refuse_gguf_tokenizer("splits words");
    (stage.kind == PreTokenizer::Kind::prefix ? prefixed : marks_spaces) = true;
  }
  if (!marks_spaces) refuse_gguf_tokenizer("treats spaces");
  for (int byte = 0; byte < 256; ++byte) {
    const bool has_token = model.vocabulary.find(fallback_spelling(byte)) != no_token ||
                           model.vocabulary.find(std::string(1, static_cast<char>(byte))) != no_token;
    if (!model.byte_fallback || !has_token) refuse_gguf_tokenizer("treats unknown characters");
  }
  std::vector<float> scores(vocab, -1e9F);
  for (float rank = 0; const Merge& merge : model.merges) {
    if (merge.result < vocab) scores[merge.result] = std::max(scores[merge.result], --rank);
  }
  file.set("tokenizer.ggml.model", std::string("llama"));
  file.set("tokenizer.ggml.pre", std::string("default"));
  file.set("tokenizer.ggml.scores", scores);
  file.set("tokenizer.ggml.add_space_prefix", prefixed);
}

/// There is a token for each row of the embedding.
inline void add_gguf_tokens(const Pipeline& pipeline, Index vocab, GgufWriter& file) {
  const BpeDefinition& model = pipeline.model.definition();
  std::vector<std::string> tokens(vocab);
  std::vector<std::int32_t> kinds(vocab);
  for (TokenId id = 0; id < vocab; ++id) {
    const bool missing = pipeline.tokens[id].empty();
    tokens[id] = missing ? message("[PAD", id, "]") : std::string(pipeline.tokens[id]);
    kinds[id] = missing ? GgufToken::unused : GgufToken::normal;
  }
  for (const AddedToken& token : pipeline.added_tokens) {
    // llama.cpp would print the marks in an added token as they are. Gemma lists its runs of spaces so.
    const bool is_spaces = !model.byte_level && !token.special && token.content.starts_with(space_mark);
    if (token.id < vocab && !is_spaces) kinds[token.id] = token.special ? GgufToken::control : GgufToken::user_defined;
  }
  for (int value = 0; value < 256 && !model.byte_level; ++value) {
    if (const TokenId id = pipeline.tokens.find(fallback_spelling(value)); id != no_token) kinds[id] = GgufToken::byte;
  }
  if (model.unknown != no_token && model.unknown < vocab && !model.byte_level)
    kinds[model.unknown] = GgufToken::unknown;
  file.set("tokenizer.ggml.tokens", tokens);
  file.set("tokenizer.ggml.token_type", kinds);
}

inline void add_gguf_roles(const Pipeline& pipeline, Index vocab, std::vector<TokenId> stop_ids, GgufWriter& file) {
  const auto set_id = [&](const char* role, std::optional<TokenId> id) {
    if (id && *id >= 0 && *id < vocab)
      file.set(message("tokenizer.ggml.", role, "_token_id"), static_cast<std::uint32_t>(*id));
  };
  if (pipeline.leading_ids.size() > 1 || pipeline.trailing_ids.size() > 1) refuse_gguf_tokenizer("frames a text");
  if (pipeline.end_of_text) stop_ids.insert(stop_ids.begin(), *pipeline.end_of_text);
  if (!pipeline.trailing_ids.empty()) stop_ids.insert(stop_ids.begin(), pipeline.trailing_ids[0]);
  // Without one, llama.cpp would stop at id 11. No UTF-8 text has the byte 255.
  if (stop_ids.empty()) stop_ids.push_back(pipeline.tokens.find(spell_bytes("\xFF")));
  set_id("bos", pipeline.leading_ids.empty() ? pipeline.begin_of_text.value_or(stop_ids[0]) : pipeline.leading_ids[0]);
  for (const char* role : {"eos", "eot", "eom"}) {
    if (stop_ids.empty()) break;
    set_id(role, stop_ids[0]);
    std::erase(stop_ids, TokenId{stop_ids[0]});
  }
  set_id("padding", pipeline.padding);
  set_id("unknown", pipeline.model.definition().unknown);
  file.set("tokenizer.ggml.add_bos_token", !pipeline.leading_ids.empty());
  file.set("tokenizer.ggml.add_eos_token", !pipeline.trailing_ids.empty());
}

/// A template's name becomes part of a key, which has only letters, digits and underscores.
inline void add_gguf_templates(const Tokenizer& tokenizer, GgufWriter& file) {
  std::vector<std::string> names;
  for (const auto& [name, source] : tokenizer.chat_templates()) {
    if (name == "default") {
      file.set("tokenizer.chat_template", source);
      continue;
    }
    std::string& key = names.emplace_back(name);
    std::ranges::replace_if(key, [](unsigned char byte) { return byte >= 0x80 || std::isalnum(byte) == 0; }, '_');
    file.set("tokenizer.chat_template." + key, source);
  }
  if (!names.empty()) file.set("tokenizer.chat_templates", names);
}

inline void add_gguf_tokenizer(const Tokenizer& tokenizer, Index vocab, std::vector<TokenId> stop_ids,
                               GgufWriter& file) {
  require(tokenizer.text_vocab() <= vocab, "the tokenizer has ", tokenizer.vocab(), " ids, but the model only ", vocab);
  const Pipeline& pipeline = tokenizer.pipeline();
  if (pipeline.model.definition().byte_level) {
    add_gguf_merges(pipeline, file);
  } else {
    add_gguf_scores(pipeline, vocab, file);
  }
  add_gguf_tokens(pipeline, vocab, file);
  std::erase_if(stop_ids, [&](TokenId id) { return !tokenizer.contains(id) || id >= vocab; });
  add_gguf_roles(pipeline, vocab, std::move(stop_ids), file);
  add_gguf_templates(tokenizer, file);
}

inline bool has_phi3_tokens(const Pipeline& pipeline) {
  const auto has = [&](std::string_view token) { return pipeline.tokens.find(token) != no_token; };
  return has("</s>") && std::ranges::all_of(phi3_plain_tokens, has) &&
         std::ranges::all_of(pipeline.added_tokens, [](const AddedToken& token) {
           return token.strips_right == strips_right_in_phi3(token.content);
         });
}

/// The name that was `given`, or else the file's, changed if llama.cpp would infer the wrong tokenizer from it.
inline std::string gguf_name(const std::string& given, const std::filesystem::path& path, const Tokenizer* tokenizer) {
  const std::string name = given.empty() ? path.stem().string() : given;
  if (tokenizer != nullptr && has_phi3_tokens(tokenizer->pipeline()))
    return names_phi3(name) ? name : name + " (Phi-3)";
  return given.empty() && names_phi3(name) ? "model" : name;
}

inline void add_gguf_tokenizer_warnings(const Pipeline& pipeline, std::vector<std::string>& warnings) {
  const auto prepends = [](const Normalizer& stage) { return stage.kind == Normalizer::Kind::prepend; };
  const bool has_prefix = std::ranges::any_of(pipeline.normalizers, prepends);
  const bool is_phi3 = has_phi3_tokens(pipeline);
  const auto token = std::ranges::find_if(pipeline.added_tokens, [&](const AddedToken& added) {
    return added.strips_left || (added.strips_right && !is_phi3) || added.single_word ||
           (added.normalized && has_prefix);
  });
  if (token != pipeline.added_tokens.end()) {
    warnings.push_back(
        message("GGUF cannot say how an added token treats the text beside it, so llama.cpp may give other ",
                "ids around ", token->content, " and its like"));
  }
  const auto splits = [](const PreTokenizer& stage) { return stage.kind == PreTokenizer::Kind::split_at_marks; };
  const auto joins_words = [&](const Merge& merge) { return pipeline.tokens[merge.right].starts_with(space_mark); };
  if (std::ranges::any_of(pipeline.pre_tokenizers, splits) &&
      std::ranges::any_of(pipeline.model.definition().merges, joins_words)) {
    warnings.emplace_back("llama.cpp merges across spaces, where this tokenizer splits, and so may give other ids");
  }
}

}  // namespace quern::detail
