// Sources whose samples have labels of their own, and the concept that covers every source.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <span>
#include <vector>

#include "quern/data/sources/sequence_source.hpp"

namespace quern {

/// One row of a batch, without padding.
struct Sample {
  std::vector<TokenId> inputs{};
  std::vector<TokenId> labels{};          ///< for each input the next id, or ignored_label
  std::vector<std::int32_t> positions{};  ///< as in a Batch; empty for a single document

  bool operator==(const Sample&) const = default;
};

/// The number of a sample's labels that carry weight.
inline Index supervised(const Sample& sample) {
  return std::ssize(sample.labels) - std::ranges::count(sample.labels, ignored_label);
}

/// The sample whose labels are the ids of `reply`, after those of `prompt`.
inline Sample reply_sample(std::span<const TokenId> prompt, std::span<const TokenId> reply) {
  detail::require(!prompt.empty(), "a reply needs a prompt of at least one id");
  Sample sample{{prompt.begin(), prompt.end()}, std::vector<TokenId>(prompt.size() - 1, ignored_label)};
  sample.inputs.insert(sample.inputs.end(), reply.begin(), reply.end());
  sample.inputs.pop_back();
  sample.labels.insert(sample.labels.end(), reply.begin(), reply.end());
  return sample;
}

/// How samples are put together.
struct SampleLayout {
  Index length_multiple = 1;  ///< a batch is as long as its longest row, rounded up to a multiple of this
  bool packed = false;        ///< samples may hold several documents, so every batch has positions
};

/// `size()` samples of at most `sequence_length()` inputs. `sample(index)` may be called from several threads. It may
/// have `locate` and `check_ids` as a SequenceSource does, `layout()`, and `fingerprint()`.
template <class Source>
concept LabelledSource =
    std::copy_constructible<Source> && !SequenceSource<Source> && requires(const Source& source, Index index) {
      { source.size() } -> std::convertible_to<Index>;
      { source.sequence_length() } -> std::convertible_to<Index>;
      { source.sample(index) } -> std::same_as<Sample>;
    };

/// Whatever batches can be made from.
template <class Source>
concept SampleSource = SequenceSource<Source> || LabelledSource<Source>;

namespace detail {

template <SampleSource Source>
SampleLayout layout_of(const Source& source) {
  if constexpr (SequenceSource<Source>) {
    return {static_cast<Index>(source.sequence_length()), document_end_of(source).has_value()};
  } else if constexpr (requires { source.layout(); }) {
    const SampleLayout layout = source.layout();
    require(layout.length_multiple >= 1, "a batch's length cannot be a multiple of ", layout.length_multiple);
    return layout;
  } else {
    return {};
  }
}

template <SampleSource Source>
Sample sample_of(const Source& source, Index index) {
  if constexpr (LabelledSource<Source>) {
    return source.sample(index);
  } else {
    std::vector<TokenId> ids(source.sequence_length() + 1);
    source.read(index, ids);
    Sample sample{{ids.begin(), ids.end() - 1}, {ids.begin() + 1, ids.end()}};
    if (const std::optional<TokenId> end = document_end_of(source)) {
      for (std::int32_t next = 0; const TokenId id : sample.inputs) {
        sample.positions.push_back(next);
        next = id == *end ? 0 : next + 1;
      }
    }
    return sample;
  }
}

/// A vocabulary of 0 leaves the ids unchecked.
template <LabelledSource Source>
Sample checked_sample(const Source& source, Index index, Index vocab) {
  Sample sample = source.sample(index);
  const Index size = std::ssize(sample.inputs), length = source.sequence_length();
  require(size <= length && std::ssize(sample.labels) == size, "sample ", index, " of a source of length ", length,
          " cannot have ", size, " inputs and ", sample.labels.size(), " labels");
  require(sample.positions.empty() || (std::ssize(sample.positions) == size && layout_of(source).packed), "sample ",
          index,
          " has positions, so it needs one for each input, and its source's layout() must say that it is packed");
  if (vocab == 0) return sample;
  check_id_range(sample.inputs, vocab, [&](Index offset) { return locate_in(source, index, offset); });
  std::vector<TokenId> scored = sample.labels;
  std::replace(scored.begin(), scored.end(), ignored_label, 0);
  check_id_range(scored, vocab, [&](Index offset) { return locate_in(source, index, offset + 1); });
  return sample;
}

}  // namespace detail

template <LabelledSource Source>
void check_ids(const Source& source, Index vocab) {
  if constexpr (requires { source.check_ids(vocab); }) {
    source.check_ids(vocab);
  } else {
    for (Index index = 0; index < static_cast<Index>(source.size()); ++index) {
      detail::checked_sample(source, index, vocab);
    }
  }
}

/// Calls check_ids if the source is small enough to scan as a run starts: 1 GB of 16-bit ids. Returns whether it did.
template <SampleSource Source>
bool check_ids_if_small(const Source& source, Index vocab) {
  const bool small =
      static_cast<Index>(source.size()) <= (Index{1} << 29) / static_cast<Index>(source.sequence_length());
  if (small) check_ids(source, vocab);
  return small;
}

}  // namespace quern
