// The definitions for page.hpp.
#pragma once

#include <ctime>
#include <iomanip>
#include <string_view>

#include "quern/core/compiled.hpp"
#include "quern/train/report/chart.hpp"
#include "quern/train/report/page.hpp"

namespace quern::detail::report {

/// Any bytes, as the text of an element or an attribute.
inline std::string escaped(std::string_view text) {
  std::string html;
  for (const char byte : printable(text)) {
    const bool is_markup = std::string_view("<>&\"'").find(byte) != std::string_view::npos;
    html += is_markup ? message("&#", int{byte}, ';') : std::string(1, byte);
  }
  return html;
}

inline constexpr std::string_view style = R"(
:root{color-scheme:light dark;--page:#f6f6f3;--card:#fff;--ink:#1d2127;--faint:#646b76;--rule:#e3e4e6;
--line:#2563c9;--points:#c25a00;--bad:#c62838}
@media(prefers-color-scheme:dark){:root{--page:#14171b;--card:#1d2127;--ink:#e6e8eb;--faint:#9aa2ad;--rule:#333942;
--line:#6ea8fe;--points:#f5a04a;--bad:#ff7480}}
body{max-width:1000px;margin:32px auto;padding:0 16px;background:var(--page);color:var(--ink);
font:15px/1.5 system-ui,sans-serif;overflow-wrap:anywhere}
h1{margin:0;font-size:26px}h2{margin:28px 0 10px;font-size:18px}p{margin:4px 0 16px}
p,dt,th,figcaption span,small{color:var(--faint)}.bad{color:var(--bad);white-space:pre-wrap}
dl,main{display:grid;gap:12px;margin:0 0 12px}
dl{grid-template-columns:repeat(auto-fit,minmax(140px,1fr))}dt,small{font-size:13px}
dd{margin:0;font-size:21px;font-weight:600}dd small{display:block;font-weight:400}
main{grid-template-columns:repeat(auto-fit,minmax(min(100%,400px),1fr))}.wide{grid-column:1/-1}
dl div,figure,table{margin:0;padding:12px 16px;background:var(--card);border:1px solid var(--rule);border-radius:8px}
figcaption{display:flex;flex-wrap:wrap;gap:0 10px;align-items:baseline;margin-bottom:6px}
figcaption span{flex:auto;font-size:13px}figcaption i{font-size:13px;font-style:normal}
figcaption i::before{content:"\25CF\A0"}.line{color:var(--line)}.points{color:var(--points)}
svg{display:block;width:100%}text{fill:var(--faint);font-size:12px;text-anchor:middle}text.y{text-anchor:end}
.grid{stroke:var(--rule)}.fault{stroke:var(--bad);stroke-width:2}circle,polygon{fill:currentColor}
polygon{opacity:.22;stroke:currentColor}
polyline{fill:none;stroke:currentColor;stroke-width:1.5;stroke-linejoin:round}
pre{margin:0;max-height:24em;overflow:auto;white-space:pre-wrap;font:13px/1.5 ui-monospace,monospace}
pre span{color:var(--faint)}section figure{margin-bottom:12px}
table{width:100%;border-spacing:0}th{width:40%;text-align:left;font-weight:400}
th,td{padding:4px 8px 4px 0;vertical-align:top}tr+tr>*{border-top:1px solid var(--rule)}
)";

QUERN_INLINE void Page::add(const StepMetrics& metrics) {
  const auto add_validation = [&](Index step, std::optional<double> loss) {
    if (!loss) return;
    validation_.add(step, *loss);
    last_validation_ = loss;
    if (is_drawable(*loss) && (!best_ || *loss < best_->second)) best_ = {step, *loss};
  };
  add_validation(metrics.step - 1, metrics.initial_val_loss);
  add_validation(metrics.step, metrics.val_loss);
  loss_.add(metrics.step, metrics.loss);
  grad_norm_.add(metrics.step, metrics.grad_norm);
  for (const auto& [name, value] : metrics.terms) {
    if (terms_.contains(name) || terms_.size() < most_terms) terms_[name].add(metrics.step, value);
  }
  if (metrics.lr) lr_.add(metrics.step, *metrics.lr);
  throughput_.add(metrics.step, static_cast<double>(metrics.tokens) / metrics.seconds);
  if (metrics.skipped) skipped_.add(metrics.step, 0);
  skipped_count_ += metrics.skipped ? 1 : 0;
  tokens_ += static_cast<double>(metrics.tokens);
  seconds_ += metrics.seconds > 0 ? metrics.seconds : 0;
  last_ = metrics;
}

QUERN_INLINE void Page::add(TextSample sample) {
  samples_.push_back(std::move(sample));
  if (samples_.size() > most_samples) samples_.erase(samples_.begin() + 1);
}

QUERN_INLINE std::string Page::html() const {
  return message(R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>)",
                 escaped(title), " - quern</title>\n<style>", style, "</style></head><body>\n", heading(), figures(),
                 charts(), samples(), table(), "</body></html>\n");
}

QUERN_INLINE std::string Page::heading() const {
  const std::time_t now = std::time(nullptr);
  std::tm utc{};
  ::gmtime_r(&now, &utc);
  std::string html = message("<h1>", escaped(title), "</h1>\n<p>", escaped(status), ", as of ",
                             std::put_time(&utc, "%Y-%m-%d %H:%M:%S UTC"), "</p>\n");
  if (!error.empty()) html += message("<p class=\"bad\">", escaped(error), "</p>\n");
  if (skipped_count_ == 0) return html;
  return message(html, "<p class=\"bad\">Steps skipped for a loss or gradient that was not finite: ", skipped_count_,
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
  if (seconds_ > 0) {
    html += tile("Training loss", loss(last_.loss), "of the last step");
    if (last_validation_) {
      html += tile("Validation loss", loss(*last_validation_),
                   best_ ? message("best ", loss(best_->second), ", at step ", best_->first) : "");
    }
    const double pace = seconds_ / static_cast<double>(step());
    html += tile("Tokens", format_quantity(tokens_, ""), format_quantity(tokens_ / seconds_, "a second"));
    html += tile("Time in steps", format_duration(seconds_),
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
  ChartOptions loss{"Loss", "nats a token", &loss_, &validation_, &skipped_};
  loss.wide = true;
  std::string html = "<main>" + chart(loss);
  // The fall at the start would hide whether it is still falling.
  loss.title = "Loss in the later half";
  loss.first_step = step() / 2;
  loss.wide = false;
  html += chart(loss);
  for (const auto& [name, series] : terms_) html += chart({.title = escaped(name), .unit = "a token", .line = &series});
  html += chart({.title = "Learning rate", .unit = "of the optimizer's first group", .line = &lr_, .from_zero = true});
  html += chart({.title = "Throughput", .unit = "tokens a second", .line = &throughput_, .from_zero = true});
  return html + chart({.title = "Gradient norm", .unit = "before clipping", .line = &grad_norm_}) + "</main>\n";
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
  for (const auto& [name, value] : settings) rows.emplace(name.substr(name.starts_with("the ") ? 4 : 0), value);
  std::string html = "<h2>Settings</h2>\n<table>\n";
  for (const auto& [name, value] : rows)
    html += message("<tr><th>", escaped(name), "</th><td>", escaped(value), "</td></tr>\n");
  return html + "</table>\n";
}

}  // namespace quern::detail::report
