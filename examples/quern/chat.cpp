// quern chat: a streaming conversation in the terminal.
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "chat_flags.hpp"
#include "commands.hpp"
#include "flag_names.hpp"
#include "generation_flags.hpp"
#include "quern/data/conversations/row_messages.hpp"
#include "schema_file.hpp"

namespace program {
namespace chat {

struct Flags : GenerationFlags {
  ChatFlags chat;
  std::string system, tools;
};

constexpr const char* commands =
    "/clear starts again, /adapter [DIR] swaps the adapter, /tool TEXT answers a call, and /exit or Ctrl-D leaves";

volatile std::sig_atomic_t interrupted = 0;

/// While it lives, a first Ctrl-C ends the reply instead of the program.
struct Interruptible {
  Interruptible() {
    interrupted = 0;
    earlier = std::signal(SIGINT, [](int received) {
      interrupted = 1;
      std::signal(received, SIG_DFL);
    });
  }
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;
  ~Interruptible() { std::signal(SIGINT, earlier); }

  void (*earlier)(int) = nullptr;
};

std::string read_tools(const std::string& file) {
  using namespace quern::detail;
  if (file.empty()) return {};
  jinja::Arena arena;
  const jinja::Value tools = jinja::ValueReader::read(arena, read_limited_text(file), jinja::from_template, file);
  try {
    return MessageReader::read_tools({tools, arena});
  } catch (const quern::InputError& error) {
    fail(file, ": ", error.what());
  }
}

void reply_to(quern::Chat& conversation, const quern::Conversation& messages, quern::GenerateOptions options) {
  const Interruptible interruptible;
  options.on_text = show_text;
  options.should_stop = [] { return interrupted != 0; };
  const quern::Generation reply = conversation.reply_to(messages, options);
  show_text("\n");
  if (reply.finish == quern::FinishReason::max_tokens) std::cerr << "[the reply was cut at --max-tokens]\n";
  if (reply.finish == quern::FinishReason::context) std::cerr << "[the reply was cut: the context is full]\n";
  for (const quern::ToolCall& call : conversation.messages().back().tool_calls)
    std::cerr << "[it calls " << quern::detail::printable(call.name + " with " + call.arguments)
              << "; give the result after /tool]\n";
}

/// False at the end of the input.
bool read_line(std::string& line, bool interactive) {
  if (interactive) std::cerr << "> " << std::flush;
  if (!std::getline(std::cin, line)) {
    if (interactive) std::cerr << '\n';
    return false;
  }
  line = std::string(quern::detail::without_byte_order_mark(line));
  if (line.ends_with('\r')) line.pop_back();
  quern::detail::require(line.find('\0') == std::string::npos, "standard input has a zero byte; it must be UTF-8 text");
  return line != "/exit";
}

/// A model, and a conversation with it in the format of whichever adapter is attached.
class Room {
 public:
  Room(const Flags& flags, Backend& backend)
      : flags_(flags),
        options_(flags.generate_options()),
        format_(format_for(flags.adapter)),
        schema_(flags.json_schema, format_.tokenizer()),
        model_(flags.open_model(backend)),
        conversation_(start(format_)) {
    options_.on_logits = hook_for(format_);
  }
  Room(const Room&) = delete;
  Room& operator=(const Room&) = delete;

  void take(const std::string& line) {
    const std::string word = line.substr(0, line.find(' '));
    const auto is_letter = [](char c) { return c >= 'a' && c <= 'z'; };
    if (word.size() < 2 || word[0] != '/' || !std::all_of(word.begin() + 1, word.end(), is_letter)) {
      results_.clear();
      return reply_to(conversation_, {{quern::ChatRole::user, line}}, options_);
    }
    const std::string rest = line.substr(std::min(line.size(), word.size() + 1));
    if (word == "/tool") {
      add_result(rest);
    } else if (line == "/help") {
      std::cerr << commands << '\n';
    } else if (line == "/clear") {
      conversation_.clear();
      results_.clear();
      std::cerr << "[the conversation starts again]\n";
    } else {
      quern::detail::require(word == "/adapter", "there is no command ", line, "; ", commands);
      swap_adapter(rest);
    }
  }

 private:
  quern::ChatFormat format_for(const std::string& adapter) const {
    return flags_.chat.format_for(flags_.open_tokenizer(adapter));
  }

  quern::LogitsHook hook_for(const quern::ChatFormat& format) {
    if (flags_.json_schema.empty()) return {};
    schema_.use(format.tokenizer());
    return schema_.hook(format.prompt({{quern::ChatRole::user, "Hello"}}), format.stop_ids(), model_.stop_ids());
  }

  /// The model replies once each of its calls has a result.
  void add_result(const std::string& text) {
    const quern::Conversation& messages = conversation_.messages();
    const std::vector<quern::ToolCall> calls =
        messages.empty() ? std::vector<quern::ToolCall>() : messages.back().tool_calls;
    quern::detail::require(results_.size() < calls.size(), "the last reply called no tool");
    const quern::ToolCall& call = calls[results_.size()];
    results_.push_back({.role = quern::ChatRole::tool, .content = text, .tool_call_id = call.id, .name = call.name});
    if (results_.size() == calls.size()) reply_to(conversation_, std::exchange(results_, {}), options_);
  }

  quern::Chat start(const quern::ChatFormat& format) const {
    quern::ChatOptions settings{
        .generator = flags_.engine_options(), .on_drop = say_dropped, .context = {read_tools(flags_.tools)}};
    if (!flags_.system.empty()) settings.system = flags_.system;
    return {model_, format, settings};
  }

  static void say_dropped(Index turns) {
    std::cerr << "[the context is full: dropped the oldest " << turns << (turns == 1 ? " turn]\n" : " turns]\n");
  }

  void swap_adapter(const std::string& folder) {
    const quern::ChatFormat format = format_for(folder);
    quern::detail::require(folder.empty() || format.tokenizer().vocab() <= model_.vocab(), folder,
                           " adds tokens to the model, so start the chat again with it as --adapter");
    quern::Chat fresh = start(format);
    quern::LogitsHook hook = hook_for(format);
    if (folder.empty()) {
      model_.detach();
    } else {
      model_.attach(quern::load_adapter(model_, folder));
    }
    std::cerr << (folder.empty() ? "[no adapter]\n" : "[the adapter is now " + folder + "]\n");
    if (format.name() == format_.name() && format.tokenizer().chat_template() == format_.tokenizer().chat_template())
      return;
    std::cerr << "[the chat format is now " << format.name() << ", so the conversation starts again]\n";
    format_ = format;
    options_.on_logits = std::move(hook);
    conversation_ = std::move(fresh);
  }

  const Flags& flags_;
  quern::GenerateOptions options_;
  quern::ChatFormat format_;
  SchemaFile schema_;
  quern::Decoder<Backend> model_;
  quern::Chat conversation_;
  quern::Conversation results_;
};

void run(const Flags& flags) {
  Backend backend(flags.compute.backend_options());
  Room room(flags, backend);
  const bool interactive = isatty(STDIN_FILENO) != 0;
  if (interactive) {
    std::cerr << "Ctrl-C stops a reply, " << commands << ".\n";
    // At the prompt the terminal drops the half-typed line, and the conversation stays.
    std::signal(SIGINT, [](int) { [[maybe_unused]] const auto written = ::write(STDERR_FILENO, "\n> ", 3); });
  }
  for (std::string line; read_line(line, interactive);) {
    try {
      if (!line.empty()) room.take(line);
    } catch (const quern::InputError& error) {
      if (!interactive) throw;
      std::cerr << "quern: " << with_flag_names(error.what()) << '\n';
    }
  }
}

}  // namespace chat

void add_chat(CLI::App& app) {
  const auto flags = std::make_shared<chat::Flags>();
  flags->sampling.max_tokens = 1024;
  CLI::App& command = *app.add_subcommand("chat", "Talk to a model, a message a line");
  flags->add_to(command);
  command.add_option("--system", flags->system, "The system prompt; the chat template's own by default");
  command.add_option("--tools", flags->tools, "The tools that the model may call, as a JSON list")->type_name("FILE");
  flags->chat.add_to(command);
  command.footer("Example:\n  quern chat --model SmolLM2-135M-Instruct --adapter runs/tuned/adapter");
  command.callback([flags] {
    resolve_model(flags->model, flags->adapter);
    chat::run(*flags);
  });
}

}  // namespace program
