// The flags of quern train.
#pragma once

#include <CLI/CLI.hpp>
#include <set>
#include <string>
#include <vector>

#include "corpus.hpp"
#include "quern/models/decoder_config.hpp"
#include "run_flags.hpp"
#include "teacher.hpp"

namespace program::train {

struct Flags {
  RunFlags run;
  CorpusFlags corpus;
  TeacherFlags teacher;
  quern::DecoderConfig model{.layers = 4};
  std::string tokenizer, init_from, family, recipe;
  double budget = 0;            ///< seconds
  std::set<std::string> given;  ///< the flags that the command line or --config has
  std::vector<std::string> val_data;

  void add_to(CLI::App& command) {
    run.add_to(command);

    command.option_defaults()->group("Training");
    add_duration(command, "--budget", budget,
                 "Measure the machine, and pick the sizes, batch and steps that fill this time");

    command.option_defaults()->group("Data");
    corpus.add_to(command);
    command.add_option("--tokenizer", tokenizer,
                       "bytes, or a tokenizer.json or its folder; for --text the teacher's, or else bytes");
    command.add_option("--val-data", val_data, "Shards to validate on, in place of a part of the data")
        ->type_name("GLOB")
        ->excludes("--val-fraction");

    command.option_defaults()->group("Model");
    CLI::Option* base = command.add_option("--init-from", init_from, "Go on training this model, in its own sizes")
                            ->type_name("MODEL")
                            ->check(CLI::ExistingPath.description(""));
    for (CLI::Option* size : {
             command
                 .add_option("--recipe", recipe,
                             "standard, the default, trains a Llama; fast an LFM2, which learns sooner; classic is the "
                             "first release's. Or a JSON file")
                 ->type_name("NAME"),
             command
                 .add_option("--family", family,
                             "The architecture, as its published models are laid out; the recipe's by default")
                 ->check(CLI::IsMember(quern::family_names())),
             add_count(command, "--vocab", model.vocab, "Rows of the embedding; the tokenizer's size by default"),
             add_count(command, "--layers", model.layers, "Layers; alone, it picks the other sizes"),
             add_count(command, "--width", model.width, "64 for each layer by default"),
             add_count(command, "--heads", model.heads, "Attention heads; of size 64 by default"),
             add_count(command, "--kv-heads", model.kv_heads, "Key and value heads; as many as heads by default"),
             add_count(command, "--ffn", model.ffn,
                       "The feed-forward size; about 8/3 of the width by default, or twice it in the fast recipe"),
             add_count(command, "--experts", model.experts.count,
                       "Experts in each layer of a qwen3_moe, by default 8, or of a gemma4", 2),
             add_count(command, "--experts-per-token", model.experts.per_token,
                       "Experts that a token goes to; 2 by default"),
             add_count(command, "--expert-ffn", model.experts.ffn,
                       "An expert's size; --ffn over --experts-per-token by default"),
             add_count(command, "--window", model.window, "Tokens that attention sees; all by default", 0),
             command.add_flag("--tie-embeddings", model.tie_embeddings, "Use the embedding as the output head"),
         }) {
      size->excludes(base);
    }

    command.option_defaults()->group("Distillation");
    teacher.add_to(command);
    add_real(command, "--temperature", teacher.temperature, "Softens both models' predictions")
        ->default_str("1")
        ->needs("--teacher");
  }
};

}  // namespace program::train
