// The definitions for inspect.hpp.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "quern/core/compiled.hpp"
#include "quern/data/formats/raw.hpp"
#include "quern/data/inspect.hpp"
#include "quern/io/json_field.hpp"

namespace quern {
namespace detail {

QUERN_INLINE std::string joined(const std::set<std::string_view>& names) {
  std::string text;
  for (const std::string_view name : names) text.append(text.empty() ? "" : ", ").append(name);
  return text;
}

inline Json inspect_shards(const std::filesystem::path& path, const InspectOptions& options) {
  // One shard of an unfinished folder can be looked at, though the folder cannot be trained on.
  const bool one_file = path_exists(path) && !is_folder(path);
  Dataset dataset{{path}, options.dtype};
  try {
    dataset = find_dataset(path, options.dtype);
  } catch (const InputError&) {
    const auto record = one_file ? read_record(path.parent_path()) : std::nullopt;
    if (!record || record->complete) throw;
  }
  const PreadShards shards(dataset.shards, dataset.dtype);
  std::set<std::string_view> formats, dtypes;
  Index tokens = 0;
  std::optional<Index> documents = 0;
  for (const ShardFile& file : shards.files()) {
    formats.insert(name_of(file.format));
    dtypes.insert(name_of(file.dtype));
    tokens += file.tokens;
    documents = documents && file.documents ? std::optional(*documents + *file.documents) : std::nullopt;
  }
  require(options.count >= 0, "cannot show ", options.count, " ids");
  require(options.at >= 0 && options.at < std::max<Index>(tokens, 1), path.native(), " has ", tokens,
          " tokens, so there is no position ", options.at);
  require(std::min(options.count, tokens - options.at) <= 1 << 26, "cannot show ", options.count, " ids at once");
  std::vector<TokenId> ids(std::min(options.count, tokens - options.at));
  std::span<TokenId> rest = ids;
  for (Index shard = 0, first = options.at; !rest.empty(); first = std::max<Index>(first - shards.tokens(shard++), 0)) {
    const Index count = std::clamp<Index>(shards.tokens(shard) - first, 0, std::ssize(rest));
    shards.read(shard, first, rest.first(count));
    rest = rest.subspan(count);
  }

  Json report{{"format", joined(formats)},
              {"dtype", joined(dtypes)},
              {"shards", shards.count()},
              {"tokens", tokens},
              {"ids", ids}};
  if (documents) report["documents"] = *documents;
  if (dataset.tokenizer) {
    report.update(
        {{"tokenizer", dataset.tokenizer->native()}, {"vocab", dataset.vocab}, {"end_of_text", *dataset.end_of_text}});
    if (!ids.empty()) report["text"] = Tokenizer::load(*dataset.tokenizer).decode(ids, {.continues = options.at > 0});
  }
  return report;
}

/// The safetensors files that a path stands for; none if it is not a model.
inline std::vector<std::filesystem::path> find_weights(const std::filesystem::path& path) {
  if (!is_folder(path)) {
    const bool weights = path.extension() == ".safetensors" ||
                         (path_exists(path) && looks_like_safetensors(InputFile::seekable(path).peek(0, 10)));
    return std::vector(weights ? 1 : 0, path);
  }
  std::vector<std::filesystem::path> files;
  if (const auto index = path / "model.safetensors.index.json"; path_exists(index)) {
    const Json json = read_json(index);
    require(json.contains("weight_map") && json["weight_map"].is_object(), index.native(), " has no weight_map");
    for (const Json& file : json["weight_map"]) {
      require(file.is_string() && is_plain_name(file.get<std::string>()), index.native(),
              " must name files beside the index, not ", print_json(file).substr(0, 200));
      files.push_back(path / file.get<std::string>());
    }
  } else {
    files = entries_matching(path, "*.safetensors");
  }
  for (const char* result : {"model", "adapter"}) {
    if (files.empty() && is_folder(path / result)) return find_weights(path / result);
  }
  require(!files.empty() || !path_exists(path / "config.json"), path.native(),
          " has a config.json but no .safetensors file");
  sort_by_name(files);
  return files;
}

/// Adds what the other files of a model's or an adapter's folder say.
inline void inspect_folder(const std::filesystem::path& folder, Json& report) {
  for (const auto& [kind, name] : {std::pair("adapter", "adapter_config.json"), {"model", "config.json"}}) {
    if (path_exists(folder / name)) report.update({{"kind", kind}, {"config", read_json(folder / name)}});
  }
  if (!path_exists(folder / "tokenizer.json")) return;
  const Tokenizer tokenizer = Tokenizer::load(folder);
  report["vocab"] = tokenizer.vocab();
  if (tokenizer.end_of_text()) report["end_of_text"] = *tokenizer.end_of_text();
  try {
    report["chat_format"] = tokenizer.chat_template().empty() ? "none" : ChatFormat::detect(tokenizer).name();
  } catch (const InputError&) {
    report["chat_format"] = "unknown";
  }
}

/// How many parameters an element of a tensor stands for. MLX packs several in a word, beside scales and biases.
inline Index parameters_in_element(const Json& report, const std::string& name, const std::string& dtype) {
  if (!report.contains("config") || !report["config"].contains("quantization")) return 1;
  const Json& layouts = report["config"]["quantization"];
  if (!layouts.is_object()) return 1;
  if (name.ends_with(".scales") || name.ends_with(".biases")) return 0;
  const std::string layer = name.substr(0, name.rfind('.'));
  const Json& layout = layouts.contains(layer) && layouts[layer].is_object() ? layouts[layer] : layouts;
  return dtype != "U32" ? 1 : 32 / std::clamp(JsonField(layout, "config.json", "quantization")["bits"].number(), 1, 32);
}

inline Json inspect_weights(const std::vector<std::filesystem::path>& files, bool whole_folder) {
  Json report = Json::object();
  if (whole_folder) inspect_folder(files.front().parent_path(), report);
  Json tensors = Json::array(), metadata = Json::object();
  std::set<std::string> dtypes;
  Index parameters = 0, bytes = 0;
  for (const auto& file : files) {
    const SafetensorsReader reader(file);
    metadata.update(reader.metadata());
    for (const auto& [name, entry] : reader.entries()) {
      tensors.push_back({{"name", name}, {"dtype", entry.dtype}, {"shape", entry.shape}});
      dtypes.insert(entry.dtype);
      const Index count = std::accumulate(entry.shape.begin(), entry.shape.end(),
                                          parameters_in_element(report, name, entry.dtype), std::multiplies());
      parameters = checked_sum(parameters, count, file.c_str());
      bytes += std::ssize(entry.bytes);
    }
  }
  report.update({{"format", "safetensors"},
                 {"dtype", joined({dtypes.begin(), dtypes.end()})},
                 {"files", files.size()},
                 {"parameters", parameters},
                 {"bytes", bytes},
                 {"metadata", metadata},
                 {"tensors", tensors}});
  return report;
}

inline Json inspect_gguf(const std::filesystem::path& path) {
  const GgufFile file(path);
  Json tensors = Json::array();
  std::set<std::string_view> types;
  Index parameters = 0, bytes = 0;
  for (const GgufFile::Tensor& tensor : file.tensors) {
    tensors.push_back({{"name", tensor.name}, {"dtype", tensor.type_name}, {"shape", tensor.shape}});
    types.insert(tensor.type_name);
    parameters = checked_sum(parameters, tensor.elements, path.c_str());
    bytes = checked_sum(bytes, tensor.bytes, path.c_str());
  }
  Json metadata = Json::object();
  for (const auto& [key, value] : file.metadata.items())
    metadata[key] = value.is_array() && value.size() > 16 ? Json(message("(", value.size(), " values)")) : value;
  return {{"format", "gguf"}, {"kind", "model"},      {"dtype", joined(types)}, {"parameters", parameters},
          {"bytes", bytes},   {"metadata", metadata}, {"tensors", tensors}};
}

inline Json inspect_any(const std::filesystem::path& path, const InspectOptions& options) {
  const std::vector<std::filesystem::path> weights = is_gguf(path) ? std::vector{path} : find_weights(path);
  if (weights.empty()) return inspect_shards(path, options);
  Json report = is_gguf(path) ? inspect_gguf(path) : inspect_weights(weights, is_folder(path));
  if (options.check_model == nullptr || report.value("kind", "") != "model") return report;
  try {
    options.check_model(is_gguf(path) ? path : weights.front().parent_path());
    report["runs"] = true;
  } catch (const InputError& error) {
    report["runs"] = false;
    report["why_not"] = error.what();
  }
  return report;
}

inline std::string report_as_table(const Json& report) {
  std::string text;
  const auto row = [&](const std::string& key, std::size_t width, const std::string& value) {
    text += message(key, std::string(width - std::min(width - 2, key.size()), ' '), value, '\n');
  };
  const auto plain = [](const Json& value) { return value.is_string() ? value.get<std::string>() : print_json(value); };
  for (const char* key : {"format", "kind", "runs", "why_not", "dtype", "shards", "files", "tokens", "documents",
                          "parameters", "bytes", "tokenizer", "vocab", "end_of_text", "chat_format", "ids"}) {
    if (report.contains(key)) row(key, 13, plain(report[key]));
  }
  if (report.contains("text")) row("text", 13, print_json(report["text"]));
  for (const char* section : {"metadata", "config"}) {
    if (!report.contains(section) || report[section].empty()) continue;
    text += message(section, '\n');
    for (const auto& [key, value] : report[section].items()) {
      const std::string whole = plain(value), line = whole.substr(0, std::min<std::size_t>(whole.find('\n'), 200));
      row("  " + key, 44, line == whole ? line : line + " ...");
    }
  }
  if (!report.contains("tensors")) return text;
  text += "tensors\n";
  for (const Json& tensor : report["tensors"]) {
    row("  " + plain(tensor["name"]), 56, message(plain(tensor["dtype"]), ' ', plain(tensor["shape"])));
  }
  return text;
}

}  // namespace detail

QUERN_INLINE std::string inspect(const std::filesystem::path& path, const InspectOptions& options) {
  const detail::Json report = detail::inspect_any(path, options);
  return options.json ? detail::print_json(report) + "\n" : detail::report_as_table(report);
}

}  // namespace quern
