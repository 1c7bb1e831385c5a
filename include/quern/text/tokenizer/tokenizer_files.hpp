// The files of a tokenizer. They are kept as read, so that saving loses nothing that quern does not use.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "quern/io/atomic_file.hpp"
#include "quern/io/atomic_folder.hpp"
#include "quern/io/json.hpp"
#include "quern/text/tokenizer/read_pipeline.hpp"

namespace quern::detail {

struct TokenizerFiles {
  std::string text = {};         // of tokenizer.json
  Json config = Json::object();  // tokenizer_config.json, with the chat template wherever that was found
  std::string name = "tokenizer.json", config_name = "tokenizer_config.json";

  Pipeline parse() const {
    const Json file = parse_json(text, name);
    return read_pipeline(JsonField(file, name), JsonField(config, config_name));
  }
};

/// As in transformers, special_tokens_map.json overrides a configuration from before added_tokens_decoder, and no
/// other.
inline void add_older_roles(const std::filesystem::path& path, Json& config) {
  if (config.contains("added_tokens_decoder")) return;
  const Json json = read_json(path);
  const std::string name = path.string();
  const JsonField roles(json, name);
  const auto spelling = [](const JsonField& role) {
    return role.json().is_object() ? role["content"].text() : role.text();
  };
  for (const auto& [key, value] : roles.object().items()) {
    if (key.ends_with("_token")) config[key] = value.is_null() ? Json() : Json(spelling(roles[key]));
    if (!key.ends_with("_special_tokens") || !value.is_array()) continue;
    Json& list = config[key] = Json::array();
    roles[key].for_each([&](const JsonField& role) { list.push_back(spelling(role)); });
  }
}

/// Likewise for added_tokens.json, whose tokens are listed in the configuration if tokenizer.json lacks them.
inline void add_older_tokens(const std::filesystem::path& path, TokenizerFiles& files) {
  if (files.config.contains("added_tokens_decoder")) return;
  const Json json = read_json(path), file = parse_json(files.text, files.name);
  const JsonField ids(json, path.string());
  std::set<std::string> present, control;
  JsonField(file, files.name)["added_tokens"].for_each(
      [&](const JsonField& token) { present.insert(token["content"].text()); });
  for (const auto& [key, value] : files.config.items()) {
    if (!key.ends_with("_token") && !key.ends_with("_special_tokens")) continue;
    for (const Json& name : value.is_array() ? value : Json::array({value})) {
      if (name.is_string()) control.insert(name.get<std::string>());
    }
  }
  for (const auto& [content, id] : ids.object().items()) {
    if (present.contains(content)) continue;
    files.config["added_tokens_decoder"][std::to_string(ids[content].number())] = {
        {"content", content}, {"special", control.contains(content)}, {"normalized", !control.contains(content)}};
  }
}

/// Where transformers keeps the templates other than the default, such as tool_use.jinja.
inline constexpr const char* named_templates_folder = "additional_chat_templates";

inline std::vector<std::filesystem::path> named_template_files(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> files = list_folder(folder / named_templates_folder);
  std::erase_if(files, [](const std::filesystem::path& file) {
    return file.extension() != ".jinja" || file.filename().string().starts_with('.');
  });
  return files;
}

/// As in transformers, chat_template.jinja takes the place of the configuration's templates. Named files are added to
/// them, where transformers would be left with no default.
inline void add_template_files(const std::filesystem::path& folder, Json& config) {
  if (path_exists(folder / "chat_template.jinja"))
    config["chat_template"] = read_settings_text(folder / "chat_template.jinja", {});
  for (const std::filesystem::path& file : named_template_files(folder)) {
    Json& all = config["chat_template"];
    if (!all.is_array() && !all.is_null()) all = Json::array({{{"name", "default"}, {"template", all}}});
    all.push_back({{"name", file.stem().string()}, {"template", read_settings_text(file, {})}});
  }
}

inline TokenizerFiles read_tokenizer_files(const std::filesystem::path& path) {
  TokenizerFiles files{.name = path.string()};
  if (is_folder(path)) {
    files.name = path / "tokenizer.json";
    files.config_name = path / "tokenizer_config.json";
    if (!path_exists(files.name)) {
      const bool older = path_exists(path / "tokenizer.model") || path_exists(path / "merges.txt");
      fail(path.string(), " holds no tokenizer.json",
           older ? "; to make one from its older files, load the tokenizer in transformers and save it again" : "");
    }
    if (path_exists(files.config_name)) {
      const Json config = read_json(files.config_name);
      files.config = JsonField(config, files.config_name).object();
    }
    if (path_exists(path / "special_tokens_map.json")) add_older_roles(path / "special_tokens_map.json", files.config);
    add_template_files(path, files.config);
    files.text = read_settings_text(files.name, {});
    if (path_exists(path / "added_tokens.json")) add_older_tokens(path / "added_tokens.json", files);
  } else {
    require(path.extension() != ".model", path.string(),
            " is a SentencePiece or tiktoken file; give the tokenizer.json of that model instead");
    files.text = read_limited_text(path);
  }
  return files;
}

/// Left by another tokenizer, these would be read instead of what tokenizer_config.json says.
inline void remove_overriding_tokenizer_files(const std::filesystem::path& folder) {
  // The files behind a link are another folder's.
  const std::filesystem::path named = folder / named_templates_folder;
  std::vector<std::filesystem::path> files = is_link(named) ? std::vector{named} : named_template_files(folder);
  for (const char* name : {"chat_template.jinja", "special_tokens_map.json", "added_tokens.json"})
    files.push_back(folder / name);
  for (const std::filesystem::path& file : files) {
    if (::unlink(file.c_str()) != 0 && errno != ENOENT) fail_on_file("remove", file);
  }
}

inline void write_tokenizer_files(const TokenizerFiles& files, const Pipeline& pipeline,
                                  const std::filesystem::path& folder) {
  Json config = files.config;
  if (const Json& was = config["tokenizer_class"]; was == "LlamaTokenizer" || was == "LlamaTokenizerFast") {
    config.emplace("padding_side", "left");  // that class's default
  }
  // A model's own class would rebuild the pipeline its own way. This one runs tokenizer.json as it is.
  config["tokenizer_class"] = "PreTrainedTokenizerFast";
  config.erase("auto_map");
  config.emplace("clean_up_tokenization_spaces", false);
  config.emplace("model_input_names", Json::array({"input_ids", "attention_mask"}));
  for (const auto& [key, id] :
       {std::pair("bos_token", pipeline.begin_of_text), std::pair("eos_token", pipeline.end_of_text),
        std::pair("pad_token", pipeline.padding)}) {
    if (id) config[key] = std::string(pipeline.tokens[*id]);
  }
  write_file(folder / "tokenizer.json", files.text);
  write_file(folder / "tokenizer_config.json", print_json(config, 2) + "\n");
  remove_overriding_tokenizer_files(folder);
}

/// Whether the class that such a tokenizer comes with may split text otherwise in transformers than its file does.
/// LlamaTokenizer decides for itself which text gets a leading space.
inline bool needs_plain_class(const Pipeline& pipeline) { return !pipeline.model.definition().byte_level; }

inline Json added_token_json(const AddedToken& token) {
  return {{"id", token.id},
          {"content", token.content},
          {"special", token.special},
          {"normalized", token.normalized},
          {"single_word", token.single_word},
          {"lstrip", token.strips_left},
          {"rstrip", token.strips_right}};
}

inline void require_control_token(const std::string& token) {
  require(!token.empty() && utf8::is_valid(token), "a control token must be UTF-8 and not empty, unlike \"", token,
          "\"");
}

/// The files with more control tokens. Those that the vocabulary lacks take the next ids.
inline TokenizerFiles add_control_tokens(TokenizerFiles files, const Pipeline& pipeline,
                                         const std::vector<std::string>& names) {
  std::vector<AddedToken> tokens = pipeline.added_tokens;
  std::int32_t next_id = pipeline.tokens.count();
  for (const std::string& name : names) {
    require_control_token(name);
    const auto same = std::find_if(tokens.begin(), tokens.end(), [&](const auto& t) { return t.content == name; });
    if (same != tokens.end()) {
      same->special = true;
    } else {
      const std::int32_t known = pipeline.tokens.find(name);
      tokens.push_back({.content = name, .id = known != no_token ? known : next_id++, .special = true});
    }
  }
  Json file = parse_json(files.text, files.name);
  file["added_tokens"] = Json::array();
  for (const AddedToken& token : tokens) file["added_tokens"].push_back(added_token_json(token));
  files.text = print_json(file);
  files.config.erase("added_tokens_decoder");
  return files;
}

/// A byte-level tokenizer: `tokens` are bytes by id, and the control tokens follow. With merges, it splits words as
/// Llama 3 does. The text is put together here so that a reader sees the tokens in the order of their ids.
inline TokenizerFiles byte_level_files(const Vocabulary& tokens, std::span<const Merge> merges,
                                       const std::vector<std::string>& control_tokens) {
  const Json byte_level = {
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", true}, {"use_regex", false}};
  const Json split = {{"type", "Split"},
                      {"pattern", {{"Regex", std::string(split_expressions[static_cast<int>(SplitPattern::llama3)])}}},
                      {"behavior", "Isolated"},
                      {"invert", false}};
  const Json both = {{"type", "Sequence"}, {"pretokenizers", Json::array({split, byte_level})}};
  const auto spelled = [&](std::int32_t id) { return print_json(spell_bytes(tokens[id])); };
  std::string added, vocab, pairs;
  const auto add_line = [](std::string& list, const std::string& line) {
    list.append(list.empty() ? "\n    " : ",\n    ").append(line);
  };
  for (std::int32_t id = 0; id < tokens.size(); ++id) add_line(vocab, spelled(id) + ": " + std::to_string(id));
  for (const Merge& merge : merges) {
    add_line(pairs, print_json(spell_bytes(tokens[merge.left]) + " " + spell_bytes(tokens[merge.right])));
  }
  for (std::int32_t id = tokens.size(); const std::string& name : control_tokens) {
    add_line(added, print_json(added_token_json({.content = name, .id = id++, .special = true})));
  }
  return {.text = message(
              "{\n  \"version\": \"1.0\", \"truncation\": null, \"padding\": null,\n  \"added_tokens\": [", added,
              "],\n  \"normalizer\": null,\n  \"pre_tokenizer\": ", merges.empty() ? byte_level : both,
              ",\n  \"post_processor\": null,\n  \"decoder\": ", byte_level,
              ",\n  \"model\": {\"type\": \"BPE\", \"vocab\": {", vocab, "},\n  \"merges\": [", pairs, "]}\n}\n")};
}

/// The 256 bytes, each with its value as its id.
inline Vocabulary byte_vocabulary() {
  Vocabulary bytes;
  for (int byte = 0; byte < 256; ++byte) bytes.add(std::string(1, static_cast<char>(byte)), byte);
  return bytes;
}

/// The pipeline that the files of those bytes alone are read as.
inline Pipeline byte_pipeline() {
  Pipeline pipeline{.special = std::vector<bool>(256)};
  for (int byte = 0; byte < 256; ++byte) {
    pipeline.tokens.add(spell_bytes(pipeline.token_bytes.emplace_back(1, static_cast<char>(byte))), byte);
  }
  pipeline.model = BpeModel({.vocabulary = pipeline.tokens, .byte_level = true}, pipeline.special);
  return pipeline;
}

}  // namespace quern::detail
