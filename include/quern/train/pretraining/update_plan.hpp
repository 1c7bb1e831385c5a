// The rules and schedules of one run, and setting an optimizer up with them.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "quern/nn/parameter.hpp"
#include "quern/optim/adamw.hpp"
#include "quern/optim/muon.hpp"
#include "quern/optim/schedule.hpp"

namespace quern {

/// How each role is updated over a run. Recipe::updates makes one.
struct UpdatePlan {
  std::optional<Muon> muon{};  ///< for the hidden matrices
  AdamW hidden{};              ///< for those if there is no Muon
  AdamW embedding{}, head{};
  AdamW vectors{};  ///< gains, biases and the filters of convolutions
  double max_gradient_norm = 1;
  ScheduleOptions schedule{};  ///< for linear_schedule
  double first_momentum = 0;   ///< Muon's rises linearly from this to its own, over `momentum_steps`.
  Index momentum_steps = 0;
  bool weight_decay_falls = false;  ///< That of the hidden matrices falls linearly to 0 over the run.

  const AdamW& adamw_for(Role role) const {
    if (role == Role::hidden_matrix) return hidden;
    if (role == Role::embedding) return embedding;
    return role == Role::head ? head : vectors;
  }

  /// AdamW's rate for the head or, with no Muon, for the hidden matrices.
  double adamw_lr() const { return muon ? head.lr : hidden.lr; }

  /// Gives every role this rate, except that the embedding keeps its ratio to the head, as its size calls for.
  void set_adamw_lr(double lr) {
    embedding.lr = head.lr > 0 ? lr * (embedding.lr / head.lr) : lr;
    hidden.lr = head.lr = vectors.lr = lr;
  }

  double weight_decay() const { return muon ? muon->weight_decay : hidden.weight_decay; }
  void set_weight_decay(double decay) { (muon ? muon->weight_decay : hidden.weight_decay) = decay; }

  double momentum_at(Index step) const {
    const double last = muon.value_or(Muon{}).momentum;
    return step >= momentum_steps ? last : first_momentum + (last - first_momentum) * share(step, momentum_steps);
  }

  double weight_decay_at(Index step) const {
    return weight_decay_falls ? weight_decay() * (1 - share(step, schedule.steps)) : weight_decay();
  }

 private:
  static double share(Index step, Index steps) {
    return std::min(static_cast<double>(step) / static_cast<double>(steps), 1.0);
  }
};

/// Gives an optimizer that has both rules and no groups yet its groups, clipping and schedules.
template <Backend B>
void configure_optimizer(auto& optimizer, const std::vector<Parameter<B>>& parameters, const UpdatePlan& plan)
  requires requires { optimizer.add_group(Muon{}, parameters), optimizer.add_group(AdamW{}, parameters); }
{
  // Roles with equal rules share a group, since the order of the parameters decides how the gradient's norm rounds.
  using Group = std::pair<AdamW, std::vector<Parameter<B>>>;
  std::vector<Parameter<B>> hidden;
  std::vector<Group> rest;
  for (const Parameter<B>& parameter : parameters) {
    if (parameter.role() == Role::hidden_matrix) {
      hidden.push_back(parameter);
      continue;
    }
    const AdamW& rule = plan.adamw_for(parameter.role());
    const auto found = std::ranges::find(rest, rule, &Group::first);
    (found != rest.end() ? *found : rest.emplace_back(rule, std::vector<Parameter<B>>())).second.push_back(parameter);
  }
  auto& options = optimizer.options();
  options.max_gradient_norm = plan.max_gradient_norm;
  options.schedule = linear_schedule(plan.schedule);
  if (plan.muon) {
    options.before_step = [plan, rule = &optimizer.add_group(*plan.muon, hidden)](Index step) {
      rule->momentum = plan.momentum_at(step);
      rule->weight_decay = plan.weight_decay_at(step);
    };
  } else {
    options.before_step = [plan, rule = &optimizer.add_group(plan.hidden, hidden)](Index step) {
      rule->weight_decay = plan.weight_decay_at(step);
    };
  }
  for (const auto& [rule, members] : rest) optimizer.add_group(rule, members);
}

}  // namespace quern
