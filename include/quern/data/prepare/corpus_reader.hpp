// Cutting a corpus into pieces that threads can work on. The cuts depend on the text alone.
#pragma once

#include <algorithm>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "quern/data/prepare/digest.hpp"
#include "quern/data/prepare/options.hpp"
#include "quern/io/json.hpp"
#include "quern/io/text_file.hpp"
#include "quern/text/unicode/strings.hpp"

namespace quern::detail {

inline bool is_named_jsonl(const std::filesystem::path& path) {
  const std::string extension = ascii_lower(path.extension().native());
  return extension == ".jsonl" || extension == ".ndjson" || extension == ".jsonlines";
}

struct CorpusFile {
  std::filesystem::path path;  ///< where its bytes are
  std::string name;            ///< what the user calls it
  Index size;                  ///< -1 for a pipe
};

/// Whole rows of a JSONL file, or a part of a text file.
struct CorpusPiece {
  std::string text{};
  std::string_view file{};
  bool rows = false;
  Index first_line = 1;
  bool continues = false, ends = false;  ///< how it lies in its file
  bool cut_in_word = false;              ///< it ends at a place that may change the ids
  Index number = 0;                      ///< from 1
  Digest digest{};                       ///< of the corpus up to its end
  Index position = 0;                    ///< the bytes of all files that have been read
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
    if (!reader_ && files_.empty()) return std::nullopt;
    CorpusPiece piece{.continues = reader_.has_value()};
    if (!reader_) open();
    piece.file = files_.front().name;
    piece.rows = rows_;
    piece.first_line = line_;
    const std::size_t size = rows_ ? end_of_line(piece_size) : end_of_text(piece.cut_in_word);
    piece.text = held_.substr(0, size);
    held_.erase(0, size);
    if (rows_) line_ += std::count(piece.text.begin(), piece.text.end(), '\n');
    piece.ends = !fill(1);
    piece.number = ++pieces_;
    digest_.add(piece.text);
    digest_.add((piece.rows ? 2U : 0U) + (piece.ends ? 1U : 0U));
    piece.digest = digest_;
    piece.position = finished_bytes_ + reader_->position();
    if (piece.ends) {
      finished_bytes_ = piece.position;
      reader_.reset();
      files_ = files_.subspan(1);
    }
    return piece;
  }

 private:
  void open() {
    const CorpusFile& file = files_.front();
    // In JSONL, invalid UTF-8 spoils one row, which may be skipped; so it is checked once the format is known.
    reader_.emplace(file.path, TextOptions{.keep_bytes = options_.keep_bytes, .check_utf8 = false, .name = file.name});
    line_ = 1;
    rows_ = options_.input_format == InputFormat::automatic ? holds_rows(file)
                                                            : options_.input_format == InputFormat::jsonl;
    if (!rows_) reader_->check_utf8(held_);
  }

  bool holds_rows(const CorpusFile& file) {
    if (is_named_jsonl(file.name)) return true;
    const std::string extension = ascii_lower(std::filesystem::path(file.name).extension().native());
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
  std::string held_;
  bool rows_ = false;
  Index line_ = 1, pieces_ = 0, finished_bytes_ = 0;
  Digest digest_;
};

}  // namespace quern::detail
