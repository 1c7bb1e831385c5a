// What a backend must be.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/tensor/kernels/fused.hpp"
#include "quern/tensor/kernels/int8.hpp"
#include "quern/tensor/kernels/primitives.hpp"
#include "quern/tensor/kernels/quantized.hpp"
#include "quern/tensor/kernels/updates.hpp"

namespace quern {

/// A description of work for a backend: a name, operands and attributes. The set is open, so users can add their own.
template <class K>
concept Kernel = std::convertible_to<decltype(K::name), std::string_view>;

/// The backend has a kernel of its own for K.
template <class B, class K>
concept Runs = Kernel<K> && requires(B& backend, const K& kernel) { backend.run(kernel); };

namespace detail {

template <Kernel... Kernels>
struct KernelList {};

using Primitives =
    KernelList<kernel::Fill, kernel::Iota, kernel::Unary, kernel::Binary, kernel::Compare, kernel::Select, kernel::Cast,
               kernel::Bitcast, kernel::Broadcast, kernel::Transpose, kernel::Reduce, kernel::Gather,
               kernel::ScatterAdd, kernel::Slice, kernel::UpdateSlice, kernel::Concat, kernel::Matmul>;

using FusedKernels =
    KernelList<kernel::Roll, kernel::RmsNorm, kernel::RmsNormBackward, kernel::LayerNorm, kernel::LayerNormBackward,
               kernel::Rope, kernel::Swiglu, kernel::SwigluBackward, kernel::Gelu, kernel::GeluBackward,
               kernel::Attention, kernel::AttentionBackward, kernel::UpdateCache, kernel::LinearCrossEntropy,
               kernel::QuantizedMatmul, kernel::QuantizedMatmulBackward, kernel::GlobalNorm, kernel::AdamWUpdate,
               kernel::MuonUpdate, kernel::RoundToInt8, kernel::Int8Matmul, kernel::CrossEntropy, kernel::ExpandBlocks,
               kernel::BlockMatmul>;

template <Kernel... First, Kernel... Rest>
KernelList<First..., Rest...> joined(KernelList<First...>, KernelList<Rest...>);

using LibraryKernels = decltype(joined(Primitives{}, FusedKernels{}));

template <Kernel K, Kernel... Kernels>
constexpr bool is_listed(KernelList<Kernels...> /*list*/) {
  return (std::same_as<K, Kernels> || ...);
}

template <class K>
concept LibraryKernel = is_listed<K>(LibraryKernels{});

/// What the gradient tape keeps between ops. The graph itself hangs from the tensors.
struct TapeState {
  bool recording = true;
  std::uint64_t clock = 0;  // orders ops and backward passes
};

}  // namespace detail

/// The base of every backend. Tensors refer to their backend, so it cannot move and must outlive their use.
/// One thread at a time uses a backend object and its tensors; separate objects share nothing.
class BackendBase {
 public:
  BackendBase() = default;
  BackendBase(const BackendBase&) = delete;
  BackendBase& operator=(const BackendBase&) = delete;

  detail::TapeState& tape_state() { return tape_state_; }

 protected:
  ~BackendBase() = default;

 private:
  detail::TapeState tape_state_;
};

namespace detail {

template <std::derived_from<BackendBase> B, Kernel... Kernels>
constexpr bool runs_all(KernelList<Kernels...> /*list*/) {
  return (Runs<B, Kernels> && ...);
}

}  // namespace detail

/// A place where tensors live and kernels run. Work may be deferred until `read` or `end_step`.
template <class B>
concept Backend = std::derived_from<B, BackendBase> &&
                  requires(B& backend, const Array& array, const std::byte* source, std::byte* target) {
                    { B::name } -> std::convertible_to<std::string_view>;
                    { backend.supports(array.dtype) } -> std::same_as<bool>;
                    { backend.allocate(array.dtype, array.shape) } -> std::same_as<std::shared_ptr<Buffer>>;
                    backend.write(array, source);
                    backend.read(array, target);
                    backend.end_step();
                  } && detail::runs_all<B>(detail::Primitives{});

/// A backend that can work in memory that the caller owns.
template <class B>
concept BorrowingBackend = Backend<B> && requires(B& backend, std::byte* address, DType dtype, const Shape& shape) {
  { backend.borrow(address, dtype, shape) } -> std::same_as<std::shared_ptr<Buffer>>;
};

/// The object that is used wherever no backend is given.
template <Backend B>
B& default_backend() {
  static B backend;
  return backend;
}

/// Whether a backend runs a kernel itself, or on the slower fallback.
struct KernelSupport {
  std::string_view name{};
  bool native = false;
};

/// Every kernel of the library, primitives first.
template <Backend B>
std::vector<KernelSupport> list_kernels() {
  const auto list = []<Kernel... First, Kernel... Rest>(detail::KernelList<First...>, detail::KernelList<Rest...>) {
    return std::vector<KernelSupport>{{First::name, Runs<B, First>}..., {Rest::name, Runs<B, Rest>}...};
  };
  return list(detail::Primitives{}, detail::FusedKernels{});
}

/// While it lives, the backend's ops leave nothing on the tape, so that evaluation keeps no activations.
class [[nodiscard]] NoGradients {
 public:
  explicit NoGradients(BackendBase& backend)
      : state_(backend.tape_state()), was_recording_(std::exchange(state_.recording, false)) {}
  NoGradients(const NoGradients&) = delete;
  NoGradients& operator=(const NoGradients&) = delete;
  ~NoGradients() { state_.recording = was_recording_; }

 private:
  detail::TapeState& state_;
  bool was_recording_;
};

}  // namespace quern
