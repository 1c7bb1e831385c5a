// Prompts for a model to answer, with what is known of the right answer.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "quern/data/examples/example_set.hpp"
#include "quern/data/input_files.hpp"
#include "quern/text/chat_format.hpp"

namespace quern {

/// Only the ids must be given.
struct Prompt {
  std::vector<TokenId> ids{};
  std::string text{};                  ///< of its last message, or all of a raw one
  std::vector<std::string> answers{};  ///< each of which is right
  std::string row{};                   ///< all of it as JSON, for a reward that reads other keys
  /// What ends a reply, besides the model's own stop ids.
  std::vector<TokenId> stop_ids{};
  std::vector<std::string> stop_strings{};
  Conversation conversation{};  ///< empty for raw text

  std::uint64_t digest() const;
};

/// What read_prompts asks of a row.
struct PromptOptions {
  Index reply_tokens = 0;            ///< A prompt that leaves no room for so many is dropped. None is ever cut.
  bool needs_answer = false;         ///< A row without one is broken.
  bool replies_are_answers = false;  ///< A row that ends with a reply is otherwise refused, as meant for fine-tuning.
  std::vector<Prompt> shots{};       ///< go before each prompt, with their first answers
  std::function<void(const std::string& answer)> check_answer{};  ///< may refuse a row with an InputError
};

/// A row has a `prompt`, `question` or `problem`, or `messages`, and perhaps an `answer`, `solution` or `ground_truth`.
ExampleSet<Prompt> read_prompts(const Paths& paths, const ChatFormat& format, const ExampleOptions& options = {},
                                const PromptOptions& wanted = {});

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/data/examples/prompts-inl.hpp"
#endif
