// Wrong shapes, types and axes are refused with the op's name and the operands.
#include <concepts>
#include <string>

#include "tensor/array_checks.hpp"

namespace quern::test::array_checks::errors {

/// The InputError's message, if there is one.
template <std::invocable Attempt>
std::string refusal(const Attempt& attempt) {
  try {
    attempt();
  } catch (const InputError& error) {
    return error.what();
  }
  return "accepted";
}

#define QUERN_CHECK_REFUSED(call, name, operands) \
  CHECK_THAT(refusal([&] { call; }), Catch::Matchers::StartsWith(name ": ") && ContainsSubstring(operands))

TEST_CASE("array ops refuse wrong shapes") {
  const Ops op = each_backend();
  const Value x = op.zeros({3, 4}), y = op.zeros({2, 5});
  QUERN_CHECK_REFUSED(op.add(x, y), "add", "f32[3, 4] and f32[2, 5]");
  QUERN_CHECK_REFUSED(op.less(x, y), "less", "f32[3, 4] and f32[2, 5]");
  QUERN_CHECK_REFUSED(op.logical_and(x, y), "logical_and", "f32[3, 4] and f32[2, 5]");
  QUERN_CHECK_REFUSED(op.select(y, x, x), "select", "f32[2, 5]");
  QUERN_CHECK_REFUSED(op.bitcast(op.zeros({3, 4}, i16), i32), "bitcast", "i16[3, 4] to i32");
  QUERN_CHECK_REFUSED(op.bitcast_view(op.zeros({4}, i16), i32), "bitcast", "i16[4] to i32");
  QUERN_CHECK_REFUSED(op.reshape(x, {5}), "reshape", "f32[3, 4]");
  QUERN_CHECK_REFUSED(op.broadcast(x, {3, 1}), "broadcast", "f32[3, 4] does not broadcast to [3, 1]");
  QUERN_CHECK_REFUSED(op.slice(x, 1, 2, 3), "slice", "f32[3, 4]");
  QUERN_CHECK_REFUSED(op.slice(x, 1, -1, 1), "slice", "f32[3, 4]");
  QUERN_CHECK_REFUSED(op.slice(x, 1, op.zeros({2}, i32), 1), "slice", "i32[2]");
  QUERN_CHECK_REFUSED(op.update_slice(x, y, 0, 0), "update_slice", "f32[2, 5] does not fit into f32[3, 4]");
  QUERN_CHECK_REFUSED(op.concat({x, y}, 0), "concat", "f32[3, 4] and f32[2, 5]");
  QUERN_CHECK_REFUSED(op.concat({}, 0), "concat", "nothing");
  QUERN_CHECK_REFUSED(op.interleave(x, y), "interleave", "f32[3, 4] and f32[2, 5]");
  QUERN_CHECK_REFUSED(op.take_along_axis(x, op.zeros({2, 5}, i32), 1), "take_along_axis",
                      "i32[2, 5] do not fit f32[3, 4]");
  QUERN_CHECK_REFUSED(op.scatter_add(x, op.zeros({2, 1}, i32), y, 0), "scatter_add", "f32[2, 5] at i32[2, 1]");
  QUERN_CHECK_REFUSED(op.max(op.zeros({3, 0}), {.axis = 1}), "max", "f32[3, 0]");
  QUERN_CHECK_REFUSED(op.matmul(x, y), "matmul", "f32[3, 4] by f32[2, 5]");
  QUERN_CHECK_REFUSED(op.reshape(x, {5, -1}), "reshape", "f32[3, 4]");
  QUERN_CHECK_REFUSED(op.reshape(x, {-1, -1}), "reshape", "only one extent");
  QUERN_CHECK_REFUSED(op.reshape(op.zeros({0}), {0, -1}), "reshape", "f32[0]");
  QUERN_CHECK_REFUSED(op.split(x, 1, {1, 2}), "split", "f32[3, 4]");
  QUERN_CHECK_REFUSED(op.split(x, 1, {5, -1}), "split", "f32[3, 4]");
  QUERN_CHECK_REFUSED(op.pad(x, 1, -1, 0), "pad", "use slice");
  QUERN_CHECK_REFUSED(op.top_k(x, 5, 1), "top_k", "5 of the 4");
  QUERN_CHECK_REFUSED(op.argmax(op.zeros({3, 0}), 1), "argmax", "f32[3, 0]");
  QUERN_CHECK_REFUSED(op.causal_convolution(op.zeros({1, 3, 4}), y), "causal_convolution",
                      "f32[1, 3, 4] and f32[2, 5]");
}

TEST_CASE("array ops refuse wrong types") {
  const Ops op = each_backend();
  const Value x = op.zeros({3, 4}), bytes = op.zeros({3, 4}, i8), flags = op.zeros({3, 4}, boolean);
  QUERN_CHECK_REFUSED(op.add(x, bytes), "add", "f32[3, 4] and i8[3, 4]");
  QUERN_CHECK_REFUSED(op.add(flags, flags), "add", "bool[3, 4]");
  QUERN_CHECK_REFUSED(op.add(bytes, 128), "add", "i8[3, 4]");
  QUERN_CHECK_REFUSED(op.multiply(bytes, 0.5), "multiply", "i8[3, 4]");
  QUERN_CHECK_REFUSED(op.divide(bytes, bytes), "divide", "i8[3, 4]");
  QUERN_CHECK_REFUSED(op.exp(bytes), "exp", "i8[3, 4]");
  QUERN_CHECK_REFUSED(op.bit_and(x, x), "bit_and", "f32[3, 4]");
  QUERN_CHECK_REFUSED(op.shift_left(flags, flags), "shift_left", "bool[3, 4]");
  QUERN_CHECK_REFUSED(op.select(flags, x, bytes), "select", "f32[3, 4] and i8[3, 4]");
  QUERN_CHECK_REFUSED(op.bitcast(flags, u8), "bitcast", "bool[3, 4] to u8");
  QUERN_CHECK_REFUSED(op.quantize(bytes), "quantize", "i8[3, 4]");
  QUERN_CHECK_REFUSED(op.concat({x, bytes}, 0), "concat", "f32[3, 4] and i8[3, 4]");
  QUERN_CHECK_REFUSED(op.roll(x, op.zeros({}), 0), "roll", "f32[]");
  QUERN_CHECK_REFUSED(op.take_along_axis(x, x, 0), "take_along_axis", "f32[3, 4]");
  QUERN_CHECK_REFUSED(op.sum(bytes), "sum", "i8[3, 4]");
  QUERN_CHECK_REFUSED(op.iota({3}, 0, boolean), "iota", "bool[3]");
  QUERN_CHECK_REFUSED(op.matmul(bytes, x, {.transpose_b = true}), "matmul", "i8[3, 4] and f32[3, 4]");
}

TEST_CASE("array ops refuse wrong axes") {
  const Ops op = each_backend();
  const Value x = op.zeros({3, 4});
  QUERN_CHECK_REFUSED(op.sum(x, {.axis = 2}), "sum", "[3, 4] has no axis 2");
  QUERN_CHECK_REFUSED(op.iota({3, 4}, -3), "iota", "[3, 4] has no axis -3");
  QUERN_CHECK_REFUSED(op.slice(x, 2, 0, 1), "slice", "[3, 4] has no axis 2");
  QUERN_CHECK_REFUSED(op.concat({x, x}, 2), "concat", "[3, 4] has no axis 2");
  QUERN_CHECK_REFUSED(op.take_along_axis(x, op.zeros({3, 4}, i32), 2), "take_along_axis", "[3, 4] has no axis 2");
  QUERN_CHECK_REFUSED(op.transpose(x, {0, 0}), "transpose", "axis 0 of f32[3, 4]");
  QUERN_CHECK_REFUSED(op.transpose(x, {0, 1, 2}), "transpose", "f32[3, 4]");
  QUERN_CHECK_REFUSED(op.roll(x, 1, 2), "roll", "[3, 4] has no axis 2");
  QUERN_CHECK_REFUSED(op.roll(x, 1, 1, {.stride = 1}), "roll", "f32[3, 4]");
  QUERN_CHECK_REFUSED(op.roll(x, 1, 1, {.stride_axis = 0}), "roll", "f32[3, 4]");
  QUERN_CHECK_REFUSED(op.softmax(x, 2), "softmax", "[3, 4] has no axis 2");
  QUERN_CHECK_REFUSED(op.cumsum(x, -3), "cumsum", "[3, 4] has no axis -3");
  QUERN_CHECK_REFUSED(op.sum(x, {.axes = {1, -1}}), "sum", "is named twice");
  QUERN_CHECK_REFUSED(op.mean(x, {.axis = 0, .axes = {1}}), "mean", "not both");
}

TEST_CASE("array ops refuse operands that are missing") {
  const Ops op = each_backend();
  QUERN_CHECK_REFUSED(op.add(op.zeros({3}), Value()), "add", "undefined");
  QUERN_CHECK_REFUSED(op.roll(Value(), op.zeros({}, i32), 0), "roll", "undefined");
  QUERN_CHECK_REFUSED(op.add(1, 2), "add", "two constants");
}

TEST_CASE("array ops refuse numbers that are out of range") {
  const Ops op = each_backend();
  const Value x = op.zeros({3, 4}), labels = op.zeros({3}, i32);
  QUERN_CHECK_REFUSED(op.dropout(x, 1.5), "dropout", "1.5");
  QUERN_CHECK_REFUSED(op.random_bernoulli({3}, nan), "random_bernoulli", "nan");
  QUERN_CHECK_REFUSED(op.pad(labels, 0, 1, 1, 0.5), "pad", "cannot hold 0.5");
  QUERN_CHECK_REFUSED(op.upload(std::vector<std::int64_t>{1, Index{1} << 31}, {2}), "upload",
                      "element 1 is 2147483648");
  QUERN_CHECK_REFUSED(op.linear_log_probabilities(x, x, labels, {.temperature = 0}), "linear_log_probabilities",
                      "temperature");
  QUERN_CHECK_REFUSED(op.linear_cross_entropy(x, x, labels, {.cap = -1}), "linear_cross_entropy", "cap");
}

#undef QUERN_CHECK_REFUSED

}  // namespace quern::test::array_checks::errors
