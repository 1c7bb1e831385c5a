// The handle to an array on a backend. Include "quern/tensor/op.hpp" to use it.
#pragma once

#include <memory>
#include <ostream>
#include <string>
#include <utility>
#include <vector>

#include "quern/tensor/backend.hpp"
#include "quern/tensor/printing.hpp"

namespace quern {

template <Backend B>
class Op;

namespace detail {

template <Backend B>
struct Node;

template <Backend B>
class Tape;

}  // namespace detail

/// An array on a backend, made and used through Op. Copies share their elements, and so does a reshape unless the
/// array is column-major. Ops return new tensors; only `assign`, `update_slice`, `update_cache` and an optimizer's step
/// change one.
template <Backend B>
class Tensor {
 public:
  /// An undefined tensor, which stands for an optional operand that is left out.
  Tensor() = default;
  Tensor(B& backend, Array array) : backend_(&backend), array_(std::move(array)) {}

  explicit operator bool() const { return static_cast<bool>(array_); }
  const Shape& shape() const { return array_.shape; }
  DType dtype() const { return array_.dtype; }
  int rank() const { return array_.shape.rank(); }
  Index size() const { return array_.size(); }
  /// True only for a borrowed matrix, whose memory then holds the transpose. Ops take either order.
  bool is_column_major() const { return column_major_; }
  B& backend() const {
    detail::require(backend_ != nullptr, "an undefined tensor was used; make it with an Op first");
    return *backend_;
  }

  /// The elements in row-major order, cast to T. This waits for the backend, as `item` does.
  template <HostElement T = float>
  std::vector<T> to_vector() const {
    return Op<B>(backend()).template download<T>(*this);
  }

  /// The values as nested lists. Of over `most` elements, only the edges are shown. `<<` prints the type and shape.
  std::string to_string(Index most = 1000) const {
    return detail::print_values(to_vector<double>(), shape(), dtype(), most);
  }

  /// The value of a tensor that has one element.
  double item() const {
    detail::require(*this && size() == 1, "item: ", *this, " does not have exactly one element");
    if (dtype() == DType::f64) return to_vector<double>()[0];
    if (dtype() == DType::u32) return to_vector<std::uint32_t>()[0];
    return is_float(dtype()) ? double{to_vector<float>()[0]} : to_vector<std::int32_t>()[0];
  }

  /// The same elements as a starting point of the tape: a backward pass leaves a gradient on it.
  [[nodiscard]] Tensor tracked() const { return detail::Tape<B>::leaf(*this, dtype()); }

  /// The same elements, cut off from the tape.
  [[nodiscard]] Tensor detached() const {
    Tensor copy = *this;
    copy.node_.reset();
    return copy;
  }

  bool is_tracked() const { return node_ != nullptr; }

  /// The sum of the gradients that have reached a tensor made by `tracked`; undefined if none has.
  Tensor gradient() const { return node_ ? node_->gradient : Tensor(); }

  /// Sends `seed`, or 1 for a single element, back to every tracked tensor that this one came from, and frees that part
  /// of the tape.
  void backward(Tensor seed = {}) const { detail::Tape<B>::backward(*this, std::move(seed)); }

  friend std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) { return stream << tensor.array_; }

 private:
  friend class Op<B>;
  friend class detail::Tape<B>;

  B* backend_ = nullptr;
  Array array_;
  bool column_major_ = false;
  std::shared_ptr<detail::Node<B>> node_;
};

}  // namespace quern
