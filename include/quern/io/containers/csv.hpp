// CSV and TSV with a header, quoted as RFC 4180 says and spreadsheets do.
#pragma once

#include <algorithm>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/io/containers.hpp"
#include "quern/io/json.hpp"
#include "quern/io/text_file.hpp"

namespace quern::detail {

class CsvRows final : public RowSource {
 public:
  /// A header without the usual separator may have another: where the comma is the decimal mark, spreadsheets use ";".
  CsvRows(TextReader reader, char usual_separator) : reader_(std::move(reader)), separator_(usual_separator) {
    fill();
    std::string_view header = std::string_view(held_).substr(std::min(held_.find_first_not_of("\r\n"), held_.size()));
    header = header.substr(0, header.find_first_of("\r\n"));
    const bool names_separator = header.size() == 5 && header.starts_with("sep=");  // Excel's
    const std::size_t other = names_separator ? 4 : header.find_first_of(",;\t");
    if (header.find(separator_) == std::string_view::npos && other != std::string_view::npos)
      separator_ = header[other];
    if (names_separator) read_record();
    has_met_space_ = false;
    if (!next()) return;
    skips_spaces_ = has_met_space_;
    require(fault_.empty(), reader_.name(), ", line ", line_, ": ", fault_);
    std::set<std::string> seen;
    for (std::string name : cells_) {
      name.erase(name.find_last_not_of(' ') + 1).erase(0, name.find_first_not_of(' '));
      require(name.empty() || seen.insert(name).second, reader_.name(), " has two columns called \"",
              name.substr(0, 40), "\"");
      columns_.push_back(std::move(name));
    }
  }

  const std::vector<std::string>& columns() const override { return columns_; }
  void choose(std::size_t column) override { chosen_ = column; }

  /// Lines with only blank cells are passed over.
  bool next() override {
    while (fill()) {
      read_record();
      const auto is_blank = [](const std::string& cell) { return cell.find_first_not_of(" \t") == std::string::npos; };
      if (!std::ranges::all_of(cells_, is_blank)) return true;
    }
    return false;
  }

  std::string_view text() const override { return checked_cells()[chosen_]; }

  void append_json(std::string& line) const override {
    for (std::size_t at = 0; const std::string& cell : checked_cells()) {
      line.append(at == 0 ? "{" : ",").append(print_json(columns_[at])).append(":").append(print_json(cell));
      ++at;
    }
    line += '}';
  }

  bool is_doubtful() const override {
    return std::ranges::any_of(cells_, [&](const std::string& cell) {
      const auto lines = std::ranges::count(cell, '\n');
      return separator_ == '\t' && lines > 0 && columns_.size() > 1 &&
             std::ranges::count(cell, '\t') == lines * (std::ssize(columns_) - 1);
    });
  }

  const char* unit() const override { return "line"; }
  Index number() const override { return line_; }
  Index position() const override { return reader_.position(); }

 private:
  /// Whether there is more to read.
  bool fill() {
    while (at_ == held_.size()) {
      held_.clear();
      at_ = 0;
      if (!reader_.read(held_)) return false;
    }
    return true;
  }

  bool take(char mark) {
    if (!fill() || held_[at_] != mark) return false;
    ++at_;
    return true;
  }

  /// Appends the text before the first of the marks, or all that is left.
  void read_until(std::string_view marks, std::string& cell) {
    while (fill()) {
      const std::size_t end = marks.size() == 1 ? held_.find(marks[0], at_) : held_.find_first_of(marks, at_);
      const std::size_t size = std::min(end, held_.size()) - at_;
      cell.append(held_, at_, size);
      at_ += size;
      record_size_ += static_cast<Index>(size);
      if (record_size_ > max_json_bytes) check_json_size(record_size_, message(reader_.name(), ", line ", line_));
      if (end != std::string::npos) return;
    }
  }

  void read_quoted(std::string& cell) {
    for (read_until("\"", cell); true; read_until("\"", cell += '"')) {
      require(take('"'), reader_.name(), ", line ", line_,
              ": a quote is never closed, so the file may have been cut short");
      if (!take('"')) break;
    }
    next_line_ += std::ranges::count(cell, '\n');
  }

  void read_record() {
    line_ = next_line_++;
    record_size_ = 0;
    cells_.clear();
    fault_.clear();
    const std::string ends{separator_, '\n', '\r'};
    do {
      require(cells_.size() < 1 << 16, reader_.name(), ", line ", line_, ": the row has more than 65536 cells");
      std::string& cell = cells_.emplace_back();
      while (skips_spaces_ && cells_.size() > 1 && take(' ')) has_met_space_ = true;
      const bool is_quoted = take('"');
      if (is_quoted) read_quoted(cell);
      const std::size_t size = cell.size();
      read_until(ends, cell);
      if (is_quoted && cell.size() > size)
        fault_ = "text follows a closing quote; a quote inside a cell must be doubled";
    } while (take(separator_));
    if (!take('\n')) take('\r');
  }

  const std::vector<std::string>& checked_cells() const {
    require(fault_.empty(), fault_);
    require(cells_.size() == columns_.size(), "the row has ", cells_.size(), " cells, but the header has ",
            columns_.size(),
            cells_.size() > columns_.size() ? "; a cell that holds the separator must be in quotes" : "");
    return cells_;
  }

  TextReader reader_;
  char separator_;
  // Spaces after a separator are padding if the header has some, and otherwise part of the cell.
  bool skips_spaces_ = true, has_met_space_ = false;
  std::string held_, fault_;
  std::size_t at_ = 0, chosen_ = 0;
  std::vector<std::string> columns_, cells_;
  Index line_ = 0, next_line_ = 1, record_size_ = 0;
};

}  // namespace quern::detail
