// Reads the values of a request strictly: no conversion between types, and no key that goes unread.
#pragma once

#include <initializer_list>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "quern/data/conversations/row_fields.hpp"

namespace quern::detail::serve {

inline constexpr int max_request_depth = 64;

/// The readers of data take NaN for null, which here would silently mean the default.
inline void require_strict_json(std::string_view text, std::string_view name) {
  struct Nesting final : JsonEvents {
    bool start_object(std::size_t /*size*/) override { return ++depth <= max_request_depth; }
    bool start_array(std::size_t /*size*/) override { return ++depth <= max_request_depth; }
    bool end_object() override { return --depth >= 0; }
    bool end_array() override { return --depth >= 0; }

    int depth = 0;
  } nesting;
  if (Json::sax_parse(text, &nesting)) return;
  require(nesting.depth <= max_request_depth, name, " is nested more than ", max_request_depth, " deep");
  fail(name, " is not valid JSON at byte ", nesting.fault.first, ": ", nesting.fault.second);
}

inline bool read_flag(const RowField& field) {
  if (!field.value().is(jinja::Type::boolean)) field.refuse("must be true or false");
  return field.value().is_true();
}

inline double read_number(const RowField& field, double least, double most) {
  const jinja::Value& value = field.value();
  if (!value.is_number() || value.is(jinja::Type::boolean) || value.real() < least || value.real() > most)
    field.refuse("must be a number from ", least, " to ", most);
  return value.real();
}

inline Index read_integer(const RowField& field, Index least, Index most) {
  const jinja::Value& value = field.value();
  if (!value.is(jinja::Type::integer) || value.integer() < least || value.integer() > most)
    field.refuse("must be a whole number from ", least, " to ", most);
  return value.integer();
}

/// An object's members. Null counts as absent.
class Members {
 public:
  explicit Members(const RowField& object) : object_(object) {}

  std::optional<RowField> take(std::string_view key) {
    taken_.insert(key);
    for (const jinja::Entry& entry : object_.entries()) {
      if (entry.key.view() == key && !entry.value.is_null()) return object_.at(entry);
    }
    return std::nullopt;
  }

  RowField need(std::string_view key) {
    const std::optional<RowField> found = take(key);
    if (!found) object_.refuse("has no \"", key, '"');
    return *found;
  }

  std::string text(std::string_view key) {
    const std::optional<RowField> found = take(key);
    return std::string(found ? found->text() : "");
  }

  /// The member "type" must be this, or absent.
  void require_type(std::string_view type) {
    if (const auto given = take("type"); given && given->text() != type)
      given->refuse("is \"", given->text().substr(0, 40), "\", but only \"", type, "\" is supported");
  }

  /// Refuses whatever has not been taken, but for the keys that cannot change a result.
  void finish(std::initializer_list<std::string_view> harmless = {}) {
    taken_.insert(harmless);
    for (const jinja::Entry& entry : object_.entries()) {
      if (!entry.value.is_null() && !taken_.contains(entry.key.view())) object_.at(entry).refuse("is not supported");
    }
  }

 private:
  RowField object_;
  std::set<std::string_view> taken_;
};

}  // namespace quern::detail::serve
