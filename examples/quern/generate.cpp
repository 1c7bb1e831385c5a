// quern generate: continues one prompt, or a file of them as a batch.
#include <cmath>
#include <iostream>
#include <map>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "commands.hpp"
#include "generation_flags.hpp"

namespace program {
namespace generate {

using quern::detail::message;

struct Flags : GenerationFlags {
  std::optional<std::string> prompt, prompts;
  bool special = false, json = false;
};

struct Prompt {
  std::string text;
  std::string place;  ///< for messages
};

std::vector<Prompt> read_prompts(const Flags& flags) {
  quern::detail::require(flags.prompt.has_value() != flags.prompts.has_value(), "give either --prompt or --prompts");
  if (flags.prompt) return {{*flags.prompt, "--prompt"}};
  std::string text = quern::read_text(*flags.prompts);
  text.erase(text.find_last_not_of('\n') + 1);
  quern::detail::require(!text.empty(), *flags.prompts, " has no prompts");
  std::vector<Prompt> prompts;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    prompts.push_back({line, message(*flags.prompts, ", line ", prompts.size() + 1)});
    quern::detail::require(!line.empty(), prompts.back().place, ": the prompt is empty");
  }
  return prompts;
}

std::string as_json(const quern::Generation& result) {
  return quern::detail::print_json({{"ids", result.ids},
                                    {"text", result.text},
                                    {"finish", name_of(result.finish)},
                                    {"prompt_tokens", result.prompt_tokens},
                                    {"prefill_tokens_per_s", result.prefill_tokens_per_s()},
                                    {"decode_tokens_per_s", result.decode_tokens_per_s()}});
}

/// A lone prompt's text has been streamed already.
void report(const Flags& flags, const Prompt& prompt, const quern::Generation& result, quern::ProgressBar& bar) {
  if (flags.json) {
    bar.print(std::cout, as_json(result));
  } else if (flags.prompts) {
    bar.print(std::cout, "==> " + prompt.place + " <==");
    bar.print(std::cout, result.text);
  } else {
    show_text("\n");
    bar.print(message(result.prompt_tokens, " tokens read at ", std::lround(result.prefill_tokens_per_s()), "/s, ",
                      result.ids.size(), " written at ", std::lround(result.decode_tokens_per_s()), "/s"));
  }
  if (result.forgotten_tokens == 0) return;
  bar.print(message("warning: ", prompt.place, ": the text outgrew the context, so the model lost sight of its first ",
                    result.forgotten_tokens, " tokens"));
}

void run(const Flags& flags) {
  const std::vector<Prompt> prompts = read_prompts(flags);
  quern::GenerateOptions options = flags.generate_options();
  if (flags.prompt && !flags.json) options.on_text = show_text;
  const quern::Tokenizer tokenizer = flags.open_tokenizer(flags.adapter);
  // An adapter may have learnt to end on another token than its base does.
  if (!flags.adapter.empty() && !options.ignore_eos && tokenizer.end_of_text())
    options.stop_ids = {*tokenizer.end_of_text()};
  Backend backend(flags.compute.backend_options());
  const auto model = flags.open_model(backend);
  quern::Generator generator(model, tokenizer, flags.engine_options());
  for (const Prompt& prompt : prompts) {
    try {
      generator.submit(generator.encode(prompt.text, flags.special), options);
    } catch (const quern::InputError& error) {
      quern::detail::fail(prompt.place, ": ", error.what());
    }
    ++options.seed;
  }
  if (tokenizer.dropped_bytes() > 0)
    std::cerr << "warning: bytes that have no token: " << tokenizer.dropped_bytes() << '\n';

  quern::ProgressBar bar(std::cerr, {"generate", std::ssize(prompts), "prompts"});
  std::map<Index, quern::Generation> early;  // Results are printed in the prompts' order.
  for (Index printed = 0; generator.busy() && std::cout;) {
    for (quern::Generation& result : generator.step()) early[result.request] = std::move(result);
    for (; early.contains(printed); early.erase(printed++)) report(flags, prompts[printed], early[printed], bar);
    if (flags.prompts) bar.update(printed + std::ssize(early));
  }
  bar.finish();
  print_profile(backend, flags.compute);
}

}  // namespace generate

void add_generate(CLI::App& app) {
  const auto flags = std::make_shared<generate::Flags>();
  CLI::App& command = *app.add_subcommand("generate", "Continue a text, or a batch of them");
  command.add_option_function<std::string>(
      "--prompt", [flags](const std::string& text) { flags->prompt = text; },
      "The text to continue, as it is, with no chat template");
  command
      .add_option_function<std::string>(
          "--prompts", [flags](const std::string& path) { flags->prompts = path; },
          "A prompt on each line; the seed rises by one for each")
      ->type_name("FILE");
  flags->add_to(command);
  add_count(command, "--batch", flags->engine.max_sequences, "Prompts that run at once");
  command.add_flag("--ignore-eos", flags->sampling.ignore_eos, "Go on past the model's stop tokens");
  command.add_flag("--special", flags->special, "Let a prompt spell control tokens");
  command.add_flag("--json", flags->json, "Print one JSON object a prompt");
  flags->compute.add_profile_to(command);
  command.footer("Example:\n  quern generate --model runs/book/model --prompt \"Once upon a time\" --max-tokens 200");
  command.callback([flags] { generate::run(*flags); });
}

}  // namespace program
