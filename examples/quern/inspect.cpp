// quern inspect: describes shards, a model, an adapter, a GGUF file or a checkpoint.
#include "quern/data/inspect.hpp"

#include <filesystem>
#include <iostream>
#include <memory>
#include <optional>
#include <string>

#include "commands.hpp"
#include "quern/models/load.hpp"
#include "quern/train/checkpoint_record.hpp"
#include "quern/train/run_folder.hpp"

namespace program {
namespace inspect {

struct Flags {
  std::string path, dtype;
  std::optional<quern::Index> at, count;
  bool json = false;
};

std::string describe(const Flags& flags) {
  if (quern::is_checkpoint(flags.path)) return quern::describe_checkpoint(flags.path, flags.json);
  // A run that has no result yet stands for its newest checkpoint.
  const std::filesystem::path run = flags.path;
  if (quern::detail::is_folder(run / "checkpoints") && !quern::detail::is_folder(run / "model") &&
      !quern::detail::is_folder(run / "adapter")) {
    const auto checkpoints = quern::list_checkpoints(run);
    if (!checkpoints.empty()) return quern::describe_checkpoint(checkpoints.back(), flags.json);
  }
  const quern::Index usual_count = flags.json && !flags.at ? 0 : 16;
  quern::InspectOptions options{
      .at = flags.at.value_or(0), .count = flags.count.value_or(usual_count), .json = flags.json};
  options.check_model = [](const std::filesystem::path& model) { quern::read_model_source(model); };
  if (!flags.dtype.empty()) options.dtype = quern::id_type_named(flags.dtype);
  return quern::inspect(flags.path, options);
}

}  // namespace inspect

void add_inspect(CLI::App& app) {
  const auto flags = std::make_shared<inspect::Flags>();
  CLI::App& command = *app.add_subcommand("inspect", "Describe and check shards, a model, an adapter or a checkpoint");
  command.add_option("path", flags->path, "A shard, a glob, a safetensors or GGUF file, or a folder")->required();
  command.add_option("--dtype", flags->dtype, "The type of a raw shard's ids, such as uint16, uint32 or int64");
  command.add_option("--at", flags->at, "The position of the first id to show");
  command.add_option("--count", flags->count, "How many ids to show");
  command.add_flag("--json", flags->json, "Print one JSON object");
  command.footer("Example:\n  quern inspect data/shard-000000.bin --at 1000 --count 20");
  command.callback([flags] { std::cout << inspect::describe(*flags); });
}

}  // namespace program
