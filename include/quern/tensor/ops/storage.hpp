// Op's members that make tensors, move their elements, and hand them to kernels and to the tape.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#include "quern/tensor/ops/interface.hpp"
#include "quern/tensor/ops/shapes.hpp"

namespace quern {

template <Backend B>
Tensor<B> Op<B>::empty(const Shape& shape, DType dtype) const {
  detail::require(backend_->supports(dtype), "the ", B::name, " backend has no type ", dtype);
  return {*backend_, {backend_->allocate(dtype, shape), dtype, shape}};
}

template <Backend B>
Tensor<B> Op<B>::full(const Shape& shape, double value, DType dtype) const {
  detail::require(detail::can_hold(dtype, value), "full: ", dtype, shape, " cannot hold ", value);
  Tensor out = empty(shape, dtype);
  run(kernel::Fill{out.array_, value});
  return out;
}

template <Backend B>
Tensor<B> Op<B>::iota(const Shape& shape, int axis, DType dtype) const {
  axis = detail::resolve_axis("iota", shape, axis);
  detail::require(dtype != DType::boolean, "iota: ", dtype, shape, " cannot count");
  detail::require(shape[axis] <= std::numeric_limits<std::int32_t>::max(), "iota: axis ", axis, " of ", shape,
                  " is too long for 32 bits");
  Tensor out = empty(shape, dtype);
  run(kernel::Iota{out.array_, axis});
  return out;
}

template <Backend B>
template <ElementRange Values>
Tensor<B> Op<B>::upload(const Values& values, const Shape& shape) const {
  const std::span elements(std::ranges::data(values), std::ranges::size(values));
  detail::require(std::ssize(elements) == shape.size(), "upload: ", elements.size(), " values do not fill ", shape);
  return upload_bytes(std::as_bytes(elements), shape, dtype_of<std::ranges::range_value_t<Values>>);
}

template <Backend B>
template <std::ranges::contiguous_range Ids>
  requires WideId<std::ranges::range_value_t<Ids>>
Tensor<B> Op<B>::upload(const Ids& ids, const Shape& shape) const {
  std::vector<std::int32_t> narrow;
  narrow.reserve(std::ranges::size(ids));
  for (const auto id : ids) {
    detail::require(std::in_range<std::int32_t>(id), "upload: element ", narrow.size(), " is ", id,
                    ", which does not fit the i32 that holds a 64-bit id");
    narrow.push_back(static_cast<std::int32_t>(id));
  }
  return upload(narrow, shape);
}

template <Backend B>
Tensor<B> Op<B>::upload_bytes(std::span<const std::byte> bytes, const Shape& shape, DType dtype) const {
  detail::require(std::ssize(bytes) == bytes_of(dtype, shape.size()), "upload_bytes: ", dtype, shape, " takes ",
                  bytes_of(dtype, shape.size()), " bytes, not ", bytes.size());
  Tensor out = empty(shape, dtype);
  backend_->write(out.array_, bytes.data());
  return out;
}

template <Backend B>
template <HostElement T>
std::vector<T> Op<B>::download(const Tensor& x) const {
  if constexpr (std::same_as<T, bool>) {
    const auto flags = download<std::uint8_t>(as("download", x, DType::boolean));
    return {flags.begin(), flags.end()};
  } else if constexpr (WideId<T>) {
    detail::require(!is_float(x.dtype()), "download: 64-bit ids come from integers, not ", x);
    const auto exact = download<double>(x);
    return {exact.begin(), exact.end()};
  } else {
    if constexpr (std::same_as<T, double>) {
      // Widened on the host, since few backends have f64.
      const auto widen = [](const auto& narrow) { return std::vector<double>(narrow.begin(), narrow.end()); };
      if (x.dtype() == DType::u32) return widen(download<std::uint32_t>(x));
      if (!is_float(x.dtype())) return widen(download<std::int32_t>(x));
      if (x.dtype() != DType::f64) return widen(download<float>(x));
    }
    const Array source = input("download", as("download", x.detached(), dtype_of<T>));
    std::vector<T> values(source.size());
    backend_->read(source, reinterpret_cast<std::byte*>(values.data()));
    return values;
  }
}

template <Backend B>
std::vector<std::byte> Op<B>::download_bytes(const Tensor& x) const {
  const Array source = input("download_bytes", x);
  std::vector<std::byte> bytes(source.bytes());
  backend_->read(source, bytes.data());
  if (x.dtype() == DType::i4 && x.size() % 2 == 1) bytes.back() &= std::byte{0x0F};  // no kernel owes the spare nibble
  return bytes;
}

template <Backend B>
template <detail::OneOf<std::byte, const std::byte> Byte>
Tensor<B> Op<B>::borrow_bytes(std::span<Byte> bytes, const Shape& shape, DType dtype) const
  requires BorrowingBackend<B>
{
  detail::require(backend_->supports(dtype), "the ", B::name, " backend has no type ", dtype);
  detail::require(std::ssize(bytes) == bytes_of(dtype, shape.size()), "borrow: ", dtype, shape, " takes ",
                  bytes_of(dtype, shape.size()), " bytes, not ", bytes.size());
  detail::require(reinterpret_cast<std::uintptr_t>(bytes.data()) % bytes_of(dtype, 1) == 0,
                  "borrow: the memory is not aligned for ", dtype, "; upload a copy instead");
  Tensor out(*backend_, {backend_->borrow(const_cast<std::byte*>(bytes.data()), dtype, shape), dtype, shape});
  out.array_.buffer->access = std::is_const_v<Byte> ? Buffer::Access::borrowed_read_only : Buffer::Access::borrowed;
  return out;
}

template <Backend B>
template <ElementRange Values>
Tensor<B> Op<B>::borrow(Values&& values, const Shape& shape) const
  requires BorrowingBackend<B> && std::ranges::borrowed_range<Values>
{
  const std::span elements(std::ranges::data(values), std::ranges::size(values));
  using T = typename decltype(elements)::element_type;
  detail::require(std::ssize(elements) == shape.size(), "borrow: ", elements.size(), " values do not fill ", shape);
  if constexpr (std::is_const_v<T>) {
    return borrow_bytes(std::as_bytes(elements), shape, dtype_of<T>);
  } else {
    return borrow_bytes(std::as_writable_bytes(elements), shape, dtype_of<T>);
  }
}

template <Backend B>
template <DenseMatrix Matrix>
Tensor<B> Op<B>::borrow(Matrix& matrix) const
  requires BorrowingBackend<B>
{
  const Index rows = matrix.rows();
  const Index columns = matrix.cols();
  const auto has_strides = [&](Index down, Index across) {
    return (rows <= 1 || matrix.rowStride() == down) && (columns <= 1 || matrix.colStride() == across);
  };
  detail::require(has_strides(columns, 1) || has_strides(1, rows), "borrow: the ", rows, " x ", columns,
                  " matrix has gaps between its elements, as a block of a larger one has; copy it first");
  Tensor out = borrow(std::span(matrix.data(), rows * columns), {rows, columns});
  out.column_major_ = !has_strides(columns, 1);
  return out;
}

template <Backend B>
void Op<B>::assign(const Tensor& target, const Tensor& source) const {
  check("assign", target, source);
  detail::require(target.shape() == source.shape(), "assign: ", source, " does not have the shape of ", target);
  const Array from = input("assign", source);
  modify("assign", target, [&](const Array& to) {
    if (to.buffer != from.buffer) run(kernel::Cast{to, from});
  });
}

template <Backend B>
template <std::invocable<const Array&> Write>
void Op<B>::modify(std::string_view name, const Tensor& target, const Write& write) const {
  check(name, target);
  detail::require(target.array_.buffer->access != Buffer::Access::borrowed_read_only, name, ": ", target,
                  " borrows const memory, so it cannot be changed");
  const Array dense = input(name, target);
  ++target.array_.buffer->version;
  target.array_.buffer->rounded.reset();
  write(dense);
  if (!target.column_major_) return;
  run(kernel::Transpose{{target.array_.buffer, dense.dtype, {dense.shape[1], dense.shape[0]}}, dense, {1, 0}});
}

template <Backend B>
Array Op<B>::input(std::string_view name, const Tensor& x) const {
  check(name, x);
  if (!x.column_major_) return x.array_;
  Array dense = empty(x.shape(), x.dtype()).array_;
  run(kernel::Transpose{dense, {x.array_.buffer, x.dtype(), {x.shape()[1], x.shape()[0]}}, {1, 0}});
  return dense;
}

template <Backend B>
template <std::invocable<Backward<B>&> Rule>
Tensor<B> Op<B>::record(std::string_view name, Tensor result, const std::vector<Tensor>& inputs, Rule rule) const {
  if (is_float(result.dtype()) && std::any_of(inputs.begin(), inputs.end(), [&](auto& x) { return records(x); })) {
    detail::require(!name.empty(), "record: an op needs a name");
    detail::Tape<B>::record(name, result, inputs, std::move(rule));
  }
  return result;
}

template <Backend B>
void Op<B>::check_one(std::string_view name, const Tensor& x) const {
  detail::require(static_cast<bool>(x), name, ": an operand is undefined");
  detail::require(x.backend_ == backend_, name, ": ", x, " belongs to another ", B::name,
                  " object; give the same backend to every op, model and optimizer");
}

/// Storage for a result: the candidate's own, if no one else can see it change.
template <Backend B>
Tensor<B> Op<B>::reuse(const Tensor& candidate, const Shape& shape, DType dtype) const {
  const Array& array = candidate.array_;
  const bool is_free = array.buffer.use_count() == 1 && array.buffer->access == Buffer::Access::owned;
  if (!is_free || array.shape != shape || array.dtype != dtype) return empty(shape, dtype);
  array.buffer->rounded.reset();
  return {*backend_, array};
}

/// A cast that does not copy if the type is right already.
template <Backend B>
Tensor<B> Op<B>::as(std::string_view name, const Tensor& x, DType dtype) const {
  check(name, x);
  return x.dtype() == dtype ? x : cast(x, dtype);
}

template <Backend B>
Tensor<B> Op<B>::as_indices(std::string_view name, const Tensor& indices) const {
  check(name, indices);
  detail::require(is_integer(indices.dtype()), name, ": indices must be integers, not ", indices);
  if (indices.dtype() != DType::u32) return as(name, indices, DType::i32);
  return cast(minimum(indices, std::numeric_limits<std::int32_t>::max()),
              DType::i32);  // a wrap would bring it in range
}

template <Backend B>
Tensor<B> Op<B>::as_offset(std::string_view name, const Tensor& offset) const {
  detail::require(offset && offset.size() == 1 && is_integer(offset.dtype()), name,
                  ": an offset must be one integer, not ", offset);
  return reshape(as_indices(name, offset), {});
}

}  // namespace quern
