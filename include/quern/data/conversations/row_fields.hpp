// The values in a row, which know their place for errors, and its objects, which know the keys that were never read.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "quern/io/containers/tables.hpp"
#include "quern/text/jinja/from_json.hpp"
#include "quern/text/jinja/printing.hpp"
#include "quern/text/unicode/strings.hpp"

namespace quern::detail {

/// For a parameter only, since it does not own the names.
struct KeyNames : std::span<const std::string_view> {
  KeyNames(std::initializer_list<std::string_view> names) : span(names.begin(), names.size()) {}
  template <std::size_t Size>
  KeyNames(const std::array<std::string_view, Size>& names) : span(names) {}
};

inline bool is_one_of(std::string_view word, KeyNames names) {
  return std::ranges::count(names, word) > 0 || std::ranges::count(names, ascii_lower(strip(word))) > 0;
}

/// Its errors name the field, and the caller adds the file and line.
class RowField {
 public:
  RowField(const jinja::Value& value, jinja::Arena& arena) : value_(value), arena_(&arena) {}

  const jinja::Value& value() const { return value_; }
  jinja::Arena& arena() const { return *arena_; }
  bool is_list() const { return value_.is(jinja::Type::list); }
  bool is_object() const { return value_.is(jinja::Type::dictionary); }
  bool is_empty_text() const { return value_.is_string() && !value_.is_true(); }

  /// Tables write null or an empty list where a row has no value.
  bool is_vacant() const { return value_.is_null() || (is_list() && !value_.is_true()); }

  std::string_view text() const { return expect(value_.is_string(), "a string").view(); }
  std::span<const jinja::Entry> entries() const { return expect(is_object(), "an object").entries(); }
  std::size_t size() const { return expect(is_list(), "a list").items().size(); }

  RowField operator[](std::size_t index) const {
    if (index >= size()) refuse("has too few elements");
    return below(value_.items()[index], {}, index);
  }
  RowField at(const jinja::Entry& entry) const { return below(entry.value, entry.key.view(), none); }

  /// A list or object that a table, or an API, holds as JSON in a string. Anything else stays as it is.
  RowField unquoted() const {
    return value_.is_string() && strip_left(text()).find_first_of("[{") == 0 ? parsed(text()) : *this;
  }

  /// For a part of its text.
  RowField parsed(std::string_view json) const {
    RowField result = *this;
    result.value_ = jinja::ValueReader::read(*arena_, json, jinja::from_template, "the text of " + path(true));
    return result;
  }

  std::string path(bool with_indices) const {
    std::string text;
    for (const Step* step = step_; step != nullptr; step = step->before) {
      const bool is_key = step->index == none;
      const std::string own = is_key         ? std::string(step->key.substr(0, 40))
                              : with_indices ? message('[', step->index, ']')
                                             : "[]";
      text.insert(0, is_key && step->before != nullptr ? "." + own : own);
    }
    return text;
  }

  template <Printable... Parts>
  [[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) const {
    fail(step_ == nullptr ? "the top level" : path(true), " ", parts...);
  }

 private:
  static constexpr std::size_t none = std::string_view::npos;

  struct Step {
    const Step* before;
    std::string_view key;
    std::size_t index;
  };

  RowField below(const jinja::Value& value, std::string_view key, std::size_t index) const {
    RowField field(value, *arena_);
    field.step_ = arena_->make(Step{step_, key, index});
    return field;
  }

  const jinja::Value& expect(bool condition, const char* wanted) const {
    if (!condition) refuse("must be ", wanted, ", not ", value_.type_name());
    return value_;
  }

  jinja::Value value_;
  jinja::Arena* arena_;
  const Step* step_ = nullptr;
};

/// Keys are found in any case.
class RowObject {
 public:
  explicit RowObject(const RowField& field) : field_(field) {
    for (const jinja::Entry& entry : field.entries()) {
      std::string_view name = entry.key.view();
      if (!std::ranges::all_of(name, [](char letter) { return letter >= '_'; }))
        name = jinja::copied_text(field.arena(), ascii_lower(strip(name))).view();
      if (!RowField(entry.value, field.arena()).is_vacant()) keys_.push(field.arena(), {name, &entry, false});
    }
  }

  const RowField& field() const { return field_; }

  /// The first of these keys that has a value.
  std::optional<RowField> peek(KeyNames names) const {
    const Key* key = find(names);
    return key != nullptr ? std::optional(field_.at(*key->entry)) : std::nullopt;
  }

  /// The same, and the key counts as used.
  std::optional<RowField> take(KeyNames names) {
    if (Key* key = find(names)) key->is_used = true;
    return peek(names);
  }

  /// The same, but an empty string is no value, as in a cell of CSV.
  std::optional<RowField> take_filled(KeyNames names) {
    for (const std::string_view name : names) {
      if (std::optional<RowField> found = take({name}); found && !found->is_empty_text()) return found;
    }
    return std::nullopt;
  }

  RowField need(KeyNames names) {
    const std::optional<RowField> found = take(names);
    if (!found) field_.refuse("has no \"", *names.begin(), "\"");
    return *found;
  }

  /// Its keys, for a message.
  std::string names() const {
    std::vector<std::string> all;
    for (const jinja::Entry& entry : field_.entries()) all.emplace_back(entry.key.view());
    return quoted_names(all);
  }

  void list_unused(std::set<std::string>& unused) const {
    for (const Key& key : keys_.all()) {
      if (!key.is_used && !field_.at(*key.entry).is_empty_text()) unused.insert(field_.at(*key.entry).path(false));
    }
  }

 private:
  struct Key {
    std::string_view name;
    const jinja::Entry* entry;
    bool is_used;
  };

  Key* find(KeyNames names) const {
    for (const std::string_view name : names) {
      if (const auto key = std::ranges::find(keys_.all(), name, &Key::name); key != keys_.all().end()) return &*key;
    }
    return nullptr;
  }

  RowField field_;
  jinja::Growing<Key> keys_;
};

/// true and false as JSON, a spreadsheet or Python spells them, or 1 and 0.
inline std::optional<bool> as_switch(const RowField& field) {
  const jinja::Value& value = field.value();
  if (value.is_number() && (value.real() == 0 || value.real() == 1)) return value.is_true();
  if (!value.is_string() || !is_one_of(value.view(), {"true", "1", "1.0", "false", "0", "0.0"})) return std::nullopt;
  return is_one_of(value.view(), {"true", "1", "1.0"});
}

inline bool read_switch(const RowField& field) {
  const std::optional<bool> value = as_switch(field);
  if (!value) field.refuse("must be 0, 1, true or false");
  return *value;
}

}  // namespace quern::detail
