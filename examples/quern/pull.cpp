// quern pull: downloads a model into the Hugging Face cache. And the flags that then take its name.
#include "quern/io/hub/pull.hpp"

#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "commands.hpp"
#include "signals.hpp"

namespace program {
namespace pull {

struct Flags {
  std::string name;
  std::vector<std::string> include;
};

void run(const Flags& flags) {
  const quern::ExitGuard guard = exit_resumably_on_signals("\nstopped; run the same command again to continue\n");
  std::cout << quern::pull(flags.name, {.include = flags.include, .log = &std::cerr}).string() << '\n';
}

}  // namespace pull

void add_pull(CLI::App& app) {
  const auto flags = std::make_shared<pull::Flags>();
  CLI::App& command = *app.add_subcommand("pull", "Download a model into the Hugging Face cache");
  command.add_option("name", flags->name, "OWNER/NAME, or OWNER/NAME@REVISION")->required();
  command
      .add_option("--include", flags->include,
                  "The files to get, such as '*Q4_K_M.gguf'; those that quern needs by default")
      ->type_name("PATTERN")
      ->allow_extra_args(false);
  command.footer(
      "It follows HF_HOME, HF_ENDPOINT and HF_TOKEN.\n\nExample:\n  quern pull HuggingFaceTB/SmolLM2-135M-Instruct");
  command.callback([flags] { pull::run(*flags); });
}

void accept_hub_names(CLI::App& app) {
  const auto resolve = [](const std::string& name) {
    return quern::detail::path_exists(name) ? name : quern::find_cached_model(name).value_or(name).string();
  };
  for (CLI::App* command : app.get_subcommands({})) {
    for (const char* name :
         {"--model", "--init-from", "--tokenizer", "--adapter", "--merge", "--chat-template", "--teacher"}) {
      if (CLI::Option* option = command->get_option_no_throw(name)) option->transform(resolve);
    }
  }
}

}  // namespace program
