// Finds the rows of a JSONL file, a JSON array or a table, and reads any one of them later.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "quern/io/containers/tables.hpp"
#include "quern/io/mapped_file.hpp"
#include "quern/io/scratch_file.hpp"
#include "quern/text/jinja/from_json.hpp"
#include "quern/text/unicode/strings.hpp"

namespace quern::detail {

/// Keeps only each row's place. What cannot be read at an offset, such as a pipe, a table or a compressed file, is
/// first copied to a scratch file as JSON.
class RowFile {
 public:
  explicit RowFile(const std::filesystem::path& path, const Containers& containers = {})
      : name_(path == "-" ? "standard input" : path.string()) {
    const TextOptions options{.check_utf8 = false, .name = name_, .containers = containers};
    if (const auto table = open_binary_table(path, options)) {
      copy_rows(*table);
      return;
    }
    if (is_named_csv(path) && !starts_like_json(path, options)) {
      copy_rows(*open_csv(path, {.name = name_, .containers = containers}, content_extension(path) == ".tsv"));
      return;
    }
    TextReader reader(path, options);
    file_ = reader.is_plain_file() ? InputFile::seekable(path) : copy_of(reader);
    const MappedFile mapped(*file_, Growth::allowed);
    mapped.read([&] { find_rows(mapped.text()); });
  }

  Index size() const { return std::ssize(rows_); }
  std::string place(Index row) const { return message(name_, ", ", unit_, " ", rows_[row].line); }

  bool is_doubtful(Index row) const { return doubtful_.contains(row); }

  /// The value lies in the arena.
  jinja::Value read(Index row, jinja::Arena& arena) const {
    const auto& [offset, size, line] = rows_[row];
    if (const auto fault = faults_.find(row); fault != faults_.end()) fail(place(row), ": ", fault->second);
    if (size > max_json_bytes) check_json_size(size, place(row));
    const std::string text = file_->peek(offset, size);
    if (const std::size_t valid = well_formed_prefix(text); valid < text.size()) {
      fail(name_, ", line ", line + std::count(text.begin(), text.begin() + valid, '\n'),
           ": invalid UTF-8, which JSON must be; convert the file, for instance with iconv");
    }
    return jinja::ValueReader::read(arena, text, jinja::from_template, name_, line);
  }

 private:
  struct Row {
    Index offset, size, line;
  };

  static constexpr std::size_t none = std::string_view::npos;
  static constexpr int most_unclosed_rows = 64;  // each is followed to the file's end
  static constexpr std::size_t resident_bytes = std::size_t{1} << 23;

  /// A file's name does not make JSON a table.
  static bool starts_like_json(const std::filesystem::path& path, const TextOptions& options) {
    std::string start;
    if (std::error_code ignored; std::filesystem::is_regular_file(path, ignored)) TextReader(path, options).read(start);
    return strip_left(start).find_first_of("{[") == 0;
  }

  static InputFile copy_of(TextReader& reader) {
    ScratchFile copy;
    for (std::string text; reader.read(text); text.clear()) copy.write(text);
    return std::move(copy).finish();
  }

  void copy_rows(RowSource& table) {
    unit_ = table.unit();
    ScratchFile copy;
    for (std::string line; table.next(); line.clear()) {
      try {
        table.append_json(line);
      } catch (const InputError& fault) {
        faults_[size()] = fault.what();
      }
      if (table.is_doubtful()) doubtful_.insert(size());
      rows_.push_back({copy.size(), std::ssize(line), table.number()});
      copy.write(line);
    }
    file_ = std::move(copy).finish();
  }

  /// Files that were joined with cat have their marks in the middle.
  static std::size_t skip_blanks(std::string_view text, std::size_t at, std::string_view blanks = " \t\r\n") {
    at = std::min(text.find_first_not_of(blanks, at), text.size());
    while (const std::size_t marks = leading_marks_size(text.substr(at))) {
      at = std::min(text.find_first_not_of(blanks, at + marks), text.size());
    }
    return at;
  }

  /// A first line that is a whole list, with more lines after it, is a row of messages.
  static bool is_array(std::string_view text, std::size_t start) {
    if (!text.substr(start).starts_with('[')) return false;
    const std::size_t size = bracketed_size(text.substr(start, resident_bytes));
    return size == none || skip_blanks(text, start + size) == text.size();
  }

  void find_rows(std::string_view text) {
    const char line_end =
        text.substr(0, resident_bytes).find('\n') == none && text.substr(0, resident_bytes).find('\r') != none ? '\r'
                                                                                                               : '\n';
    std::size_t at = skip_blanks(text, 0), counted = 0, released = 0;
    const bool array = is_array(text, at);
    const std::size_t last = text.find_last_not_of(" \t\r\n");
    bool is_cut = array && (text[last] != ']' || last == at), has_object = false;
    if (array && !is_cut) text = text.substr(0, last);
    if (array) ++at;
    Index line = 1, unclosed = 0;
    for (at = skip_blanks(text, at, " \t\r\n,"); at < text.size(); at = skip_blanks(text, at, " \t\r\n,")) {
      // A broken row must not swallow the next, so only one that is laid out to span lines may do so.
      const std::size_t after_bracket = skip_blanks(text, at + 1, line_end == '\n' ? " \t\r" : " \t");
      const bool bracketed = text[at] == '{' || text[at] == '[';
      const bool spans = bracketed && (array || text.substr(after_bracket).starts_with(line_end));
      std::size_t size = spans ? bracketed_size(text.substr(at)) : none;
      line += std::count(text.begin() + counted, text.begin() + at, line_end);
      if (spans && size == none && ++unclosed > most_unclosed_rows) {
        fail(name_, ", line ", line, ": more than ", +most_unclosed_rows, " rows are opened and never closed");
      }
      is_cut = is_cut || (array && unclosed > 0);
      const std::string_view whole = text.substr(at, size != none ? size : text.substr(at).find(line_end));
      rows_.push_back({static_cast<Index>(at), std::ssize(strip_right(whole, " \t\r,")), line});
      has_object = has_object || (bracketed && whole.find('{') != none);
      counted = std::exchange(at, at + whole.size());
      // Otherwise the whole file would count as the process's memory.
      for (; released + resident_bytes <= counted; released += resident_bytes)
        ::madvise(const_cast<char*>(text.data()) + released, resident_bytes, MADV_DONTNEED);
    }
    for (Index row = 0; is_cut && row < size(); ++row) {  // A fault inside the array is the likelier cause.
      jinja::Arena arena;
      read(row, arena);
    }
    require(!is_cut, name_, ", line ", line, ": the JSON array is never closed, so the file may have been cut short");
    // Skipping bad rows, which the error for one row suggests, would leave none.
    require(rows_.empty() || has_object, name_,
            ": no row is a JSON object, as a conversation must be. A table needs a name that ends in .csv or .tsv. To "
            "learn from plain text, use `TokenSource`");
  }

  std::string name_;
  const char* unit_ = "line";
  std::optional<InputFile> file_;
  std::vector<Row> rows_;
  std::map<Index, std::string> faults_;  // of a table's rows
  std::set<Index> doubtful_;
};

}  // namespace quern::detail
