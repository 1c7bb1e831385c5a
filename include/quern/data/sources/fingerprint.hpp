// A number by which a resumed run recognises its data, wherever and however that is stored.
#pragma once

#include <algorithm>
#include <cstdint>

#include "quern/data/prepare/digest.hpp"
#include "quern/data/sources/sample_source.hpp"
#include "quern/io/mapping.hpp"

namespace quern {

/// A digest of the source's size, length and samples, the same on every platform and in every release. It covers all
/// of up to 2^25 tokens, and of more, 1024 evenly spread samples. A source may have a `fingerprint()` of its own.
template <SampleSource Source>
std::uint64_t fingerprint(const Source& source) {
  if constexpr (requires { source.fingerprint(); }) {
    return source.fingerprint();
  } else {
    const Index size = source.size(), length = source.sequence_length();
    const Index count = size <= (Index{1} << 25) / length ? size : std::min<Index>(size, 1024);
    detail::Digest digest;
    digest.add(size);
    digest.add(length);
    detail::CheckedReads::together([&] {
      for (Index taken = 0; taken < count; ++taken) {
        const Sample sample =
            detail::sample_of(source, detail::scale_down(taken, size - 1, std::max<Index>(count - 1, 1)));
        for (const auto* part : {&sample.inputs, &sample.labels, &sample.positions}) digest.add(*part);
      }
    });
    return digest.value();
  }
}

}  // namespace quern
