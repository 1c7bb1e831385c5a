// The definitions for prepare.hpp.
#pragma once

#include <algorithm>
#include <filesystem>
#include <list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "quern/core/compiled.hpp"
#include "quern/data/prepare.hpp"
#include "quern/data/prepare/corpus_files.hpp"
#include "quern/data/prepare/output_folder.hpp"
#include "quern/data/prepare/rows.hpp"

namespace quern {
namespace detail {

QUERN_INLINE void check_options(const PrepareOptions& options) {
  require(!options.inputs.empty(), "prepare needs an input");
  require(!options.out.empty(), "prepare needs a folder to write to");
  require(options.tokenizer.has_value() == (options.vocab == 0),
          "give either a tokenizer (`tokenizer`) or the size of one to train (`vocab`)");
  require(options.shard_tokens >= 1 && options.shard_tokens <= ShardWriter::max_count, "a shard takes from 1 to ",
          +ShardWriter::max_count, " tokens, not ", options.shard_tokens);
}

/// Copies what comes through pipes into `folder`, so that it can be read twice. The copies last as long as the result.
inline std::list<AtomicFile> spool_pipes(std::vector<CorpusFile>& files, const std::filesystem::path& folder,
                                         const Containers& containers) {
  std::list<AtomicFile> copies;
  for (CorpusFile& file : files) {
    if (file.size >= 0) continue;
    TextReader pipe(file.path, {.keep_bytes = true, .name = file.name, .containers = containers});
    AtomicFile& copy = copies.emplace_back(folder / "input");
    for (std::string bytes; pipe.read(bytes); bytes.clear()) copy.write(bytes);
    file = {copy.peek(), file.name, copy.size()};
  }
  return copies;
}

/// Throws Interrupted if it is asked to stop.
inline Tokenizer train_on_corpus(std::span<const CorpusFile> files, const PrepareOptions& options, ThreadPool& pool) {
  std::optional<ProgressBar> bar;
  const auto show_merges = [&](Index done, Index wanted) {
    if (options.should_stop && options.should_stop()) throw Interrupted();
    if (options.log == nullptr) return;
    if (!bar) bar.emplace(*options.log, ProgressOptions{.label = "training", .total = wanted, .unit = "merges"});
    bar->update(done);
  };
  BpeTrainer trainer({.vocab = options.vocab,
                      .sample_bytes = options.sample_bytes,
                      .seed = options.seed,
                      .threads = options.threads,
                      .on_progress = show_merges});
  const auto extract = [&](CorpusJob& job, int /*worker*/) {
    const auto keep = [&](std::string_view text) { job.document_ends.push_back(std::ssize(job.text += text)); };
    job.piece.rows ? for_each_row(job.piece, options, keep, [](const char* /*fault*/) {}) : keep(job.piece.text);
  };
  const auto sample = [&](const CorpusJob& job) {
    for (Index start = 0; const Index end : job.document_ends) {
      trainer.add(std::string_view(job.text).substr(start, end - start));
      start = end;
    }
  };
  const auto last_space = [](std::string_view text) { return std::max(static_cast<Index>(text.rfind(' ')), Index{0}); };
  if (!CorpusPass(files, options, last_space, "sampling").run(pool, extract, sample, [] { return ""; }))
    throw Interrupted();
  Tokenizer tokenizer = trainer.train();
  if (bar) bar->finish();
  return tokenizer;
}

/// The id that ends documents. A tokenizer that has none gets one.
inline TokenId settle_end_of_text(Tokenizer& tokenizer, const std::string& token) {
  if (!token.empty()) {
    require(tokenizer.find(token).has_value(), "the tokenizer has no token ", token, " to end documents with");
    return *tokenizer.find(token);
  }
  if (tokenizer.end_of_text()) return *tokenizer.end_of_text();
  tokenizer = tokenizer.with_control_tokens({"<|endoftext|>"});
  return *tokenizer.find("<|endoftext|>");
}

inline void encode_piece(CorpusJob& job, TextEncoder& encoder, TokenId end_of_text, const PrepareOptions& options) {
  const CorpusPiece& piece = job.piece;
  const auto encode = [&](std::string_view text, bool continues, bool ends) {
    if (text.empty() && !continues) {
      ++job.counts.empty_documents;
      return;
    }
    encoder.append(text, job.ids, {.continues = continues});
    if (!ends) return;
    job.ids.push_back(end_of_text);
    job.document_ends.push_back(std::ssize(job.ids));
  };
  const auto skip = [&](const char* fault) {
    if (++job.counts.skipped_rows <= Index{CorpusPass::max_warnings} + 1)
      job.warnings.push_back(message("skipped ", fault));
  };
  const Index dropped_before = encoder.dropped_bytes();
  job.ids.reserve(piece.text.size() / 3);
  if (piece.rows) {
    for_each_row(piece, options, [&](std::string_view text) { encode(text, false, true); }, skip);
  } else {
    encode(piece.text, piece.continues, piece.ends);
  }
  if (!piece.warning.empty()) job.warnings.push_back(piece.warning);
  if (piece.cut_in_word) {
    job.warnings.push_back(message(piece.file, " has a word of over ", CorpusReader::longest_word >> 20,
                                   " MiB, which is tokenized in parts"));
  }
  job.counts.documents = std::ssize(job.document_ends);
  job.counts.tokens = std::ssize(job.ids);
  job.counts.dropped_bytes = encoder.dropped_bytes() - dropped_before;
}

}  // namespace detail

QUERN_INLINE PrepareResult prepare(const PrepareOptions& options) {
  detail::check_options(options);
  ThreadPool pool(options.threads);
  detail::CorpusListing corpus = detail::list_corpus(options);
  std::vector<detail::CorpusFile>& files = corpus.files;
  detail::OutputFolder folder(options);

  std::optional<Tokenizer> tokenizer = options.tokenizer;
  std::list<AtomicFile> copies;
  if (!tokenizer && folder.continues()) {
    tokenizer = Tokenizer::load(options.out);
  } else if (!tokenizer) {
    try {
      const detail::InterruptiblePipes pipes(options.should_stop);
      copies = detail::spool_pipes(files, options.out, options.containers);
      tokenizer = detail::train_on_corpus(files, options, pool);
    } catch (const detail::Interrupted&) {
      return {};
    }
  }
  const TokenId end_of_text = detail::settle_end_of_text(*tokenizer, options.end_of_text);
  folder.begin(*tokenizer, end_of_text);

  std::vector<std::optional<TextEncoder>> encoders(pool.size());
  const auto encode = [&](detail::CorpusJob& job, int worker) {
    if (!folder.needs(job.piece)) return;
    if (!encoders[worker]) encoders[worker].emplace(*tokenizer);
    detail::encode_piece(job, *encoders[worker], end_of_text, options);
  };
  const auto safe_cut = [&](std::string_view text) { return tokenizer->last_safe_cut(text); };
  if (folder.continues()) detail::keep_recorded_input(corpus, options, safe_cut);
  if (options.log != nullptr && corpus.passed_over.size() > 0) *options.log << corpus.passed_over.summary() + '\n';
  const auto write = [&](const detail::CorpusJob& job) { folder.write(job); };
  const auto status = [&] { return detail::format_quantity(folder.tokens(), "tokens"); };
  if (detail::CorpusPass(files, options, safe_cut, "tokenizing").run(pool, encode, write, status)) {
    folder.finish();
  } else {
    folder.record_shards();
  }
  PrepareResult result = folder.result();
  result.passed_over = corpus.passed_over;
  return result;
}

}  // namespace quern
