// The tokenizer in a GGUF file, as the files that Hugging Face would have for it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "quern/io/gguf.hpp"
#include "quern/text/tokenizer/gguf_splitters.hpp"
#include "quern/text/tokenizer/tokenizer_files.hpp"

namespace quern::detail {

class GgufTokenizerReader {
 public:
  explicit GgufTokenizerReader(const GgufFile& file) : root_(file.metadata, file.name()) {
    const JsonField tokens = key("tokens"), kinds = key("token_type");
    if (!kinds.is_null() && kinds.list().size() != tokens.list().size()) kinds.refuse("is not as long as the tokens");
    for (std::size_t id = 0; id < tokens.list().size(); ++id) {
      const Json& token = tokens.json()[id];
      const std::string_view text = token.is_string() ? std::string_view(token.get_ref<const std::string&>()) : "";
      if (text.empty() || !utf8::is_valid(text)) tokens.element(id).refuse("must be UTF-8 text, and not empty");
      if (!ids_.emplace(text, id).second) tokens.element(id).refuse("repeats the token \"", text.substr(0, 200), "\"");
      tokens_.push_back(text);
      const bool has_kind = !kinds.is_null() && kinds.json()[id].is_number_integer();
      kinds_.push_back(has_kind          ? kinds.json()[id].get<int>()
                       : kinds.is_null() ? GgufToken::normal
                                         : kinds.element(id).number());
    }
    // Some converters left these as ordinary tokens, which llama.cpp corrects.
    for (const std::int32_t id : end_of_turn_ids()) {
      if (kinds_[id] == GgufToken::normal) kinds_[id] = GgufToken::control;
    }
  }

  TokenizerFiles files() const {
    Json file{{"version", "1.0"}, {"model", {{"type", "BPE"}}}, {"added_tokens", Json::array()}};
    const JsonField model = key("model");
    if (model.text() != "gpt2" && model.text() != "llama" && model.text() != "gemma4")
      model.refuse("is ", model.json(), R"(, but quern reads "gpt2", "llama" and "gemma4")");
    const bool is_byte_level = model.text() == "gpt2";
    add_tokens(file);
    is_byte_level ? add_byte_level(file) : add_sentencepiece(file);
    add_frame(file, !is_byte_level || splitter().ignores_merges);
    return {print_json(file), config(), root_.file() + "'s tokenizer", root_.file() + "'s tokenizer"};
  }

  /// llama.cpp ends a reply at these, whichever ids the file names.
  std::vector<std::int32_t> end_of_turn_ids() const {
    std::vector<std::int32_t> ids;
    for (const char* text : {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>",
                             "<|endoftext|>", "<|end_of_text|>"}) {
      if (const auto found = ids_.find(text); found != ids_.end())
        ids.push_back(static_cast<std::int32_t>(found->second));
    }
    for (const char* text : {"<eos>", "<|tool_response>"}) {
      if (is_gemma4() && ids_.contains(text)) ids.push_back(static_cast<std::int32_t>(ids_.at(text)));
    }
    return ids;
  }

 private:
  JsonField key(const char* name) const { return root_[message("tokenizer.ggml.", name)]; }

  bool is_gemma4() const { return key("model").json() == "gemma4"; }

  /// Null if the file names none.
  Json token_for(const char* role) const {
    const JsonField id = key(message(role, "_token_id").c_str());
    if (id.is_null() || id.json() == UINT32_MAX) return {};
    if (id.number() >= std::ssize(tokens_))
      id.refuse("is ", id.number(), ", but there are ", tokens_.size(), " tokens");
    return tokens_[id.number()];
  }

  bool is_added(std::size_t id) const {
    return kinds_[id] == GgufToken::control || kinds_[id] == GgufToken::user_defined ||
           kinds_[id] == GgufToken::unknown;
  }

  /// Added tokens at the end stay out of the vocabulary, as in Hugging Face's files. Padding after them is dropped.
  void add_tokens(Json& file) const {
    std::size_t count = tokens_.size();
    while (count > 0 && kinds_[count - 1] == GgufToken::unused && tokens_[count - 1].starts_with("[PAD")) --count;
    std::size_t in_vocabulary = count;
    while (in_vocabulary > 0 && is_added(in_vocabulary - 1) && kinds_[in_vocabulary - 1] != GgufToken::unknown)
      --in_vocabulary;
    const bool is_phi3 = names_phi3(root_["general.name"].text_or(""));
    Json& vocabulary = file["model"]["vocab"] = Json::object();
    for (std::size_t id = 0; id < count; ++id) {
      if (id < in_vocabulary) vocabulary[std::string(tokens_[id])] = id;
      if (!is_added(id)) continue;
      file["added_tokens"].push_back(added_token_json({.content = std::string(tokens_[id]),
                                                       .id = static_cast<std::int32_t>(id),
                                                       .special = kinds_[id] != GgufToken::user_defined,
                                                       .strips_right = is_phi3 && strips_right_in_phi3(tokens_[id])}));
    }
  }

  const GgufSplitter& splitter() const {
    const JsonField name = key("pre");
    for (const GgufSplitter& known : gguf_splitters) {
      if (message(' ', known.names).find(message(' ', name.text(), ' ')) != std::string::npos) return known;
    }
    name.refuse("is ", name.json(), ", a way to split text that quern does not know");
  }

  void add_byte_level(Json& file) const {
    const Json byte_level{
        {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", true}, {"use_regex", false}};
    Json stages = Json::array();
    if (splitter().digits_first) stages.push_back({{"type", "Digits"}, {"individual_digits", true}});
    stages.push_back({{"type", "Split"},
                      {"pattern", {{"Regex", splitter().expression}}},
                      {"behavior", "Isolated"},
                      {"invert", false}});
    stages.push_back(byte_level);
    file["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", stages}};
    file["decoder"] = byte_level;
    file["model"]["ignore_merges"] = splitter().ignores_merges;
    file["model"]["merges"] = key("merges").list();
  }

  /// SentencePiece joins whichever pair makes the token with the highest score.
  Json merges_by_score() const {
    const JsonField scores = key("scores");
    if (scores.list().size() != tokens_.size()) scores.refuse("is not as long as the tokens");
    const auto is_normal = [&](std::string_view text) {
      const auto found = ids_.find(text);
      return found != ids_.end() && kinds_[found->second] == GgufToken::normal;
    };
    constexpr std::size_t longest = 256;  // The search is quadratic in a token's length, and real ones are far shorter.
    std::vector<std::tuple<double, std::size_t, std::size_t>>
        merges;  // minus the score, the token, and where it is cut
    for (std::size_t id = 0; id < tokens_.size(); ++id) {
      const std::string_view token = tokens_[id];
      if (kinds_[id] != GgufToken::normal) continue;
      if (token.size() > longest) key("tokens").element(id).refuse("is longer than ", longest, " bytes");
      const Json& score = scores.json()[id];
      if (!score.is_number() || std::isnan(score.get<double>())) scores.element(id).refuse("must be a number");
      for (std::size_t cut = 1; cut < token.size(); ++cut) {
        if (is_normal(token.substr(0, cut)) && is_normal(token.substr(cut)))
          merges.emplace_back(-score.get<double>(), id, cut);
      }
    }
    std::ranges::sort(merges);
    Json list = Json::array();
    for (const auto& [score, id, cut] : merges)
      list.push_back(Json::array({tokens_[id].substr(0, cut), tokens_[id].substr(cut)}));
    return list;
  }

  void add_sentencepiece(Json& file) const {
    const auto replacement = [](std::string_view from, std::string_view to) {
      return Json{{"type", "Replace"}, {"pattern", {{"String", from}}}, {"content", to}};
    };
    Json normalizers = Json::array({replacement(" ", space_mark)});
    Json decoders = Json::array({replacement(space_mark, " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}});
    if (!is_gemma4() && key("add_space_prefix").flag_or(true)) {
      normalizers.insert(normalizers.begin(), Json{{"type", "Prepend"}, {"prepend", space_mark}});
      decoders.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
    }
    file["normalizer"] = {{"type", "Sequence"}, {"normalizers", normalizers}};
    file["decoder"] = {{"type", "Sequence"}, {"decoders", decoders}};
    file["model"]["byte_fallback"] = true;
    file["model"]["merges"] = is_gemma4() ? key("merges").list() : merges_by_score();
  }

  /// The ids that go around a text.
  void add_frame(Json& file, bool usually_has_begin) const {
    const auto text = [](const char* id) { return Json{{"Sequence", {{"id", id}, {"type_id", 0}}}}; };
    Json single = Json::array(), special = Json::object();
    const auto add = [&](const char* role, bool by_default) {
      const Json token = token_for(role);
      // Gemma 4 needs its start, and llama.cpp too overrules the files that say otherwise.
      const bool is_forced = by_default && is_gemma4();
      if (token.is_null() || (!is_forced && !key(message("add_", role, "_token").c_str()).flag_or(by_default))) return;
      single.push_back({{"SpecialToken", {{"id", token}, {"type_id", 0}}}});
      const std::string name = token;
      special[name] = {{"id", token}, {"ids", Json::array({ids_.at(name)})}, {"tokens", Json::array({token})}};
    };
    add("bos", usually_has_begin);
    single.push_back(text("A"));
    add("eos", false);
    Json pair = single;
    pair.push_back(text("B"));
    if (!special.empty())
      file["post_processor"] = {
          {"type", "TemplateProcessing"}, {"single", single}, {"pair", pair}, {"special_tokens", special}};
  }

  Json config() const {
    Json config{{"tokenizer_class", "PreTrainedTokenizerFast"}, {"clean_up_tokenization_spaces", false}};
    for (const auto& [role, name] :
         {std::pair("bos", "bos_token"), {"eos", "eos_token"}, {"padding", "pad_token"}, {"unknown", "unk_token"}}) {
      // A file must name an end, so one without control tokens names an ordinary token.
      if (const Json token = token_for(role); !token.is_null() && is_added(ids_.at(token.get<std::string>())))
        config[name] = token;
    }
    const JsonField usual = root_["tokenizer.chat_template"], names = root_["tokenizer.chat_templates"];
    Json all = Json::array();
    if (!usual.is_null()) all.push_back({{"name", "default"}, {"template", usual.text()}});
    names.for_each([&](const JsonField& name) {
      all.push_back({{"name", name.text()}, {"template", root_["tokenizer.chat_template." + name.text()].text()}});
    });
    for (const Json& one : all) {
      if (!utf8::is_valid(one["template"].get_ref<const std::string&>())) usual.refuse("is not UTF-8");
    }
    if (!all.empty()) config["chat_template"] = names.is_null() ? usual.json() : all;
    return config;
  }

  JsonField root_;
  std::vector<std::string_view> tokens_;
  std::vector<int> kinds_;
  std::unordered_map<std::string_view, std::size_t> ids_;
};

inline bool has_tokenizer(const GgufFile& file) {
  const Json model = file.metadata.value("tokenizer.ggml.model", Json());
  return !model.is_null() && model != "no_vocab" && model != "none";
}

inline TokenizerFiles read_gguf_tokenizer(const std::filesystem::path& path) {
  const GgufFile file(path);
  require(has_tokenizer(file), path.string(), " holds no tokenizer");
  return GgufTokenizerReader(file).files();
}

}  // namespace quern::detail
