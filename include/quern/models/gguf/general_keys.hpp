// What a GGUF file says of its model besides the arithmetic: how to sample from it, and its model card's facts.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "quern/models/gguf/keys.hpp"
#include "quern/models/model_source.hpp"

namespace quern::detail {

struct SamplingKey {
  const char *generation_config, *gguf;  ///< the latter after "general.sampling."
  GgufValue type = GgufValue::f32;
};

inline constexpr std::array<SamplingKey, 12> sampling_keys{{{"sequence", "sequence", GgufValue::string},
                                                            {"top_k", "top_k", GgufValue::i32},
                                                            {"top_p", "top_p"},
                                                            {"min_p", "min_p"},
                                                            {"xtc_probability", "xtc_probability"},
                                                            {"xtc_threshold", "xtc_threshold"},
                                                            {"temperature", "temp"},
                                                            {"penalty_last_n", "penalty_last_n", GgufValue::i32},
                                                            {"penalty_repeat", "penalty_repeat"},
                                                            {"mirostat", "mirostat", GgufValue::i32},
                                                            {"mirostat_tau", "mirostat_tau"},
                                                            {"mirostat_eta", "mirostat_eta"}}};

inline void write_sampling_keys(const std::string& generation_config_json, GgufWriter& file) {
  if (generation_config_json.empty()) return;
  const Json json = parse_json(generation_config_json, "generation_config.json");
  for (const auto& [theirs, ours, type] : sampling_keys) {
    const JsonField field = JsonField(json, "generation_config.json")[theirs];
    const std::string key = dotted("general.sampling", ours);
    if (field.is_null()) continue;
    if (type == GgufValue::string) file.set(key, field.text());
    if (type == GgufValue::f32) file.set(key, static_cast<float>(required_real(field)));
    if (type == GgufValue::i32) file.set(key, static_cast<std::int32_t>(std::clamp(required_real(field), -1.0, 2e9)));
  }
}

/// The entries of a generation_config.json.
inline Json read_sampling_keys(const GgufFile& file) {
  Json json = Json::object();
  for (const auto& [theirs, ours, type] : sampling_keys) {
    const Json value = file.metadata.value(dotted("general.sampling", ours), Json());
    if (!value.is_null()) json[theirs] = value.is_number_float() ? Json(as_written(value.get<float>())) : value;
  }
  return json;
}

/// Bytes that are not UTF-8 become U+FFFD.
inline std::string valid_utf8(const std::string& text) { return Json::parse(print_json(text)); }

/// The top-level scalars and lists of scalars in a README's YAML header. That is all that model cards use for the keys
/// below.
inline std::map<std::string, std::vector<std::string>> read_model_card(const std::string& readme) {
  const auto bare = [](std::string_view text) {
    const std::size_t first = text.find_first_not_of(" \"'[");
    return first == std::string_view::npos
               ? ""
               : valid_utf8(std::string(text.substr(first, text.find_last_not_of(" \"']") + 1 - first)));
  };
  std::map<std::string, std::vector<std::string>> card;
  std::istringstream lines(readme.starts_with("---\n") ? readme.substr(4) : "");
  std::string key;
  for (std::string line; std::getline(lines, line) && line != "---";) {
    const std::size_t start = std::min(line.find_first_not_of(' '), line.size()), colon = line.find(':');
    const bool is_item = line.compare(start, 2, "- ") == 0;
    if (!is_item && (start > 0 || colon == std::string::npos)) continue;
    if (!is_item) key = line.substr(0, colon);
    const std::string value = line.substr(is_item ? start + 2 : colon + 1);
    std::istringstream items(value);
    for (std::string item; std::getline(items, item, value.starts_with(" [") ? ',' : '\n');) {
      if (!bare(item).empty()) card[key].push_back(bare(item));
    }
  }
  return card;
}

inline void write_model_card_keys(const std::filesystem::path& folder, GgufWriter& file) {
  if (!path_exists(folder / "README.md")) return;
  auto card = read_model_card(read_settings_text(folder / "README.md"));
  for (const auto& [theirs, ours] : {std::pair("license", "license"),
                                     {"license_name", "license.name"},
                                     {"license_link", "license.link"},
                                     {"author", "author"},
                                     {"model_creator", "author"},
                                     {"organization", "organization"},
                                     {"version", "version"},
                                     {"url", "url"},
                                     {"doi", "doi"}}) {
    std::string joined;
    for (const std::string& value : card[theirs]) joined.append(joined.empty() ? "" : ",").append(value);
    if (!joined.empty()) file.set(dotted("general", ours), joined);
  }
  for (const auto& [ours, first, second] :
       {std::array{"tags", "tags", "pipeline_tag"}, {"languages", "languages", "language"}}) {
    std::vector<std::string> values = card[first];
    values.insert(values.end(), card[second].begin(), card[second].end());
    if (!values.empty()) file.set(dotted("general", ours), values);
  }
  for (const auto& [theirs, ours] : {std::pair("base_model", "general.base_model"), {"datasets", "general.dataset"}}) {
    std::uint32_t count = 0;
    for (const std::string& id : card[theirs]) {
      const std::size_t slash = id.find('/');
      if (slash != std::string::npos) file.set(message(ours, '.', count, ".organization"), id.substr(0, slash));
      file.set(message(ours, '.', count++, ".name"), id.substr(slash + 1));
    }
    if (count > 0) file.set(dotted(ours, "count"), count);
  }
}

}  // namespace quern::detail
