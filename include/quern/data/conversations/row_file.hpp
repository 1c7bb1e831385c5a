// Finds the rows of a JSONL file or a JSON array, and reads any one of them later.
#pragma once

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "quern/io/json.hpp"
#include "quern/io/mapped_file.hpp"
#include "quern/text/unicode/strings.hpp"

namespace quern::detail {

/// Keeps only each row's place. A pipe or a UTF-16 file cannot be read at an offset, and is held in memory.
class RowFile {
 public:
  explicit RowFile(const std::filesystem::path& path) : name_(path == "-" ? "standard input" : path.string()) {
    std::error_code ignored;
    if (path != "-" && !std::filesystem::is_other(path, ignored)) {
      file_ = InputFile::seekable(path);
      if (marked_encoding(file_->peek(0, 4)) != TextEncoding::utf8) file_.reset();
    }
    if (file_) {
      const TextReader refuses_what_is_not_text(path, {.check_utf8 = false});
      const MappedFile mapped(*file_, Growth::allowed);
      mapped.read([&] { find_rows(mapped.text()); });
    } else {
      held_ = read_text(path, {.check_utf8 = false});
      find_rows(held_);
    }
  }

  Index size() const { return std::ssize(rows_); }
  std::string place(Index row) const { return message(name_, ", line ", rows_[row].line); }

  Json read(Index row) const {
    const auto& [offset, size, line] = rows_[row];
    if (size > max_json_bytes) check_json_size(size, place(row));
    std::string text = file_ ? file_->peek(offset, size) : held_.substr(offset, size);
    if (const std::size_t valid = well_formed_prefix(text); valid < text.size()) {
      fail(name_, ", line ", line + std::count(text.begin(), text.begin() + valid, '\n'),
           ": invalid UTF-8, which JSON must be; convert the file, for instance with iconv");
    }
    blank_out_nans(text);
    return parse_json(text, name_, line);
  }

 private:
  struct Row {
    Index offset, size, line;
  };

  static constexpr std::size_t none = std::string_view::npos;
  static constexpr int most_unclosed_rows = 64;  // each is followed to the file's end

  /// Just after the string that opens at `at`. One that is never closed ends with its line.
  static std::size_t string_end(std::string_view text, std::size_t at) {
    for (++at; at < text.size() && text[at] != '"' && text[at] != '\n'; ++at) at += text[at] == '\\' ? 1 : 0;
    return std::min(at + 1, text.size());
  }

  /// Just after the bracket that closes the one at `at`, or none.
  static std::size_t value_end(std::string_view text, std::size_t at) {
    for (Index depth = 0; at < text.size();) {
      const char next = text[at];
      at = next == '"' ? string_end(text, at) : at + 1;
      if (next == '{' || next == '[') ++depth;
      if ((next == '}' || next == ']') && --depth == 0) return at;
    }
    return none;
  }

  /// Python writes NaN for a missing value, though it is not JSON.
  static void blank_out_nans(std::string& text) {
    if (text.find("NaN") == none) return;
    std::string mended;
    std::size_t done = 0;
    for (std::size_t at = 0; at < text.size(); at = text[at] == '"' ? string_end(text, at) : at + 1) {
      if (at < done || text.compare(at, 3, "NaN") != 0) continue;
      mended.append(text, done, at - done).append("null");
      done = at + 3;
    }
    text.replace(0, done, mended);
  }

  /// Files that were joined with cat have their marks in the middle.
  static std::size_t skip_blanks(std::string_view text, std::size_t at, std::string_view blanks = " \t\r\n") {
    at = std::min(text.find_first_not_of(blanks, at), text.size());
    while (const std::size_t marks = leading_marks_size(text.substr(at))) {
      at = std::min(text.find_first_not_of(blanks, at + marks), text.size());
    }
    return at;
  }

  void find_rows(std::string_view text) {
    const char line_end = text.find('\n') == none ? '\r' : '\n';
    std::size_t at = skip_blanks(text, 0), counted = 0;
    // A first line that is a whole list, with more lines after it, is a row of messages.
    const std::size_t first_end = text.substr(at).starts_with('[') ? value_end(text, at) : 0;
    const bool array = first_end == none || (first_end > 0 && skip_blanks(text, first_end) == text.size());
    const bool closed = array && first_end != none;
    if (closed) text = text.substr(0, first_end - 1);
    if (array) ++at;
    Index line = 1, unclosed = 0;
    for (at = skip_blanks(text, at, " \t\r\n,"); at < text.size(); at = skip_blanks(text, at, " \t\r\n,")) {
      // A broken row must not swallow the next, so only one that is laid out to span lines may do so.
      const std::size_t after_bracket = skip_blanks(text, at + 1, line_end == '\n' ? " \t\r" : " \t");
      const bool bracketed = text[at] == '{' || text[at] == '[';
      const bool spans = bracketed && (array || text.substr(after_bracket).starts_with(line_end));
      std::size_t end = spans ? value_end(text, at) : none;
      line += std::count(text.begin() + counted, text.begin() + at, line_end);
      if (spans && end == none && ++unclosed > most_unclosed_rows) {
        fail(name_, ", line ", line, ": more than ", +most_unclosed_rows, " rows are opened and never closed");
      }
      if (end == none) end = std::min(text.find(line_end, at), text.size());
      const Index size = std::ssize(strip_right(text.substr(at, end - at), " \t\r,"));
      rows_.push_back({static_cast<Index>(at), size, line});
      counted = std::exchange(at, end);
    }
    if (array && !closed) {
      for (Index row = 0; row < size(); ++row) read(row);  // a fault inside it is the likelier cause
      fail(name_, ", line ", line, ": the JSON array is never closed, so the file may have been cut short");
    }
    // Skipping bad rows, which the error for one row suggests, would leave none.
    const auto has_object = [&](const Row& row) {
      const std::string_view own = text.substr(row.offset, row.size);
      return own.starts_with('{') || (own.starts_with('[') && own.find('{') != none);
    };
    require(rows_.empty() || std::any_of(rows_.begin(), rows_.end(), has_object), name_,
            ": no row is a JSON object, as a conversation must be. To learn from plain text, use `TokenSource`");
  }

  std::string name_;
  std::optional<InputFile> file_;
  std::string held_;
  std::vector<Row> rows_;
};

}  // namespace quern::detail
