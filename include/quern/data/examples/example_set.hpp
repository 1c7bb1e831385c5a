// Examples that are more than one sequence of ids, such as preference pairs, in files or in memory.
#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "quern/data/conversations/options.hpp"
#include "quern/data/prepare/digest.hpp"

namespace quern {

/// How rows become examples. The fields that ConversationOptions has too mean the same.
struct ExampleOptions {
  Index sequence_length = 2048;
  /// A prompt that is a string is the very text that the model sees, as in TRL, and may spell control tokens. By
  /// default it is a user's message, in the chat format.
  bool raw_text = false;
  KeepPart keep_part = KeepPart::start;
  bool skip_bad_rows = false, skip_unwritable_rows = false;
  int threads = 0;
  std::function<void(Index done, Index rows)> on_progress{};
  std::string field{};
  Containers containers{};
};

/// Its digest tells it from other examples.
template <class E>
concept Example = std::copy_constructible<E> && requires(const E& example) {
  { example.digest() } -> std::same_as<std::uint64_t>;
};

namespace detail {

/// An example's row, and its digest when the file was opened.
struct KeptRow {
  Index row = 0;
  std::uint64_t digest = 0;
};

}  // namespace detail

/// Numbered examples. Those of a file are all checked as it opens, and read again when they are needed. Copies and
/// parts share the file, and any number of threads may read.
template <Example E>
class ExampleSet {
 public:
  ExampleSet(std::vector<E> examples) : place_([](Index row) { return detail::message("example ", row); }) {
    for (const E& example : examples) kept_.push_back({std::ssize(kept_), example.digest()});
    report_.rows = report_.kept = report_.sequences = size();
    read_ = [all = std::make_shared<const std::vector<E>>(std::move(examples))](Index row) { return (*all)[row]; };
  }

  /// For the readers of files.
  ExampleSet(std::vector<detail::KeptRow> kept, ConversationReport report, std::function<E(Index row)> read,
             std::function<std::string(Index row)> place_of_row)
      : kept_(std::move(kept)), report_(std::move(report)), read_(std::move(read)), place_(std::move(place_of_row)) {}

  Index size() const { return std::ssize(kept_); }

  E operator[](Index number) const {
    E example = read_(kept(number).row);
    if (example.digest() != kept(number).digest) detail::fail(place(number), " has changed since the file was opened");
    return example;
  }

  /// Its file and line.
  std::string place(Index number) const { return place_(kept(number).row); }

  /// Of the whole files, even for a part.
  const ConversationReport& report() const { return report_; }

  std::uint64_t fingerprint() const {
    detail::Digest digest;
    for (const detail::KeptRow& one : kept_) digest.add(one.digest);
    return digest.value();
  }

  /// The examples with these numbers, in this order.
  ExampleSet select(const std::vector<Index>& numbers) const {
    ExampleSet part({}, report_, read_, place_);
    for (const Index number : numbers) part.kept_.push_back(kept(number));
    return part;
  }

  ExampleSet part(Index first, Index count) const { return spread_over(first, count, count); }

  /// At most `count` examples, evenly spread.
  ExampleSet spread(Index count) const { return spread_over(0, size(), std::min(count, size())); }

  /// The first examples, and then this share of the last ones. Each part has at least one.
  std::pair<ExampleSet, ExampleSet> hold_out(double share) const {
    detail::require(share > 0 && share < 1 && size() >= 2, "cannot hold out ", share, " of ", size(), " examples");
    const Index held = std::clamp<Index>(std::llround(share * static_cast<double>(size())), 1, size() - 1);
    return {part(0, size() - held), part(size() - held, held)};
  }

 private:
  const detail::KeptRow& kept(Index number) const {
    detail::require(number >= 0 && number < size(), "there is no example ", number, " among ", size());
    return kept_[number];
  }

  ExampleSet spread_over(Index first, Index span, Index count) const {
    detail::require(count >= 0, "cannot take ", count, " examples");
    std::vector<Index> numbers(count);
    for (Index at = 0; at < count; ++at) numbers[at] = first + at * span / count;
    return select(numbers);
  }

  std::vector<detail::KeptRow> kept_;
  ConversationReport report_;
  std::function<E(Index)> read_;
  std::function<std::string(Index)> place_;
};

}  // namespace quern
