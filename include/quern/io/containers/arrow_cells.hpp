// A cell of an Arrow table as text, or as JSON.
#pragma once

#include <arrow/api.h>

#include <concepts>
#include <optional>
#include <string>
#include <string_view>

#include "quern/io/json.hpp"

namespace quern::detail {

struct ArrowCell {
  /// It looks through dictionaries and extension types.
  ArrowCell(const arrow::Array& column, Index place) : array(&column), row(place) {
    if (array->type_id() == arrow::Type::EXTENSION) array = as<arrow::ExtensionArray>().storage().get();
    if (array->type_id() != arrow::Type::DICTIONARY || array->IsNull(row)) return;
    row = as<arrow::DictionaryArray>().GetValueIndex(row);
    array = as<arrow::DictionaryArray>().dictionary().get();
  }

  template <std::derived_from<arrow::Array> Typed>
  const Typed& as() const {
    return static_cast<const Typed&>(*array);
  }

  bool is_null() const { return array->IsNull(row); }

  /// Older writers store text as bytes.
  std::optional<std::string_view> bytes() const {
    switch (array->type_id()) {
      case arrow::Type::STRING:
      case arrow::Type::BINARY: return as<arrow::BinaryArray>().GetView(row);
      case arrow::Type::LARGE_STRING:
      case arrow::Type::LARGE_BINARY: return as<arrow::LargeBinaryArray>().GetView(row);
      case arrow::Type::STRING_VIEW:
      case arrow::Type::BINARY_VIEW: return as<arrow::BinaryViewArray>().GetView(row);
      default: return std::nullopt;
    }
  }

  const arrow::Array* array;
  Index row;
};

inline std::string_view text_of_cell(const arrow::Array& column, Index row, const std::string& name) {
  const ArrowCell cell(column, row);
  const std::optional<std::string_view> text = cell.is_null() ? std::nullopt : cell.bytes();
  if (!text) fail("the column \"", name, "\" must be a string, not ", cell.is_null() ? "null" : column.type()->name());
  require(utf8::is_valid(*text), "the column \"", name, "\" is not UTF-8");
  return *text;
}

inline void append_cell(std::string& line, const ArrowCell& cell);

/// Null fields are left out: a table gives every object each key that any of them has.
inline void append_object(std::string& line, const arrow::FieldVector& fields, const arrow::ArrayVector& columns,
                          Index row) {
  line += '{';
  for (std::size_t at = 0; at < fields.size(); ++at) {
    const ArrowCell cell(*columns[at], row);
    if (cell.is_null()) continue;
    line.append(line.back() == '{' ? "" : ",").append(print_json(fields[at]->name())).append(":");
    append_cell(line, cell);
  }
  line += '}';
}

template <std::derived_from<arrow::Array> Lists>
void append_list(std::string& line, const ArrowCell& cell) {
  const Lists& lists = cell.as<Lists>();
  line += '[';
  for (Index at = 0; at < lists.value_length(cell.row); ++at)
    append_cell(line.append(at > 0 ? "," : ""), {*lists.values(), lists.value_offset(cell.row) + at});
  line += ']';
}

inline std::string spelling_of_cell(const ArrowCell& cell) {
  const auto scalar = cell.array->GetScalar(cell.row);
  require(scalar.ok(), "a value of the type ", cell.array->type()->name(), " cannot be read");
  return (*scalar)->ToString();
}

inline void append_map(std::string& line, const arrow::MapArray& maps, Index row) {
  line += '{';
  for (Index at = maps.value_offset(row); at < maps.value_offset(row + 1); ++at) {
    line.append(line.back() == '{' ? "" : ",").append(print_json(spelling_of_cell({*maps.keys(), at}))).append(":");
    append_cell(line, {*maps.items(), at});
  }
  line += '}';
}

inline void append_cell(std::string& line, const ArrowCell& cell) {
  const arrow::Type::type type = cell.array->type_id();
  if (cell.is_null()) {
    line += "null";
  } else if (const std::optional<std::string_view> bytes = cell.bytes()) {
    // Other bytes, such as an image's, become a value that no reader takes for text.
    line += utf8::is_valid(*bytes) ? print_json(*bytes) : R"({"type":"binary"})";
  } else if (type == arrow::Type::STRUCT) {
    append_object(line, cell.array->type()->fields(), cell.as<arrow::StructArray>().fields(), cell.row);
  } else if (type == arrow::Type::MAP) {
    append_map(line, cell.as<arrow::MapArray>(), cell.row);
  } else if (type == arrow::Type::LIST) {
    append_list<arrow::ListArray>(line, cell);
  } else if (type == arrow::Type::LARGE_LIST) {
    append_list<arrow::LargeListArray>(line, cell);
  } else if (type == arrow::Type::FIXED_SIZE_LIST) {
    append_list<arrow::FixedSizeListArray>(line, cell);
  } else if (type == arrow::Type::DOUBLE || type == arrow::Type::FLOAT) {
    line += print_json(type == arrow::Type::DOUBLE ? cell.as<arrow::DoubleArray>().Value(cell.row)
                                                   : cell.as<arrow::FloatArray>().Value(cell.row));
  } else {
    require(!arrow::is_nested(type), "a value of the type ", cell.array->type()->name(), " cannot be read");
    const bool is_json = type == arrow::Type::BOOL || arrow::is_integer(type);
    line += is_json ? spelling_of_cell(cell) : print_json(spelling_of_cell(cell));
  }
}

}  // namespace quern::detail
