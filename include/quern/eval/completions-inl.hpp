// The definitions for completions.hpp.
#pragma once

#include <utility>

#include "quern/core/compiled.hpp"
#include "quern/eval/completions.hpp"

namespace quern {

QUERN_INLINE std::vector<Completion> complete(Generator& generator, std::span<const CompletionRequest> requests,
                                              Index count, const GenerateOptions& options,
                                              const std::function<void(Index)>& on_progress) {
  detail::require(!generator.busy(), "complete: the generator has other requests");
  std::vector<Completion> completions;
  Index first = 0;  // the number of the first request
  for (const auto& [prompt, seed] : requests) {
    GenerateOptions own = options;
    own.stop_at_context = true;  // A reply that had lost sight of its prompt could not be scored as it was drawn.
    if (!own.ignore_eos) {
      own.stop_ids.insert(own.stop_ids.end(), prompt.stop_ids.begin(), prompt.stop_ids.end());
      own.stop_strings.insert(own.stop_strings.end(), prompt.stop_strings.begin(), prompt.stop_strings.end());
    }
    const auto shared = std::make_shared<const Prompt>(prompt);
    for (Index member = 0; member < count; ++member) {
      own.seed = Random(seed).bits_at(member);
      first = generator.submit(prompt.ids, own) - std::ssize(completions);
      completions.push_back({shared});
    }
  }
  for (Index done = 0; generator.busy();) {
    for (Generation& result : generator.step()) {
      Completion& completion = completions[result.request - first];
      completion.ids = std::move(result.ids);
      if (result.stop_id) completion.ids.push_back(*result.stop_id);
      completion.text = std::move(result.text);
      completion.is_finished = result.finish == FinishReason::stop_id || result.finish == FinishReason::stop_string;
      if (on_progress) on_progress(++done);
    }
  }
  return completions;
}

}  // namespace quern
