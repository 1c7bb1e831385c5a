// Checks that an optimizer sharded through NCCL takes the steps of a single one. Start it with mpirun, one rank a GPU.
// Built with stand_ins/ it needs no GPU, and checks only how NCCL is called.
#include <cmath>
#include <iostream>
#include <vector>

#include "quern/core/random.hpp"
#include "quern/dist/nccl.hpp"
#include "quern/dist/placement.hpp"
#include "quern/dist/sharded_optimizer.hpp"

namespace quern::test::nccl {

using Parameters = std::vector<Parameter<Cuda>>;

Parameters assortment(const Op<Cuda>& op) {
  Parameters all;
  all.emplace_back("embedding", Role::embedding, op.full({13, 5}, 1));
  all.emplace_back("wide", Role::hidden_matrix, op.full({8, 16}, 1));
  all.emplace_back("gain", Role::gain, op.full({2}, 1));
  all.emplace_back("fused", Role::hidden_matrix, op.full({12, 6}, 1), ParameterOptions<Cuda>{.row_blocks = {8, 4}});
  return all;
}

/// The sum of some ranks' gradients. They are small integers, so it is exact in any order.
void give_gradients(const Parameters& parameters, int step, int first_rank, int ranks) {
  for (const Parameter<Cuda>& parameter : parameters) {
    std::vector<float> sum(parameter.shape().size());
    for (int rank = first_rank; rank < first_rank + ranks; ++rank) {
      Random random = Random(step).fork(rank);
      for (float& element : sum) element += static_cast<float>(random.below(9)) - 4;
    }
    parameter.set_gradient(Op<Cuda>(parameter.backend()).upload(sum, parameter.shape()));
  }
}

void check(Nccl& ranks, Cuda& backend) {
  const Op<Cuda> op(backend);
  const Parameters whole = assortment(op), shared = assortment(op);
  Optimizer<Muon, AdamW, Cuda> single(whole);
  ShardedOptimizer<Nccl, Muon, AdamW, Cuda> sharded(ranks, shared);
  for (int step = 0; step < 3; ++step) {
    give_gradients(whole, step, 0, ranks.size());
    give_gradients(shared, step, ranks.rank(), 1);
    const double ratio = sharded.step().gradient_norm.item() / single.step().gradient_norm.item();
    detail::require(std::abs(ratio - 1) < 1e-6, "the norms differ by the factor ", ratio);  // a few roundings of f32
  }
  for (std::size_t i = 0; i < whole.size(); ++i) {
    // An update is at most 0.02 a step. A GPU may batch matrices differently, which Muon amplifies to 1e-3 of that.
    const double gap = op.max(op.abs(whole[i].master() - shared[i].master())).item();
    detail::require(gap < 3 * 0.02 * 1e-3, whole[i].name(), " differs by ", gap, " on rank ", ranks.rank());
  }
}

/// When a rank fails, NCCL tells its peers of a lost connection. That must not hide the cause.
void check_blame() {
  Mpi job({.timeout_seconds = 60});
  const int last = job.size() - 1;
  // A wait of the job's own would throw on a rank that hears of a faster one's failure.
  detail::check_mpi(MPI_Barrier(MPI_COMM_WORLD));
  const JobFailure failure = job.rank() == last ? job.share_failure(Error("out of memory"))
                                                : job.share_failure(CommunicationError("a peer has left"));
  detail::require(failure.rank == last, "a failure was put down to ", failure.message);
}

}  // namespace quern::test::nccl

int main() try {
  quern::Mpi mpi({.timeout_seconds = 60});
  quern::Cuda backend({.gpu = quern::find_placement(mpi).local_rank});
  quern::Nccl ranks(mpi, backend);
  quern::test::nccl::check(ranks, backend);
  quern::test::nccl::check_blame();
  if (mpi.rank() == 0) std::cout << mpi.size() << " ranks agree with a single optimizer\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
