// Which files of a folder belong to its model, as against those that its owner has put beside them.
#pragma once

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "quern/io/atomic_folder.hpp"
#include "quern/models/hugging_face/weight_files.hpp"
#include "quern/text/tokenizer/tokenizer_files.hpp"

namespace quern::detail {

/// The tokenizer's files, which are copied along with the model.
inline std::vector<std::filesystem::path> tokenizer_files_in(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> files = named_template_files(folder);
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "special_tokens_map.json",
                           "added_tokens.json", "tokenizer.model", "vocab.json", "merges.txt"}) {
    if (path_exists(folder / name)) files.push_back(folder / name);
  }
  return files;
}

/// All that save_pretrained may have written.
inline std::vector<std::filesystem::path> model_files_in(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> files = tokenizer_files_in(folder);
  for (const std::filesystem::path& entry : list_folder(folder)) {
    const std::string name = entry.filename();
    if (name == "config.json" || name == "generation_config.json" || is_weights_file(name)) files.push_back(entry);
  }
  return files;
}

/// What would be lost with the folder, besides its model.
inline std::vector<std::filesystem::path> other_files_in(const std::filesystem::path& folder) {
  const std::vector<std::filesystem::path> own = model_files_in(folder);
  std::vector<std::filesystem::path> others = list_folder(folder / named_templates_folder);
  for (const std::filesystem::path& entry : list_folder(folder)) {
    if (entry.filename() != named_templates_folder || !is_folder(entry)) others.push_back(entry);
  }
  std::erase_if(others, [&](const std::filesystem::path& entry) {
    return entry.filename() == ".DS_Store" || is_partial(entry) || std::ranges::find(own, entry) != own.end();
  });
  return others;
}

/// Removes the model, and its folder if that holds nothing else. Of a link, it removes only the link.
inline void remove_model_files(const std::filesystem::path& folder) {
  if (!is_folder(folder)) return;
  if (is_link(folder) || other_files_in(folder).empty()) return remove_folder(folder);
  remove_tree(folder / "config.json");  // first, since it is what makes the folder a model
  remove_overriding_tokenizer_files(folder);
  for (const std::filesystem::path& file : model_files_in(folder)) remove_tree(file);
}

}  // namespace quern::detail
