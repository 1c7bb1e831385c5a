// The flags of quern finetune.
#pragma once

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

#include "quern/nn/adapter.hpp"
#include "quern/text/chat_format.hpp"
#include "run_flags.hpp"

namespace program::finetune {

struct Flags {
  // A length, batch or count of steps of 0 follows from the model and the data.
  RunFlags run{.optimizer = "adamw", .seq = 0, .batch = 0, .steps = 0};
  std::string model, chat_format = "auto", keep = "start", quantize;
  std::vector<std::string> data, val_data;
  quern::LoraOptions lora{.rank = 0};
  double epochs = 3;
  bool pack = false, append_eod = false, skip_bad_rows = false, no_merge = false, dry_run = false;

  void add_to(CLI::App& command) {
    command.add_option("--model", model, "A Hugging Face folder or a GGUF file, which is never changed")
        ->type_name("PATH")
        ->required();
    command.add_option("--data", data, "Conversations, as JSONL or a JSON array")->type_name("FILE")->required();
    command.add_flag("--dry-run", dry_run, "Print each sample as it would be trained, and train nothing");
    run.add_to(command);
    command.get_option("--seq")->description("The most tokens a sample; the model's context, up to 2048, by default");

    command.get_option("--batch")->description("Samples a step, over all ranks; about 8 conversations by default");

    command.option_defaults()->group("Training");
    add_real(command, "--epochs", epochs, "Passes over the data")->default_str("3")->excludes("--steps");
    command.option_defaults()->group("Validation");
    command.add_option("--val-data", val_data, "Conversations to validate on instead")
        ->type_name("FILE")
        ->excludes("--val-fraction");

    command.option_defaults()->group("Conversations");
    const std::vector<std::string> formats(quern::chat_format_names.begin(), quern::chat_format_names.end());
    command
        .add_option("--chat-format", chat_format, "By default that of the model's template, or plain if it has none")
        ->check(CLI::IsMember(formats));
    command.add_flag("--pack", pack, "Put several conversations in a sample; they do not see each other");
    command.add_option("--keep-part", keep, "What stays of a conversation that is too long")
        ->check(CLI::IsMember({"start", "end"}))
        ->capture_default_str();
    command.add_flag("--append-eod", append_eod, "Megatron-LM's layout: end-of-text follows each conversation");
    command.add_flag("--skip-bad-rows", skip_bad_rows, "Count broken rows and go on");

    command.option_defaults()->group("LoRA");
    CLI::Option* rank =
        add_count(command, "--lora-rank", lora.rank, "Train an adapter of this rank, not every weight", 0);
    add_real(command, "--lora-alpha", lora.alpha, "Twice the rank by default")->needs(rank);
    command.add_option("--lora-targets", lora.targets, "Layers such as q_proj,v_proj; all but the head by default")
        ->type_name("NAME")
        ->delimiter(',')
        ->needs(rank);
    command.add_option("--quantize", quantize, "Hold the base in 8 or 4 bits while the adapter trains")
        ->check(CLI::IsMember({"q8", "q4"}))
        ->needs(rank);
    command.add_flag("--no-merge", no_merge, "Write only the adapter, and no merged model")->needs(rank);
  }
};

}  // namespace program::finetune
