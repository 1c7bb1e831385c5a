// The gated delta rule, a recurrence whose state is one matrix for each head. Both kernels have fallbacks.
#pragma once

#include <string_view>

#include "quern/tensor/array.hpp"

namespace quern::kernel {

/// A row of `qkv` [batch, length, channels] holds `key_heads` queries, as many keys, and then each head's value.
/// Neighbouring heads share a query and a key. Both are divided by sqrt(their sum of squares + eps), and the query also
/// by sqrt(key_size). `log_decays` and `strengths` are wide [batch, length, heads].
struct DeltaRuleInputs {
  static constexpr double eps = 1e-6;
  Array qkv{}, log_decays{}, strengths{};
  Array positions{};  ///< optional i32 [batch, length]: the state is zero before a token whose position is 0 or less
  Index key_heads = 0, key_size = 0;

  Index batch() const { return qkv.shape[0]; }
  Index length() const { return qkv.shape[1]; }
  Index channels() const { return qkv.shape[2]; }
  Index heads() const { return log_decays.shape[2]; }
  Index value_size() const { return (channels() - 2 * key_heads * key_size) / heads(); }

  // Where a head's parts start in a row.
  Index query_at(Index head) const { return head / (heads() / key_heads) * key_size; }
  Index key_at(Index head) const { return key_heads * key_size + query_at(head); }
  Index value_at(Index head) const { return 2 * key_heads * key_size + head * value_size(); }
};

/// For each token, a head's state S [key size, value size] is multiplied by exp(log_decay), and then gains
/// strength * key (value - S^T key)^T. `out` [batch, length, heads * value size] is S^T query.
/// S starts from zero or from the optional wide `states` [slots, heads, key size, value size], where it is also left.
/// Sequence b has slot b, or slots[b] if the optional i32 `slots` [batch], which are distinct, are given.
struct GatedDeltaRule {
  static constexpr std::string_view name = "gated_delta_rule";
  Array out{};
  DeltaRuleInputs inputs{};
  Array states{}, slots{};
};

/// The gradients of a GatedDeltaRule without states. It computes the states again, since none are kept.
struct GatedDeltaRuleBackward {
  static constexpr std::string_view name = "gated_delta_rule_backward";
  Array qkv_gradient{}, log_decay_gradient{}, strength_gradient{}, gradient{};
  DeltaRuleInputs inputs{};
};

}  // namespace quern::kernel
