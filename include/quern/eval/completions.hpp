// Having a model reply to prompts, several times to each.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "quern/data/examples/prompts.hpp"
#include "quern/infer/generator.hpp"

namespace quern {

/// What a model wrote after a prompt.
struct Completion {
  std::shared_ptr<const Prompt> prompt{};
  std::vector<TokenId> ids{};  ///< with the one that ended it
  std::string text{};          ///< without that
  bool is_finished = false;    ///< It ended by itself, and not at the limit of tokens.
};

/// One prompt of a call of `complete`.
struct CompletionRequest {
  Prompt prompt{};
  std::uint64_t seed = 0;
};

/// Gives `count` completions of each prompt, one prompt's after another's. Those of one prompt share its pass through
/// the model. The seed in `options` is not used.
std::vector<Completion> complete(Generator& generator, std::span<const CompletionRequest> requests, Index count,
                                 const GenerateOptions& options,
                                 const std::function<void(Index done)>& on_progress = {});

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/eval/completions-inl.hpp"
#endif
