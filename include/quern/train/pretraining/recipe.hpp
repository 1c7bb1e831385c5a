// A recipe: all the choices for training a new model but its sizes and data. docs/recipes.md says what each is worth.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "quern/models/decoder_config.hpp"
#include "quern/train/pretraining/update_plan.hpp"

namespace quern {

/// The batch and length of a run.
struct RunSizes {
  Index steps = 0;
  Index step_tokens = 0;                ///< over all ranks
  bool muon = true;                     ///< If not, AdamW updates the hidden matrices too.
  std::optional<Index> warmup_steps{};  ///< in place of the recipe's share
};

/// As it is constructed, it is the recipe `classic`. Its rates are those for a width of 256 and steps of 2,048 tokens.
struct Recipe {
  std::string name = "classic";

  ModelFamily family = ModelFamily::llama;
  double ffn_ratio = 0;  ///< the feed-forward size over the width; 0 for the family's own
  Initialization initialization{};

  Muon muon{};
  AdamW embedding{.lr = 0.00625}, head{.lr = 0.00625};
  AdamW vectors{.lr = 0.00625};  ///< gains, biases and the filters of convolutions
  double max_gradient_norm = 1;

  // AdamW's rates go as width^-0.5. Muon's goes as width^-muon_width_power, and all as step_tokens^batch_power.
  double muon_width_power = 0, batch_power = 0;
  /// Muon's weight decay is lowered in a long run, so that it times the rate and the steps is at most this. 0 for
  /// never.
  double most_total_decay = 0;
  /// With no Muon, the hidden matrices have a rate of 0.5 / width, up to 0.005. This gives it to every role.
  bool one_rate_without_muon = true;

  double warmup_share = 0.05, decay_share = 0.5;  ///< of the steps
  double final_scale = 0;                         ///< of the rates
  double first_momentum = 0.95;  ///< Muon's rises from this over `momentum_steps`, or half of a shorter run.
  Index momentum_steps = 0;
  bool weight_decay_falls = false;

  double sampled_softmax_share = 0;  ///< of the steps; see SampledSoftmax
  Index least_full_softmax_steps = 0;

  static Recipe classic() { return {}; }
  /// A Llama, with every gain that this layout can hold.
  static Recipe standard();
  /// The lowest loss for the time. Its models are LFM2s, which have short convolutions between attention layers.
  static Recipe fast();

  /// Refuses values that cannot be.
  void check() const;

  /// The sizes in the recipe's family and proportions. Those that are given stay.
  DecoderConfig config(DecoderConfig sizes) const;
  /// For ModelOptions.
  Initialization initialization_for(const DecoderConfig& model) const;
  /// For `configure_optimizer`.
  UpdatePlan updates(const DecoderConfig& model, const RunSizes& run) const;
  /// For SampledSoftmax. It is 0 for a vocabulary too small to gain by it.
  Index sampled_softmax_steps(Index vocab, Index steps) const;
};

/// "classic", "standard" and "fast".
std::vector<std::string> recipe_names();
std::optional<Recipe> recipe_named(std::string_view name);

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/train/pretraining/recipe-inl.hpp"
#endif
