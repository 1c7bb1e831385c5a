// The Cpu backend's memory and kernels.
#include "quern/backend/cpu-inl.hpp"
#include "quern/backend/cpu/block_runner-inl.hpp"
#include "quern/backend/host/arena-inl.hpp"
#include "quern/backend/host/memory_pool-inl.hpp"
#include "quern/compiled/kernels.hpp"
#include "quern/tensor/block_kernel/grid-inl.hpp"

#ifndef __OPTIMIZE__
#pragma message( \
    "quern's kernels are being compiled without optimisation, and will be very slow; add -O2 to CMAKE_CXX_FLAGS")
#endif

const bool quern::detail::cpu::build_quern_compiled_with_the_same_march_as_this_file = true;

[[gnu::used]] constexpr auto cpu_kernels = quern::detail::run_functions<quern::Cpu>(quern::detail::LibraryKernels{});
