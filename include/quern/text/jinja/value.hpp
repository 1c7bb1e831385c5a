// The Python values that a template computes with. They are small handles on an arena. Dictionaries keep their order.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <string_view>

#include "quern/io/utf8.hpp"
#include "quern/text/jinja/text.hpp"

namespace quern::detail::jinja {

struct Entry;

enum class Type : std::uint8_t {
  undefined,
  none,
  boolean,
  integer,
  real,
  string,
  list,
  tuple,
  view,       // of a dictionary, which has a length but no indices
  generator,  // what map and select give, which has neither
  dictionary,
  space,  // made by namespace(), and the only thing that can change
  loop,
  macro,
  function
};

class Value {
 public:
  Value() = default;
  /// `is_markup` is the mark of the filter `safe`.
  Value(const Text& text, bool is_markup = false)
      : type_(Type::string), is_markup_(is_markup), size_(text.size), data_(text.buffer), number_(text.offset) {}
  Value(std::span<const Value> items, Type type = Type::list) : Value(type, items.data(), items.size()) {}
  Value(Type type, const void* data, std::size_t size = 0, Index number = 0)
      : type_(type), size_(static_cast<std::uint32_t>(size)), data_(data), number_(number) {}

  static Value none() { return {Type::none, nullptr}; }
  static Value of_bool(bool value) { return {Type::boolean, nullptr, 0, value ? 1 : 0}; }
  static Value of_integer(Index value) { return {Type::integer, nullptr, 0, value}; }
  /// An integer that is too large for 64 bits is a real that keeps its digits.
  static Value of_real(double value, std::string_view digits = {}) {
    return {Type::real, digits.data(), digits.size(), std::bit_cast<Index>(value)};
  }
  static Value of_entries(std::span<const Entry> entries);

  Type type() const { return type_; }
  bool is(Type type) const { return type_ == type; }
  bool is_defined() const { return !is(Type::undefined); }
  bool is_null() const { return type_ <= Type::none; }
  bool is_whole() const { return is(Type::boolean) || is(Type::integer); }
  bool is_number() const { return is_whole() || is(Type::real); }
  bool is_string() const { return is(Type::string); }
  bool is_markup() const { return is_markup_; }
  bool is_indexed() const { return is(Type::list) || is(Type::tuple); }
  bool has_items() const { return type_ >= Type::list && type_ <= Type::generator; }

  std::string_view type_name() const {
    constexpr std::array<std::string_view, 15> names{"something undefined",
                                                     "null",
                                                     "a boolean",
                                                     "a number",
                                                     "a number",
                                                     "a string",
                                                     "a list",
                                                     "a tuple",
                                                     "a dictionary's view",
                                                     "a generator",
                                                     "an object",
                                                     "a namespace",
                                                     "a loop",
                                                     "a macro",
                                                     "a function"};
    return names[static_cast<std::size_t>(type_)];
  }

  Index integer() const { return expect(is_whole(), "a whole number").number_; }
  double real() const {
    return is(Type::real) ? std::bit_cast<double>(number_)
                          : static_cast<double>(expect(is_whole(), "a number").number_);
  }
  std::string_view digits() const { return {static_cast<const char*>(data_), size_}; }
  Text text() const {
    return {&expect(is_string(), "a string").get<TextBuffer>(), static_cast<std::uint32_t>(number_), size_};
  }
  std::string_view view() const { return text().view(); }
  std::span<const Value> items() const {
    return {static_cast<const Value*>(expect(has_items(), "a list").data_), size_};
  }
  std::span<const Entry> entries() const;

  /// What a namespace, loop or macro refers to.
  template <class T>
    requires std::is_class_v<T>
  T& get() const {
    return *static_cast<T*>(const_cast<void*>(data_));
  }

  bool is_true() const {
    if (type_ <= Type::real) return is_number() && real() != 0;
    return size_ > 0 || type_ == Type::generator || type_ > Type::dictionary;
  }

  bool is_same(const Value& other) const {
    return type_ == other.type_ && data_ == other.data_ && size_ == other.size_ && number_ == other.number_;
  }

  /// The value under a key of a dictionary or namespace, or null.
  const Value* find(std::string_view key) const;

 private:
  const Value& expect(bool condition, const char* wanted) const {
    if (!condition) fail("it takes ", type_name(), " for ", wanted);
    return *this;
  }

  Type type_ = Type::undefined;
  bool is_markup_ = false;
  std::uint32_t size_ = 0;
  const void* data_ = nullptr;
  Index number_ = 0;
};

struct Entry {
  Value key, value;
};

using Values = std::span<const Value>;

inline Value Value::of_entries(std::span<const Entry> entries) {
  return {Type::dictionary, entries.data(), entries.size()};
}

inline std::span<const Entry> Value::entries() const {
  if (is(Type::space)) return get<Growing<Entry>>().all();
  return {static_cast<const Entry*>(expect(is(Type::dictionary), "an object").data_), size_};
}

inline const Value* Value::find(std::string_view key) const {
  for (const Entry& entry : entries()) {
    if (entry.key.size_ == key.size() && entry.key.is_string() && entry.key.view() == key) return &entry.value;
  }
  return nullptr;
}

/// Functions that recurse over a value call this, to bound the stack.
inline int deeper(int depth) {
  require(depth < 200, "it has a value that is nested too deeply");
  return depth + 1;
}

inline bool are_equal(Arena& arena, const Value& left, const Value& right, int depth = 0) {
  arena.spend(1);
  if (left.is_string() && right.is_string()) {
    if (left.text().size != right.text().size) return false;
    arena.spend_on_bytes(left.text().size);
    return left.view() == right.view();
  }
  if (left.is_whole() && right.is_whole()) return left.integer() == right.integer();
  if (left.is_number() && right.is_number()) return left.real() == right.real();
  if (left.type() != right.type()) return false;
  const auto same = [&](const Value& a, const Value& b) { return are_equal(arena, a, b, deeper(depth)); };
  if (left.is_indexed()) return std::ranges::equal(left.items(), right.items(), same);
  if (!left.is(Type::dictionary)) return left.is_same(right);
  const auto is_in_right = [&](const Entry& entry) {
    const auto found = std::ranges::find_if(right.entries(), [&](const Entry& e) { return same(e.key, entry.key); });
    return found != right.entries().end() && same(found->value, entry.value);
  };
  return left.entries().size() == right.entries().size() && std::ranges::all_of(left.entries(), is_in_right);
}

/// A key that is there already keeps its place.
inline void put(Arena& arena, Growing<Entry>& entries, const Value& key, const Value& value) {
  for (Entry& entry : entries.all()) {
    if (!are_equal(arena, entry.key, key)) continue;
    entry.value = value;
    return;
  }
  entries.push(arena, {key, value});
}

/// What a loop over the value visits.
inline Values items_of(Arena& arena, const Value& value) {
  Growing<Value> items;
  if (value.is_string()) {
    const Text text = value.text();
    for (std::size_t at = 0, size = 0; at < text.size; at += size) {
      size = utf8::character_at(text.view(), at).size;
      items.push(arena, text.part(text.view().substr(at, size)));
    }
  } else if (value.is(Type::dictionary)) {
    for (const Entry& entry : value.entries()) items.push(arena, entry.key);
  } else if (value.is_defined()) {
    return value.items();
  }
  return items.all();
}

}  // namespace quern::detail::jinja
