// Showing a run: the progress display on standard error, and results on standard output.
#pragma once

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "quern/io/progress.hpp"
#include "quern/train/metrics.hpp"

namespace program {

class Reporter {
 public:
  Reporter(quern::Index first_step, quern::Index steps, std::string counted)
      : bar_(std::cerr, {.label = "train", .total = steps, .start = first_step}),
        done_(first_step),
        steps_(steps),
        counted_(std::move(counted)) {}

  void step(const quern::StepMetrics& step) {
    using quern::detail::message;
    const auto named = [](const char* name, double loss) {
      return message(name, ' ', std::fixed, std::setprecision(4), loss);
    };
    const std::string loss = named("loss", step.loss);
    const double rate = static_cast<double>(step.tokens) / step.seconds;
    done_ = step.step;
    // An objective's headline measure says more than its loss does.
    const auto headline = [&](const std::string& prefix, const std::map<std::string, double>& measures) {
      std::string text;
      for (const char* name : {"reward", "reward_accuracy", "cross_entropy"})
        text += measures.contains(name) ? named(("  " + prefix + name).c_str(), measures.at(name)) : "";
      return text;
    };
    const auto held_out = [&](std::optional<double> value, const std::map<std::string, double>& measures) {
      return (value ? named("  val_loss", *value) : "") + headline("val_", measures);
    };
    bar_.update(done_,
                message(loss, headline("", step.measures), "  ", quern::detail::format_quantity(rate, counted_), "/s"));
    if (step.skipped) warn(message("step ", step.step, " was skipped: its loss or gradient is not finite"));
    if (step.diverging && (!std::exchange(has_diverged_, true) || step.step == steps_)) {
      warn(message("training ", step.step == steps_ ? "has blown up" : "is diverging", ": at step ", step.step,
                   " the loss is ", std::max(step.loss, step.val_loss.value_or(0)),
                   ", far worse than a uniform guess; try a lower learning rate"));
    }
    flat_steps_ = step.measures.contains("reward_std") && step.measures.at("reward_std") == 0 ? flat_steps_ + 1 : 0;
    if (flat_steps_ == 10)
      warn(
          "for 10 steps every completion has had the same reward as the rest of its group, so there is nothing to "
          "learn from");
    if (step.step == steps_) bar_.finish();
    const std::string before = held_out(step.initial_val_loss, step.initial_val_measures);
    const std::string after = held_out(step.val_loss, step.val_measures);
    if (!before.empty()) bar_.print(std::cout, "step 0" + before);
    if (step.step == 1 || step.step == steps_ || !after.empty())
      bar_.print(std::cout, message("step ", step.step, "  ", loss, headline("", step.measures), after));
  }

  void validating() {
    bar_.update(done_, "validating");
    bar_.refresh();
  }

  void warn(const std::string& warning) { bar_.print("warning: " + warning); }

 private:
  quern::ProgressBar bar_;
  quern::Index done_, steps_, flat_steps_ = 0;
  std::string counted_;
  bool has_diverged_ = false;
};

}  // namespace program
