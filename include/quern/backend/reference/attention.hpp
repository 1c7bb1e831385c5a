// Attention, one query at a time, and the ring cache.
#pragma once

#include <algorithm>
#include <vector>

#include "quern/backend/reference/layers.hpp"

namespace quern::detail::reference {

/// One head of one query that is not padding. Places are offsets into the flat arrays.
struct AttendedQuery {
  Index place = 0;
  Index sum_place = 0;
  std::vector<Index> key_places{};
  std::vector<double> weights{};
  double log_sum_exp = 0;
};

template <std::invocable<const AttendedQuery&> Visit>
void for_each_query(const kernel::Attention& work, const Visit& visit) {
  const auto queries = load_all(work.queries);
  const auto keys = load_all(work.keys);
  const kernel::AttentionMask& mask = work.mask;
  const Index rows = work.queries.shape[1];
  const Index heads = work.queries.shape[2];
  const Index size = work.queries.shape[3];
  const Index capacity = work.keys.shape[1];
  const Index kv_heads = work.keys.shape[2];
  for (Index token = 0; token < work.queries.shape[0] * rows; ++token) {
    const Index sequence = token / rows;
    const Index length = mask.lengths ? load_integer(mask.lengths, sequence) : rows;
    const Index ring = mask.slots ? load_integer(mask.slots, sequence) : sequence;
    const Index position = token % rows + (mask.cached ? length - rows : 0);
    if (position < 0 || position >= length) continue;
    Index reach = mask.window > 0 ? std::min(position, mask.window - 1) : position;
    if (mask.positions) reach = std::clamp<Index>(load_integer(mask.positions, token), 0, reach);

    for (Index head = 0; head < heads; ++head) {
      AttendedQuery query{(token * heads + head) * size, (sequence * heads + head) * rows + token % rows};
      for (Index key = position - reach; key <= position; ++key) {
        const Index place = ((ring * capacity + key % capacity) * kv_heads + head / (heads / kv_heads)) * size;
        query.key_places.push_back(place);
        query.weights.push_back(work.scale * dot(&queries[query.place], &keys[place], size));
      }
      query.log_sum_exp = softmax(query.weights);
      visit(query);
    }
  }
}

inline void execute(const kernel::Attention& work) {
  const Index size = work.queries.shape[3];
  const auto values = load_all(work.values);
  std::vector<double> out(work.out.size());
  std::vector<double> sums(work.out.size() / size);
  for_each_query(work, [&](const AttendedQuery& query) {
    sums[query.sum_place] = query.log_sum_exp;
    for (std::size_t k = 0; k < query.weights.size(); ++k) {
      for (Index i = 0; i < size; ++i) out[query.place + i] += query.weights[k] * values[query.key_places[k] + i];
    }
  });
  store_all(work.out, out);
  store_all(work.log_sum_exp, sums);
}

inline void execute(const kernel::AttentionBackward& work) {
  const Index size = work.gradient.shape[3];
  const auto queries = load_all(work.forward.queries);
  const auto keys = load_all(work.forward.keys);
  const auto values = load_all(work.forward.values);
  const auto gradient = load_all(work.gradient);
  std::vector<double> query_gradient(queries.size());
  std::vector<double> key_gradient(keys.size());
  std::vector<double> value_gradient(keys.size());
  for_each_query(work.forward, [&](const AttendedQuery& query) {
    std::vector<double> pulls;  // the gradient of each weight
    pulls.reserve(query.key_places.size());
    for (const Index place : query.key_places) pulls.push_back(dot(&gradient[query.place], &values[place], size));
    const double mean_pull = dot(pulls.data(), query.weights.data(), std::ssize(pulls));
    for (std::size_t k = 0; k < pulls.size(); ++k) {
      const double score_gradient = query.weights[k] * (pulls[k] - mean_pull) * work.forward.scale;
      for (Index i = 0; i < size; ++i) {
        query_gradient[query.place + i] += score_gradient * keys[query.key_places[k] + i];
        key_gradient[query.key_places[k] + i] += score_gradient * queries[query.place + i];
        value_gradient[query.key_places[k] + i] += query.weights[k] * gradient[query.place + i];
      }
    }
  });
  store_all(work.query_gradient, query_gradient);
  store_all(work.key_gradient, key_gradient);
  store_all(work.value_gradient, value_gradient);
}

inline void execute(const kernel::UpdateCache& work) {
  for_each_element(work.update, [&](Index at, const Coordinates& place) {
    const Index position = load_integer(work.lengths, place.along[0]) - work.update.shape[1] + place.along[1];
    if (position < 0) return;
    const Index ring = work.slots ? load_integer(work.slots, place.along[0]) : place.along[0];
    store(work.cache, place.with(0, ring).with(1, position % work.cache.shape[1]).in(work.cache),
          load(work.update, at));
  });
}

/// The same attention, over copies of the pages as rings.
inline kernel::Attention over_rings(const kernel::PagedAttention& work) {
  kernel::Attention plain = work.attention;
  for (Array* array : {&plain.keys, &plain.values}) {
    const Array pool = *array;
    const Index page = pool.shape.product(1, 4);
    *array =
        host_array(pool.dtype, pool.shape.with(0, work.pages.shape[0]).with(1, work.pages.shape[1] * pool.shape[1]));
    for (Index at = 0; at < array->size(); ++at)
      store(*array, at, load(pool, load_integer(work.pages, at / page) * page + at % page));
  }
  return plain;
}

inline void execute(const kernel::PagedAttention& work) { execute(over_rings(work)); }

inline void execute(const kernel::UpdatePages& work) {
  const Index page_tokens = work.pool.shape[1], width = work.pages.shape[1];
  for_each_element(work.update, [&](Index at, const Coordinates& place) {
    const Index position = load_integer(work.lengths, place.along[0]) - work.update.shape[1] + place.along[1];
    if (position < 0) return;
    const Index page = load_integer(work.pages, place.along[0] * width + position / page_tokens % width);
    store(work.pool, place.with(0, page).with(1, position % page_tokens).in(work.pool), load(work.update, at));
  });
}

}  // namespace quern::detail::reference
