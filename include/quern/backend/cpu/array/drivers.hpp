// The loops that spread an array op over threads and blocks. They are compiled once, whatever the op and types, which
// leaves each op little more than its innermost loop.
#pragma once

#include <algorithm>
#include <bit>
#include <concepts>
#include <span>

#include "quern/backend/cpu/array/view.hpp"
#include "quern/backend/cpu/context.hpp"

namespace QUERN_CPU_NAMESPACE::arrays {

/// A reference to a function object. Unlike std::function it never allocates, and costs the compiler next to nothing.
template <Plain... Arguments>
class Callback {
 public:
  template <std::invocable<Arguments...> Function>
  Callback(const Function& function)
      : function_(&function), call_([](const void* erased, Arguments... arguments) {
          (*static_cast<const Function*>(erased))(arguments...);
        }) {}

  void operator()(Arguments... arguments) const { call_(function_, arguments...); }

 private:
  const void* function_;
  void (*call_)(const void*, Arguments...);
};

/// Calls body(first, count) on parts of `total` items, each of `grain` items but the last, in parallel.
[[gnu::noinline]] inline void in_parts(Context& context, Index total, Index grain, Callback<Index, Index> body) {
  if (total > grain) {
    for_each_range(context, total, grain, [&](Index first, Index last, int) { body(first, last - first); });
  } else if (total > 0) {
    body(0, total);
  }
}

/// The elements that make a task of plain copying.
constexpr Index copy_grain(DType dtype) { return task_elements * 32 / bits_of(dtype); }

/// Streams `count` elements, as they are stored, to their place in `target`. It must start on a whole byte.
inline void stream_to(const Elements& target, Index first, Index count, const std::byte* stored) {
  stream(stored, bytes_of(target.dtype, count), target.data + bytes_of(target.dtype, first));
}

/// Fills an array by calls of make(first, count, target), which writes that many unpacked elements.
[[gnu::noinline]] inline void produce(Context& context, const Array& out, Callback<Index, Index, std::byte*> make) {
  const Elements target(out);
  const bool streams = outgrows_cache(out.bytes());
  in_parts(context, out.size(), copy_grain(out.dtype), [&](Index first, Index count) {
    if (!target.packed() && !streams) return make(first, count, target.address(first));
    const Index capacity = block_elements * word_bytes / target.width;
    Block unpacked, packed;
    for (Index at = first; at < first + count; at += capacity) {
      const Index length = std::min(capacity, first + count - at);
      make(at, length, unpacked.bytes);
      if (!streams) {
        target.write(at, length, unpacked.bytes);
        continue;
      }
      if (target.packed()) Elements(packed.bytes, target.dtype).write(0, length, unpacked.bytes);
      stream_to(target, at, length, target.packed() ? packed.bytes : unpacked.bytes);
    }
    if (streams) finish_streams();
  });
}

/// Computes each element of an array from the same element of some views, all as words. The array may be one of them.
class Map {
 public:
  static constexpr int max_inputs = 8;

  /// A block of work: whole vectors, which cover the `count` elements from `first`.
  struct Step {
    Index first, count;
    const std::byte* inputs[max_inputs];
    std::byte* output;
  };

  /// The output is written as `dtype`, which has the width of its own type. The views must outlive this object.
  Map(Context& context, const Array& out, DType dtype, std::span<const View> inputs)
      : context_(context),
        out_(host_data(out), dtype),
        size_(out.size()),
        inputs_(inputs),
        streams_(outgrows_cache(out.bytes())) {
    for (const View& input : inputs) streams_ = streams_ && input.data() != out_.data;
  }

  [[gnu::noinline]] void operator()(Callback<const Step*> compute) const {
    // 1 is in the fast range of every function, so that unused lanes cost nothing.
    constexpr auto padding = std::bit_cast<std::uint32_t>(1.0F);
    in_parts(context_, size_, task_elements, [&](Index first, Index count) {
      Block blocks[max_inputs], result;
      Step step{};
      for (step.first = first; step.first < first + count; step.first += block_elements) {
        step.count = std::min(block_elements, first + count - step.first);
        for (std::size_t i = 0; i < inputs_.size(); ++i) {
          if (step.first > first && inputs_[i].is_constant()) continue;
          step.inputs[i] = inputs_[i].words(step.first, step.count, blocks[i], padding);
        }

        const bool direct = out_.width == word_bytes && step.count % lanes == 0 && !streams_;
        step.output = direct ? out_.address(step.first) : result.bytes;
        context_.read_ahead.step();
        compute(&step);
        if (!direct) write(step.first, step.count, result);
      }
      if (streams_) finish_streams();
    });
  }

  template <WordVector V, std::invocable<V> Function>
  void unary(Function function) const {
    (*this)([function](const Step* step) {
      const std::byte* x = step->inputs[0];
      for_each_output(step->output, step->count, [=](Index at) { return function(load_next<V>(x + at)); });
    });
  }

  template <WordVector V, std::invocable<V, V> Function>
  void binary(Function function) const {
    (*this)([function](const Step* step) {
      const std::byte *a = step->inputs[0], *b = step->inputs[1];
      for_each_output(step->output, step->count,
                      [=](Index at) { return function(load_next<V>(a + at), load_next<V>(b + at)); });
    });
  }

  /// Stores vector_at(byte offset) until `count` words are covered.
  template <std::invocable<Index> VectorAt>
  [[gnu::flatten]] static void for_each_output(std::byte* output, Index count, VectorAt vector_at) {
    const Index bytes = count * word_bytes;
    for (Index at = 0; at < bytes; at += sizeof(Words)) store(output + at, vector_at(at));
  }

 private:
  void write(Index first, Index count, const Block& words) const {
    if (!streams_) return out_.write_words(first, count, words.bytes);
    if (out_.width == word_bytes) return stream_to(out_, first, count, words.bytes);
    Block stored;
    Elements(stored.bytes, out_.dtype).write_words(0, count, words.bytes);
    stream_to(out_, first, count, stored.bytes);
  }

  Context& context_;
  Elements out_;
  Index size_;
  std::span<const View> inputs_;
  bool streams_;
};

}  // namespace QUERN_CPU_NAMESPACE::arrays
