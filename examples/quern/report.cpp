// quern report: one page that compares runs.
#include <filesystem>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "commands.hpp"
#include "config.hpp"
#include "quern/io/atomic_file.hpp"
#include "quern/io/exit_guard.hpp"
#include "quern/train/report/comparison.hpp"
#include "quern/train/run_folder.hpp"

namespace program {
namespace comparison {

struct Flags {
  std::vector<std::string> runs;
  std::string out;
};

void run(const Flags& flags) {
  const std::string extension = std::filesystem::path(flags.out).extension();
  quern::detail::require(extension == ".html" || extension == ".htm", "--out must end in .html, not be ", flags.out);
  std::vector<quern::ComparedRun> runs;
  for (const std::string& folder : flags.runs) {
    RecordedFlags recorded = read_recorded_flags(std::filesystem::path(folder));
    // A checkpoint has these under other names, whether or not they were given.
    for (const char* flag :
         {"--batch", "--seed", "--steps", "--layers", "--width", "--heads", "--kv-heads", "--ffn", "--vocab",
          "--dpo-loss", "--label-smoothing", "--grpo-loss", "--max-tokens", "--kl", "--label-weight"}) {
      if (!quern::list_checkpoints(folder).empty()) recorded.values.erase(flag);
    }
    runs.push_back({folder, recorded.values, recorded.command});
  }
  const quern::ExitGuard guard;
  quern::write_file(flags.out, quern::compare_runs(runs));
  std::cout << "wrote " << flags.out << '\n';
}

}  // namespace comparison

void add_report(CLI::App& app) {
  const auto flags = std::make_shared<comparison::Flags>();
  CLI::App& command = *app.add_subcommand("report", "Compare runs on one page");
  command.add_option("runs", flags->runs, "Their folders; they need not have finished")->type_name("RUN")->required();
  command.add_option("--out", flags->out, "The page to write")->type_name("FILE.html")->required();
  command.footer("Example:\n  quern report runs/slow runs/fast --out comparison.html");
  command.callback([flags] { comparison::run(*flags); });
}

}  // namespace program
