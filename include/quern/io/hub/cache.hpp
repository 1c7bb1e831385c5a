// The Hugging Face cache, which quern shares with transformers and other programs.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "quern/core/error.hpp"
#include "quern/io/file.hpp"
#include "quern/io/glob.hpp"

namespace quern {
namespace detail {

inline std::string environment_or(const char* name, const std::string& otherwise = {}) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return otherwise;
  const char* home = std::getenv("HOME");
  return home != nullptr && std::string_view(value).starts_with("~/") ? home + std::string(value + 1) : value;
}

inline std::string hugging_face_home() {
  return environment_or("HF_HOME",
                        environment_or("XDG_CACHE_HOME", environment_or("HOME") + "/.cache") + "/huggingface");
}

/// Whether every part between slashes is a name that stays in its folder.
inline bool is_relative_name(std::string_view path) {
  const std::size_t slash = path.find('/');
  return path.size() < 1024 && is_plain_name(path.substr(0, slash)) &&
         (slash == std::string_view::npos || is_relative_name(path.substr(slash + 1)));
}

inline bool is_hexadecimal(std::string_view text, std::size_t size) {
  return text.size() == size && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

/// OWNER/NAME, or OWNER/NAME@REVISION.
struct HubName {
  std::string repository, revision;

  static std::optional<HubName> parse(std::string_view text) {
    constexpr std::string_view allowed = "/._-0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    const std::size_t mark = text.find('@');
    const HubName name{std::string(text.substr(0, mark)),
                       std::string(mark < text.size() ? text.substr(mark + 1) : "main")};
    const bool is_valid = std::ranges::count(name.repository, '/') == 1 && is_relative_name(name.repository) &&
                          is_relative_name(name.revision) &&
                          (name.repository + name.revision).find_first_not_of(allowed) == std::string::npos;
    return is_valid ? std::optional(name) : std::nullopt;
  }

  std::filesystem::path folder_in(const std::filesystem::path& cache) const {
    return cache / ("models--" + std::string(repository).replace(repository.find('/'), 1, "--"));
  }
};

}  // namespace detail

/// HF_HUB_CACHE, or "hub" in HF_HOME, which is ~/.cache/huggingface by default.
inline std::filesystem::path hub_cache() {
  return detail::environment_or("HF_HUB_CACHE", detail::hugging_face_home() + "/hub");
}

/// The folder of a model that has been downloaded as OWNER/NAME or OWNER/NAME@REVISION, or its file if it is one GGUF
/// file. This asks no server.
inline std::optional<std::filesystem::path> find_cached_model(std::string_view name,
                                                              const std::filesystem::path& cache = hub_cache()) {
  const std::optional<detail::HubName> parsed = detail::HubName::parse(name);
  if (!parsed) return std::nullopt;
  const std::filesystem::path folder = parsed->folder_in(cache), reference = folder / "refs" / parsed->revision;
  const std::string commit = detail::path_exists(reference) ? read_file(reference).substr(0, 40) : parsed->revision;
  const std::filesystem::path snapshot = folder / "snapshots" / commit;
  if (!detail::is_hexadecimal(commit, 40) || !detail::is_folder(snapshot)) return std::nullopt;
  const auto files = detail::entries_matching(snapshot, "*.gguf");
  return files.size() == 1 && detail::entries_matching(snapshot, "*.safetensors").empty() ? files[0] : snapshot;
}

}  // namespace quern
