// Cutting a corpus into pieces that threads can work on. The cuts depend on the text alone.
#pragma once

#include <algorithm>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "quern/data/prepare/digest.hpp"
#include "quern/data/prepare/options.hpp"
#include "quern/io/containers/tables.hpp"
#include "quern/io/json.hpp"
#include "quern/io/text_file.hpp"
#include "quern/text/unicode/strings.hpp"

namespace quern::detail {

inline bool is_named_jsonl(const std::filesystem::path& path) {
  const std::string extension = content_extension(path);
  return extension == ".jsonl" || extension == ".ndjson" || extension == ".jsonlines";
}

struct CorpusFile {
  std::filesystem::path path;  ///< where its bytes are
  std::string name;            ///< what the user calls it
  Index size;                  ///< -1 for a pipe
  bool is_never_csv = false;   ///< as for shards that an earlier release began
};

/// Whole rows of a JSONL file, the texts of some rows of a table, or a part of a text file.
struct CorpusPiece {
  struct Cells {
    std::vector<std::size_t> ends{};
    std::vector<std::string> faults{};  ///< of the rows that gave no text
  };

  std::string text{};
  std::string_view file{};
  bool rows = false;
  Index first_line = 1;
  bool continues = false, ends = false;  ///< how it lies in its file
  bool cut_in_word = false;              ///< it ends at a place that may change the ids
  Index number = 0;                      ///< from 1
  Digest digest{};                       ///< of the corpus up to its end
  Index position = 0;                    ///< the bytes of all files that have been read
  std::optional<Cells> cells{};
  std::string warning{};
};

inline constexpr std::string_view blank = " \t\r\n";

class CorpusReader {
 public:
  /// The last place where the start of a text may be cut, or 0.
  using FindCut = std::function<Index(std::string_view)>;

  static constexpr std::size_t piece_size = std::size_t{1} << 17;
  /// Merging a word takes many times its size in memory, so a longer one is cut anyway.
  static constexpr std::size_t longest_word = std::size_t{1} << 22;

  CorpusReader(std::span<const CorpusFile> files, const PrepareOptions& options, FindCut find_cut)
      : files_(files), options_(options), find_cut_(std::move(find_cut)) {}

  /// Every file gives at least one piece.
  std::optional<CorpusPiece> next() {
    if (files_.empty()) {
      require(has_seen_rows_ || !options_.needs_field,
              "`field` names the text of a row, but no input has rows: each is ",
              "plain text. If one is not, say so with `input_format`");
      return std::nullopt;
    }
    CorpusPiece piece{.continues = reader_ || table_};
    if (!piece.continues) open(piece.warning);
    piece.file = files_.front().name;
    piece.rows = rows_;
    piece.first_line = line_;
    table_ ? read_cells(piece) : read_text(piece);
    piece.number = ++pieces_;
    digest_.add(piece.text);
    digest_.add((piece.rows ? 2U : 0U) + (piece.ends ? 1U : 0U));
    piece.digest = digest_;
    piece.position = finished_bytes_ + (table_ ? table_->position() : reader_->position());
    has_seen_rows_ = has_seen_rows_ || rows_;
    if (piece.ends) {
      finished_bytes_ = piece.position;
      reader_.reset();
      table_.reset();
      files_ = files_.subspan(1);
    }
    return piece;
  }

 private:
  void read_text(CorpusPiece& piece) {
    const std::size_t size = rows_ ? end_of_line(piece_size) : end_of_text(piece.cut_in_word);
    piece.text = held_.substr(0, size);
    held_.erase(0, size);
    if (rows_) line_ += std::count(piece.text.begin(), piece.text.end(), '\n');
    piece.ends = !fill(1);
  }

  void read_cells(CorpusPiece& piece) {
    CorpusPiece::Cells& cells = piece.cells.emplace();
    for (std::size_t rows = 0; piece.text.size() + 16 * rows < piece_size; ++rows) {
      piece.ends = !table_->next();
      if (piece.ends) return;
      try {
        cells.ends.push_back(piece.text.append(table_->text()).size());
        digest_.add(cells.ends.back());
        if (table_->is_doubtful())
          piece.warning = message(piece.file, ", line ", table_->number(), ": ", doubtful_quotes);
      } catch (const InputError& fault) {
        cells.faults.push_back(message(piece.file, ", ", table_->unit(), " ", table_->number(), ": ", fault.what()));
      }
    }
  }

  /// Leaves no table open if the file is none.
  void open_table(const CorpusFile& file, std::string& warning) {
    using enum InputFormat;
    const TextOptions how{.name = file.name, .containers = options_.containers};
    const InputFormat format = options_.input_format;
    table_ = open_binary_table(file.path, how);
    const bool is_named = !table_ && format == automatic && is_named_csv(file.name) && !file.is_never_csv;
    // A CSV file that nothing asks to be a table may be one of many in a folder of text.
    const bool may_be_text = is_named && !options_.needs_field && file.size >= 0;
    if (may_be_text && options_.keep_bytes) return;
    try {
      if (!table_ && (is_named || format == csv || format == tsv))
        table_ = open_csv(file.path, how, is_named ? content_extension(file.name) == ".tsv" : format == tsv);
      if (!table_) return;
      require(!options_.keep_bytes, file.name,
              " is a table, and `keep_bytes` is for text; to take it as text, give `input_format` text");
      const std::vector<std::string>& columns = table_->columns();
      const auto column = std::ranges::find(columns, options_.field);
      require(column != columns.end() || columns.empty(), file.name, " has no column \"", options_.field, "\"; it has ",
              quoted_names(columns), " (choose with `field`)");
      table_->choose(column - columns.begin());
    } catch (const InputError& error) {
      if (!may_be_text) throw;
      table_.reset();
      warning = message(error.what(), ", so it is one document of plain text");
    }
  }

  void open(std::string& warning) {
    const CorpusFile& file = files_.front();
    open_table(file, warning);
    rows_ = table_ != nullptr;
    if (table_) return;
    // In JSONL, invalid UTF-8 spoils one row, which may be skipped; so it is checked once the format is known.
    reader_.emplace(file.path, TextOptions{.keep_bytes = options_.keep_bytes,
                                           .check_utf8 = false,
                                           .name = file.name,
                                           .containers = options_.containers});
    line_ = 1;
    rows_ = options_.input_format == InputFormat::automatic ? holds_rows(file)
                                                            : options_.input_format == InputFormat::jsonl;
    if (!rows_) reader_->check_utf8(held_);
  }

  bool holds_rows(const CorpusFile& file) {
    if (is_named_jsonl(file.name)) return true;
    const std::string extension = content_extension(file.name);
    fill(piece_size);
    const std::size_t start = held_.find_first_not_of(blank, held_.size() - without_byte_order_mark(held_).size());
    const std::size_t key =
        start < held_.size() && held_[start] == '{' ? held_.find_first_not_of(" \t", start + 1) : held_.size();
    if (key < held_.size() && held_[key] == '"') {
      // Under a name that says nothing, this is enough, so that a bad first row does not turn all rows into text.
      if (extension.empty() || extension == ".json") return true;
      const std::size_t end = end_of_line(start);
      return Json::accept(std::string_view(held_).substr(start, end - start));
    }
    require(extension != ".json", file.name,
            ", line 1: this is not JSONL, which has one object on each line; convert a ",
            "list with jq -c '.[]', or take the file as plain text with `input_format` text");
    return false;
  }

  /// Reads until `size` bytes are held. Returns false if the file ends first.
  bool fill(std::size_t size) {
    while (held_.size() < size) {
      if (!reader_->read(held_)) return false;
    }
    return true;
  }

  std::size_t end_of_line(std::size_t from) {
    for (; fill(from + 1); from = held_.size()) {
      if (const std::size_t end = held_.find('\n', from); end != std::string::npos) return end + 1;
      if (std::ssize(held_) > max_json_bytes) {
        const Index line = line_ + std::count(held_.begin(), held_.end(), '\n');
        check_json_size(std::ssize(held_) - (held_.rfind('\n') + 1), message(files_.front().name, ", line ", line));
      }
    }
    return held_.size();
  }

  std::size_t end_of_text(bool& cut_in_word) {
    // Doubling keeps the time linear where there is no cut.
    for (std::size_t window = piece_size; window <= longest_word; window *= 2) {
      if (!fill(window + 1)) return held_.size();
      if (const Index cut = find_cut_(std::string_view(held_).substr(0, window)); cut > 0) return cut;
    }
    cut_in_word = true;
    return longest_word - utf8::unfinished_size(std::string_view(held_).substr(0, longest_word));
  }

  std::span<const CorpusFile> files_;  // the open one and those after it
  const PrepareOptions& options_;
  FindCut find_cut_;
  std::optional<TextReader> reader_;
  std::unique_ptr<RowSource> table_;
  std::string held_;
  bool rows_ = false, has_seen_rows_ = false;
  Index line_ = 1, pieces_ = 0, finished_bytes_ = 0;
  Digest digest_;
};

}  // namespace quern::detail
