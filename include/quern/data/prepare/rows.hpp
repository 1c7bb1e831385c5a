// Taking the documents out of rows: those of JSONL, or of a table.
#pragma once

#include <algorithm>
#include <concepts>
#include <string>
#include <string_view>
#include <vector>

#include "quern/data/prepare/corpus_reader.hpp"

namespace quern::detail {

/// Keeps the string under one key of a row, and builds nothing else.
class FieldFinder final : public JsonEvents {
 public:
  /// `lists_keys` is for a message.
  FieldFinder(const std::string& field, std::string& text, bool lists_keys = false)
      : field_(field), text_(text), lists_keys_(lists_keys) {}

  std::string_view row_type, field_type;  ///< empty if there is none
  std::vector<std::string> keys;

  void restart() override {
    depth_ = 0;
    keys.clear();
  }

  bool null() override { return value("null"); }
  bool boolean(bool /*value*/) override { return value("boolean"); }
  bool number_integer(number_integer_t /*value*/) override { return value("number"); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return value("number"); }
  bool number_float(number_float_t /*value*/, const std::string& /*spelling*/) override { return value("number"); }
  bool start_object(std::size_t /*size*/) override { return value("object") && ++depth_ > 0; }
  bool start_array(std::size_t /*size*/) override { return value("array") && ++depth_ > 0; }
  bool end_object() override { return depth_-- > 0; }
  bool end_array() override { return depth_-- > 0; }

  bool string(std::string& text) override {
    if (is_field_) text_.swap(text);
    return value("string");
  }

  bool key(std::string& name) override {
    is_field_ = depth_ == 1 && name == field_;
    if (lists_keys_ && depth_ == 1 && keys.size() < 100) keys.push_back(name);
    return true;
  }

 private:
  bool value(std::string_view type) {
    if (depth_ == 0) row_type = type;
    if (std::exchange(is_field_, false)) field_type = type;
    return true;
  }

  const std::string& field_;
  std::string& text_;
  bool lists_keys_, is_field_ = false;
  Index depth_ = 0;
};

/// Sets `text` to that of one row, which is line `line` of `file`.
inline void read_row(std::string_view row, const std::string& field, std::string_view file, Index line,
                     std::string& text) {
  if (const std::size_t valid = well_formed_prefix(row); valid < row.size()) {
    fail(file, ", line ", line, ", column ", valid + 1, ": invalid UTF-8, which JSON must be");
  }
  FieldFinder found(field, text);
  try {
    parse_json_events(row, found, file, line);
  } catch (const InputError&) {
    const std::string_view trimmed = row.substr(0, row.find_last_not_of(blank) + 1);
    require(trimmed != "[" && trimmed != "{", file, ", line ", line,
            ": a value spans several lines, but JSONL has one ", "object on each; convert the file with jq -c");
    require(trimmed.find("}\r{") == std::string_view::npos, file, ", line ", line,
            ": rows end in CR alone; convert the file with tr '\\r' '\\n'");
    throw;
  }
  if (found.field_type == "string") return;
  require(found.row_type == "object", file, ", line ", line, ": a row must be a JSON object, not ",
          found.row_type == "array" ? "an " : "a ", found.row_type);
  require(found.field_type.empty(), file, ", line ", line, ": the field \"", field, "\" must be a string, not ",
          found.field_type);
  FieldFinder listed(field, text, true);
  parse_json_events(row, listed, file, line);
  fail(file, ", line ", line, ": the row has no field \"", field, "\"; it has ", quoted_names(listed.keys),
       " (choose with `field`)");
}

/// Calls on_text with each row's text, and on_skip with the fault of each bad row, if those may be skipped.
template <std::invocable<std::string_view> OnText, std::invocable<const char*> OnSkip>
void for_each_row(const CorpusPiece& piece, const PrepareOptions& options, const OnText& on_text,
                  const OnSkip& on_skip) {
  const auto skip = [&](const char* fault) {
    require(options.skip_bad_rows, fault, "; `skip_bad_rows` leaves such rows out");
    on_skip(fault);
  };
  std::string_view rest = piece.text;
  if (piece.cells) {
    for (const std::string& fault : piece.cells->faults) skip(fault.c_str());
    for (std::size_t start = 0; const std::size_t end : piece.cells->ends)
      on_text(rest.substr(0, end).substr(std::exchange(start, end)));
    return;
  }
  std::string text;
  for (Index line = piece.first_line; !rest.empty(); ++line) {
    std::string_view row = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(row.size() + 1, rest.size()));
    // Files that were joined with cat have their marks in the middle.
    row = without_byte_order_mark(row);
    if (row.find_first_not_of(blank) == std::string_view::npos) continue;
    try {
      read_row(row, options.field, piece.file, line, text);
    } catch (const InputError& error) {
      skip(error.what());
      continue;
    }
    on_text(text);
  }
}

}  // namespace quern::detail
