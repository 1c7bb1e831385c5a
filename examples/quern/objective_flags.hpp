// The flags of quern finetune that choose its objective and tune it.
#pragma once

#include <CLI/CLI.hpp>
#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "flag_owners.hpp"
#include "quern/train/objectives/dpo.hpp"
#include "quern/train/objectives/grpo.hpp"
#include "reward_flags.hpp"
#include "teacher.hpp"

namespace program::finetune {

struct ObjectiveFlags {
  std::string name = "sft";
  quern::DpoOptions dpo{};
  quern::GrpoOptions grpo{};
  RewardFlags reward{};
  TeacherFlags teacher{};
  bool raw_text = false;

  /// Whether it learns from preferences or rewards, and not from text.
  bool aligns() const { return name == "dpo" || name == "grpo"; }

  void add_to(CLI::App& command) {
    command.option_defaults()->group("Objective");
    command.add_option("--objective", name, "Learn from replies, pairs of replies, rewards, or a teacher")
        ->check(CLI::IsMember({"sft", "dpo", "grpo", "distill"}))
        ->capture_default_str();
    add_real(command, "--beta", beta_, "How close to the reference to stay: 0.1 for dpo, and 0 for grpo's KL term");
    add_real(command, "--temperature", temperature_, "Of grpo's sampling, or of both models in distill")
        ->default_str("1");
    command.add_flag("--raw-text", raw_text, "dpo and grpo: a prompt that is a string gets no chat format, as in TRL");

    command.option_defaults()->group("DPO");
    add_choice(command, "--dpo-loss", dpo.loss, quern::dpo_loss_names,
               "sigmoid_norm and ipo divide by a reply's length");
    add_real(command, "--label-smoothing", dpo.label_smoothing, "The chance that a pair is the wrong way round")
        ->default_str("0");

    command.option_defaults()->group("GRPO");
    reward.add_to(command, "Built-in rewards, which are added up");
    add_count(command, "--group", grpo.group, "Completions of each prompt", 2);
    add_count(command, "--max-tokens", grpo.sampling.max_tokens, "The most tokens of a completion");
    add_count(command, "--iterations", grpo.iterations, "Steps on each batch of completions");
    add_real(command, "--clip-ratio", grpo.clip, "How far those steps may move a token's probability")
        ->default_str("0.2");
    add_real(command, "--clip-ratio-high", grpo.clip_high, "The same upwards, if it differs");
    add_choice(command, "--grpo-loss", grpo.loss, quern::grpo_loss_names,
               "Average over all tokens, each completion's, or --max-tokens");
    command.add_flag_callback(
        "--no-scale-rewards", [this] { grpo.scales_advantages = false; },
        "Do not divide advantages by their group's deviation");

    command.option_defaults()->group("Distillation");
    teacher.add_to(command);
  }

  /// Call it once the command line has been parsed.
  void settle(const CLI::App& command) {
    refuse_unused_flags(command, "--objective", name,
                        {{{"dpo", "grpo"}, {"--beta", "--raw-text"}},
                         {{"grpo", "distill"}, {"--temperature"}},
                         {{"dpo"}, {"--dpo-loss", "--label-smoothing"}},
                         {{"grpo"},
                          {"--reward", "--reward-command", "--group", "--max-tokens", "--iterations", "--clip-ratio",
                           "--clip-ratio-high", "--grpo-loss", "--no-scale-rewards"}},
                         {{"distill"}, {"--teacher"}},
                         {{"sft", "distill"}, {"--pack", "--append-eod"}},
                         {{"sft", "distill", "dpo"}, {"--keep-part"}}});
    dpo.beta = beta_.value_or(dpo.beta);
    grpo.beta = beta_.value_or(grpo.beta);
    teacher.temperature = grpo.sampling.temperature = temperature_;
    quern::detail::require(name != "distill" || !teacher.model.empty(), "--objective distill needs a --teacher");
    if (name == "dpo") quern::detail::check_dpo_options(dpo);
    if (name != "grpo") return;
    quern::detail::require(!reward.rewards().empty() || command.count("--dry-run") > 0,
                           "--objective grpo needs a --reward or a --reward-command");
    if (!reward.rewards().empty()) quern::detail::check_grpo_options(grpo, reward.rewards());
  }

 private:
  template <class Enum>
    requires std::is_enum_v<Enum>
  static void add_choice(CLI::App& command, const std::string& flag, Enum& value,
                         std::span<const std::string_view> names, const std::string& help) {
    const auto take = [&value, names](const std::string& given) {
      value = static_cast<Enum>(std::ranges::find(names, given) - names.begin());
    };
    command.add_option_function<std::string>(flag, take, help)
        ->check(CLI::IsMember(std::vector<std::string>(names.begin(), names.end())))
        ->default_str(std::string(names[0]));
  }

  std::optional<double> beta_;
  double temperature_ = 1;
};

}  // namespace program::finetune
