// Values as text, exactly as Python's str, repr and json.dumps write them.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <concepts>
#include <string>
#include <string_view>
#include <utility>

#include "quern/text/jinja/value.hpp"
#include "quern/text/unicode/unicode.hpp"

namespace quern::detail::jinja {

inline std::string spelling_of_number(const Value& number) {
  if (number.is_whole()) return std::to_string(number.integer());
  if (!number.digits().empty()) return std::string(number.digits());
  const double value = number.real(), size = std::abs(value);
  require(std::isfinite(value), "it writes a number that is not finite");
  const bool is_fixed = value == 0 || (size >= 1e-4 && size < 1e16);
  std::array<char, 32> digits{};
  const auto format = is_fixed ? std::chars_format::fixed : std::chars_format::scientific;
  const std::string text(digits.data(), std::to_chars(digits.begin(), digits.end(), value, format).ptr);
  return is_fixed && text.find('.') == std::string::npos ? text + ".0" : text;
}

inline std::string hex_escape(char letter, char32_t code, int width) {
  std::string text{'\\', letter};
  while (width-- > 0) text += "0123456789abcdef"[code >> 4 * width & 15];
  return text;
}

/// Adds the text, with each character that `escape` gives a spelling for in that spelling. Letters, digits and spaces
/// of ASCII never have one.
template <std::invocable<char32_t> Escape>
void add_escaped(TextBuilder& out, const Text& text, const Escape& escape) {
  text.for_each_run([&](std::string_view bytes, Source source) {
    std::size_t done = 0;
    for (std::size_t at = 0; at < bytes.size();) {
      const auto [code, size] = utf8::character_at(bytes, at);
      at += size;
      if ((code >= 'a' && code <= 'z') || code == ' ') continue;
      const std::string spelling = escape(code);
      if (spelling.empty()) continue;
      out.add(bytes.substr(done, at - size - done), source).add(spelling, source);
      done = at;
    }
    out.add(bytes.substr(done), source);
  });
}

inline std::string short_escape(char32_t code, std::u32string_view plain, std::string_view letters) {
  const std::size_t index = plain.find(code);
  return index == std::string_view::npos ? "" : std::string{'\\', letters[index]};
}

inline void add_python_string(TextBuilder& out, const Text& text) {
  const auto has = [&](char mark) { return text.view().find(mark) != std::string_view::npos; };
  const std::string_view quote = has('\'') && !has('"') ? "\"" : "'";
  add_escaped(out.add(quote), text, [&](char32_t code) -> std::string {
    if (code == static_cast<char32_t>(quote[0])) return {'\\', quote[0]};
    if (std::string known = short_escape(code, U"\\\n\r\t", "\\nrt"); !known.empty()) return known;
    if (const char category = category_of(code)[0]; category != 'C' && category != 'Z') return {};
    return code < 0x100     ? hex_escape('x', code, 2)
           : code < 0x10000 ? hex_escape('u', code, 4)
                            : hex_escape('U', code, 8);
  });
  out.add(quote);
}

inline void add_repr(TextBuilder& out, const Value& value, int depth = 0) {
  out.arena().spend(1);
  std::string_view comma;
  if (value.is_string()) {
    add_python_string(out.add(value.is_markup() ? "Markup(" : ""), value.text());
    out.add(value.is_markup() ? ")" : "");
  } else if (value.is_indexed()) {
    const bool is_list = value.is(Type::list);
    out.add(is_list ? "[" : "(");
    for (const Value& item : value.items()) add_repr(out.add(std::exchange(comma, ", ")), item, deeper(depth));
    out.add(is_list ? "]" : value.items().size() == 1 ? ",)" : ")");
  } else if (value.is(Type::dictionary)) {
    out.add("{");
    for (const auto& [key, item] : value.entries()) {
      add_repr(out.add(std::exchange(comma, ", ")), key, deeper(depth));
      add_repr(out.add(": "), item, deeper(depth));
    }
    out.add("}");
  } else if (value.is_null() || value.is(Type::boolean)) {
    out.add(!value.is_defined() ? "Undefined" : value.is_null() ? "None" : value.is_true() ? "True" : "False");
  } else {
    require(value.is_number(), "it writes ", value.type_name());
    out.add(spelling_of_number(value));
  }
}

inline void add_str(TextBuilder& out, const Value& value) {
  if (value.is_string()) {
    out.add(value.text());
  } else if (value.is_defined()) {
    add_repr(out, value);
  }
}

inline Text str_of(Arena& arena, const Value& value) {
  if (value.is_string()) return value.text();
  TextBuilder out(arena);
  add_str(out, value);
  return out.text();
}

/// The arguments of json.dumps, with transformers' defaults.
struct JsonStyle {
  bool only_ascii = false, sorts_keys = false, is_indented = false;
  std::string indent{};
  std::string_view comma = ", ", colon = ": ";
};

inline void add_json_string(TextBuilder& out, const Text& text, bool only_ascii) {
  add_escaped(out.add("\""), text, [&](char32_t code) -> std::string {
    if (code >= ' ' && code != '"' && code != '\\' && (code < 0x7F || !only_ascii)) return {};
    if (std::string known = short_escape(code, U"\"\\\n\r\t\b\f", "\"\\nrtbf"); !known.empty()) return known;
    if (code < 0x10000) return hex_escape('u', code, 4);
    return hex_escape('u', 0xD7C0 + (code >> 10), 4) + hex_escape('u', 0xDC00 + (code & 0x3FF), 4);
  });
  out.add("\"");
}

inline void add_json(TextBuilder& out, const Value& value, const JsonStyle& style = {}, int depth = 0) {
  out.arena().spend(1);
  bool is_first = true;
  const auto new_line = [&](int level) {
    if (!style.is_indented) return;
    out.arena().spend(level);
    for (out.add("\n"); level > 0; --level) out.add(style.indent);
  };
  const auto next = [&]() -> TextBuilder& {
    if (!std::exchange(is_first, false)) out.add(style.comma);
    new_line(depth + 1);
    return out;
  };
  if (value.is_string()) {
    add_json_string(out, value.text(), style.only_ascii);
  } else if (value.is_indexed()) {
    out.add("[");
    for (const Value& item : value.items()) add_json(next(), item, style, deeper(depth));
    if (!is_first) new_line(depth);
    out.add("]");
  } else if (value.is(Type::dictionary)) {
    std::span<const Entry> entries = value.entries();
    if (Growing<Entry> sorted; style.sorts_keys) {
      sorted.append(out.arena(), entries);
      std::ranges::sort(sorted.all(), {}, [](const Entry& entry) { return entry.key.view(); });
      entries = sorted.all();
    }
    out.add("{");
    for (const auto& [key, item] : entries) {
      require(key.is_string() || key.is(Type::integer), "it writes ", key.type_name(), " as a key of JSON");
      add_json_string(next(), str_of(out.arena(), key), style.only_ascii);
      add_json(out.add(style.colon), item, style, deeper(depth));
    }
    if (!is_first) new_line(depth);
    out.add("}");
  } else if (value.is(Type::none) || value.is(Type::boolean)) {
    out.add(value.is_null() ? "null" : value.is_true() ? "true" : "false");
  } else {
    require(value.is_number(), "it writes ", value.type_name(), " as JSON");
    out.add(spelling_of_number(value));
  }
}

inline std::string json_of(const Value& value) {
  Arena arena;
  TextBuilder out(arena);
  add_json(out, value);
  return std::string(out.text().view());
}

/// Escaped for HTML, unless it is markup already.
inline Text markup_of(Arena& arena, const Value& value) {
  if (value.is_markup()) return value.text();
  TextBuilder out(arena);
  add_escaped(out, str_of(arena, value), [](char32_t code) -> std::string {
    constexpr std::array names{"&amp;", "&lt;", "&gt;", "&#39;", "&#34;", ""};
    return names[std::min<std::size_t>(std::u32string_view(U"&<>'\"").find(code), 5)];
  });
  return out.text();
}

}  // namespace quern::detail::jinja
