// Layers that differ from the rest at a fixed period.
#pragma once

#include <algorithm>
#include <vector>

#include "quern/models/families/config.hpp"

namespace quern::detail {

/// The last layer of each period.
inline std::vector<Index> every_nth_layer(Index layers, Index period) {
  std::vector<Index> chosen;
  for (Index layer = period - 1; layer < layers; layer += period) chosen.push_back(layer);
  return chosen;
}

/// Numbers among `others` that are no layer's are passed over.
inline std::vector<Index> all_layers_but(Index layers, std::vector<Index> others) {
  std::ranges::sort(others);
  std::vector<Index> chosen = every_nth_layer(layers, 1);
  std::erase_if(chosen, [&](Index layer) { return std::ranges::binary_search(others, layer); });
  return chosen;
}

/// The recurrent layers of a hybrid, which has attention at this period, and at least once.
inline std::vector<Index> between_attention_layers(Index layers, Index period) {
  return all_layers_but(layers, every_nth_layer(layers, std::min(period, layers)));
}

/// The period at which layers have full attention; 0 if they follow none.
inline Index window_period(const DecoderConfig& config) {
  Index period = 1;
  while (period <= config.layers && config.window_of(period - 1) > 0) ++period;
  for (Index layer = 0; layer < config.layers; ++layer) {
    if ((config.window_of(layer) == 0) != ((layer + 1) % period == 0)) return 0;
  }
  return period;
}

}  // namespace quern::detail
