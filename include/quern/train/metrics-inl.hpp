// The definitions for metrics.hpp.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>

#include "quern/core/compiled.hpp"
#include "quern/train/metrics.hpp"

namespace quern {
namespace detail {

inline constexpr int metrics_version = 1;

inline constexpr std::string_view val_prefix = "val_", initial_val_prefix = "initial_val_";

QUERN_INLINE bool can_name_measure(std::string_view name) {
  constexpr std::array<std::string_view, 11> taken{"",   "step",     "loss",    "grad_norm", "tokens", "seconds",
                                                   "lr", "lr_scale", "skipped", "terms",     "version"};
  return std::ranges::count(taken, name) == 0 && !name.starts_with(val_prefix) && !name.starts_with(initial_val_prefix);
}

}  // namespace detail

QUERN_INLINE std::string to_json_line(const StepMetrics& metrics) {
  const auto number = [](double value) {
    std::array<char, 32> digits{};
    char* end = std::to_chars(digits.data(), digits.data() + digits.size(), static_cast<float>(value)).ptr;
    return std::isfinite(value) ? std::string(digits.data(), end) : "null";
  };
  std::string terms;
  for (const auto& [name, value] : metrics.terms)
    terms += (terms.empty() ? "" : ", ") + detail::print_json(name) + ": " + number(value);
  std::string measures;
  const auto add = [&](std::string_view prefix, const std::map<std::string, double>& values) {
    for (const auto& [name, value] : values)
      measures += ", " + detail::print_json(std::string(prefix) + name) + ": " + number(value);
  };
  add("", metrics.measures);
  add(detail::val_prefix, metrics.val_measures);
  add(detail::initial_val_prefix, metrics.initial_val_measures);
  return detail::message(
      "{\"step\": ", metrics.step, ", \"loss\": ", number(metrics.loss), ", \"grad_norm\": ", number(metrics.grad_norm),
      ", \"tokens\": ", metrics.tokens, ", \"seconds\": ", number(metrics.seconds),
      ", \"lr_scale\": ", number(metrics.lr_scale), metrics.lr ? ", \"lr\": " + number(*metrics.lr) : "",
      metrics.skipped ? ", \"skipped\": true" : "",
      metrics.val_loss ? ", \"val_loss\": " + number(*metrics.val_loss) : "",
      metrics.initial_val_loss ? ", \"initial_val_loss\": " + number(*metrics.initial_val_loss) : "", measures,
      terms.empty() ? "" : ", \"terms\": {" + terms + "}", ", \"version\": ", detail::metrics_version, "}\n");
}

namespace detail {

QUERN_INLINE Json parse_log_line(std::string_view line) try {
  if (line.find('{') == std::string_view::npos) return {};
  check_json_size(std::ssize(line), "a line");
  return parse_json(line, "a line");
} catch (const InputError&) {
  return {};
}

QUERN_INLINE std::string_view lines_up_to(std::string_view text, Index last) {
  return text.substr(0, visit_steps(text, last, [](Index, const Json&) {}));
}

QUERN_INLINE std::vector<StepMetrics> read_metrics(std::string_view text, Index last) {
  std::vector<StepMetrics> all;
  visit_steps(text, last, [&](Index step, const Json& line) {
    if (step <= (all.empty() ? 0 : all.back().step)) return;
    if (line.contains("version") && line["version"] != metrics_version) return;  // a line without one is version 1
    constexpr double nan = std::numeric_limits<double>::quiet_NaN();
    const auto number = [&](const char* key) -> std::optional<double> {
      const auto found = line.find(key);
      if (found == line.end()) return std::nullopt;
      return found->is_number() ? found->get<double>() : nan;
    };
    const double tokens = number("tokens").value_or(0);
    all.push_back({.step = step,
                   .loss = number("loss").value_or(nan),
                   .grad_norm = number("grad_norm").value_or(nan),
                   .tokens = tokens >= 0 && tokens < 1e18 ? static_cast<Index>(tokens) : 0,
                   .seconds = number("seconds").value_or(nan),
                   .lr_scale = number("lr_scale").value_or(nan),
                   .skipped = line.contains("skipped"),
                   .val_loss = number("val_loss"),
                   .initial_val_loss = number("initial_val_loss"),
                   .lr = number("lr")});
    for (const auto& [key, value] : line.items()) {
      const auto take = [&, &name = key](std::string_view prefix, std::map<std::string, double>& values) {
        if (name.starts_with(prefix) && can_name_measure(name.substr(prefix.size())))
          values[name.substr(prefix.size())] = *number(name.c_str());
      };
      if ((!value.is_number() && !value.is_null()) || key.find('\0') != std::string::npos) continue;
      take("", all.back().measures);
      take(val_prefix, all.back().val_measures);
      take(initial_val_prefix, all.back().initial_val_measures);
    }
    if (!line.contains("terms") || !line["terms"].is_object()) return;
    for (const auto& [name, value] : line["terms"].items())
      all.back().terms[name] = value.is_number() ? value.get<double>() : nan;
  });
  return all;
}

QUERN_INLINE MetricsFile::MetricsFile(const std::filesystem::path& path, Index step) : file_(path) {
  file_.shorten(lines_up_to(read_file(path), step).size());
}

}  // namespace detail
}  // namespace quern
