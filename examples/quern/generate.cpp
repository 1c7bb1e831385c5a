// quern generate: continues one prompt, or a file of prompts or conversations as a batch.
#include <algorithm>
#include <cmath>
#include <concepts>
#include <iostream>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "chat_flags.hpp"
#include "commands.hpp"
#include "generation_flags.hpp"
#include "requests.hpp"
#include "schema_file.hpp"

namespace program {
namespace generate {

using quern::detail::message;

struct Flags : GenerationFlags {
  std::optional<std::string> prompt, prompts, requests;
  ChatFlags chat;
  bool special = false, json = false;
};

using quern::detail::Json;

std::vector<Request> read_all(const Flags& flags) {
  const int given = (flags.prompt ? 1 : 0) + (flags.prompts ? 1 : 0) + (flags.requests ? 1 : 0);
  quern::detail::require(given == 1, "give either --prompt or --prompts, or else --requests");
  if (flags.prompt) return {{*flags.prompt, "--prompt"}};
  return flags.prompts ? read_prompts(*flags.prompts) : read_requests(*flags.requests);
}

/// In OpenAI's shape, so that it can be added to the conversation.
Json as_json(const quern::ChatMessage& reply) {
  Json json{{"role", "assistant"}, {"content", reply.content}};
  if (!reply.reasoning.empty()) json["reasoning_content"] = reply.reasoning;
  for (const quern::ToolCall& call : reply.tool_calls) {
    json["tool_calls"].push_back(
        {{"type", "function"}, {"function", {{"name", call.name}, {"arguments", call.arguments}}}});
    if (!call.id.empty()) json["tool_calls"].back()["id"] = call.id;
  }
  return json;
}

Json as_json(const quern::Generation& result) {
  return {{"ids", result.ids},
          {"text", result.text},
          {"finish", name_of(result.finish)},
          {"prompt_tokens", result.prompt_tokens},
          {"prefill_tokens_per_s", result.prefill_tokens_per_s()},
          {"decode_tokens_per_s", result.decode_tokens_per_s()}};
}

/// A lone prompt's text has been streamed already.
void report(const Flags& flags, const Request& prompt, const quern::Generation& result,
            const std::optional<quern::ChatFormat>& format, quern::ProgressBar& bar) {
  if (flags.json) {
    Json json = as_json(result);
    if (const auto& chat = prompt.chat)
      json["message"] =
          as_json(format->read_reply(format->prompt(chat->conversation, chat->context), result.ids, chat->context));
    bar.print(std::cout, quern::detail::print_json(json));
  } else if (!flags.prompt) {
    bar.print(std::cout, "==> " + prompt.place + " <==");
    bar.print(std::cout, result.text);
  } else {
    show_text("\n");
    bar.print(message(result.prompt_tokens, " tokens read at ", std::lround(result.prefill_tokens_per_s()), "/s, ",
                      result.ids.size(), " written at ", std::lround(result.decode_tokens_per_s()), "/s"));
  }
  if (!flags.json_schema.empty() && result.finish != quern::FinishReason::stop_id) {
    bar.print(message("warning: ", prompt.place, ": the JSON was cut short by ",
                      result.finish == quern::FinishReason::stop_string ? "--stop" : "--max-tokens"));
  }
  if (result.forgotten_tokens == 0) return;
  bar.print(message("warning: ", prompt.place, ": the text outgrew the context, so the model lost sight of its first ",
                    result.forgotten_tokens, " tokens"));
}

/// What the work gives. Its errors get the prompt's place.
template <std::invocable Work>
auto blaming(const Request& prompt, const Work& work) {
  try {
    return work();
  } catch (const quern::InputError& error) {
    quern::detail::fail(prompt.place, ": ", error.what());
  }
}

void run(const Flags& flags) {
  const std::vector<Request> prompts = read_all(flags);
  quern::GenerateOptions options = flags.generate_options();
  quern::detail::require(flags.json_schema.empty() || !options.ignore_eos,
                         "--json-schema ends a document with a stop token, which --ignore-eos would ignore");
  if (flags.prompt && !flags.json) options.on_text = show_text;
  const quern::Tokenizer tokenizer = flags.open_tokenizer(flags.adapter);
  // An adapter may have learnt to end on another token than its base does.
  if (!flags.adapter.empty() && !options.ignore_eos && tokenizer.end_of_text())
    options.stop_ids = {*tokenizer.end_of_text()};
  std::optional<quern::ChatFormat> format;
  if (std::ranges::any_of(prompts, [](const Request& one) { return one.chat.has_value(); }))
    format = flags.chat.format_for(tokenizer);
  quern::detail::require(format || (flags.chat.format == "auto" && !flags.chat.chooses_template()),
                         "the chat format's flags need --requests with messages; a prompt is continued as it is");
  SchemaFile schema(flags.json_schema, format ? format->tokenizer() : tokenizer);
  Backend backend(flags.compute.backend_options());
  const auto model = flags.open_model(backend);
  quern::Generator generator(model, format ? format->tokenizer() : tokenizer, flags.engine_options());
  for (const Request& prompt : prompts) {
    quern::GenerateOptions own = options;
    if (prompt.chat && !options.ignore_eos) {
      own.stop_ids = format->stop_ids();
      own.stop_strings.insert(own.stop_strings.end(), format->stop_strings().begin(), format->stop_strings().end());
    }
    const std::vector<quern::TokenId> ids = blaming(prompt, [&] {
      return prompt.chat ? format->prompt(prompt.chat->conversation, prompt.chat->context)
                         : generator.encode(prompt.text, flags.special);
    });
    own.on_logits = schema.hook(ids, own.stop_ids, generator.stop_ids());
    blaming(prompt, [&] { return generator.submit(ids, own); });
    ++options.seed;
  }
  if (tokenizer.dropped_bytes() > 0)
    std::cerr << "warning: bytes that have no token: " << tokenizer.dropped_bytes() << '\n';

  quern::ProgressBar bar(std::cerr, {"generate", std::ssize(prompts), "prompts"});
  std::map<Index, quern::Generation> early;  // Results are printed in the prompts' order.
  for (Index printed = 0; generator.busy() && std::cout;) {
    for (quern::Generation& result : generator.step()) early[result.request] = std::move(result);
    for (; early.contains(printed); early.erase(printed++))
      report(flags, prompts[printed], early[printed], format, bar);
    if (!flags.prompt) bar.update(printed + std::ssize(early));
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
  command
      .add_option_function<std::string>(
          "--requests", [flags](const std::string& path) { flags->requests = path; },
          "JSONL with a prompt, or messages and perhaps tools, in each row")
      ->type_name("FILE");
  flags->add_to(command);
  flags->chat.add_to(command);
  add_count(command, "--batch", flags->engine.max_sequences, "Prompts that run at once");
  command.add_flag("--ignore-eos", flags->sampling.ignore_eos, "Go on past the model's stop tokens");
  command.add_flag("--special", flags->special, "Let a prompt spell control tokens");
  command.add_flag("--json", flags->json, "Print one JSON object a prompt");
  flags->compute.add_profile_to(command);
  command.footer("Example:\n  quern generate --model runs/book/model --prompt \"Once upon a time\" --max-tokens 200");
  command.callback([flags] {
    resolve_model(flags->model, flags->adapter);
    generate::run(*flags);
  });
}

}  // namespace program
