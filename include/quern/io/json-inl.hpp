// The definitions for json.hpp.
#pragma once

#include <algorithm>
#include <concepts>

#include "quern/core/compiled.hpp"
#include "quern/io/json.hpp"

namespace quern::detail {

/// Three bytes of text can take a hundred as a value, so values are counted before any is built.
inline constexpr Index max_json_values = 10'000'000;

QUERN_INLINE void check_json_size(Index bytes, std::string_view name) {
  require(bytes <= max_json_bytes, name, " is too long: the limit is ", max_json_bytes >> 20, " MiB");
}

[[noreturn]] inline void fail_in_json(std::string_view text, std::string_view name, Index first_line,
                                      std::size_t offset, std::string_view cause) {
  const std::string_view before = text.substr(0, offset);
  fail(name, ", line ", first_line + std::count(before.begin(), before.end(), '\n'), ", column ",
       before.size() - (before.rfind('\n') + 1) + 1, ": invalid JSON: ", cause);
}

QUERN_INLINE std::string cause_of(const Json::exception& error) {
  std::string cause = error.what();
  const std::size_t dash = cause.find(" - ");
  cause.erase(0, dash != std::string::npos ? dash + 3 : cause.find("] ") + 2);
  cause.resize(std::min({cause.size(), cause.find("; last read"), std::size_t{200}}));
  return cause;
}

/// Calls `visit` with each offset that is outside strings, until it returns false. A string ends with its line, if not
/// before.
template <std::predicate<std::size_t> Visit>
void visit_outside_strings(std::string_view text, const Visit& visit) {
  for (std::size_t at = 0; at < text.size() && visit(at); ++at) {
    if (text[at] != '"') continue;
    for (++at; at < text.size() && text[at] != '"' && text[at] != '\n'; ++at) at += text[at] == '\\' ? 1 : 0;
  }
}

inline int depth_change(char mark) { return mark == '[' || mark == '{' ? 1 : mark == ']' || mark == '}' ? -1 : 0; }

/// The parser would take a zero byte for the end, and ignore what follows.
inline void refuse_zero_byte(std::string_view text, std::string_view name, Index first_line) {
  if (const std::size_t at = text.find('\0'); at < text.size()) fail_in_json(text, name, first_line, at, "a zero byte");
}

inline void check_json_limits(std::string_view text, std::string_view name, Index first_line) {
  Index depth = 0, values = 1;
  visit_outside_strings(text, [&](std::size_t at) {
    const int change = depth_change(text[at]);
    depth += change;
    if (depth > max_json_depth)
      fail_in_json(text, name, first_line, at, message("nested more than ", max_json_depth, " deep"));
    if ((change > 0 || text[at] == ',') && ++values > max_json_values)
      fail_in_json(text, name, first_line, at, message("more than ", max_json_values, " values"));
    return true;
  });
}

QUERN_INLINE std::size_t bracketed_size(std::string_view text) {
  std::size_t size = std::string_view::npos;
  Index depth = 0;
  visit_outside_strings(text, [&](std::size_t at) {
    depth += depth_change(text[at]);
    if (depth == 0) size = at + 1;
    return depth > 0;
  });
  return size;
}

inline std::string without_nans(std::string_view text) {
  std::string mended;
  std::size_t done = 0;
  visit_outside_strings(text, [&](std::size_t at) {
    for (const std::string_view word : {"NaN", "-NaN", "Infinity", "-Infinity"}) {
      if (at < done || !text.substr(at).starts_with(word)) continue;
      mended.append(text.substr(done, at - done)).append("null");
      done = at + word.size();
    }
    return true;
  });
  return mended.append(text.substr(done));
}

QUERN_INLINE void parse_json_events(std::string_view text, JsonEvents& events, std::string_view name,
                                    Index first_line) {
  text = without_byte_order_mark(text);
  refuse_zero_byte(text, name, first_line);
  if (std::ssize(text) > max_json_values) check_json_limits(text, name, first_line);
  if (Json::sax_parse(text, &events)) return;
  std::string mended = without_nans(text);
  for (int infinities = 0; events.restart(), !Json::sax_parse(std::string_view(mended), &events); ++infinities) {
    const auto& [offset, cause] = events.fault;
    if (events.overflowing_size == 0 || infinities == 100) fail_in_json(mended, name, first_line, offset, cause);
    mended.replace(offset + 1 - events.overflowing_size, events.overflowing_size, "null");
  }
}

QUERN_INLINE Json parse_json(std::string_view text, std::string_view name, Index first_line) {
  text = without_byte_order_mark(text);
  refuse_zero_byte(text, name, first_line);
  check_json_limits(text, name, first_line);
  try {
    return Json::parse(text);
  } catch (const Json::parse_error& error) {
    fail_in_json(text, name, first_line, error.byte - 1, cause_of(error));
  } catch (const Json::exception& error) {  // a number too large for a double, whose place is told by its spelling
    const std::string cause = cause_of(error);
    const std::size_t quote = cause.find('\'') + 1;
    fail_in_json(text, name, first_line, text.find(cause.substr(quote, cause.rfind('\'') - quote)), cause);
  }
}

QUERN_INLINE std::string read_limited_text(const std::filesystem::path& path, const TextOptions& options) {
  TextReader reader(path, options);
  std::string text;
  check_json_size(reader.size(), reader.name());
  text.reserve(reader.size());
  while (reader.read(text)) check_json_size(reader.position(), reader.name());
  return text;
}

QUERN_INLINE std::string read_settings_text(const std::filesystem::path& path, const TextOptions& options) {
  check_json_size(InputFile::seekable(path).size(), path.native());
  return read_limited_text(path, options);
}

QUERN_INLINE Json read_json(const std::filesystem::path& path) {
  return parse_json(read_settings_text(path), path.native());
}

QUERN_INLINE Index stored_count(const Json& object, const char* key) {
  const Json& value = object.at(key);
  require(value.is_number_unsigned() && value.get<std::uint64_t>() <= max_stored_count, key, " is not a count");
  return value.get<Index>();
}

QUERN_INLINE std::string print_json(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace quern::detail
