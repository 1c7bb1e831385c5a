// The definitions for mapped_file.hpp.
#pragma once

#include <string>
#include <utility>

#include "quern/core/compiled.hpp"
#include "quern/io/mapped_file.hpp"

namespace quern {

QUERN_INLINE MappedFile::MappedFile(const detail::InputFile& file, detail::Growth growth) : size_(file.size()) {
  if (size_ == 0) return;  // the system refuses an empty mapping
  mapping_ = std::make_shared<const detail::Mapping>(file, growth);
  data_ = {mapping_, mapping_->data()};
}

QUERN_INLINE MappedFile MappedFile::copy_of(const detail::InputFile& file) {
  return holding(file.peek(0, file.size()));
}

QUERN_INLINE MappedFile MappedFile::holding(std::string bytes) {
  const auto kept = std::make_shared<std::string>(std::move(bytes));
  MappedFile file;
  file.data_ = {kept, reinterpret_cast<std::byte*>(kept->data())};
  file.size_ = std::ssize(*kept);
  return file;
}

QUERN_INLINE void MappedFile::require_unchanged() const {
  if (mapping_) mapping_->require_unchanged();
}

}  // namespace quern
