// The short ways to write tensors and their ops.
#include "support/tensors.hpp"

namespace quern::test::notation {

using Values = std::vector<float>;

TEST_CASE("comparison operators give booleans, which cannot be mistaken for a condition") {
  const Op<Cpu> op;
  const auto x = op.upload({1.0F, 2.0F, 3.0F}, {3});
  CHECK((x < 2).dtype() == DType::boolean);
  CHECK((x < 2).to_vector() == Values{1, 0, 0});
  CHECK((2 <= x).to_vector() == Values{0, 1, 1});
  CHECK((x > 4 - x).to_vector() == Values{0, 0, 1});
  CHECK((x >= 2).to_vector() == Values{0, 1, 1});
  CHECK((x == 2).to_vector() == Values{0, 1, 0});
  CHECK((x != 2).to_vector() == Values{1, 0, 1});
  auto middle = x > 1;
  middle = op.logical_and(middle, x < 3);
  CHECK((middle != (x < 3)).to_vector() == Values{1, 0, 0});
  CHECK((op.logical_not(middle) == (x > 1)).to_vector() == Values{0, 0, 1});
  const auto mask = op.select(x < 2, 0.0, -1.0);
  CHECK(mask.dtype() == DType::f32);
  CHECK(mask.to_vector() == Values{0, -1, -1});
  STATIC_CHECK_FALSE(std::is_constructible_v<bool, decltype(x < 2)>);
}

TEST_CASE("compound operators are on the tape, and change no other handle") {
  const Op<Cpu> op;
  const auto x = op.upload({1.0F, 2.0F}, {2}).tracked();
  auto y = x * 1;
  const auto earlier = y;
  y += 1;
  y *= y;
  y -= x;
  y /= 2;
  CHECK_THROWS_AS(y += op.zeros({3}), InputError);
  CHECK(y.to_vector() == Values{1.5, 3.5});
  CHECK(earlier.to_vector() == Values{1, 2});
  op.sum(y).backward();
  CHECK(x.gradient().to_vector() == Values{1.5, 2.5});
}

TEST_CASE("a reshape works out one extent, and 64-bit ids go in and come out") {
  const Op<Cpu> op;
  const std::vector<std::int64_t> ids{5, -100, 2'147'483'647, 0, 1, 2};
  const auto x = op.reshape(op.upload(ids, {6}), {-1, 2});
  CHECK(x.shape() == Shape{3, 2});
  CHECK(x.dtype() == DType::i32);
  CHECK(x.to_vector<std::int64_t>() == ids);
}

TEST_CASE("a roll that strides along its own axis changes nothing") {
  const Op<Cpu> op;
  const auto x = op.iota({2, 3}, 1);
  CHECK(op.roll(x, 1, 1, {.stride = 1, .stride_axis = -1}).to_vector() == x.to_vector());
}

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
TEST_CASE("a bare pair still means an axis and whether to keep it") {
  const Op<Cpu> op;
  const auto x = op.zeros({2, 3, 4});
  CHECK(op.sum(x, {0, 1}).shape() == Shape{1, 3, 4});
  CHECK(op.sum(x, {1, false}).shape() == Shape{2, 4});
  CHECK(op.sum(x, {.axis = 2, .keep_axis = 1}).shape() == Shape{2, 3, 1});  // NOLINT(modernize-use-bool-literals)
  CHECK(op.sum(x, {.axes = {0, 1}}).shape() == Shape{4});
  CHECK_THROWS_WITH(op.mean(x, {0, 2}), ContainsSubstring("{.axes = {0, 2}}"));
}
#pragma GCC diagnostic pop

TEST_CASE("a tensor prints its values, and only the edges of many") {
  const Op<Cpu> op;
  CHECK(op.upload({0.1F, -2.0F, INFINITY, NAN}, {2, 2}).to_string() == "[[0.1, -2],\n [inf, nan]]");
  CHECK((op.iota({2}, 0) > 0).to_string() == "[false, true]");
  CHECK(op.iota({2000}, 0).to_string() == "[0, 1, 2, ..., 1997, 1998, 1999]");
  CHECK(op.full({}, 7).to_string() == "7");
  CHECK(op.zeros({3, 0}).to_string() == "[]");
}

}  // namespace quern::test::notation
