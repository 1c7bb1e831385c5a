// The quern program: picks a command, and turns its failure into a message and an exit status.
#include <algorithm>
#include <exception>
#include <iostream>
#include <new>
#include <string>
#include <vector>

#include "commands.hpp"
#include "config.hpp"
#include "flag_names.hpp"
#include "quern/backend/cpu/startup_check.hpp"
#include "quern/core/error.hpp"
#include "quern/io/file.hpp"
#include "quern/io/mapping_guard.hpp"
#include "terminal.hpp"
#include "usage.hpp"

namespace program {

enum ExitStatus : int { done = 0, failed = 1, bad_input = 2 };

int report(const char* message, ExitStatus status) {
  std::cerr << "quern: " << with_flag_names(message) << '\n';
  return status;
}

int run(int argc, char** argv) {
  quern::reserve_standard_streams();
  guard_terminal();
  const quern::MappingGuard mappings(bad_input, "quern: ");
  CLI::App app("Train and run language models.", "quern");
  app.set_version_flag("--version", QUERN_VERSION);
  app.require_subcommand(0, 1);
  keep_examples_whole(*app.get_formatter());
  app.footer("Example:\n  quern train --text book.txt --layers 2 --steps 300 --out runs/book");
  for (const auto add : {add_train, add_finetune, add_eval, add_generate, add_chat, add_serve, add_prepare,
                         add_tokenize, add_inspect, add_convert, add_report, add_pull})
    add(app);
  add_config_flags(app);
  accept_hub_names(app);
  refuse_empty_values(app);
  std::vector<std::string> words(argv + std::min(argc, 1), argv + argc);
  if (!words.empty() && words.front() == "help") {
    words.erase(words.begin());
    words.emplace_back("--help");
  }
  words = with_config(app, std::move(words));
  std::ranges::reverse(words);  // CLI11 takes them from the back.
  try {
    app.parse(words);
  } catch (const CLI::RuntimeError& stopped) {  // A command has said why, and chosen its status.
    return stopped.get_exit_code();
  } catch (const CLI::Success& asked) {  // for help, or the version
    return app.exit(asked);
  } catch (const CLI::ParseError& error) {
    return report(describe_misuse(app, error).c_str(), bad_input);
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return bad_input;
  }
  return std::cout.flush() ? done : report("cannot write to standard output", failed);
}

}  // namespace program

int main(int argc, char** argv) try { return program::run(argc, argv); } catch (const quern::InputError& error) {
  return program::report(error.what(), program::bad_input);
} catch (const std::bad_alloc&) {
  return program::report("out of memory", program::failed);
} catch (const std::exception& error) {
  return program::report(error.what(), program::failed);
}
