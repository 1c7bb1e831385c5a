// The curves and totals of one run, in bounded memory.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>

#include "quern/train/metrics.hpp"
#include "quern/train/report/series.hpp"

namespace quern::detail::report {

/// One quantity, in the steps and on held-out data.
struct Track {
  Series training{}, validation{};
  std::optional<double> last_validation{};

  void add_validation(Index step, std::optional<double> value) {
    if (!value) return;
    validation.add(step, *value);
    last_validation = value;
  }
};

struct History {
  static constexpr std::size_t most_names = 16;

  Track loss{};
  Series lr{}, throughput{}, grad_norm{}, skipped{};
  std::map<std::string, Track> terms{}, measures{};
  StepMetrics last{};
  std::optional<std::pair<Index, double>> best{};  ///< validation loss, with its step
  Index skipped_count = 0;
  double tokens = 0, seconds = 0;

  void add(const StepMetrics& metrics) {
    const Index step = metrics.step;
    add_evaluation(step - 1, metrics.initial_val_loss, metrics.initial_val_measures);
    add_evaluation(step, metrics.val_loss, metrics.val_measures);
    loss.training.add(step, metrics.loss);
    grad_norm.add(step, metrics.grad_norm);
    for (const auto& [name, value] : metrics.terms) {
      if (has_room(terms, name)) terms[name].training.add(step, value);
    }
    for (const auto& [name, value] : metrics.measures) {
      if (has_room(measures, name)) measures[name].training.add(step, value);
    }
    if (metrics.lr) lr.add(step, *metrics.lr);
    throughput.add(step, static_cast<double>(metrics.tokens) / metrics.seconds);
    if (metrics.skipped) skipped.add(step, 0);
    skipped_count += metrics.skipped ? 1 : 0;
    tokens += static_cast<double>(metrics.tokens);
    seconds += metrics.seconds > 0 ? metrics.seconds : 0;
    last = metrics;
  }

 private:
  static bool has_room(const std::map<std::string, Track>& tracks, const std::string& name) {
    return tracks.contains(name) || tracks.size() < most_names;
  }

  void add_evaluation(Index step, std::optional<double> value, const std::map<std::string, double>& measured) {
    loss.add_validation(step, value);
    if (value && is_drawable(*value) && (!best || *value < best->second)) best = {step, *value};
    for (const auto& [name, mean] : measured) {
      if (has_room(measures, name)) measures[name].add_validation(step, mean);
    }
  }
};

}  // namespace quern::detail::report
