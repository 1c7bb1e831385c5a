// The flags that choose how conversations are written.
#pragma once

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

#include "quern/data/prepare/digest.hpp"
#include "quern/io/gguf.hpp"
#include "quern/io/json.hpp"
#include "quern/text/chat_format.hpp"

namespace program {

struct ChatFlags {
  std::string format = "auto", source, name, date;
  std::vector<std::string> variables;

  void add_to(CLI::App& command) {
    const std::vector<std::string> formats(quern::chat_format_names.begin(), quern::chat_format_names.end());
    command.add_option("--chat-format", format, "By default the model's own template, or plain if it has none")
        ->check(CLI::IsMember(formats));
    CLI::Option* file = command.add_option("--chat-template", source, "Another Jinja template, or a model that has it")
                            ->type_name("FILE");
    command.add_option("--template-name", name, "Which of the model's templates, if it has several")->excludes(file);
    command.add_option("--template-option", variables, "A variable of the template, such as enable_thinking=false")
        ->type_name("NAME=VALUE");
    command.add_option("--template-date", date,
                       "The date that the template sees, such as 2025-01-31; today by default");
  }

  bool chooses_template() const { return !source.empty() || !name.empty() || !variables.empty(); }

  quern::ChatFormat format_for(const quern::Tokenizer& tokenizer) const {
    if (!chooses_template()) return quern::ChatFormat::named(format, tokenizer, date);
    quern::detail::require(format == "auto", "--chat-format ", format,
                           " takes the place of a template, so the template's flags have no use");
    return quern::ChatFormat::from_template(tokenizer, {read_source(), name, variables_as_json(), date});
  }

  /// A dataset's fingerprint does not cover the text around its messages.
  std::string digest(const quern::ChatFormat& chosen) const {
    quern::detail::Digest digest;
    digest.add(chosen.tokenizer().chat_template());
    digest.add(variables_as_json());
    return digest.text();
  }

 private:
  std::string read_source() const {
    if (source.empty()) return {};
    const bool is_model = quern::detail::is_folder(source) || quern::detail::is_gguf(source);
    std::string text =
        is_model ? quern::Tokenizer::load(source).chat_template() : quern::detail::read_limited_text(source);
    quern::detail::require(!text.empty(), source, " has no chat template");
    return text;
  }

  /// A value that is not JSON is a string.
  std::string variables_as_json() const {
    using quern::detail::print_json;
    std::string json;
    for (const std::string& setting : variables) {
      const std::size_t mark = setting.find('=');
      quern::detail::require(mark != std::string::npos && mark > 0, "--template-option needs NAME=VALUE, not ",
                             setting);
      std::string value = setting.substr(mark + 1);
      value = value == "True" ? "true" : value == "False" ? "false" : value == "None" ? "null" : value;
      json.append(json.empty() ? "{" : ", ").append(print_json(setting.substr(0, mark))).append(": ");
      json += quern::detail::Json::accept(value) ? value : print_json(value);
    }
    return json.empty() ? json : json + "}";
  }
};

}  // namespace program
