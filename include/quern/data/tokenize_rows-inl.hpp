// The definitions for tokenize_rows.hpp.
#pragma once

#include <utility>
#include <vector>

#include "quern/core/compiled.hpp"
#include "quern/data/prepare/corpus_files.hpp"
#include "quern/data/prepare/rows.hpp"
#include "quern/data/tokenize_rows.hpp"

namespace quern {

QUERN_INLINE MemoryShards tokenize_rows(const Paths& paths, const Tokenizer& tokenizer, const std::string& field,
                                        const Containers& containers) {
  const PrepareOptions options{.inputs = paths, .field = field, .containers = containers, .needs_field = true};
  const std::vector<detail::CorpusFile> files = detail::list_corpus(options, true).files;
  detail::CorpusReader reader(files, options, [&](std::string_view text) { return tokenizer.last_safe_cut(text); });
  std::vector<std::vector<TokenId>> shards(1);
  std::vector<TokenId>& ids = shards[0];
  const auto add = [&](std::string_view text, bool continues = false) {
    if (!ids.empty() && !text.empty() && !continues && tokenizer.end_of_text()) ids.push_back(*tokenizer.end_of_text());
    const std::vector<TokenId> encoded = tokenizer.encode(text, {.continues = continues});
    ids.insert(ids.end(), encoded.begin(), encoded.end());
  };
  while (const std::optional<detail::CorpusPiece> piece = reader.next())
    piece->rows ? detail::for_each_row(*piece, options, add, [](const char*) {}) : add(piece->text, piece->continues);
  return {std::move(shards), {files[0].name + (files.size() > 1 ? " and others" : "")}};
}

}  // namespace quern
