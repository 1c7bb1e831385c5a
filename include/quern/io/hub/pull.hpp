// Downloads a model into the Hugging Face cache. It runs curl, and sha256sum and sha1sum (on macOS, shasum).
#pragma once

#include <fnmatch.h>

#include <algorithm>
#include <chrono>
#include <concepts>
#include <filesystem>
#include <optional>
#include <ostream>
#include <string>
#include <thread>
#include <vector>

#include "quern/io/hub/blob.hpp"
#include "quern/io/hub/cache.hpp"
#include "quern/io/hub/client.hpp"
#include "quern/io/json_field.hpp"
#include "quern/io/progress.hpp"

namespace quern {
namespace detail {

/// HF_TOKEN, or else what `hf auth login` saved.
inline std::string hub_token() {
  const std::string file = environment_or("HF_TOKEN_PATH", hugging_face_home() + "/token");
  std::string token = environment_or("HF_TOKEN");
  if (token.empty() && path_exists(file)) token = read_file(file);
  return token.erase(token.find_last_not_of(" \r\n") + 1);
}

}  // namespace detail

/// Where pull gets a model, and which of its files.
struct PullOptions {
  /// Patterns of file names, such as "*Q4_K_M.gguf". By default: the settings, tokenizer, licence and safetensors.
  std::vector<std::string> include{};
  std::string endpoint = detail::environment_or("HF_ENDPOINT", "https://huggingface.co");
  std::string token = detail::hub_token();  ///< It is sent to the endpoint alone.
  std::filesystem::path cache = hub_cache();
  std::ostream* log = nullptr;  ///< for progress
};

namespace detail {

class Pull {
 public:
  Pull(HubName name, const PullOptions& options)
      : name_(std::move(name)),
        options_(options),
        client_(options.endpoint, options.token),
        folder_(name_.folder_in(options.cache)) {}

  void run() {
    std::vector<File> files;
    Index total = 0;
    for (const std::string& path : chosen(list())) total += files.emplace_back(describe(path)).size;
    if (options_.log != nullptr) bar_.emplace(*options_.log, ProgressOptions{"pull", total, "B"});
    for (const File& file : files) {
      fetch(file);
      done_ += file.size;
    }
    // Only now, so that a model which is not whole is never found.
    for (const File& file : files) link(file);
    if (name_.revision != commit_) write_file(folder_ / "refs" / name_.revision, commit_);
    show(0);
    if (bar_) bar_->finish();
  }

 private:
  struct File {
    std::string path, hash;
    Index size;
  };

  /// Gives up after three failures in a row that brought no byte.
  template <std::invocable Step>
  HttpResponse with_retries(const std::string& what, const Step& step, const PartialBlob* blob = nullptr) const {
    for (Index failures = 0, most = blob != nullptr ? blob->size() : 0;;) {
      try {
        const HttpResponse response = step();
        require_success(response, what);
        return response;
      } catch (const TransferError& error) {
        const bool has_advanced = blob != nullptr && blob->size() > most;
        if (has_advanced) most = blob->size();
        failures = has_advanced ? 1 : failures + 1;
        if (failures > 3)
          fail<SystemError>("cannot get ", what, ": ", error.what(), "; the same command will go on from here");
        std::this_thread::sleep_for(std::chrono::milliseconds(100 << 2 * (failures - 1)));
      }
    }
  }

  void require_success(const HttpResponse& response, const std::string& what) const {
    const Index status = response.status;
    require(status != 404, "the hub has no ", what, " (status 404); check the spelling");
    require(
        status != 401 && status != 403, "the hub refuses ", what, " (status ", status,
        "): the name is wrong, or the model is ", "private or gated. ",
        client_.has_token() ? "The token in HF_TOKEN has no access to it" : "Set HF_TOKEN to a token that has access");
    if (status >= 400) fail<SystemError>("cannot get ", what, ": the server answered with status ", status);
  }

  std::vector<std::string> list() {
    const std::string path =
        message("/api/models/", name_.repository, "/revision/", HubClient::escaped(name_.revision, false));
    std::string text;
    const auto keep = [&](const HttpResponse&, std::string_view bytes) {
      check_json_size(std::ssize(text.append(bytes)), path);
    };
    with_retries(name_.repository + (name_.revision == "main" ? "" : "@" + name_.revision), [&] {
      text.clear();
      return client_.get(path, 0, keep);
    });
    const std::string origin = "the hub's answer for " + name_.repository;
    const Json json = parse_json(text, origin);
    const JsonField answer(json, origin);
    commit_ = answer["sha"].text();
    if (!is_hexadecimal(commit_, 40)) answer["sha"].refuse("is not a commit");
    std::vector<std::string> paths;
    answer["siblings"].for_each([&](const JsonField& file) {
      if (!is_relative_name(paths.emplace_back(file["rfilename"].text())))
        file["rfilename"].refuse("lies outside the model's folder");
    });
    return paths;
  }

  static std::vector<std::string> matching(std::vector<std::string> paths, const std::vector<std::string>& patterns,
                                           int flags) {
    std::erase_if(paths, [&](const std::string& path) {
      return std::ranges::none_of(
          patterns, [&](const std::string& pattern) { return ::fnmatch(pattern.c_str(), path.c_str(), flags) == 0; });
    });
    return paths;
  }

  std::vector<std::string> chosen(const std::vector<std::string>& all) const {
    for (const std::string& pattern : options_.include)
      require(!matching(all, {pattern}, FNM_CASEFOLD).empty(), name_.repository, " has no file like ", pattern,
              " for `include`");
    if (!options_.include.empty()) return matching(all, options_.include, FNM_CASEFOLD);
    // Mistral's models have their weights twice.
    std::vector<std::string> weights = matching(all, {"model*.safetensors", "adapter_model.safetensors"}, FNM_PATHNAME);
    if (weights.empty()) weights = matching(all, {"*.safetensors"}, FNM_PATHNAME);
    if (weights.empty()) {
      weights = matching(all, {"*.gguf"}, FNM_PATHNAME);
      require(!weights.empty(), name_.repository,
              " has no weights as safetensors or GGUF; `include` takes any of its files");
      require(weights.size() == 1, name_.repository, " has ", weights.size(),
              " GGUF files; choose one with `include`, such as ", weights[0]);
    }
    std::vector<std::string> paths = matching(
        all, {"*.json", "*.jinja", "additional_chat_templates/*.jinja", "tokenizer.model", "merges.txt", "LICENSE*"},
        FNM_PATHNAME);
    paths.insert(paths.end(), weights.begin(), weights.end());
    return paths;
  }

  std::string address_of(const std::string& path) const {
    return message('/', name_.repository, "/resolve/", commit_, '/', HubClient::escaped(path, true));
  }
  std::string name_of(const std::string& path) const { return message(path, " of ", name_.repository); }

  File describe(const std::string& path) const {
    const HttpResponse response = with_retries(name_of(path), [&] { return client_.head(address_of(path)); });
    const auto either = [&](const char* linked, const char* own) {
      return response.header(response.headers.contains(linked) ? linked : own);
    };
    File file{path, either("x-linked-etag", "etag"), leading_number(either("x-linked-size", "content-length"))};
    if (file.hash.starts_with("W/")) file.hash.erase(0, 2);
    std::erase(file.hash, '"');
    if ((!is_hexadecimal(file.hash, 40) && !is_hexadecimal(file.hash, 64)) || file.size < 0 ||
        file.size > Index{1} << 44)
      fail<SystemError>("the hub gives no hash or size of ", name_of(path), ", so it could not be checked");
    return file;
  }

  void show(Index bytes) {
    if (bar_) bar_->update(done_ + bytes);
  }

  HttpResponse download(const File& file, PartialBlob& blob) {
    const Index from = blob.size();
    if (from >= file.size) return {200};
    bool has_begun = false;
    HttpResponse response =
        client_.get(address_of(file.path), from, [&](const HttpResponse& answer, std::string_view bytes) {
          if (!std::exchange(has_begun, true) && answer.status != 206) blob.clear();
          if (blob.size() + std::ssize(bytes) > file.size) {
            blob.clear();
            fail<SystemError>("the server sends more than the ", file.size, " bytes of ", name_of(file.path));
          }
          blob.append(bytes);
          show(blob.size());
        });
    if (response.status / 100 == 2 && blob.size() < file.size)
      fail<TransferError>("it ended after ", blob.size(), " of ", file.size, " bytes");
    return response;
  }

  void fetch(const File& file) {
    const std::filesystem::path path = folder_ / "blobs" / file.hash;
    if (path_exists(path) && has_hash(path, file.hash)) return;
    PartialBlob blob(path);
    // The second attempt is from the start, in case it was an earlier pull's part that was damaged.
    for (int attempt = 0; attempt < 2; ++attempt) {
      with_retries(name_of(file.path), [&] { return download(file, blob); }, &blob);
      if (blob.commit()) return;
    }
    fail<SystemError>(name_of(file.path), " does not have the checksum that the hub gives for it, so it was not kept");
  }

  void link(const File& file) const {
    const std::filesystem::path entry = folder_ / "snapshots" / commit_ / file.path,
                                blob = folder_ / "blobs" / file.hash;
    if (std::error_code absent; std::filesystem::equivalent(entry, blob, absent)) return;
    create_folders(entry.parent_path());
    ::unlink(entry.c_str());
    if (::symlink(blob.lexically_relative(entry.parent_path()).c_str(), entry.c_str()) != 0)
      fail_on_file("create", entry);
  }

  HubName name_;
  const PullOptions& options_;
  HubClient client_;
  std::filesystem::path folder_;
  std::string commit_;
  std::optional<ProgressBar> bar_;
  Index done_ = 0;
};

}  // namespace detail

/// Downloads OWNER/NAME or OWNER/NAME@REVISION, and returns what find_cached_model does. Each file is checked against
/// the hub's hash. After an interruption, the same call goes on from where it was.
inline std::filesystem::path pull(std::string_view name, const PullOptions& options = {}) {
  const std::optional<detail::HubName> parsed = detail::HubName::parse(name);
  detail::require(parsed.has_value(), "\"", name,
                  "\" is not a model's name, which is OWNER/NAME or OWNER/NAME@REVISION");
  const std::string offline = detail::environment_or("HF_HUB_OFFLINE", "0");
  detail::require(offline.find_first_of("1tTyY") != 0 && offline != "ON" && offline != "on",
                  "HF_HUB_OFFLINE is set, so nothing is downloaded");
  detail::Pull(*parsed, options).run();
  return find_cached_model(name, options.cache).value();
}

}  // namespace quern
