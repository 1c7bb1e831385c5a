// The folder that prepare fills. At any moment it holds whole shards, and a record of where they end in the input.
#pragma once

#include <fnmatch.h>
#include <sys/file.h>

#include <algorithm>
#include <filesystem>
#include <iomanip>
#include <optional>
#include <span>
#include <string>

#include "quern/data/prepare/corpus_pass.hpp"
#include "quern/data/shards/dataset.hpp"
#include "quern/data/shards/shard_writer.hpp"
#include "quern/io/atomic_folder.hpp"

namespace quern::detail {

inline constexpr const char* own_shard_names = "shard-[0-9][0-9][0-9][0-9][0-9][0-9].[bin][idp][nxy]";

/// Tells tokenizers apart by their tokens, and by how they split a text made of all of them.
inline std::string digest_of(const Tokenizer& tokenizer, TokenId end_of_text) {
  Digest digest;
  std::string text = "It's  12345 e\xCC\x81\r\n\n";
  for (TokenId id = 0; id < tokenizer.vocab(); ++id) {
    digest.add(tokenizer.contains(id) ? tokenizer.token(id) : "");
    if (tokenizer.contains(id)) text += tokenizer.token_bytes(id);
  }
  std::vector<TokenId> ids{end_of_text};
  TextEncoder(tokenizer).append(text, ids);
  for (const TokenId id : ids) digest.add(id);
  return digest.text();
}

class OutputFolder {
 public:
  /// Takes the folder for this process, and refuses one whose content would be lost or mixed with the new.
  explicit OutputFolder(const PrepareOptions& options) : options_(options), path_(options.out) {
    create_folders(path_);
    lock_ = Descriptor(open_file(path_, O_RDONLY));
    if (::access(path_.c_str(), W_OK) != 0) fail_on_file("write to", path_);
    require(::flock(lock_.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK, "another prepare is writing to ",
            path_.native());
    if (!path_exists(path_ / record_name)) {
      refuse_foreign_files();
    } else if (!options.overwrite) {
      earlier_ = *read_record(path_);
      if (continues()) check_earlier_run();
    }
    remove_partial_entries(path_);
  }

  /// Whether a file of this name in the folder is prepare's own.
  static bool owns(const std::filesystem::path& name) {
    return name == record_name || name == "tokenizer.json" || name == "tokenizer_config.json" ||
           name == "chat_template.jinja" || ::fnmatch(own_shard_names, name.c_str(), 0) == 0;
  }

  /// Whether an earlier call left shards to go on from.
  bool continues() const { return !earlier_.shards.empty(); }
  Index tokens() const { return counts_.tokens; }

  void begin(const Tokenizer& tokenizer, TokenId end_of_text) {
    const std::string digest = digest_of(tokenizer, end_of_text);
    if (continues()) {
      require_same(digest == earlier_.tokenizer_digest, "another tokenizer");
      record_ = earlier_;
      counts_ = earlier_.counts;
      return;
    }
    record_ = {.format = options_.format,
               .dtype = id_type_for(tokenizer.vocab(), options_.format),
               .vocab = tokenizer.vocab(),
               .end_of_text = end_of_text,
               .tokenizer_digest = digest,
               .settings = settings()};
    tokenizer_ = tokenizer;
  }

  /// Whether any of a piece's ids are still to be written.
  bool needs(const CorpusPiece& piece) const { return !earlier_.complete && piece.number >= earlier_.pieces; }

  void write(const CorpusJob& job) {
    const CorpusPiece& piece = job.piece;
    require_same(!earlier_.complete || piece.number <= earlier_.pieces, "other input");
    require_same(piece.number != earlier_.pieces || piece.digest.text() == earlier_.input_digest, "other input");
    pieces_ = piece.number;
    if (!needs(piece)) return;
    digest_ = piece.digest;
    const bool partly_written = piece.number == earlier_.pieces;
    if (!partly_written) counts_ += job.counts;
    Index at = partly_written ? earlier_.piece_tokens : 0;
    for (auto end = std::upper_bound(job.document_ends.begin(), job.document_ends.end(), at);
         at < std::ssize(job.ids);) {
      if (!shard_) open_shard();
      const bool whole_documents = options_.format == ShardFormat::megatron;
      const Index limit = whole_documents ? ShardWriter::max_count : options_.shard_tokens;
      const bool open_document = end == job.document_ends.end();
      const Index count = std::min((open_document ? std::ssize(job.ids) : *end) - at, limit - shard_->tokens());
      shard_->write(std::span(job.ids).subspan(at, count));
      at += count;
      const bool ends_document = !open_document && at == *end;
      if (ends_document) {
        shard_->end_document();
        ++end;
      }
      if (shard_->tokens() >= (ends_document ? options_.shard_tokens : limit)) {
        commit(at);
        if (is_record_due()) record_shards();
      }
    }
  }

  /// Writes the last shard, and marks the folder complete.
  void finish() {
    require_same(pieces_ >= earlier_.pieces, "other input");
    if (earlier_.complete) return;
    require(counts_.documents > 0, "there is no text in the input",
            counts_.skipped_rows > 0 ? ": every row is empty or bad; see the first fault without `skip_bad_rows`" : "");
    commit(0);
    remove_unrecorded_shards();
    record_.complete = true;
    write_record(path_, record_);
  }

  /// Brings the record up to the last whole shard.
  void record_shards() {
    if (unrecorded_shards_ == 0) return;
    write_record(path_, record_);
    unrecorded_shards_ = unrecorded_tokens_ = 0;
  }

  PrepareResult result() const {
    PrepareResult result{record_.complete, {}, std::ssize(earlier_.shards), record_.dtype, record_.vocab, counts_};
    for (const auto& shard : record_.shards) result.shards.push_back(path_ / shard.file);
    return result;
  }

 private:
  /// The record spells each option as the program's flag for it.
  static std::string option_of(std::string key) {
    key.erase(0, key.find_first_not_of('-'));
    std::ranges::replace(key, '-', '_');
    return key;
  }

  Json settings() const {
    Json settings{{"--format", name_of(options_.format)},
                  {"--shard-tokens", options_.shard_tokens},
                  {"--field", options_.field},
                  {"--keep-bytes", options_.keep_bytes},
                  {"--vocab", options_.vocab}};
    if (options_.vocab > 0) settings.update({{"--sample-bytes", options_.sample_bytes}, {"--seed", options_.seed}});
    return settings;
  }

  void require_same(bool same, std::string_view difference) const {
    require(same, path_.native(), " already holds shards that were prepared with ", difference,
            "; choose another `out`, or replace them with `overwrite`");
  }

  void check_earlier_run() const {
    const Json wanted = settings();
    for (const auto& [flag, value] : earlier_.settings.items()) {
      require_same(wanted.value(flag, value) == value, message('`', option_of(flag), "` ", print_json(value)));
    }
    for (const auto& shard : earlier_.shards) check_recorded_shard(path_, earlier_, shard);
  }

  void refuse_foreign_files() const {
    for (const auto& file : entries_matching(path_, "*")) {
      const auto extension = file.extension();
      require(!owns(file.filename()) && extension != ".bin" && extension != ".npy" && extension != ".idx",
              path_.native(), " already holds ", file.filename().native(),
              ", which prepare did not write; choose another `out`");
    }
  }

  static void remove(const std::filesystem::path& file) {
    if (::unlink(file.c_str()) != 0 && errno != ENOENT) fail_on_file("remove", file);
  }

  std::string next_shard_stem() const {
    return message("shard-", std::setw(6), std::setfill('0'), record_.shards.size());
  }

  void open_shard() {
    require(record_.shards.size() < 1'000'000, "a folder takes a million shards at most; raise `shard_tokens`");
    // Only now that the input has proved readable is the folder changed. The record comes first, to own the rest.
    if (const auto tokenizer = std::exchange(tokenizer_, std::nullopt)) {
      write_record(path_, record_);
      for (const auto& file : entries_matching(path_, "*")) {
        if (owns(file.filename()) && file.filename() != record_name) remove(file);
      }
      tokenizer->save(path_);
    }
    const char* extension = options_.format == ShardFormat::npy ? ".npy" : ".bin";
    shard_.emplace(path_ / (next_shard_stem() + extension), ShardWriterOptions{record_.format, record_.dtype});
  }

  void commit(Index piece_tokens) {
    if (shard_) {
      shard_->commit();
      record_.shards.push_back({shard_->path().filename(), shard_->tokens()});
      ++unrecorded_shards_;
      unrecorded_tokens_ += shard_->tokens();
      shard_.reset();
    }
    record_.pieces = pieces_;
    record_.piece_tokens = piece_tokens;
    record_.counts = counts_;
    record_.input_digest = digest_.text();
  }

  /// The record lists every shard, so writing it after each small one would take quadratic time. It waits until it has
  /// grown by an eighth, or until the shards that it lacks are far larger than it is.
  bool is_record_due() const {
    const Index shards = std::ssize(record_.shards);
    return 8 * unrecorded_shards_ >= shards || unrecorded_tokens_ >= 1000 * shards;
  }

  /// A killed run leaves shards past its record. They are written again, unless the input now ends sooner.
  void remove_unrecorded_shards() const {
    if (record_.shards.size() == 1'000'000) return;  // The next name would not sort after the others.
    const std::string first = next_shard_stem();
    for (const auto& file : entries_matching(path_, own_shard_names)) {
      if (file.stem().native() >= first) remove(file);
    }
  }

  const PrepareOptions& options_;
  std::filesystem::path path_;
  Descriptor lock_;
  DataRecord earlier_, record_;  // each as of its last whole shard
  Index unrecorded_shards_ = 0, unrecorded_tokens_ = 0;
  Index pieces_ = 0;  // like the next two, of all the input so far
  CorpusCounts counts_;
  Digest digest_;
  std::optional<Tokenizer> tokenizer_;  // until it is saved
  std::optional<ShardWriter> shard_;
};

}  // namespace quern::detail
