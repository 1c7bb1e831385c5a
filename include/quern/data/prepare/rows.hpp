// Taking the text out of JSONL rows.
#pragma once

#include <algorithm>
#include <concepts>
#include <string>
#include <string_view>

#include "quern/data/prepare/corpus_reader.hpp"
#include "quern/data/prepare/row_scanner.hpp"

namespace quern::detail {

/// Sets `text` to that of one row, which is line `line` of `file`.
inline void read_row(std::string_view row, const std::string& field, std::string_view file, Index line,
                     std::string& text) {
  if (const std::size_t valid = well_formed_prefix(row); valid < row.size()) {
    fail(file, ", line ", line, ", column ", valid + 1, ": invalid UTF-8, which JSON must be");
  }
  if (RowScanner(row).extract(field, text)) return;
  const std::string_view trimmed = row.substr(0, row.find_last_not_of(blank) + 1);
  require(trimmed != "[" && trimmed != "{", file, ", line ", line, ": a value spans several lines, but JSONL has one ",
          "object on each; convert the file with jq -c");
  require(trimmed.find("}\r{") == std::string_view::npos, file, ", line ", line,
          ": rows end in CR alone; convert the file with tr '\\r' '\\n'");
  const Json json = parse_json(row, file, line);
  require(json.is_object(), file, ", line ", line, ": a row must be a JSON object, not ",
          json.is_array() ? "an " : "a ", json.type_name());
  const auto found = json.find(field);
  if (found == json.end()) {
    std::string keys;
    for (auto item = json.begin(); item != json.end() && keys.size() < 100; ++item) {
      keys += message(keys.empty() ? "" : ", ", '"', item.key().substr(0, 40), '"');
    }
    fail(file, ", line ", line, ": the row has no field \"", field, "\"; it has ", keys.empty() ? "none" : keys,
         " (choose with `field`)");
  }
  require(found->is_string(), file, ", line ", line, ": the field \"", field, "\" must be a string, not ",
          found->type_name());
  found->get_to(text);
}

/// Calls on_text with each row's text, and on_skip with the fault of each bad row, if those may be skipped.
template <std::invocable<std::string_view> OnText, std::invocable<const char*> OnSkip>
void for_each_row(const CorpusPiece& piece, const PrepareOptions& options, const OnText& on_text,
                  const OnSkip& on_skip) {
  std::string_view rest = piece.text;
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
      require(options.skip_bad_rows, error.what(), "; `skip_bad_rows` leaves such rows out");
      on_skip(error.what());
      continue;
    }
    on_text(text);
  }
}

}  // namespace quern::detail
