// The program's commands. Each adds itself, its flags and its callback to the command line.
#pragma once

#include <CLI/CLI.hpp>

namespace program {

void add_train(CLI::App& app);
void add_finetune(CLI::App& app);
void add_eval(CLI::App& app);
void add_generate(CLI::App& app);
void add_chat(CLI::App& app);
void add_serve(CLI::App& app);
void add_prepare(CLI::App& app);
void add_tokenize(CLI::App& app);
void add_inspect(CLI::App& app);
void add_convert(CLI::App& app);
void add_report(CLI::App& app);
void add_pull(CLI::App& app);

/// Lets each flag that takes a model also take the name of one that has been pulled.
void accept_hub_names(CLI::App& app);

}  // namespace program
