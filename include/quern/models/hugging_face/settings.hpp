// Reading single settings of Hugging Face's JSON files.
#pragma once

#include <string>
#include <vector>

#include "quern/data/batch.hpp"
#include "quern/io/json_field.hpp"

namespace quern::detail {

inline double real_or(const JsonField& field, double absent) {
  if (!field.is_null() && !field.json().is_number()) field.refuse("must be a number");
  return field.is_null() ? absent : field.json().get<double>();
}

inline double required_real(const JsonField& field) {
  if (field.is_null()) field.refuse("is missing or null, but must be a number");
  return real_or(field, 0);
}

inline Index required_size(const JsonField& field) {
  if (field.number() == 0) field.refuse("must be at least 1");
  return field.number();
}

inline Index size_or(const JsonField& field, Index absent) { return field.is_null() ? absent : required_size(field); }

/// For a key whose default differs from what null means, which is 0 here.
inline Index nullable_size(const JsonField& object, const std::string& key, Index absent) {
  return object.object().contains(key) ? size_or(object[key], 0) : absent;
}

[[noreturn]] inline void refuse_setting(const JsonField& field) {
  field.refuse("is ", print_json(field.json()).substr(0, 200), ", which quern does not support");
}

/// A setting that changes the arithmetic must be absent, or have the one value that is implemented.
inline void require_setting(const JsonField& field, const Json& supported) {
  if (!field.is_null() && field.json() != supported) refuse_setting(field);
}

/// Null is none.
inline std::vector<Index> layer_list(const JsonField& field) {
  std::vector<Index> layers;
  field.for_each([&](const JsonField& layer) { layers.push_back(layer.number()); });
  return layers;
}

/// An id, a list of them, or null.
inline std::vector<TokenId> token_ids(const JsonField& field) {
  if (field.json().is_number()) return {field.number()};
  std::vector<TokenId> ids;
  field.for_each([&](const JsonField& id) { ids.push_back(id.number()); });
  return ids;
}

}  // namespace quern::detail
