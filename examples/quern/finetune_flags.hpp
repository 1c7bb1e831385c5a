// The flags of quern finetune.
#pragma once

#include <CLI/CLI.hpp>
#include <optional>
#include <string>
#include <vector>

#include "chat_flags.hpp"
#include "objective_flags.hpp"
#include "quern/nn/adapter.hpp"
#include "run_flags.hpp"

namespace program::finetune {

struct Flags {
  // A length, batch or count of steps of 0 follows from the model and the data.
  RunFlags run{.optimizer = "adamw", .seq = 0, .batch = 0, .steps = 0};
  ChatFlags chat;
  ObjectiveFlags objective;
  std::string model, field, keep = "start", quantize;
  std::vector<std::string> data, val_data, tokens;
  quern::LoraOptions lora{.rank = 0};
  std::optional<double> epochs;
  bool pack = false, append_eod = false, skip_bad_rows = false, no_merge = false, dry_run = false, show = false,
       skip_unwritable_rows = false;
  bool as_first_release = false;  ///< for a run that began with it

  void add_to(CLI::App& command) {
    command.add_option("--model", model, std::string(model_help) + ". It is never changed")
        ->type_name("PATH")
        ->required();
    command.add_option("--data", data, "Conversations, pairs or prompts, as JSONL, a JSON array or a table")
        ->type_name("FILE")
        ->required();
    CLI::Option* dry =
        command.add_flag("--dry-run", dry_run, "Print each sample as it would be trained, and train nothing");
    command.add_flag("--show", show, "Print them as text, with the trained part between ⟦ and ⟧")->needs(dry);
    run.add_to(command);
    command.get_option("--seq")->description("The most tokens a sample; the model's context, up to 2048, by default");

    command.get_option("--batch")->description(
        "Samples a step, over all ranks; about 8 conversations, pairs or prompts by default");

    command.option_defaults()->group("Training");
    add_real(command, "--epochs", epochs, "Passes over the data: 3, or 1 for dpo and grpo")->excludes("--steps");
    command.option_defaults()->group("Validation");
    command.add_option("--val-data", val_data, "Conversations to validate on instead")
        ->type_name("FILE")
        ->excludes("--val-fraction");

    command.option_defaults()->group("Conversations");
    chat.add_to(command);
    command.add_option("--field", field, "The key or column that holds a row's messages, if it has no usual name");
    command.add_flag("--pack", pack, "Put several conversations in a sample; they do not see each other");
    command.add_option("--keep-part", keep, "What stays of a conversation that is too long")
        ->check(CLI::IsMember({"start", "end"}))
        ->capture_default_str();
    command.add_flag("--append-eod", append_eod, "Megatron-LM's layout: end-of-text follows each conversation");
    command.add_flag("--skip-bad-rows", skip_bad_rows, "Count broken rows and go on");
    command.add_flag("--skip-unwritable-rows", skip_unwritable_rows,
                     "Count valid rows that the template cannot write, and go on");

    objective.add_to(command);

    command.option_defaults()->group("LoRA");
    CLI::Option* rank =
        add_count(command, "--lora-rank", lora.rank, "Train an adapter of this rank, not every weight", 0);
    add_real(command, "--lora-alpha", lora.alpha, "Twice the rank by default")->needs(rank);
    add_real(command, "--lora-dropout", lora.dropout, "The share of the adapter's inputs that training drops")
        ->default_str("0")
        ->needs(rank);
    command.add_option("--lora-targets", lora.targets, "Layers such as q_proj,v_proj; all but the head by default")
        ->type_name("NAME")
        ->delimiter(',')
        ->needs(rank);
    command
        .add_option(
            "--lora-tokens", tokens,
            "Tokens or ids whose rows train too, or none; by default the control tokens that the model has not learned")
        ->type_name("TOKEN")
        ->delimiter(',')
        ->needs(rank);
    command.add_option("--quantize", quantize, "Hold the base in 8 or 4 bits while the adapter trains")
        ->check(CLI::IsMember({"q8", "q4"}))
        ->needs(rank);
    command.add_flag("--no-merge", no_merge, "Write only the adapter, and no merged model")->needs(rank);
  }
};

}  // namespace program::finetune
