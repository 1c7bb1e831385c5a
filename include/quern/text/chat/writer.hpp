// What a ChatFormat writes with: one of quern's policies, or the model's own template.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "quern/text/chat/marked_text.hpp"

namespace quern::detail {

/// The tokens in its results belong to the writer's tokenizer.
class ChatWriter {
 public:
  enum class Purpose : std::uint8_t { prompt, one_sequence, sequences };

  struct Written {
    std::vector<MarkedText> sequences{};
    std::set<std::string> unwritten{}, remarks{};  ///< as in ChatSequences
  };

  virtual ~ChatWriter() = default;
  virtual Written write(const Conversation& conversation, const ChatContext& context, Purpose purpose) const = 0;
  virtual std::string text(const Conversation& conversation, const ChatContext& context, bool cued) const = 0;
  virtual bool writes_calls_as_bare_json() const { return false; }
  virtual bool mentions(std::string_view /*variable*/) const { return false; }
};

/// What a conversation has of tools.
struct ToolUse {
  ToolUse(const Conversation& conversation, const ChatContext& context) : has_tools(!context.tools.empty()) {
    for (const ChatMessage& turn : conversation) {
      has_calls = has_calls || !turn.tool_calls.empty();
      has_results = has_results || turn.role == ChatRole::tool;
    }
  }

  /// `format` is what would write it.
  void require_support(bool tools, bool calls, bool results, std::string_view format) const {
    const char* lacking = has_calls && !calls       ? "tool calls"
                          : has_tools && !tools     ? "a list of tools"
                          : has_results && !results ? "the results of tools"
                                                    : nullptr;
    if (lacking != nullptr)
      fail<UnsupportedConversation>(format, " has no place for ", lacking, "; give a template that has with `source`");
  }

  bool has_tools, has_calls = false, has_results = false;
};

}  // namespace quern::detail
