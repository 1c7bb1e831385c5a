// The data that train and eval read: text files, or token shards.
#pragma once

#include <CLI/CLI.hpp>
#include <algorithm>
#include <filesystem>
#include <iostream>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "containers.hpp"
#include "data_files.hpp"
#include "quern/data.hpp"
#include "quern/data/prepare/corpus_reader.hpp"
#include "quern/data/tokenize_files.hpp"

namespace program {

struct CorpusFlags {
  std::vector<std::string> text, data;
  std::string dtype, field;
  bool keep_bytes = false, pread = false, separate_documents = false;

  void add_to(CLI::App& command, const std::string& data_help = "Token shards: files, patterns or a prepared folder") {
    CLI::Option* texts = command.add_option("--text", text, "Text files, folders or patterns")->type_name("FILE");
    command.add_option("--data", data, data_help)->type_name("GLOB")->excludes(texts);
    command.add_option("--field", field, "The key or column to read, if the files have rows");
    command.add_option("--dtype", dtype, "The type of the ids in raw shards; uint16 by default")
        ->check(CLI::IsMember({"uint8", "uint16", "uint32", "int32", "uint64", "int64"}));
    command.add_flag("--keep-bytes", keep_bytes, "Take text as it is: keep a BOM and CRLF, and decode no UTF-16");
    command.add_flag("--pread", pread, "Read shards without mapping them, for network file systems");
    command.add_flag("--separate-documents", separate_documents,
                     "Attention and positions start again after end-of-text");
  }

  void require_one() const {
    if (text.empty() && data.empty()) throw quern::InputError("name the data with --text or --data");
  }

  quern::Dataset find(const std::vector<std::string>& patterns, const quern::InputOptions& inputs) const {
    const auto type = dtype.empty() ? std::nullopt : std::optional(quern::id_type_named(dtype));
    quern::Dataset dataset = quern::find_filtered_dataset(patterns, type, inputs);
    report_passed_over(dataset.passed_over);
    return dataset;
  }

  /// The text files, or the shards.
  std::vector<std::filesystem::path> files(const quern::InputOptions& inputs) const {
    return data.empty() ? quern::find_input_files(text, inputs).files : find(data, inputs).shards;
  }

  quern::TokenSourceOptions options(quern::Index length, quern::Index vocab,
                                    const std::optional<quern::Tokenizer>& tokenizer) const {
    const auto end = separate_documents && tokenizer ? tokenizer->end_of_text() : std::nullopt;
    return {.sequence_length = length, .vocab = vocab, .document_end = end};
  }

  /// With `may_shorten`, a text that would not fill a sequence becomes one.
  quern::AnySequenceSource open_text(const quern::Tokenizer& tokenizer, quern::TokenSourceOptions source,
                                     const quern::InputOptions& inputs, bool may_shorten = false) const {
    require_document_end(source);
    const auto [paths, passed_over] = quern::find_input_files(text, inputs);
    report_passed_over(passed_over);
    auto shards = tokenize(paths, tokenizer);
    quern::Index longest = 2;
    for (quern::Index shard = 0; shard < shards.count(); ++shard) longest = std::max(longest, shards.tokens(shard));
    if (may_shorten) source.sequence_length = std::min(source.sequence_length, longest - 1);
    const quern::TokenSource tokens(std::move(shards), source);
    if (tokenizer.dropped_bytes() > 0) {
      std::cerr << "warning: the tokenizer has no token for " << tokenizer.dropped_bytes() << " of the text's bytes\n";
    }
    return tokens;
  }

  quern::AnySequenceSource open_shards(const quern::Dataset& dataset, quern::TokenSourceOptions source) const {
    source.dtype = dataset.dtype;
    // prepare may have ended the documents with another token than the tokenizer's own.
    if (separate_documents && dataset.end_of_text) source.document_end = dataset.end_of_text;
    require_document_end(source);
    if (pread) return quern::TokenSource<quern::PreadShards>(dataset.shards, source);
    return quern::TokenSource<quern::MappedShards>(dataset.shards, source);
  }

 private:
  /// Without --field, a JSONL or CSV file that is not compressed is plain text, as it was in the first release.
  quern::MemoryShards tokenize(const std::vector<std::filesystem::path>& paths,
                               const quern::Tokenizer& tokenizer) const {
    using namespace quern::detail;
    const auto is_named_rows = [](const auto& path) { return is_named_jsonl(path) || is_named_csv(path); };
    const auto can_only_be_rows = [&](const auto& path) {
      const Container kind = container_at(path);
      return kind == Container::parquet || kind == Container::arrow || (kind != Container::none && is_named_rows(path));
    };
    if (!field.empty() || std::ranges::any_of(paths, can_only_be_rows)) {
      require(!keep_bytes, "--keep-bytes is for plain text, not rows");
      return quern::tokenize_rows(paths, tokenizer, field.empty() ? "text" : field, containers());
    }
    if (const auto rows = std::ranges::find_if(paths, is_named_rows); rows != paths.end()) {
      std::cerr << "warning: " << rows->string() << " is taken as plain text, "
                << (is_named_csv(*rows) ? "header and all" : "braces and keys included")
                << "; --field, or quern prepare, reads the text of its rows\n";
    }
    return quern::tokenize_files(paths, tokenizer, {.keep_bytes = keep_bytes, .containers = containers()});
  }

  void require_document_end(const quern::TokenSourceOptions& source) const {
    quern::detail::require(!separate_documents || source.document_end,
                           "--separate-documents needs a tokenizer with an end-of-text token");
  }
};

/// Ids that another tokenizer made would train and evaluate without any error, and mean nothing.
inline void require_same_tokenizer(const quern::Dataset& dataset, const quern::Tokenizer& tokenizer,
                                   const std::string& owner) {
  if (!dataset.tokenizer) return;
  const auto recorded = quern::Tokenizer::load(*dataset.tokenizer);
  for (quern::TokenId id = 0; id < recorded.vocab(); ++id) {
    if (!recorded.contains(id) || (tokenizer.contains(id) && tokenizer.token(id) == recorded.token(id))) continue;
    throw quern::InputError(dataset.tokenizer->string() + " was prepared with another tokenizer than " + owner +
                            ": they differ at id " + std::to_string(id));
  }
}

}  // namespace program
