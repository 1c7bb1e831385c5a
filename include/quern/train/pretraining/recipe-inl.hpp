// The definitions for recipe.hpp.
#pragma once

#include <algorithm>
#include <cmath>

#include "quern/core/compiled.hpp"
#include "quern/train/pretraining/recipe.hpp"

namespace quern {
namespace detail {

inline std::vector<Recipe> named_recipes() { return {Recipe::classic(), Recipe::standard(), Recipe::fast()}; }

inline Index share_of(Index steps, double share) { return static_cast<Index>(share * static_cast<double>(steps)); }

/// An embedding that is also the head, or that the model multiplies, must stay as small as a head.
inline bool has_small_embedding(const DecoderConfig& config) {
  const Architecture model = config.architecture();
  return model.head.tied || model.embedding.scale != 1;
}

}  // namespace detail

QUERN_INLINE Recipe Recipe::standard() {
  return {.name = "standard",
          .initialization = {.embedding = 40, .head = 0.05, .feed_forward_input = 0.5, .branch_output = 0},
          .muon = {.lr = 0.018, .weight_decay = 0.1},
          .embedding = {.lr = 0.13, .betas = {0.8, 0.995}, .eps = 1e-10, .weight_decay = 0.001},
          .head = {.lr = 0.006, .betas = {0.6, 0.995}, .eps = 1e-10, .weight_decay = 0.01},
          .vectors = {.lr = 0.025, .betas = {0.6, 0.95}, .eps = 1e-10},
          .muon_width_power = 0.5,
          .batch_power = 0.25,
          .most_total_decay = 10,
          .one_rate_without_muon = false,
          .decay_share = 0.8,
          .final_scale = 0.05,
          .first_momentum = 0.85,
          .momentum_steps = 200,
          .weight_decay_falls = true,
          .sampled_softmax_share = 0.7,
          .least_full_softmax_steps = 50};
}

QUERN_INLINE Recipe Recipe::fast() {
  Recipe recipe = standard();
  recipe.name = "fast";
  recipe.family = family_named("lfm2");
  recipe.ffn_ratio = 2;
  recipe.muon.ns_steps = 3;
  return recipe;
}

QUERN_INLINE void Recipe::check() const {
  muon.check();
  for (const AdamW& rule : {embedding, head, vectors}) rule.check();
  const auto within = [](const char* field, double value, double most) {
    detail::require(value >= 0 && value <= most, "a recipe's ", field, " must be from 0 to ", most, ", not ", value);
  };
  within("ffn_ratio", ffn_ratio, 64);
  for (const double factor :
       {initialization.embedding, initialization.head, initialization.feed_forward_input, initialization.branch_output})
    within("factors of initialization", factor, 1e4);
  within("max_gradient_norm", max_gradient_norm, 1e30);
  within("muon_width_power", muon_width_power, 2);
  within("batch_power", batch_power, 1);
  within("most_total_decay", most_total_decay, 1e30);
  within("warmup_share", warmup_share, 1);
  within("decay_share", decay_share, 1);
  within("final_scale", final_scale, 1);
  detail::require_fraction("a recipe", "first_momentum", first_momentum, false);
  within("momentum_steps", static_cast<double>(momentum_steps), 1e9);
  within("sampled_softmax_share", sampled_softmax_share, 1);
  within("least_full_softmax_steps", static_cast<double>(least_full_softmax_steps), 1e9);
}

QUERN_INLINE DecoderConfig Recipe::config(DecoderConfig sizes) const {
  check();
  sizes.family = family;
  if (sizes.ffn == 0 && ffn_ratio > 0)
    sizes.ffn = detail::round_up(std::max<Index>(detail::share_of(sizes.resolved().width, ffn_ratio), 1), 64);
  return sizes.usual();
}

QUERN_INLINE Initialization Recipe::initialization_for(const DecoderConfig& model) const {
  Initialization start = initialization;
  if (detail::has_small_embedding(model)) start.embedding = 1;
  return start;
}

QUERN_INLINE UpdatePlan Recipe::updates(const DecoderConfig& model, const RunSizes& run) const {
  check();
  detail::require(run.steps >= 1 && run.step_tokens >= 1, "a recipe needs the steps of the run, and their tokens");
  const auto width = static_cast<double>(model.resolved().width);
  const double for_batch = std::pow(static_cast<double>(run.step_tokens) / 2048, batch_power);
  const AdamW alone{.lr = std::min(0.5 / width, 5e-3)};
  const auto scaled = [&](AdamW rule) {
    rule.lr *= std::sqrt(256 / width) * for_batch;
    return run.muon || !one_rate_without_muon ? rule : alone;
  };
  const Index warmup = run.warmup_steps.value_or(detail::share_of(run.steps, warmup_share));
  const Index decay = std::min(detail::share_of(run.steps, decay_share), run.steps - warmup);
  UpdatePlan plan{.hidden = alone,
                  .embedding = scaled(detail::has_small_embedding(model) ? head : embedding),
                  .head = scaled(head),
                  .vectors = scaled(vectors),
                  .max_gradient_norm = max_gradient_norm,
                  .schedule = {run.steps, warmup, decay, final_scale},
                  .first_momentum = first_momentum,
                  .momentum_steps = std::min(momentum_steps, run.steps / 2),
                  .weight_decay_falls = weight_decay_falls};
  if (!run.muon) return plan;
  Muon& rule = plan.muon.emplace(muon);
  rule.lr *= std::pow(256 / width, muon_width_power) * for_batch;
  const double total_decay = rule.weight_decay * rule.lr * static_cast<double>(run.steps);
  if (most_total_decay > 0 && total_decay > most_total_decay) rule.weight_decay *= most_total_decay / total_decay;
  return plan;
}

QUERN_INLINE Index Recipe::sampled_softmax_steps(Index vocab, Index steps) const {
  constexpr Index least_vocab = 2048;
  const Index sampled = std::min(detail::share_of(steps, sampled_softmax_share), steps - least_full_softmax_steps);
  return vocab < least_vocab ? 0 : std::max<Index>(sampled, 0);
}

QUERN_INLINE std::vector<std::string> recipe_names() {
  std::vector<std::string> names;
  for (const Recipe& recipe : detail::named_recipes()) names.push_back(recipe.name);
  return names;
}

QUERN_INLINE std::optional<Recipe> recipe_named(std::string_view name) {
  for (const Recipe& recipe : detail::named_recipes()) {
    if (recipe.name == name) return recipe;
  }
  return std::nullopt;
}

}  // namespace quern
