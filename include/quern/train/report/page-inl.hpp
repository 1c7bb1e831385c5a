// The definitions for page.hpp.
#pragma once

#include <ctime>
#include <iomanip>
#include <string_view>
#include <vector>

#include "quern/core/compiled.hpp"
#include "quern/train/report/chart.hpp"
#include "quern/train/report/html.hpp"
#include "quern/train/report/page.hpp"

namespace quern::detail::report {

QUERN_INLINE void Page::add(TextSample sample) {
  samples_.push_back(std::move(sample));
  if (samples_.size() > most_samples) samples_.erase(samples_.begin() + 1);
}

QUERN_INLINE std::string Page::html() const {
  return document(
      title,
      message(heading(), figures(), charts(), samples(),
              command.empty() ? ""
                              : "<section><h2>Command</h2>\n" +
                                    command_figure("<span>Add --out to run it again</span>", command) + "</section>\n",
              table()));
}

QUERN_INLINE std::string Page::heading() const {
  const std::time_t now = std::time(nullptr);
  std::tm utc{};
  ::gmtime_r(&now, &utc);
  std::string html = message("<h1>", escaped(title), "</h1>\n<p>", escaped(status), ", as of ",
                             std::put_time(&utc, "%Y-%m-%d %H:%M:%S UTC"), "</p>\n");
  if (!error.empty()) html += message("<p class=\"bad\">", escaped(error), "</p>\n");
  if (history_.skipped_count == 0) return html;
  return message(html,
                 "<p class=\"bad\">Steps skipped for a loss or gradient that was not finite: ", history_.skipped_count,
                 ". They are marked under the loss.</p>\n");
}

QUERN_INLINE std::string Page::figures() const {
  const auto tile = [](const char* name, const std::string& value, const std::string& remark = "") {
    return message("<div><dt>", name, "</dt><dd>", value, "<small>", remark, "</small></dd></div>\n");
  };
  const auto loss = [](double value) {
    return is_drawable(value) ? message(std::showpoint, std::setprecision(4), value) : "not finite";
  };
  std::string html = "<dl>" + tile("Step", message(step()), message("of ", steps));
  if (history_.seconds > 0) {
    html += tile("Training loss", loss(history_.last.loss), "of the last step");
    if (history_.loss.last_validation) {
      html +=
          tile("Validation loss", loss(*history_.loss.last_validation),
               history_.best ? message("best ", loss(history_.best->second), ", at step ", history_.best->first) : "");
    }
    for (const char* name : {"reward", "reward_accuracy"}) {
      const auto found = history_.measures.find(name);
      if (found != history_.measures.end() && found->second.last_validation)
        html += tile(name, loss(*found->second.last_validation), "on held-out rows");
    }
    const double pace = history_.seconds / static_cast<double>(step());
    html += tile("Tokens", format_quantity(history_.tokens, ""),
                 format_quantity(history_.tokens / history_.seconds, "a second"));
    html += tile("Time in steps", format_duration(history_.seconds),
                 step() < steps ? format_duration(pace * static_cast<double>(steps - step())) + " to go" : "");
  }
  return html + "</dl>\n";
}

QUERN_INLINE std::string Page::charts() const {
  if (step() == 0) return "";
  const auto chart = [&](ChartOptions options) {
    options.last_step = step();
    return Chart(options).html();
  };
  const auto both = [](const Track& track) {
    return std::vector<Curve>{{&track.training, "line", "training"}, {&track.validation, "points", "validation", true}};
  };
  const auto one = [](const Series& series) { return std::vector<Curve>{{&series, "line"}}; };
  ChartOptions loss{"Loss", escaped(unit), both(history_.loss), &history_.skipped};
  loss.wide = true;
  std::string html = "<main>";
  // GRPO's loss stays near 0, and its reward tells how the run is going.
  if (const auto reward = history_.measures.find("reward"); reward != history_.measures.end())
    html += chart({.title = "reward", .curves = both(reward->second), .wide = true});
  loss.wide = !history_.measures.contains("reward");
  html += chart(loss);
  // The fall at the start would hide whether it is still falling.
  loss.title = "Loss in the later half";
  loss.first_step = step() / 2;
  loss.wide = false;
  html += chart(loss);
  for (const auto& [name, track] : history_.measures)
    html += name == "reward" ? "" : chart({escaped(name), "", both(track)});
  for (const auto& [name, track] : history_.terms) html += chart({escaped(name), "a token", both(track)});
  html += chart({.title = "Learning rate",
                 .unit = "of the optimizer's first group",
                 .curves = one(history_.lr),
                 .from_zero = true});
  html +=
      chart({.title = "Throughput", .unit = "tokens a second", .curves = one(history_.throughput), .from_zero = true});
  return html + chart({"Gradient norm", "before clipping", one(history_.grad_norm)}) + "</main>\n";
}

QUERN_INLINE std::string Page::samples() const {
  std::string html;
  for (const auto& [at, prompt, text] : samples_) {
    html.insert(0, message("<figure><figcaption><b>Step ", at, "</b></figcaption><pre><span>", escaped(prompt),
                           "</span>", escaped(text), "</pre></figure>\n"));
  }
  return html.empty() ? "" : message("<section><h2>Samples</h2>\n", html, "</section>\n");
}

QUERN_INLINE std::string Page::table() const {
  std::multimap<std::string, std::string> rows;
  for (const auto& [name, value] : settings) rows.emplace(setting_label(name), value);
  std::string html = "<h2>Settings</h2>\n<table>\n";
  for (const auto& [name, value] : rows)
    html += message("<tr><th>", escaped(name), "</th><td>", escaped(value), "</td></tr>\n");
  return html + "</table>\n";
}

}  // namespace quern::detail::report
