// The flags of quern eval.
#pragma once

#include <CLI/CLI.hpp>
#include <string>

#include "chat_flags.hpp"
#include "compute.hpp"
#include "corpus.hpp"
#include "flag_owners.hpp"
#include "generation_flags.hpp"
#include "model_paths.hpp"
#include "reward_flags.hpp"

namespace program::eval {

struct Flags {
  CorpusFlags corpus;
  ChatFlags chat;
  ComputeFlags compute;
  RewardFlags reward;
  quern::GenerateOptions sampling{.max_tokens = 256, .temperature = 0};
  std::string model, adapter, task = "loss", each_row, shots_from;
  Index seq = 0, limit = 0, shots = 0, seed = 0;
  bool json = false, skip_bad_rows = false, skip_unwritable_rows = false, raw_text = false;

  void add_to(CLI::App& command) {
    command.add_option("--model", model, model_help)->type_name("PATH")->required();
    command.add_option("--adapter", adapter, "A LoRA adapter to apply")
        ->type_name("DIR")
        ->check(CLI::ExistingDirectory.description(""));
    command
        .add_option("--task", task, "The loss, multiple choice, pairs of replies, or checking what the model writes")
        ->check(CLI::IsMember({"loss", "choices", "preferences", "generate"}))
        ->capture_default_str();
    corpus.add_to(command, "Token shards, conversations, questions, pairs or prompts");
    add_count(command, "--limit", limit, "Take only so many of the first rows");
    command.add_flag("--json", json, "Print one JSON object");
    command.add_option("--each-row", each_row, "Also write each row's result to this file, as JSONL")
        ->type_name("FILE");
    chat.add_to(command);
    command.add_flag("--raw-text", raw_text, "A prompt that is a string gets no chat format");
    command.add_flag("--skip-bad-rows", skip_bad_rows, "Count broken rows and go on");
    command.add_flag("--skip-unwritable-rows", skip_unwritable_rows,
                     "Count those that the template cannot write, and go on");
    add_count(command, "--seq", seq,
              "Tokens a sequence; the model's context by default, but at most 2048 for the loss");
    compute.add_to(command);

    command.option_defaults()->group("Few-shot examples, for choices and generate");
    CLI::Option* count = add_count(command, "--shots", shots, "Put so many solved examples before each row", 0);
    command.add_option("--shots-from", shots_from, "Take them from here, and not from the first rows of --data")
        ->type_name("FILE")
        ->needs(count);

    command.option_defaults()->group("Generation");
    reward.add_to(command, "How a reply is checked; exact_match by default");
    add_count(command, "--max-tokens", sampling.max_tokens, "The most tokens of a reply");
    add_real(command, "--temperature", sampling.temperature, "0 always takes the likeliest token")->default_str("0");
    add_count(command, "--seed", seed, "The seed of the sampling", 0);
    add_stop_flag(command, sampling);
  }

  /// Call it once the command line has been parsed.
  void settle(const CLI::App& command) {
    refuse_unused_flags(
        command, "--task", task,
        {{{"loss"}, {"--text", "--dtype", "--keep-bytes", "--pread", "--separate-documents"}},
         {{"choices", "generate"}, {"--shots"}},
         {{"preferences", "generate"}, {"--raw-text"}},
         {{"loss", "preferences", "generate"},
          {"--field", "--chat-format", "--chat-template", "--template-name", "--template-option"}},
         {{"generate"}, {"--reward", "--reward-command", "--max-tokens", "--temperature", "--seed", "--stop"}}});
    if (reward.rewards().empty()) reward.names = {"exact_match"};
    corpus.require_one();
    resolve_model(model, adapter);
  }
};

}  // namespace program::eval
