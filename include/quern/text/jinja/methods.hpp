// The methods of Python's strings, lists and dictionaries, and how `a.b` and `a[b]` are looked up.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>

#include "quern/text/jinja/call.hpp"
#include "quern/text/jinja/letter_case.hpp"
#include "quern/text/jinja/operators.hpp"
#include "quern/text/unicode/strings.hpp"

namespace quern::detail::jinja {
namespace methods {

inline constexpr std::size_t nowhere = std::string_view::npos;

inline Index count_or_all(const Value& count) { return count.is_null() ? -1 : count.integer(); }

template <bool Left, bool Right>
Value stripped(const Call& call) {
  const Text text = str_of(call.arena, call.self);
  const std::string_view characters = call[0].is_null() ? "" : call[0].view();
  spend_on_search(call.arena, text.view(), characters);
  std::string_view kept = text.view();
  if (call[0].is_null() || !characters.empty()) {
    if (Left) kept = strip_left(kept, characters);
    if (Right) kept = strip_right(kept, characters);
  }
  return {text.part(kept), call.self.is_markup()};
}

template <Capitals Which>
Value recased(const Call& call) {
  return {with_capitals(call.arena, str_of(call.arena, call.self), Which), call.self.is_markup()};
}

template <bool AtStart>
Value has_affix(const Call& call) {
  const Value given = call[0];
  return Value::of_bool(
      std::ranges::any_of(given.is(Type::tuple) ? given.items() : Values(&given, 1), [&](auto& affix) {
        call.arena.spend(1 + affix.text().size / 8);
        return AtStart ? call.self.view().starts_with(affix.view()) : call.self.view().ends_with(affix.view());
      }));
}

template <bool AtStart>
Value without_affix(const Call& call) {
  const std::size_t size = has_affix<AtStart>(call).is_true() ? call[0].view().size() : 0;
  return call.self.text().part(call.self.view().substr(AtStart ? size : 0, call.self.view().size() - size));
}

inline Value split_at_spaces(const Call& call) {
  Growing<Value> words;
  Index cuts = count_or_all(call[1]);
  for (std::string_view rest = strip_left(call.self.view()); !rest.empty(); --cuts) {
    std::size_t size = cuts == 0 ? rest.size() : 0;
    while (size < rest.size() && !is_stripped(utf8::character_at(rest, size).code, {}))
      size += utf8::character_at(rest, size).size;
    words.push(call.arena, call.self.text().part(rest.substr(0, size)));
    rest = strip_left(rest.substr(size));
  }
  return Values(words.all());
}

inline Values split_text(Arena& arena, const Text& text, std::string_view separator, Index cuts, bool from_start) {
  require(!separator.empty(), "it splits at an empty string");
  std::string_view rest = text.view();
  spend_on_search(arena, rest, separator);
  Growing<Value> parts;
  for (; cuts != 0; --cuts) {
    const std::size_t at = from_start ? rest.find(separator) : rest.rfind(separator);
    if (at == nowhere) break;
    const std::string_view left = rest.substr(0, at), right = rest.substr(at + separator.size());
    parts.push(arena, text.part(from_start ? left : right));
    rest = from_start ? right : left;
  }
  parts.push(arena, text.part(rest));
  if (!from_start) std::ranges::reverse(parts.all());
  return parts.all();
}

template <bool FromStart>
Value split(const Call& call) {
  if (call[0].is_null() && (FromStart || call[1].is_null())) return split_at_spaces(call);
  return split_text(call.arena, call.self.text(), call[0].view(), count_or_all(call[1]), FromStart);
}

inline Value split_lines(const Call& call) {
  const std::u32string_view ends = U"\n\r\v\f\x1C\x1D\x1E\x85\u2028\u2029";
  const std::string_view text = call.self.view();
  Growing<Value> lines;
  for (std::size_t start = 0, at = 0; at < text.size();) {
    const auto [code, size] = utf8::character_at(text, at);
    const bool ends_line = ends.find(code) != nowhere;
    const std::size_t next = at + (text.substr(at).starts_with("\r\n") ? 2 : size);
    if (ends_line || next == text.size()) {
      lines.push(call.arena, call.self.text().part(text.substr(start, (ends_line ? at : next) - start)));
      start = next;
    }
    at = next;
  }
  return Values(lines.all());
}

inline Text join(Arena& arena, Values items, const Text& separator) {
  arena.spend(items.size());
  TextBuilder out(arena);
  for (const Value& item : items) add_str(&item == items.data() ? out : out.add(separator), item);
  return out.text();
}

inline Value replace(const Call& call) {
  Arena& arena = call.arena;
  const Values parts =
      split_text(arena, str_of(arena, call.self), str_of(arena, call[0]).view(), count_or_all(call[2]), true);
  return parts.size() == 1 ? parts[0] : join(arena, parts, str_of(arena, call[1]));
}

template <bool FromStart>
Value find(const Call& call) {
  const std::string_view text = call.self.view();
  spend_on_search(call.arena, text, call[0].view());
  const std::size_t at = FromStart ? text.find(call[0].view()) : text.rfind(call[0].view());
  return Value::of_integer(at == nowhere ? -1 : count_characters(text.substr(0, at)));
}

inline Value index(const Call& call) {
  const auto is_sought = [&](const Value& item) { return are_equal(call.arena, item, call[0]); };
  require(contains(call.arena, call.self, call[0]), "it takes the index of something that is not there");
  if (call.self.is_string()) return find<true>(call);
  return Value::of_integer(std::ranges::find_if(call.self.items(), is_sought) - call.self.items().begin());
}

inline Value count(const Call& call) {
  if (call.self.is_string())
    return Value::of_integer(std::ssize(split_text(call.arena, call.self.text(), call[0].view(), -1, true)) - 1);
  const auto is_sought = [&](const Value& item) { return are_equal(call.arena, item, call[0]); };
  return Value::of_integer(std::ranges::count_if(call.self.items(), is_sought));
}

/// For {}, {0} and {name}.
inline Value format(const Call& call) {
  TextBuilder out(call.arena);
  std::string_view rest = call.self.view();
  for (std::size_t next = 0, at = 0; (at = rest.find_first_of("{}")) != nowhere;) {
    const bool is_doubled = at + 1 < rest.size() && rest[at + 1] == rest[at];
    out.add(call.self.text().part(rest.substr(0, is_doubled ? at + 1 : at)));
    const std::size_t end = is_doubled ? at + 1 : rest.find('}', at + 1);
    require(end != nowhere, "it formats a string that has a lone brace");
    if (const std::string_view field = rest.substr(at + 1, end - at - 1); !is_doubled) {
      const std::size_t place = field.empty() ? next++ : field.size() == 1 ? field[0] - '0' : nowhere;
      const Value value = place < std::min<std::size_t>(call.positional.size(), 10) ? call[place] : call.keyword(field);
      require(value.is_defined(), "it uses the format \"{", field.substr(0, 40), "}\"");
      add_str(out, value);
    }
    rest.remove_prefix(end + 1);
  }
  return out.add(call.self.text().part(rest)).text();
}

inline std::span<Value> pairs_of(Arena& arena, const Value& dictionary) {
  Growing<Value> pairs;
  for (const auto& [key, value] : dictionary.entries())
    pairs.push(arena, {Values(*arena.make(std::array{key, value})), Type::tuple});
  return pairs.all();
}

inline Value values(const Call& call) {
  Growing<Value> all;
  for (const Entry& entry : call.self.entries()) all.push(call.arena, entry.value);
  return {all.all(), Type::view};
}

inline Value get(const Call& call) {
  const Value* found = find_entry(call.arena, call.self, call[0]);
  return found != nullptr ? *found : call.positional.size() > 1 ? call[1] : Value::none();
}

}  // namespace methods

/// Those that change a list or dictionary are missing, as they are in transformers' sandbox.
inline std::span<const Builtin> methods_of(Type type) {
  using namespace methods;
  static constexpr Builtin of_strings[]{
      {"split", {"sep", "maxsplit"}, split<true>},
      {"startswith", {"prefix"}, has_affix<true>},
      {"endswith", {"suffix"}, has_affix<false>},
      {"strip", {"chars"}, stripped<true, true>},
      {"lstrip", {"chars"}, stripped<true, false>},
      {"rstrip", {"chars"}, stripped<false, true>},
      {"rsplit", {"sep", "maxsplit"}, split<false>},
      {"splitlines", {}, split_lines},
      {"removeprefix", {"prefix"}, without_affix<true>},
      {"removesuffix", {"suffix"}, without_affix<false>},
      {"replace", {"old", "new", "count"}, replace},
      {"join", {"items"}, [](const Call& c) -> Value { return join(c.arena, items_of(c.arena, c[0]), c.self.text()); }},
      {"lower", {}, recased<Capitals::none>},
      {"upper", {}, recased<Capitals::all>},
      {"capitalize", {}, recased<Capitals::first>},
      {"title", {}, recased<Capitals::after_uncased>},
      {"find", {"sub"}, find<true>},
      {"rfind", {"sub"}, find<false>},
      {"format", {Builtin::any_arguments}, format},
      {"index", {"value"}, methods::index},
      {"count", {"value"}, count}};
  static constexpr Builtin of_dictionaries[]{
      {"get", {"key", "default"}, get},
      {"items", {}, [](const Call& c) { return Value(pairs_of(c.arena, c.self), Type::view); }},
      {"keys", {}, [](const Call& c) { return Value(items_of(c.arena, c.self), Type::view); }},
      {"values", {}, values},
      {"copy", {}, [](const Call& c) { return c.self; }}};
  if (type == Type::dictionary) return of_dictionaries;
  return std::span(of_strings)
      .last(type == Type::string                        ? std::size(of_strings)
            : type == Type::list || type == Type::tuple ? 2
                                                        : 0);
}

struct Loop {
  Values items;
  Index index;

  Value attribute(std::string_view name) const {
    const Index size = std::ssize(items);
    if (name == "index0" || name == "index") return Value::of_integer(name == "index" ? index + 1 : index);
    if (name == "first" || name == "last") return Value::of_bool(index == (name == "first" ? 0 : size - 1));
    if (name == "previtem") return index > 0 ? items[index - 1] : Value();
    if (name == "nextitem") return index + 1 < size ? items[index + 1] : Value();
    if (name == "revindex" || name == "revindex0")
      return Value::of_integer(size - index - (name == "revindex" ? 0 : 1));
    if (name == "depth" || name == "depth0") return Value::of_integer(name == "depth" ? 1 : 0);
    return name == "length" ? Value::of_integer(size) : Value();
  }
};

/// `owner.name` takes a method before a key, and `owner[name]` a key before a method. So `schema.items` is never the
/// key.
inline Value member_of(Arena& arena, const Value& owner, std::string_view name, bool method_first) {
  require(owner.is_defined(), "it reads \"", name.substr(0, 40), "\" of something undefined");
  if (owner.is(Type::loop)) return owner.get<Loop>().attribute(name);
  const Value* found = nullptr;
  if (owner.is(Type::dictionary) || owner.is(Type::space)) {
    arena.spend(owner.entries().size() * (1 + name.size() / 8) / 4);
    found = owner.find(name);
  }
  if (found != nullptr && !method_first) return *found;
  if (const Builtin* method = find_builtin(methods_of(owner.type()), name)) return {Type::function, method};
  return found != nullptr ? *found : Value();
}

inline Value item_of(Arena& arena, const Value& container, const Value& key) {
  if (key.is_string()) return member_of(arena, container, key.view(), false);
  require(container.is_defined(), "it reads an element of something undefined");
  if (key.is_whole() && (container.is_indexed() || container.is_string()))
    return element_of(arena, container, key.integer());
  const Value* found = container.is(Type::dictionary) ? find_entry(arena, container, key) : nullptr;
  return found != nullptr ? *found : Value();
}

}  // namespace quern::detail::jinja
