// The definitions for comparison.hpp.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <iomanip>
#include <limits>
#include <map>
#include <optional>
#include <set>

#include "quern/core/compiled.hpp"
#include "quern/io/text_file.hpp"
#include "quern/train/report/chart.hpp"
#include "quern/train/report/comparison.hpp"
#include "quern/train/report/history.hpp"
#include "quern/train/report/html.hpp"
#include "quern/train/run_folder.hpp"

namespace quern {
namespace detail::report {

class Comparison {
 public:
  explicit Comparison(const std::vector<ComparedRun>& given) {
    require(!given.empty(), "there are no runs to compare");
    for (const ComparedRun& run : given) add(run);
    for (const Run& run : runs_) {
      last_step_ = std::max(last_step_, run.history.last.step);
      for (const auto& entry : run.history.measures) measures_.insert(entry.first);
      for (const auto& entry : run.history.terms) terms_.insert(entry.first);
    }
  }

  std::string html() const {
    const std::string title = runs_.size() == 1 ? runs_[0].given.folder.string() : message(runs_.size(), " runs");
    std::string commands;
    for (const Run& run : runs_)
      commands += run.given.command.empty() ? "" : command_figure(name_of(run), run.given.command);
    return document(title,
                    message("<h1>", escaped(title), "</h1>\n", figures(), "<h2>Curves</h2>\n", charts(), settings(),
                            commands.empty() ? "" : "<section><h2>Commands</h2>\n" + commands + "</section>\n"));
  }

 private:
  struct Run {
    ComparedRun given{};
    std::string colour{};
    History history{};
    Settings settings{};  // by their labels
  };

  using Cell = std::function<std::string(const Run&)>;
  using Pick = std::function<const Series*(const History&)>;

  void add(const ComparedRun& given) {
    constexpr std::array colours{"line", "points", "third", "fourth", "fifth", "sixth", "seventh", "eighth"};
    const std::filesystem::path file = given.folder / run_metrics_name;
    require(path_exists(file), given.folder.string(), " is not the folder of a run, which has a ", run_metrics_name);
    Run run{given,
            message(colours[runs_.size() % colours.size()], runs_.size() / colours.size() % 2 == 1 ? " dashed" : "")};
    const std::string text = read_text(file, {.check_utf8 = false});
    const std::vector<StepMetrics> steps = read_metrics(text, std::numeric_limits<Index>::max());
    require(!steps.empty() || text.find('\n') == std::string::npos, file.string(),
            " has no step that this quern can read");
    for (const StepMetrics& metrics : steps) run.history.add(metrics);
    for (const auto& [name, value] : given.settings) run.settings[setting_label(name)] = value;
    const CheckpointSettings recorded = newest_settings(given.folder);
    for (const Settings* part : {&recorded.fixed, &recorded.adjustable}) {
      for (const auto& [name, value] : *part) run.settings[setting_label(name)] = value;
    }
    runs_.push_back(std::move(run));
  }

  static CheckpointSettings newest_settings(const std::filesystem::path& folder) {
    for (auto paths = list_checkpoints(folder); !paths.empty(); paths.pop_back()) {
      try {
        return CheckpointFolder(paths.back()).record().settings;
      } catch (const InputError&) {
        continue;  // It is damaged, or the run has just removed it.
      }
    }
    return {};
  }

  static std::string name_of(const Run& run) {
    return message("<b class=\"", run.colour, "\">", escaped(run.given.folder.string()), "</b>");
  }

  static std::string number(std::optional<double> value) {
    return !value ? "" : is_drawable(*value) ? message(std::showpoint, std::setprecision(4), *value) : "not finite";
  }

  /// Nothing if every cell is empty.
  std::string row(const std::string& label, const Cell& cell) const {
    std::string cells;
    for (const Run& run : runs_) cells += message("<td>", cell(run), "</td>");
    if (std::ranges::all_of(runs_, [&](const Run& run) { return cell(run).empty(); })) return "";
    return message("<tr><th>", escaped(label), "</th>", cells, "</tr>\n");
  }

  std::string table(const std::string& rows) const {
    return message("<div class=\"runs\"><table>\n", row("", name_of), rows, "</table></div>\n");
  }

  std::string figures() const {
    std::string rows = row("Steps", [](const Run& run) { return message(run.history.last.step); });
    rows += row("Training loss",
                [](const Run& run) { return run.history.last.step > 0 ? number(run.history.last.loss) : ""; });
    rows += row("Validation loss", [](const Run& run) { return number(run.history.loss.last_validation); });
    rows += row("Best validation loss", [](const Run& run) {
      return run.history.best ? message(number(run.history.best->second), " at step ", run.history.best->first) : "";
    });
    for (const std::string& name : measures_) {
      rows += row("Validation " + name, [&](const Run& run) {
        return run.history.measures.contains(name) ? number(run.history.measures.at(name).last_validation) : "";
      });
    }
    rows += row("Tokens", [](const Run& run) { return format_quantity(run.history.tokens, ""); });
    return table(rows + row("Time in steps", [](const Run& run) { return format_duration(run.history.seconds); }));
  }

  std::string settings() const {
    std::map<std::string, std::vector<std::string>> values;
    for (const Run& run : runs_) {
      for (const auto& [label, value] : run.settings) values[label].push_back(value);
    }
    std::string rows;
    for (const auto& entry : values) {
      if (runs_.size() > 1 && std::ranges::count(entry.second, entry.second[0]) == std::ssize(runs_)) continue;
      rows += row(entry.first, [&](const Run& run) {
        return run.settings.contains(entry.first) ? escaped(run.settings.at(entry.first)) : "<small>not set</small>";
      });
    }
    return message(runs_.size() > 1 ? "<h2>Settings that differ</h2>\n" : "<h2>Settings</h2>\n",
                   rows.empty() ? "<p>None.</p>\n" : table(rows));
  }

  /// Nothing if no run has the series.
  std::string chart(ChartOptions options, const Pick& pick, bool is_sparse = false) const {
    for (const Run& run : runs_) {
      const Series* series = pick(run.history);
      if (series != nullptr && !series->buckets().empty())
        options.curves.push_back({series, run.colour, escaped(run.given.folder.string()), is_sparse});
    }
    options.last_step = last_step_;
    options.is_comparison = true;
    return options.curves.empty() ? "" : Chart(options).html();
  }

  std::string charts() const {
    const auto validation = [](const History& run) { return &run.loss.validation; };
    const auto training = [](const History& run) { return &run.loss.training; };
    std::string html = chart({.title = "Validation loss", .wide = true}, validation, true);
    html += chart({.title = "Training loss"}, training);
    html += chart({.title = "Training loss in the later half", .first_step = last_step_ / 2}, training);
    const auto series_of = [](const std::string& name, std::map<std::string, Track> History::* tracks,
                              Series Track::* side) {
      return
          [=](const History& run) { return (run.*tracks).contains(name) ? &((run.*tracks).at(name).*side) : nullptr; };
    };
    for (const std::string& name : measures_) {
      html += chart({escaped(name), "in training"}, series_of(name, &History::measures, &Track::training));
      html += chart({escaped(name), "in validation"}, series_of(name, &History::measures, &Track::validation), true);
    }
    for (const std::string& name : terms_)
      html += chart({escaped(name), "a token"}, series_of(name, &History::terms, &Track::training));
    html += chart({.title = "Learning rate", .from_zero = true}, [](const History& run) { return &run.lr; });
    html += chart({.title = "Throughput", .unit = "tokens a second", .from_zero = true},
                  [](const History& run) { return &run.throughput; });
    html += chart({"Gradient norm", "before clipping"}, [](const History& run) { return &run.grad_norm; });
    return "<main>" + html + "</main>\n";
  }

  std::vector<Run> runs_;
  Index last_step_ = 1;
  std::set<std::string> measures_, terms_;
};

}  // namespace detail::report

QUERN_INLINE std::string compare_runs(const std::vector<ComparedRun>& runs) {
  return detail::report::Comparison(runs).html();
}

}  // namespace quern
