// What each training step reports, and the file that collects it.
#pragma once

#include <concepts>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "quern/io/growing_file.hpp"
#include "quern/io/json.hpp"

namespace quern {

/// What one step measured.
struct StepMetrics {
  Index step = 0;   ///< from 1
  double loss = 0;  ///< the objective's, such as nats a token, before the update
  double grad_norm = 0;
  Index tokens = 0;
  double seconds = 0;    ///< of this step alone, without any evaluation
  double lr_scale = 1;   ///< the schedule's factor
  bool skipped = false;  ///< The loss or a gradient was not finite, so the weights did not change.
  std::optional<double> val_loss{};
  std::optional<double> initial_val_loss{};  ///< of the model before step 1
  std::optional<double> lr{};                ///< as in StepResult
  /// The loss is finite, but far above both the first step's and that of a uniform guess. Training goes on.
  bool diverging = false;
  std::map<std::string, double> terms{};  ///< the Loss's extra terms, for a token and unweighted
  /// The objective's own, such as "reward": of this step, and of the evaluations after it and before step 1.
  std::map<std::string, double> measures{}, val_measures{}, initial_val_measures{};
};

/// One JSON object on one line. A number that is not finite is null, since JSON has no word for it.
std::string to_json_line(const StepMetrics& metrics);

namespace detail {

/// A measure is a key of its line, so it cannot have the name of another, or start as those of evaluations do.
bool can_name_measure(std::string_view name);

/// Null for a line that is damaged or past the limits of JSON, since a log is not worth stopping a run for.
Json parse_log_line(std::string_view line);

/// Shows `visit` the whole lines of JSONL text that have a "step", up to `last`. Returns where the last of them ends.
template <std::invocable<Index, const Json&> Visit>
std::size_t visit_steps(std::string_view text, Index last, const Visit& visit) {
  std::size_t kept = 0;
  for (std::size_t start = 0, end = 0; (end = text.find('\n', start)) != std::string_view::npos; start = end + 1) {
    const Json line = parse_log_line(text.substr(start, end - start));
    if (!line.contains("step") || !line["step"].is_number_integer()) continue;
    const auto step = line["step"].get<Index>();
    if (step > last) break;
    visit(step, line);
    kept = end + 1;
  }
  return kept;
}

std::string_view lines_up_to(std::string_view text, Index last);

/// The steps in the text of a metrics file, in rising order. What is not a number is NaN.
std::vector<StepMetrics> read_metrics(std::string_view text, Index last);

/// A metrics.jsonl, which can be followed while the run lasts.
class MetricsFile {
 public:
  /// Goes on after `step`. Later lines are dropped, since a resumed run writes them again.
  MetricsFile(const std::filesystem::path& path, Index step);

  void append(const StepMetrics& metrics) { file_.append(to_json_line(metrics)); }
  /// Puts the lines on the disk.
  void sync() { file_.sync(); }

 private:
  GrowingFile file_;
};

}  // namespace detail
}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/train/metrics-inl.hpp"
#endif
