// What a flag that takes a model makes of a run's folder, a checkpoint or an adapter.
#pragma once

#include <CLI/CLI.hpp>
#include <filesystem>
#include <iostream>
#include <string>

#include "quern/io/gguf.hpp"
#include "quern/train/run_models.hpp"

namespace program {

/// Replaces the two with what load_with_adapter takes.
inline void resolve_model(std::string& model, std::string& adapter) {
  const quern::FoundModel found = quern::find_model(model);
  for (const std::string& note : found.notes) std::cerr << note << '\n';
  quern::detail::require(found.adapter.empty() || adapter.empty(), model, " has an adapter of its own, ",
                         found.adapter.string(), ", so it cannot take another");
  model = found.model;
  if (!found.adapter.empty()) adapter = found.adapter;
}

/// Replaces a run's folder with what it stands for now, in the flag and in what `config_of` records of it. That run may
/// go on, and this one must resume from the same model.
inline void pin_model(CLI::App& command, const std::string& flag, std::string& path) {
  if (path.empty() || !quern::detail::path_exists(std::filesystem::path(path) / quern::detail::run_metrics_name))
    return;
  const quern::FoundModel found = quern::find_model(path);
  for (const std::string& note : found.notes) std::cerr << note << '\n';
  path = found.adapter.empty() ? found.model : found.adapter;
  if (quern::is_checkpoint(path))
    std::cerr
        << "warning: a resume needs that checkpoint, which its run removes if it goes on; quern convert makes a copy\n";
  command.get_option(flag)->clear();
  command.get_option(flag)->add_result(path);
}

/// For a model that is to be trained further.
inline void resolve_whole_model(std::string& model) {
  const std::string given = model;
  std::string adapter;
  resolve_model(model, adapter);
  quern::detail::require(adapter.empty(), given, " holds an adapter; merge it first, with quern convert --model ",
                         given, " --out DIR");
}

/// An adapter's own tokenizer has the chat template that it was trained with.
inline quern::Tokenizer tokenizer_of(const std::string& model, const std::string& adapter) {
  const auto has_one = [](const std::filesystem::path& folder) {
    return std::filesystem::exists(folder / "tokenizer.json");
  };
  if (!adapter.empty() && has_one(adapter)) return quern::Tokenizer::load(adapter);
  if (has_one(model) || quern::detail::is_gguf(model)) return quern::Tokenizer::load(model);
  quern::read_model_source(model);  // It says what is wrong with a folder that is no model at all.
  throw quern::InputError(model + " has no tokenizer.json, so it cannot read or write text");
}

inline constexpr const char* model_help =
    "A Hugging Face folder, a GGUF file, a pulled OWNER/NAME, or a run's folder or checkpoint";

}  // namespace program
