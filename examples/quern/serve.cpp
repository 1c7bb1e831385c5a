// quern serve: a model and its adapters behind OpenAI's API.
#include <algorithm>
#include <filesystem>
#include <iostream>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "chat_flags.hpp"
#include "commands.hpp"
#include "generation_flags.hpp"
#include "listener.hpp"
#include "quern/text/unicode/strings.hpp"

namespace program {
namespace serve {

struct Flags : GenerationFlags {
  ChatFlags chat;
  std::string name;
  std::vector<std::string> adapters;
  quern::ServerOptions server;
  Index port = server.port;
};

struct NamedAdapter {
  std::string name, folder;
};

/// OWNER/NAME for a model in the Hugging Face cache, and else the last part of its path.
std::string default_name(const std::string& model) {
  std::filesystem::path path = std::filesystem::absolute(model).lexically_normal();
  if (!path.has_filename()) path = path.parent_path();
  const std::string cached = path.parent_path().parent_path().filename();
  const std::vector<std::string_view> parts = quern::detail::split_at(cached, "--");
  if (parts.size() == 3 && parts[0] == "models") return quern::detail::message(parts[1], '/', parts[2]);
  return path.extension() == ".gguf" ? path.stem() : path.filename();
}

/// The first is the model's own, which may be none.
std::vector<NamedAdapter> adapters_of(const Flags& flags) {
  std::vector<NamedAdapter> adapters{{flags.name, flags.adapter}};
  for (const std::string& given : flags.adapters) {
    const std::size_t mark = given.find('=');
    quern::detail::require(mark != std::string::npos && mark > 0 && mark + 1 < given.size(),
                           "--adapter needs NAME=DIR, not ", given);
    adapters.push_back({given.substr(0, mark), given.substr(mark + 1)});
  }
  return adapters;
}

void run(Flags flags) {
  if (flags.name.empty()) flags.name = default_name(flags.model);
  resolve_model(flags.model, flags.adapter);
  flags.server.port = as_int(flags.port);
  const quern::ServerOptions options = quern::detail::serve::checked(flags.server);
  const std::vector<NamedAdapter> adapters = adapters_of(flags);

  // The model is loaded with room for the tokens of the adapter that adds most.
  const quern::ModelSource source = quern::read_model_source(flags.model);
  flags.adapter = std::ranges::max(adapters, {}, [&](const NamedAdapter& one) {
                    return one.folder.empty() ? 0 : quern::new_ids_of_adapter(one.folder, source).count;
                  }).folder;
  Backend backend(flags.compute.backend_options());
  const auto model = flags.open_model(backend);
  const auto drafter = flags.open_draft(backend);
  quern::ModelCatalog catalog;
  for (const auto& [name, folder] : adapters) {
    catalog.add(name, model, folder.empty() ? quern::Adapter<Backend>() : quern::load_adapter(model, folder),
                flags.chat.format_for(flags.open_tokenizer(folder)), flags.engine_options(drafter));
    std::cerr << "serving " << name << '\n';
  }
  if (options.api_key.empty() && !options.host.starts_with("127.") && options.host != "::1" &&
      options.host != "localhost")
    std::cerr << "warning: whoever can reach " << options.host << " can use this server; give --api-key\n";
  listen_until_stopped(std::move(catalog), options);
}

}  // namespace serve

void add_serve(CLI::App& app) {
  const auto flags = std::make_shared<serve::Flags>();
  CLI::App& command = *app.add_subcommand("serve", "Answer OpenAI's API over HTTP, with a chat page");
  flags->add_to(command);
  // Each request has its own sampling, and here an adapter has a name.
  for (const char* flag : {"--adapter", "--max-tokens", "--temperature", "--top-k", "--top-p", "--min-p",
                           "--repetition-penalty", "--stop", "--seed"})
    command.remove_option(command.get_option(flag));
  command.add_option("--name", flags->name, "What requests call the model; the last part of its path by default");
  command.add_option("--adapter", flags->adapters, "A LoRA adapter, which requests choose by this name as their model")
      ->type_name("NAME=DIR");
  quern::ServerOptions& server = flags->server;
  command.add_option("--host", server.host, "The address to listen on; 0.0.0.0 for all")->capture_default_str();
  add_count(command, "--port", flags->port, "0 lets the system choose", 0);
  command.add_option("--api-key", server.api_key, "The bearer token that requests must have")->envname("QUERN_API_KEY");
  command.add_option("--allow-host", server.allowed_hosts, "A name that clients may reach the server by")
      ->type_name("NAME");
  flags->chat.add_to(command);
  add_count(command, "--batch", flags->engine.max_sequences, "Texts that run at once, for each name");
  quern::ServerLimits& limits = server.limits;
  add_count(command, "--max-pending", limits.pending, "Texts that may be running or waiting");
  add_count(command, "--max-connections", limits.connections, "Connections that may be open");
  add_count(command, "--max-body", limits.body_bytes, "The bytes that a request's body may have");
  const auto add_seconds = [&](const char* name, double& seconds, const char* help) {
    add_real(command, name, seconds, help)->default_str(quern::detail::message(seconds));
  };
  add_seconds("--transfer-timeout", limits.transfer_seconds, "Seconds for a client to send a request, idle or stall");
  add_seconds("--first-token-timeout", limits.first_token_seconds, "Seconds for a reply to begin");
  add_seconds("--reply-timeout", limits.reply_seconds, "Seconds for a reply to end");
  add_seconds("--drain-timeout", limits.drain_seconds, "Seconds for the pending requests after SIGTERM");
  command.footer("Example:\n  quern serve --model SmolLM2-135M-Instruct --adapter tuned=runs/tuned/adapter");
  command.callback([flags] { serve::run(*flags); });
}

}  // namespace program
