// What quern finetune makes of its data, for each objective.
#pragma once

#include <vector>

#include "finetune_flags.hpp"
#include "quern/models/model_source.hpp"
#include "run.hpp"

namespace program::finetune {

/// Whether training rounds the base, which must then be read again for the adapter to be merged into it.
bool rounds_base(const Flags& flags, const Run& run);

/// Opens the data, settles the flags that follow from it, and plans the run's precision and memory. It also gives the
/// added tokens that the conversations teach.
Task make_task(Flags& flags, const quern::ModelSource& source, const quern::ChatFormat& format, Run& run,
               std::vector<quern::TokenId>& added_in_use);

/// For --dry-run.
void print_samples(const Flags& flags, const quern::ChatFormat& format);

}  // namespace program::finetune
