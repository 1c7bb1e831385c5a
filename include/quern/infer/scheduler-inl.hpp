// The definitions for scheduler.hpp.
#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

#include "quern/core/compiled.hpp"
#include "quern/infer/scheduler.hpp"

namespace quern::detail {

QUERN_INLINE Scheduler::Scheduler(std::unique_ptr<Reader> reader, SchedulerLimits limits)
    : reader_(std::move(reader)), limits_(std::move(limits)), revision_(reader_->revision()) {}

QUERN_INLINE void Scheduler::step() {
  for (Sequence& sequence : running) sequence.ask_whether_to_stop();
  retire(running);
  forget_if_stale();
  admit();
  run(prefill_group());
  forget_if_stale();  // A callback may have swapped the adapter.
  run(decode_group());
  retire(running);
}

QUERN_INLINE void Scheduler::forget() {
  for (Index slot = 0; slot < std::ssize(held_); ++slot) held_[slot].resize(reader_->rewind(slot, 0));
}

QUERN_INLINE void Scheduler::forget_if_stale() {
  if (reader_->revision() == revision_) return;
  revision_ = reader_->revision();
  forget();
}

QUERN_INLINE Index Scheduler::unread(const Sequence& sequence) const {
  return sequence.finished() ? 0 : std::ssize(sequence.visible()) - std::ssize(held_[sequence.slot]);
}

QUERN_INLINE Index Scheduler::piece(const Sequence& sequence) const {
  // A chat's next prompt may differ in the last tokens of this one, such as an opening of reasoning that the template
  // drops from earlier turns. They get a pass of their own, so that there is a snapshot before them.
  constexpr Index tail = 16;
  const bool holds_back = reader_->needs_snapshots() && !sequence.started() && unread(sequence) > 2 * tail;
  const Index length = std::min(unread(sequence) - (holds_back ? tail : 0), limits_.chunk);
  return held_[sequence.slot].empty() ? length : reader_->unpadded(length);
}

QUERN_INLINE Index Scheduler::shared_start(Index slot, const Sequence& sequence) const {
  const std::span<const TokenId> ids = sequence.visible();
  if (!reader_->serves(slot, std::ssize(ids))) return 0;
  return std::mismatch(ids.begin(), ids.end() - 1, held_[slot].begin(), held_[slot].end()).first - ids.begin();
}

QUERN_INLINE void Scheduler::rewind_for(const Sequence& sequence) {
  held_[sequence.slot].resize(reader_->rewind(sequence.slot, shared_start(sequence.slot, sequence)));
}

QUERN_INLINE Index Scheduler::choose_slot(const Sequence& sequence) {
  Index best = -1;
  for (Index slot = 0; slot < std::ssize(held_); ++slot) {
    if (std::any_of(running.begin(), running.end(), [&](const Sequence& other) { return other.slot == slot; }))
      continue;
    if (best < 0 || shared_start(slot, sequence) > shared_start(best, sequence)) best = slot;
  }
  if (best < 0) held_.emplace_back();
  return best < 0 ? std::ssize(held_) - 1 : best;
}

QUERN_INLINE void Scheduler::copy_best_start(const Sequence& sequence) {
  constexpr Index worth_a_copy = 16;
  if (reader_->needs_snapshots()) return;  // The copy could not be rewound to where the two part.
  Index best = sequence.slot, most = shared_start(best, sequence) + worth_a_copy;
  for (const Sequence& other : running) {
    if (shared_start(other.slot, sequence) < most) continue;
    best = other.slot;
    most = shared_start(best, sequence) + 1;
  }
  if (best == sequence.slot) return;
  held_[sequence.slot].clear();  // as the slot will be, if memory runs out
  reader_->fork(best, sequence.slot);
  held_[sequence.slot] = held_[best];
}

QUERN_INLINE bool Scheduler::are_twins(const Sequence& a, const Sequence& b) {
  return &a != &b && !a.started() && !b.started() && !a.finished() && !b.finished() &&
         std::ranges::equal(a.visible(), b.visible());
}

QUERN_INLINE bool Scheduler::waits_for_twin(const Sequence& sequence) const {
  for (auto other = running.begin(); !sequence.started() && &*other != &sequence; ++other) {
    if (are_twins(*other, sequence)) return true;
  }
  return false;
}

QUERN_INLINE void Scheduler::start_twins(const Sequence& sequence, std::span<const float> logits) {
  std::vector<float> copy;
  for (Sequence& twin : running) {
    if (!are_twins(sequence, twin)) continue;
    reader_->fork(sequence.slot, twin.slot);
    held_[twin.slot] = held_[sequence.slot];
    twin.result.reused_tokens = twin.result.prompt_tokens;
    copy.assign(logits.begin(), logits.end());
    advance(twin, copy);
  }
}

QUERN_INLINE void Scheduler::admit() {
  for (Sequence& sequence : waiting) sequence.ask_whether_to_stop();
  retire(waiting);
  // Growing copies the cache, so it makes room for the likely length at once. A reply may be far below its limit.
  constexpr Index likely_reply = 512;
  Index tokens = 0;
  while (!waiting.empty() && std::ssize(running) < limits_.slots) {
    Sequence& sequence = waiting.front();
    sequence.slot = choose_slot(sequence);
    running.splice(running.end(), waiting, waiting.begin());
    if (!waits_for_twin(sequence)) copy_best_start(sequence);
    rewind_for(sequence);
    sequence.result.reused_tokens = std::ssize(held_[sequence.slot]);
    tokens = std::max(tokens, sequence.result.prompt_tokens + std::min(sequence.tokens_left(), likely_reply));
  }
  if (tokens > 0) reader_->reserve(std::ssize(held_), std::min(round_up(tokens, 32), limits_.context));
}

QUERN_INLINE Scheduler::Group Scheduler::prefill_group() {
  Group group;
  Index longest = 0, tokens = 0;
  Index fixed = 0;  // A sequence that has begun cannot be padded, so its feed sets the length.
  for (Sequence& sequence : running) {
    if (unread(sequence) <= 1 || waits_for_twin(sequence)) continue;
    const Index length = piece(sequence);
    const Index padded = std::max(longest, length);
    const Index rows = padded * (std::ssize(group) + 1);
    const bool begun = !held_[sequence.slot].empty();
    if ((begun && length < padded) || (fixed > 0 && fixed < padded)) continue;
    if (rows > limits_.chunk || 3 * (tokens + length) < 2 * rows) continue;
    group.push_back(&sequence);
    longest = padded;
    tokens += length;
    if (begun) fixed = length;
  }
  return group;
}

QUERN_INLINE Scheduler::Group Scheduler::decode_group() {
  Group group;
  for (Sequence& sequence : running) {
    if (unread(sequence) == 1 && !waits_for_twin(sequence)) group.push_back(&sequence);
  }
  return group;
}

QUERN_INLINE void Scheduler::run(const Group& group) {
  if (group.empty()) return;
  const auto start = std::chrono::steady_clock::now();
  std::vector<CacheFeed> feeds;
  std::vector<double*> clocks;
  Index outputs = 0;
  for (Sequence* sequence : group) {
    const auto ids = sequence->visible().last(unread(*sequence));
    const Index length = piece(*sequence);
    feeds.push_back({sequence->slot, ids.first(length), length == std::ssize(ids) ? 1 : 0, std::ssize(ids) - length});
    clocks.push_back(sequence->started() ? &sequence->result.decode_seconds : &sequence->result.prefill_seconds);
    outputs += feeds.back().outputs;
  }
  logits_.resize(std::max<Index>(std::ssize(logits_), outputs * limits_.vocab));
  try {
    for (const Sequence* sequence : group) {
      if (!sequence->started()) reader_->snapshot(sequence->slot);
    }
    reader_->read(feeds, std::span(logits_).first(outputs * limits_.vocab));
    for (const CacheFeed& feed : feeds)
      held_[feed.slot].insert(held_[feed.slot].end(), feed.ids.begin(), feed.ids.end());
    for (Index i = 0, row = 0; i < std::ssize(group); ++i) {
      if (feeds[i].outputs == 0) continue;
      const std::span<float> logits = std::span(logits_).subspan(row++ * limits_.vocab, limits_.vocab);
      if (!group[i]->started()) start_twins(*group[i], logits);
      advance(*group[i], logits);
    }
  } catch (...) {
    forget();  // Some layers may lack the new tokens, and some sequences have lost their logits.
    throw;
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  for (double* seconds : clocks) *seconds += elapsed.count();
}

QUERN_INLINE void Scheduler::advance(Sequence& sequence, std::span<float> logits) {
  if (sequence.finished()) return;  // Another's callback has cancelled it.
  for (const TokenId id : limits_.gaps) logits[id] = no_logit;
  sequence.advance(logits);
  const bool was_cut = sequence.fit(limits_.context, reader_->kept_of(limits_.context));
  if (was_cut || !reader_->serves(sequence.slot, std::ssize(sequence.visible()))) rewind_for(sequence);
}

QUERN_INLINE void Scheduler::retire(std::list<Sequence>& sequences) {
  for (auto at = sequences.begin(); at != sequences.end();) {
    if (!at->finished()) {
      ++at;
      continue;
    }
    at->close();
    finished.push_back(std::move(at->result));
    at = sequences.erase(at);
  }
}

}  // namespace quern::detail
