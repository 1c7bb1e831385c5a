// Parts of a source: a range, an evenly spread sample, and a split for validation.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "quern/core/random.hpp"
#include "quern/data/sources/any_sample_source.hpp"

namespace quern {
namespace detail {

/// Where in each stride a view takes its sequence: at the start, or at a fixed place that follows no pattern.
enum class Spacing : std::uint8_t { even, scattered };

}  // namespace detail

/// `size` sequences, evenly spread over the `extent` from `first` on. It copies no ids, and may be empty.
template <SampleSource Source>
class SourceView {
 public:
  SourceView(Source source, Index first, Index extent, Index size, detail::Spacing spacing = detail::Spacing::even)
      : source_(std::move(source)), first_(first), extent_(extent), size_(size), spacing_(spacing) {
    const Index available = source_.size();
    detail::require(first >= 0 && size >= 0 && size <= extent && extent <= available - first, "cannot take ", size,
                    " of the ", extent, " sequences from number ", first, " of a source of ", available);
  }

  Index size() const { return size_; }
  Index sequence_length() const { return source_.sequence_length(); }
  std::string locate(Index index, Index offset) const { return detail::locate_in(source_, original(index), offset); }

  void read(Index index, std::span<TokenId> ids) const
    requires SequenceSource<Source>
  {
    source_.read(original(index), ids);
  }
  std::optional<TokenId> document_end() const
    requires SequenceSource<Source>
  {
    return detail::document_end_of(source_);
  }

  Sample sample(Index index) const
    requires LabelledSource<Source>
  {
    return source_.sample(original(index));
  }
  SampleLayout layout() const
    requires LabelledSource<Source>
  {
    return detail::layout_of(source_);
  }
  std::uint64_t fingerprint() const
    requires LabelledSource<Source>
  {
    detail::Digest digest;
    for (const Index part : {first_, extent_, size_}) digest.add(part);
    if (spacing_ == detail::Spacing::scattered) digest.add(std::string_view("scattered"));
    digest.add(quern::fingerprint(source_));
    return digest.value();
  }

 private:
  Index original(Index index) const {
    detail::check_sequence_index(index, size_);
    if (size_ == extent_) return first_ + index;
    const Index start = detail::scale_down(index, extent_, size_);
    if (spacing_ == detail::Spacing::even) return first_ + start;
    const Index stride = detail::scale_down(index + 1, extent_, size_) - start;
    return first_ + start + static_cast<Index>(Random().fork(index).below(stride));
  }

  Source source_;
  Index first_, extent_, size_;
  detail::Spacing spacing_;
};

/// The `count` sequences from number `first` on.
template <SampleSource Source>
SourceView<Source> sequence_range(const Source& source, Index first, Index count) {
  return {source, first, count, count};
}

/// At most `max_sequences` sequences, evenly spread over the source and in its order.
template <SampleSource Source>
SourceView<Source> spread_sample(const Source& source, Index max_sequences) {
  const Index size = source.size();
  return {source, 0, size, std::min(size, max_sequences)};
}

/// The two parts of a source. No token is a label in both.
template <SampleSource Source>
struct ValidationSplit {
  SourceView<Source> training;
  SourceView<Source> validation;
};

/// Holds out the last `fraction` of the sequences: none for 0, else at least one and never all.
template <SampleSource Source>
ValidationSplit<Source> split_validation(const Source& source, double fraction) {
  detail::require(fraction >= 0 && fraction < 1, "the validation fraction must be from 0 to below 1, not ", fraction);
  const Index size = source.size();
  detail::require(fraction == 0 || size >= 2, "the data is too short to hold out a part for validation: it makes ",
                  size, " sequence of length ", source.sequence_length(),
                  "; shorten the sequences or use a fraction of 0");
  const Index held_out = fraction == 0 ? 0 : std::clamp<Index>(std::llround(fraction * size), 1, size - 1);
  return {sequence_range(source, 0, size - held_out), sequence_range(source, size - held_out, held_out)};
}

}  // namespace quern
