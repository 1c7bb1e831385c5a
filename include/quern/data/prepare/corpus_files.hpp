// Which files prepare reads.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "quern/data/input_files.hpp"
#include "quern/data/prepare/corpus_reader.hpp"

namespace quern::detail {

struct CorpusListing {
  std::vector<CorpusFile> files;
  PassedOver passed_over;
};

inline CorpusListing list_corpus(const PrepareOptions& options, bool keep_clutter = false) {
  InputFilter filter(options.inputs, {.output = options.out, .keep_clutter = keep_clutter});
  std::vector<CorpusFile> files;
  std::error_code error;
  for (const std::filesystem::path& input : options.inputs) {
    if (input == "-") {
      files.push_back({input, "standard input", -1});
      continue;
    }
    const Index passed_before = filter.passed_over().size();
    std::vector<std::filesystem::path> paths = filter.files(input);
    sort_by_name(paths);
    // A shell's pattern also names the output, once that exists.
    const bool is_output = std::filesystem::equivalent(input, options.out, error);
    require(!paths.empty() || is_output || filter.passed_over().size() > passed_before, "there is no file to read in ",
            input.native());
    for (const auto& path : paths) {
      if (::access(path.c_str(), R_OK) != 0) fail_on_file("open", path);
      files.push_back({path, path, static_cast<Index>(std::filesystem::file_size(path, error))});
    }
  }
  require(!files.empty(), "there is no file to read in ", options.inputs.begin()->native(), filter.why_none());
  return {std::move(files), filter.passed_over()};
}

/// Whether the shards of `record` came from these files. It is false for a pipe, which cannot be read twice.
inline bool is_recorded_input(std::span<const CorpusFile> files, const DataRecord& record,
                              const PrepareOptions& options, const CorpusReader::FindCut& find_cut) {
  if (std::ranges::any_of(files, [](const CorpusFile& file) { return file.size < 0; })) return false;
  CorpusReader reader(files, options, find_cut);
  while (const std::optional<CorpusPiece> piece = reader.next()) {
    if (options.should_stop && options.should_stop()) break;
    if (piece->number < record.pieces) continue;
    return piece->digest.text() == record.input_digest && !(record.complete && reader.next());
  }
  return false;
}

/// Earlier releases took backups, system files and CSV as text. Shards that were begun that way go on that way.
inline void keep_recorded_input(CorpusListing& corpus, const PrepareOptions& options,
                                const CorpusReader::FindCut& find_cut) {
  const auto is_csv = [](const CorpusFile& file) { return is_named_csv(file.name); };
  const std::optional<DataRecord> record = read_record(options.out);
  if (!record || (corpus.passed_over.clutter.empty() && std::ranges::none_of(corpus.files, is_csv))) return;
  const auto is_recorded = [&](const CorpusListing& listing) {
    try {
      return is_recorded_input(listing.files, *record, options, find_cut);
    } catch (const InputError&) {
      return false;  // Clutter that is not text was never read, and a fault in the data is reported when it is
                     // tokenized.
    }
  };
  if (is_recorded(corpus)) return;
  for (const bool keep_clutter : {false, true}) {
    CorpusListing earlier = list_corpus(options, keep_clutter);
    for (CorpusFile& file : earlier.files) file.is_never_csv = true;
    if (!is_recorded(earlier)) continue;
    corpus = std::move(earlier);
    return;
  }
}

}  // namespace quern::detail
