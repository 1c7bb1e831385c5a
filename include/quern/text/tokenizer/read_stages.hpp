// Reads the stages around the model from tokenizer.json, and refuses by name whatever it cannot run exactly.
#pragma once

#include <algorithm>
#include <concepts>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "quern/io/json_field.hpp"
#include "quern/text/tokenizer/pipeline.hpp"

namespace quern::detail {

/// Calls read(stage, type) for each stage, looking inside every Sequence, whose list is named `key`.
template <std::invocable<const JsonField&, const std::string&> Read>
void for_each_stage(const JsonField& stage, const std::string& key, const Read& read, int depth = 0) {
  constexpr std::size_t most_parts = 16;  // encoding recurses through the stages
  if (stage.is_null()) return;
  const std::string type = stage["type"].text();
  if (type != "Sequence") {
    read(stage, type);
    return;
  }
  if (depth > 1 || stage[key].list().size() > most_parts) stage.refuse("is too long or too deep a Sequence");
  stage[key].for_each([&](const JsonField& part) { for_each_stage(part, key, read, depth + 1); });
}

[[noreturn]] inline void refuse_stage(const JsonField& stage, const char* supported) {
  stage.refuse("has the type \"", stage["type"].text(), "\", which is not supported; quern has ", supported);
}

inline std::string read_character(const JsonField& field) {
  if (!utf8::is_one_character(field.text())) field.refuse("is ", field.json(), ", but only one character is supported");
  return field.text();
}

inline Normalizer read_replacement(const JsonField& stage) {
  if (stage["pattern"]["String"].is_null()) stage["pattern"].refuse("is not supported: ", stage["pattern"].json());
  return {Normalizer::Kind::replace, read_character(stage["pattern"]["String"]), read_character(stage["content"])};
}

inline std::vector<Normalizer> read_normalizers(const JsonField& field) {
  std::vector<Normalizer> stages;
  for_each_stage(field, "normalizers", [&](const JsonField& stage, const std::string& type) {
    if (type == "NFC") {
      if (!stages.empty()) stage.refuse("is NFC after another normalizer, which is not supported");
      stages.push_back({.kind = Normalizer::Kind::nfc});
    } else if (type == "Prepend") {
      stages.push_back({.kind = Normalizer::Kind::prepend, .to = read_character(stage["prepend"])});
    } else if (type == "Replace") {
      stages.push_back(read_replacement(stage));
    } else {
      refuse_stage(stage, "NFC, Prepend and Replace");
    }
  });
  return stages;
}

inline PreTokenizer read_expression(const JsonField& pattern) {
  const std::string expression = pattern["Regex"].text();
  const auto known = std::find(split_expressions.begin(), split_expressions.end(), expression);
  if (known != split_expressions.end())
    return {.kind = PreTokenizer::Kind::pattern,
            .pattern = static_cast<SplitPattern>(known - split_expressions.begin())};
  try {
    return {.kind = PreTokenizer::Kind::expression, .automaton = std::make_shared<const SplitAutomaton>(expression)};
  } catch (const InputError& error) {
    pattern.refuse("is not supported, since ", error.what(), ": ", expression.substr(0, 500));
  }
}

inline PreTokenizer read_split(const JsonField& stage) {
  if (stage["pattern"]["Regex"].is_null()) stage["pattern"].refuse("is not supported: ", stage["pattern"].json());
  PreTokenizer split = read_expression(stage["pattern"]);
  // Where the matches leave no gaps, removing the gaps also isolates each match.
  const bool has_no_gaps = !split.automaton || split.automaton->covers_all_text();
  const std::string behavior = stage["behavior"].text();
  if (behavior != "Isolated" && !(behavior == "Removed" && stage["invert"].flag_or(false) && has_no_gaps)) {
    stage["behavior"].refuse("is \"", behavior, "\", which is not supported; quern has Isolated");
  }
  return split;
}

/// Gemma's file splits at spaces, after its normalizer has replaced them all.
inline bool splits_at_what_is_gone(const JsonField& stage, const std::vector<Normalizer>& normalizers) {
  if (normalizers.empty() || stage["invert"].flag_or(false)) return false;
  const Normalizer& last = normalizers.back();
  return last.kind == Normalizer::Kind::replace && last.to != last.from &&
         stage["pattern"]["String"].json() == last.from;
}

inline std::string read_prepend_scheme(const JsonField& stage) {
  std::string scheme = stage["prepend_scheme"].text_or("always");
  if (scheme != "always" && scheme != "first" && scheme != "never") {
    stage["prepend_scheme"].refuse("is \"", scheme, "\", but must be always, first or never");
  }
  return stage["add_prefix_space"].flag_or(true) ? scheme : "never";
}

struct PreTokenizers {
  std::vector<PreTokenizer> stages = {};
  bool byte_level = false;
};

inline PreTokenizers read_pre_tokenizers(const JsonField& field, const std::vector<Normalizer>& normalizers) {
  using Kind = PreTokenizer::Kind;
  PreTokenizers result;
  std::vector<PreTokenizer>& stages = result.stages;
  bool has_metaspace = false;
  for_each_stage(field, "pretokenizers", [&](const JsonField& stage, const std::string& type) {
    if (result.byte_level) stage.refuse("is ", type, " after ByteLevel, which is only supported as the last stage");
    if (type == "ByteLevel") {
      if (stage["add_prefix_space"].flag_or(true)) stages.push_back({.kind = Kind::prefix, .mark = " "});
      if (stage["use_regex"].flag_or(true)) stages.push_back({.kind = Kind::pattern, .pattern = SplitPattern::gpt2});
      result.byte_level = true;
    } else if (type == "Split") {
      if (!stages.empty() || !splits_at_what_is_gone(stage, normalizers)) stages.push_back(read_split(stage));
    } else if (type == "Digits") {
      stages.push_back({.kind = stage["individual_digits"].flag_or(false) ? Kind::each_digit : Kind::digit_runs});
    } else if (type == "Metaspace") {
      // Two can each split at the other's prefix, and a series of them would multiply a text's length.
      if (std::exchange(has_metaspace, true)) stage.refuse("is a second Metaspace, which is not supported");
      const std::string mark = read_character(stage["replacement"]), scheme = read_prepend_scheme(stage);
      stages.push_back({.kind = Kind::mark_spaces, .mark = mark});
      if (scheme != "never") stages.push_back({.kind = Kind::prefix, .mark = mark, .first_only = scheme == "first"});
      if (stage["split"].flag_or(true)) stages.push_back({.kind = Kind::split_at_marks, .mark = mark});
    } else {
      refuse_stage(stage, "ByteLevel, Split, Digits and Metaspace");
    }
  });
  return result;
}

/// Sets the ids that go around one text. Templates for pairs of texts play no part.
inline void read_post_processors(const JsonField& field, Pipeline& pipeline) {
  constexpr int most_ids = 256;
  int count = 0;
  const auto read_id = [&](const JsonField& id) {
    if (++count > most_ids) field.refuse("adds more than ", +most_ids, " ids to a text");
    if (pipeline.tokens[id.number()].empty()) id.refuse("is ", id.number(), ", which is no token's id");
    return id.number();
  };
  for_each_stage(field, "processors", [&](const JsonField& stage, const std::string& type) {
    std::vector<std::int32_t> leading;
    if (type == "TemplateProcessing") {
      int texts = 0;
      stage["single"].for_each([&](const JsonField& item) {
        if (!item["Sequence"].is_null()) {
          ++texts;
          return;
        }
        const JsonField ids = stage["special_tokens"][item["SpecialToken"]["id"].text()]["ids"];
        ids.for_each(
            [&](const JsonField& id) { (texts == 0 ? leading : pipeline.trailing_ids).push_back(read_id(id)); });
      });
      if (texts != 1) stage["single"].refuse("must hold the text once, not ", texts, " times");
    } else if (type == "RobertaProcessing") {
      leading.push_back(read_id(stage["cls"].element(1)));
      pipeline.trailing_ids.push_back(read_id(stage["sep"].element(1)));
    } else if (type != "ByteLevel") {  // which only moves offsets
      refuse_stage(stage, "TemplateProcessing, RobertaProcessing and ByteLevel");
    }
    pipeline.leading_ids.insert(pipeline.leading_ids.begin(), leading.begin(), leading.end());
  });
}

/// The decoders, reduced to what they do to one token, and to the start of a text.
struct Decoding {
  bool byte_level = false, byte_fallback = false, strips_leading_space = false;
  std::vector<Normalizer> replacements = {};
};

inline Decoding read_decoders(const JsonField& field) {
  Decoding decoding;
  bool fused = false;
  for_each_stage(field, "decoders", [&](const JsonField& stage, const std::string& type) {
    if (type == "ByteLevel") {
      decoding.byte_level = fused = true;
    } else if (type == "ByteFallback") {
      decoding.byte_fallback = true;
    } else if (type == "Fuse") {
      fused = true;
    } else if (type == "Replace") {
      decoding.replacements.push_back(read_replacement(stage));
    } else if (type == "Metaspace") {
      decoding.replacements.push_back({Normalizer::Kind::replace, read_character(stage["replacement"]), " "});
      decoding.strips_leading_space = read_prepend_scheme(stage) != "never";
    } else if (type == "Strip") {
      if (!fused || stage["content"].text() != " " || stage["start"].number() > 1 || stage["stop"].number() > 0) {
        stage.refuse("is a Strip of more than the text's first space, which is not supported");
      }
      decoding.strips_leading_space = stage["start"].number() == 1;
    } else {
      refuse_stage(stage, "ByteLevel, ByteFallback, Fuse, Replace, Metaspace and Strip");
    }
  });
  return decoding;
}

/// For a file with no decoder: undoes what its encoding does.
inline Decoding implied_decoding(const Pipeline& pipeline) {
  const BpeDefinition& model = pipeline.model.definition();
  Decoding decoding{.byte_level = model.byte_level, .byte_fallback = model.byte_fallback};
  for (const Normalizer& stage : pipeline.normalizers) {
    if (stage.kind == Normalizer::Kind::prepend) decoding.strips_leading_space = true;
    if (stage.from == " ") decoding.replacements.push_back({Normalizer::Kind::replace, stage.to, " "});
  }
  for (const PreTokenizer& stage : pipeline.pre_tokenizers) {
    if (stage.kind == PreTokenizer::Kind::prefix && !model.byte_level) decoding.strips_leading_space = true;
    if (stage.kind == PreTokenizer::Kind::mark_spaces) {
      decoding.replacements.push_back({Normalizer::Kind::replace, stage.mark, " "});
    }
  }
  return decoding;
}

}  // namespace quern::detail
