// One type for token sources and conversations alike.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "quern/data/sources/fingerprint.hpp"

namespace quern {

/// Holds a SampleSource of any type, and gives the same batches and fingerprint. Copies share it.
class AnySampleSource {
 public:
  // The second test comes before the concept, which would recurse for a class that is made from one of these.
  template <class Source>
    requires(!std::same_as<Source, AnySampleSource>) && requires(const Source& any) { any.sequence_length(); } &&
                SampleSource<Source>
  AnySampleSource(Source source)
      : size_(source.size()), sequence_length_(source.sequence_length()), layout_(detail::layout_of(source)) {
    const auto held = std::make_shared<const Source>(std::move(source));
    sample_ = [held](Index index) { return detail::sample_of(*held, index); };
    locate_ = [held](Index index, Index offset) { return detail::locate_in(*held, index, offset); };
    check_ids_ = [held](Index vocab) { quern::check_ids(*held, vocab); };
    fingerprint_ = [held] { return quern::fingerprint(*held); };
  }

  Index size() const { return size_; }
  Index sequence_length() const { return sequence_length_; }
  SampleLayout layout() const { return layout_; }
  Sample sample(Index index) const { return sample_(index); }
  std::string locate(Index index, Index offset) const { return locate_(index, offset); }
  void check_ids(Index vocab) const { check_ids_(vocab); }
  std::uint64_t fingerprint() const { return fingerprint_(); }

 private:
  Index size_, sequence_length_;
  SampleLayout layout_;
  std::function<Sample(Index)> sample_;
  std::function<std::string(Index, Index)> locate_;
  std::function<void(Index)> check_ids_;
  std::function<std::uint64_t()> fingerprint_;
};

}  // namespace quern
