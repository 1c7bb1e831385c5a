// The options of ChatFormat::from_template.
#pragma once

#include <string>

namespace quern {

/// Which chat template is run, and with what. Each may be left empty.
struct TemplateOptions {
  std::string source{};     ///< Jinja to use in place of the tokenizer's
  std::string name{};       ///< one of the tokenizer's; by default "tool_use" where there are tools, and else "default"
  std::string variables{};  ///< a JSON object, such as {"enable_thinking": false}
  std::string date{};       ///< what strftime_now sees, as 2025-01-31 or 2025-01-31 23:59:00; by default the local time
};

}  // namespace quern
