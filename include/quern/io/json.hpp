// Parsing JSON, with errors that name the file, line and column. No other header includes nlohmann/json.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>

#include "quern/io/text_file.hpp"

namespace quern::detail {

using Json = nlohmann::json;

/// Copying or printing a value recurses, so depth is bounded before one is built.
inline constexpr int max_json_depth = 128;
inline constexpr Index max_json_bytes = Index{1} << 28;

/// `name` is a file, or a row of one.
void check_json_size(Index bytes, std::string_view name);

/// The parser's own account of a fault, without its code, place and the text it last read, which may be huge.
std::string cause_of(const Json::exception& error);

/// Parses text that `name` holds from line `first_line` on. A byte order mark is skipped.
Json parse_json(std::string_view text, std::string_view name, Index first_line = 1);

/// Receives the parts of a JSON text in their order, for a reader that needs no Json. Each is passed over by default.
class JsonEvents : public nlohmann::json_sax<Json> {
 public:
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const std::string& /*spelling*/) override { return true; }
  bool string(std::string& /*text*/) override { return true; }
  bool binary(binary_t& /*bytes*/) override { return true; }
  bool key(std::string& /*text*/) override { return true; }
  bool start_object(std::size_t /*size*/) override { return true; }
  bool end_object() override { return true; }
  bool start_array(std::size_t /*size*/) override { return true; }
  bool end_array() override { return true; }

  /// The text will be read again from its start.
  virtual void restart() {}

  bool parse_error(std::size_t position, const std::string& token, const Json::exception& error) final {
    constexpr int number_overflow = 406;
    fault = {position - 1, cause_of(error)};
    overflowing_size = error.id == number_overflow ? token.size() : 0;
    return false;
  }

  std::pair<std::size_t, std::string> fault;  ///< its offset and cause
  std::size_t overflowing_size = 0;           ///< of the number that ends there, if that is too large for a double
};

/// As parse_json, for a row of data. Python's NaN and Infinity, which are not JSON, are read as null.
void parse_json_events(std::string_view text, JsonEvents& events, std::string_view name, Index first_line = 1);

/// The size of the list or object that the text starts with, valid or not; npos if it is never closed.
std::size_t bracketed_size(std::string_view text);

/// The text of a file or pipe of settings, which unlike a corpus is held whole.
std::string read_limited_text(const std::filesystem::path& path, const TextOptions& options = {});

/// The same for a file that was found in a folder. A pipe is refused, since nothing would ever write to it.
std::string read_settings_text(const std::filesystem::path& path, const TextOptions& options = {.check_utf8 = false});

Json read_json(const std::filesystem::path& path);

/// A count that quern stored under this key.
Index stored_count(const Json& object, const char* key);

/// A value as JSON text, indented if `indent` is not negative. Bytes that are not UTF-8 become U+FFFD.
std::string print_json(const Json& value, int indent = -1);

}  // namespace quern::detail

#ifndef QUERN_COMPILED
#include "quern/io/json-inl.hpp"
#endif
