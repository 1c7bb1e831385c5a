// Pairs of a better and a worse reply to one prompt.
#pragma once

#include <cstdint>

#include "quern/data/examples/example_set.hpp"
#include "quern/data/input_files.hpp"
#include "quern/data/sources/sample_source.hpp"
#include "quern/text/chat_format.hpp"

namespace quern {

/// The labels of each sample are its reply. `reply_sample` makes one from ids.
struct Preference {
  Sample chosen{}, rejected{};

  std::uint64_t digest() const;
};

/// Reads rows in the shapes of TRL, LLaMA-Factory, ms-swift and OpenAI. As in TRL, a reply is all that the chat format
/// writes after the prompt. A pair that is too long is cut, and one whose prompt leaves no room is dropped.
ExampleSet<Preference> read_preferences(const Paths& paths, const ChatFormat& format,
                                        const ExampleOptions& options = {});

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/data/examples/preferences-inl.hpp"
#endif
