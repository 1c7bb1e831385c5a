// The definitions for step_terms.hpp.
#pragma once

#include <algorithm>
#include <cstdint>

#include "quern/core/compiled.hpp"
#include "quern/train/metrics.hpp"
#include "quern/train/step_terms.hpp"

namespace quern::detail {

QUERN_INLINE void LossTotals::gather(const AnyRanks& ranks) {
  if (ranks.size() == 1) return;
  struct Counts {
    Total loss;
    Index tokens, names;
  };
  Counts all{};
  for (const Counts& theirs : gather_values(ranks, Counts{loss, tokens, std::ssize(terms) + std::ssize(measures)})) {
    all = {{all.loss.sum + theirs.loss.sum, all.loss.count + theirs.loss.count},
           all.tokens + theirs.tokens,
           all.names + theirs.names};
  }
  const auto packed = [](const Total& total) { return Json::array({total.sum, total.count}); };
  Json own{{"terms", Json::object()}, {"measures", Json::object()}};
  for (const auto& [name, total] : terms) own["terms"][name] = packed(total);
  for (const auto& [name, total] : measures) own["measures"][name] = packed(total);
  const auto add = [](Total& total, const Json& more) {
    total = {total.sum + more[0].get<double>(), total.count + more[1].get<Index>()};
  };
  *this = {all.loss, all.tokens};
  if (all.names == 0) return;
  // CBOR, unlike JSON's text, keeps numbers that are not finite.
  for (const std::vector<std::uint8_t>& bytes : gather_lists(ranks, Json::to_cbor(own))) {
    const Json theirs = Json::from_cbor(bytes);
    for (const auto& [name, total] : theirs["terms"].items()) add(terms[name], total);
    for (const auto& [name, total] : theirs["measures"].items()) add(measures[name], total);
  }
}

QUERN_INLINE std::map<std::string, double> LossTotals::term_means() const {
  std::map<std::string, double> means;
  for (const auto& [name, total] : terms) means[name] = total.sum / static_cast<double>(std::max<Index>(loss.count, 1));
  return means;
}

QUERN_INLINE std::map<std::string, double> LossTotals::measure_means() const {
  std::map<std::string, double> means;
  for (const auto& [name, total] : measures) {
    require(can_name_measure(name), "a measure cannot be called \"", name,
            "\", since the metrics have such a key already");
    if (total.count > 0) means[name] = total.sum / static_cast<double>(total.count);
  }
  return means;
}

}  // namespace quern::detail
