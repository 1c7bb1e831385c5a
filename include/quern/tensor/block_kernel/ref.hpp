// What a block kernel reads and writes: a reference to a block, or to a part of one.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/tensor/ops/conversion.hpp"
#include "quern/tensor/ops/interface.hpp"
#include "quern/tensor/ops/shapes.hpp"

namespace quern {
namespace detail {

/// The contents of one block. A write replaces the tensor, so what was read earlier keeps its value.
template <Backend B>
struct BlockCell {
  Op<B> op;
  std::string_view kernel;
  Shape shape;
  DType dtype;
  bool is_writable;
  std::uint64_t start = op.backend().tape_state().clock;
  Tensor<B> value{};  // undefined for zeros

  const Tensor<B>& contents() {
    if (!value) value = op.zeros(shape, dtype);
    return value;
  }
};

}  // namespace detail

/// A block of an input, an output or scratch. Copies, slices and views all refer to the same elements.
template <Backend B>
class Ref {
 public:
  explicit Ref(std::shared_ptr<detail::BlockCell<B>> cell)
      : cell_(std::move(cell)), shape_(cell_->shape), dtype_(cell_->dtype) {}

  const Shape& shape() const { return shape_; }
  DType dtype() const { return dtype_; }

  /// The elements as they are now.
  Tensor<B> read() const {
    Tensor<B> value = cell_->contents();
    for (const View& view : views_) value = through(view, value);
    return value;
  }

  /// Takes a constant, or a tensor of the same type that broadcasts to the shape.
  void write(Operand<B> operand) const {
    const Op<B>& op = cell_->op;
    Tensor<B> value = operand.constant ? op.full(shape_, *operand.constant, dtype_) : std::move(operand.tensor);
    check_write(value);
    value = value.detached();
    if (value.shape() != shape_) value = op.broadcast(value, shape_);
    if (!views_.empty()) cell_->contents();
    cell_->value = replaced(std::move(cell_->value), 0, std::move(value));
  }

  /// Adds to the elements, as `write(read() + operand)` does.
  void add(Operand<B> operand) const {
    if (!operand.constant) check_write(operand.tensor);
    write(cell_->op.add(std::move(operand), read()));
  }

  Ref slice(int axis, Index start, Index length) const { return sliced(axis, start, {}, length); }
  /// The offset is an integer scalar on the backend, and is clamped into range.
  Ref slice(int axis, const Tensor<B>& offset, Index length) const { return sliced(axis, 0, offset, length); }

  /// The same bits as another type, packed as by Op::bitcast.
  Ref as(DType dtype) const {
    Ref view = *this;
    view.shape_ = detail::bitcast_shape(shape_, dtype_, dtype);
    view.dtype_ = dtype;
    view.views_.push_back({.dtype = dtype});
    return view;
  }

 private:
  /// A slice, or with no axis a change of type.
  struct View {
    int axis = -1;
    Index start = 0, length = 0;
    Tensor<B> offset{};
    DType dtype = DType::f32;
  };

  Ref sliced(int axis, Index start, const Tensor<B>& offset, Index length) const {
    axis = detail::resolve_axis(cell_->kernel, shape_, axis);
    detail::require(start >= 0 && length >= 0 && length <= shape_[axis] - start, cell_->kernel, ": ", length,
                    " elements from ", start, " do not lie inside axis ", axis, " of the block ", shape_);
    Ref part = *this;
    part.shape_ = shape_.with(axis, length);
    part.views_.push_back({axis, start, length, offset});
    return part;
  }

  Tensor<B> through(const View& view, const Tensor<B>& whole) const {
    const Op<B>& op = cell_->op;
    if (view.axis < 0) return op.bitcast(whole, view.dtype);
    return view.offset ? op.slice(whole, view.axis, view.offset, view.length)
                       : op.slice(whole, view.axis, view.start, view.length);
  }

  /// `whole`, with the part that the views from `first` on pick replaced by `value`.
  Tensor<B> replaced(Tensor<B> whole, std::size_t first, Tensor<B> value) const {  // NOLINT(misc-no-recursion)
    if (first == views_.size()) return value;
    const Op<B>& op = cell_->op;
    const View& view = views_[first];
    if (first + 1 < views_.size()) value = replaced(through(view, whole), first + 1, std::move(value));
    if (view.axis < 0) return op.bitcast(value, whole.dtype());
    const Array storage = op.input(cell_->kernel, whole);
    const bool is_shared = storage.buffer.use_count() > 2 || storage.buffer->access != Buffer::Access::owned;
    if (is_shared) whole = op.cast(whole, whole.dtype());
    view.offset ? op.update_slice(whole, value, view.axis, view.offset)
                : op.update_slice(whole, value, view.axis, view.start);
    return whole;
  }

  void check_write(const Tensor<B>& value) const {
    const std::string_view kernel = cell_->kernel;
    detail::require(cell_->is_writable, kernel, ": an input cannot be written to; use an output or scratch");
    detail::require(value && value.dtype() == dtype_ &&
                        (value.shape() == shape_ || detail::common_shape(value.shape(), shape_) == shape_),
                    kernel, ": ", value, " does not fit a reference to ", dtype_, shape_);
    detail::require(
        &value.backend() == &cell_->op.backend() && detail::Tape<B>::older_nodes(value, cell_->start).empty(), kernel,
        ": ", value, " comes from outside the kernel; pass it as an input");
  }

  std::shared_ptr<detail::BlockCell<B>> cell_;
  Shape shape_;
  DType dtype_;
  std::vector<View> views_;
};

}  // namespace quern
