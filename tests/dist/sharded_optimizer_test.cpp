#include "quern/dist/sharded_optimizer.hpp"

#include "support/eigen.hpp"
#include "support/temp_dir.hpp"
#include "support/tensors.hpp"
#include "support/thread_ranks.hpp"

namespace quern::test::sharded {

using Values = std::vector<float>;
using Parameters = std::vector<Parameter<Cpu>>;
using Sharded = ShardedOptimizer<ThreadRanks, Muon, AdamW>;

/// Five matrices, two of them fused, and tensors that split unevenly or are smaller than the job.
Parameters assortment(Cpu& backend, std::uint64_t seed = 0) {
  const Op<Cpu> op(backend);
  Parameters all;
  const auto add = [&](Role role, const Shape& shape, ParameterOptions<Cpu> options = {}) {
    all.emplace_back("p" + std::to_string(all.size()), role, normal_tensor(op, shape, seed + all.size()), options);
  };
  add(Role::embedding, {13, 5});
  add(Role::hidden_matrix, {8, 16});
  add(Role::gain, {3}, {.precision = DType::bf16});
  add(Role::hidden_matrix, {12, 6}, {.row_blocks = {8, 4}});
  add(Role::bias, {});
  add(Role::hidden_matrix, {16, 8});
  add(Role::hidden_matrix, {4, 2, 3});
  add(Role::bias, {0});
  return all;
}

/// Deals out 8 gradients of small integers, whose sum is exact in any order. So the ranks must agree to the bit.
void give_gradients(const Parameters& parameters, int step, int rank, int ranks) {
  for (const auto& parameter : parameters) {
    Values sum(parameter.shape().size());
    for (int term = rank; term < 8; term += ranks) {
      const auto ids = random_ids(std::ssize(sum), 9, 8 * step + term);
      for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += static_cast<float>(ids[i] - 4);
    }
    parameter.set_gradient(Op<Cpu>(parameter.backend()).upload(sum, parameter.shape()));
  }
}

TEST_CASE("5 matrices on 1, 2, 3 and 8 ranks give the same weights and the same file, which any number can load") {
  const TempDir folder;
  const Parameters alone = assortment(default_backend<Cpu>());
  Optimizer<Muon, AdamW> plain(alone);
  for (int step = 0; step < 4; ++step) {
    give_gradients(alone, step, 0, 1);
    plain.step();
    if (step == 1) plain.save(folder / "plain");
  }
  for (const int size : {1, 2, 3, 8}) {
    const auto results = ThreadRanks::run(size, [&](ThreadRanks& ranks, Cpu& backend) {
      const Parameters parameters = assortment(backend, 100 * ranks.rank());  // Only those of rank 0 count.
      Sharded optimizer(ranks, parameters);
      for (int step = 0; step < 4; ++step) {
        give_gradients(parameters, step, ranks.rank(), size);
        optimizer.step();
        if (step != 1) continue;
        optimizer.save(folder / "sharded");
        optimizer = Sharded(ranks, parameters);
        optimizer.load(folder / "plain");
      }
      return std::tuple(all_weights(parameters), parameters[2].value().to_vector(), optimizer.steps());
    });
    for (const auto& result : results)
      CHECK((result == std::tuple(all_weights(alone), alone[2].value().to_vector(), 4)));
    CHECK((read_file(folder / "sharded") == read_file(folder / "plain")));
  }
}

TEST_CASE("token losses [4] and [1, 1, 1] on three ranks, one with none, give 1.75 and the single batch's gradient") {
  const auto results = ThreadRanks::run(3, [](ThreadRanks& ranks, Cpu& backend) {
    const Op<Cpu> op(backend);
    const Parameter<Cpu> w("w", Role::bias, op.zeros({})), unused("unused", Role::bias, op.full({4}, 1));
    Sharded optimizer(ranks, {w, unused}, {}, AdamW{.betas = {0, 0}, .weight_decay = 1});
    const Values losses = std::vector<Values>{{4}, {}, {1, 1, 1}}[ranks.rank()];
    if (!losses.empty()) {
      optimizer.overlap_next_backward();
      Loss<Cpu>{op.sum(op.upload(losses, {std::ssize(losses)}) * (1 + w.value())), std::ssize(losses)}.backward();
    }
    const auto step = optimizer.step();
    return std::tuple(step.loss.item(), step.gradient_norm.item(), step.tokens, unused.master().to_vector());
  });
  for (const auto& result : results) CHECK((result == std::tuple(1.75, 1.75, 4, Values(4, 1))));
}

TEST_CASE("clipping takes the norm of all ranks, and a gradient that is not finite on one skips the step on all") {
  const auto results = ThreadRanks::run(2, [](ThreadRanks& ranks, Cpu& backend) {
    const Op<Cpu> op(backend);
    const Parameter<Cpu> w("w", Role::gain, op.zeros({2}));
    Sharded optimizer(ranks, {w}, {.max_gradient_norm = 1}, AdamW{.betas = {0, 0}});
    w.set_gradient(ranks.rank() == 0 ? op.upload({1.0F, 4.0F}, {2}) : op.upload({2.0F, 0.0F}, {2}));
    const double norm = optimizer.step().gradient_norm.item();
    const Values before = w.master().to_vector();
    w.set_gradient(op.upload({ranks.rank() == 1 ? std::nanf("") : 1.0F, 1.0F}, {2}));
    const bool skipped = optimizer.step().applied.item() == 0 && w.master().to_vector() == before;
    return std::tuple(norm, skipped, optimizer.state().at("w/adamw.mean").item());
  });
  for (const int rank : {0, 1}) {
    const auto [norm, skipped, clipped] = results[rank];
    CHECK((norm == 5 && skipped));
    CHECK_THAT(clipped, WithinRel(rank == 0 ? 0.6 : 0.8, 1e-6));
  }
}

TEST_CASE("buckets leave during the backward pass, and a pass after that one is refused") {
  const auto results = ThreadRanks::run(2, [](ThreadRanks& ranks, Cpu& backend) {
    const Op<Cpu> op(backend);
    const Parameter<Cpu> first("first", Role::gain, op.zeros({1})), second("second", Role::gain, op.zeros({1 << 20}));
    Sharded optimizer(ranks, {first, second});
    int sent_midway = -1;
    const auto pass = [&] {
      const auto spy = op.record("spy", op.zeros({1}), {first.value()}, [&](Backward<Cpu>& back) {
        sent_midway = ranks.buckets;
        back.add(0, back.gradient);
      });
      op.sum(spy * second.value()).backward();
      return sent_midway;
    };
    const int while_accumulating = pass();
    optimizer.overlap_next_backward();
    const int in_last_pass = pass();
    try {
      pass();
    } catch (const InputError& error) {
      return std::tuple(while_accumulating, in_last_pass, std::string(error.what()));
    }
    return std::tuple(0, 0, std::string());
  });
  CHECK((std::get<0>(results[1]) == 0 && std::get<1>(results[1]) == 1));
  CHECK_THAT(std::get<2>(results[1]), ContainsSubstring("has left for the other ranks"));
}

TEST_CASE("a borrowed column-major weight is updated on every rank, and its gradient is left as it was") {
  for (const Role role : {Role::hidden_matrix, Role::embedding}) {
    const auto on = [&](int size) {
      return ThreadRanks::run(size, [&](ThreadRanks& ranks, Cpu& backend) {
        const Op<Cpu> op(backend);
        Eigen::MatrixXf weights = Eigen::Map<Eigen::MatrixXf>(normal_values(35, 1).data(), 7, 5);
        Eigen::MatrixXf gradient = weights / size;
        const Parameter<Cpu> w("w", role, op.borrow(weights), {.gradient = op.borrow(gradient)});
        Sharded(ranks, {w}).step();
        gradient *= size;
        return std::pair(Values(weights.data(), weights.data() + 35), Values(gradient.data(), gradient.data() + 35));
      });
    };
    const auto alone = on(1)[0];
    CHECK((alone.first != normal_values(35, 1) && alone.second == normal_values(35, 1)));
    CHECK((on(2) == std::vector{alone, alone}));
  }
}

TEST_CASE("the state of each rank falls as 1 / N, and making it allocates no more than that") {
  const auto peaks = [](int size) {
    return ThreadRanks::run(size, [](ThreadRanks& ranks, Cpu& backend) {
      const Op<Cpu> op(backend);
      Parameters parameters{{"embedding", Role::embedding, op.zeros({1001, 63})}};
      for (int i = 0; i < 24; ++i)
        parameters.emplace_back(std::to_string(i), Role::hidden_matrix, op.zeros({64, 64 + i % 2 * 64}));
      const Index before = backend.memory().in_use;
      const Sharded optimizer(ranks, parameters);
      return static_cast<double>(backend.memory().peak - before);
    });
  };
  const double whole = peaks(1)[0];
  // Twelve matrices of each size divide evenly, so only the margins of three tensors are repeated: under 2 kB.
  for (const int size : {2, 3, 4}) {
    for (const double peak : peaks(size)) CHECK_THAT(peak, WithinAbs(whole / size, 2048));
  }
}

TEST_CASE("matrices are dealt by cost, and a split covers a tensor once") {
  CHECK(detail::Dealer(0, 2).deal({1, 1, 4, 1, 1}) == std::vector{1, 1, 0, 1, 1});
  for (const Index count : {0, 2, 3, 100}) {
    Index next = 0;
    for (const int rank : {0, 1, 2}) {
      const auto [first, length] = detail::Dealer(rank, 3).run_of(count, every_rank);
      CHECK((first == next && length >= count / 3 && length < count / 3 + 3));
      next += length;
    }
    CHECK(next == count);
  }
}

TEST_CASE("ranks with different models are refused") {
  const auto mismatched = [](ThreadRanks& ranks, Cpu& backend) {
    return Sharded(ranks, {{"w", Role::gain, Op<Cpu>(backend).zeros({ranks.rank() == 2 ? 5 : 4})}}).steps();
  };
  CHECK_THROWS_WITH(ThreadRanks::run(3, mismatched), ContainsSubstring("other parameters or rules on rank 2"));
}

}  // namespace quern::test::sharded
