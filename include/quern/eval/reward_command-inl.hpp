// The definitions for reward_command.hpp.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "quern/core/compiled.hpp"
#include "quern/eval/reward_command.hpp"
#include "quern/io/json.hpp"
#include "quern/io/shell_filter.hpp"
#include "quern/io/terminal.hpp"
#include "quern/text/unicode/strings.hpp"

namespace quern {
namespace detail {

inline std::string reward_request(const Completion& completion) {
  const Prompt& prompt = *completion.prompt;
  const Json line{{"prompt", prompt.text},
                  {"completion", completion.text},
                  {"ids", completion.ids},
                  {"finished", completion.is_finished},
                  {"answer", prompt.answers.empty() ? Json() : Json(prompt.answers[0])},
                  {"row", prompt.row.empty() ? Json::object() : parse_json(prompt.row, "the prompt's row")}};
  // In ASCII, no reader can take a character of the text for the end of a line.
  return line.dump(-1, ' ', true, Json::error_handler_t::replace) + '\n';
}

inline std::vector<double> read_reward_lines(std::string_view output) {
  std::vector<double> scores;
  for (const std::string_view line : split_at(output, "\n")) {
    if (strip(line).empty()) continue;
    const Json parsed = Json::parse(line, nullptr, false);
    const Json& score = parsed.is_object() && parsed.contains("reward") ? parsed["reward"] : parsed;
    if (!score.is_number() && !score.is_boolean()) {
      fail<Error>("its answer ", scores.size() + 1, " is \"", printable(strip(line).substr(0, 80)),
                  R"(", but must be a number or {"reward": NUMBER}; other output belongs on standard error)");
    }
    scores.push_back(score.is_number() ? score.get<double>() : score.get<bool>() ? 1 : 0);
  }
  return scores;
}

}  // namespace detail

QUERN_INLINE Reward reward_command(std::string command, double timeout) {
  detail::require(!detail::strip(command).empty() && timeout >= 0,
                  "a reward needs a command, and a time limit that is not negative");
  return {"command", [line = std::move(command), timeout](std::span<const Completion> completions) {
            std::string input;
            for (const Completion& completion : completions) input += detail::reward_request(completion);
            const std::size_t most_bytes = 2 * input.size() + (completions.size() << 14);
            const std::optional<std::string> output = detail::ShellFilter(line, input).finish(timeout, most_bytes);
            if (!output) detail::fail<Error>("it had not ended after ", timeout, " seconds, which is its `timeout`");
            return detail::read_reward_lines(*output);
          }};
}

}  // namespace quern
