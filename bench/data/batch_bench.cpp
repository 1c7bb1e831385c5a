// Training batches from a shard in the page cache, and opening data of extreme sizes.
#include <benchmark/benchmark.h>
#include <sys/resource.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "quern/data/batching.hpp"
#include "quern/data/shards/mapped_shards.hpp"
#include "quern/data/shards/shard_writer.hpp"
#include "quern/data/token_source.hpp"

namespace quern::bench::batch {

struct ScratchFolder {
  ScratchFolder() { std::filesystem::create_directory(path); }
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  std::filesystem::path path = std::filesystem::temp_directory_path() / detail::message("quern-bench-", ::getpid());
};

/// The raw uint16 shard that QUERN_BENCH_SHARD names, or else 50 million random ids.
std::filesystem::path shard_in(const ScratchFolder& folder) {
  if (const char* given = std::getenv("QUERN_BENCH_SHARD")) return given;
  ShardWriter writer(folder.path / "random.bin", {.format = ShardFormat::raw});
  Random random;
  std::vector<TokenId> ids(1'000'000);
  for (int part = 0; part < 50; ++part) {
    for (TokenId& id : ids) id = static_cast<TokenId>(random.below(50'257));
    writer.write(ids);
  }
  writer.commit();
  return writer.path();
}

/// Shuffled batches with their ids checked, as a Batch or, if `Wide`, in a caller's int64 buffers.
template <ShardsPolicy Shards, bool Wide>
void training_batches(benchmark::State& state) {
  const ScratchFolder folder;
  const Index rows = state.range(0), length = state.range(1);
  const TokenSource<Shards> tokens(shard_in(folder), {.sequence_length = length, .vocab = 50'257});
  const Sampler<FeistelPermutation> sampler(tokens.size());
  check_ids(tokens, 50'257);
  std::vector<std::int64_t> inputs(rows * length), labels(rows * length);
  for (Index step = 0; [[maybe_unused]] auto turn : state) {
    if constexpr (Wide) {
      fill_training_batch(tokens, sampler, {.micro_step = step++, .batch_size = rows}, inputs, labels);
      benchmark::ClobberMemory();
    } else {
      benchmark::DoNotOptimize(training_batch(tokens, sampler, {.micro_step = step++, .batch_size = rows}));
    }
  }
  state.SetItemsProcessed(state.iterations() * rows * length);
  state.SetBytesProcessed(state.iterations() * rows * length * 2);
}

#define QUERN_BATCH_SHAPES Args({32, 64})->Args({8, 512})->Args({12, 1024})->Iterations(50'000)
BENCHMARK(training_batches<MappedShards, false>)->Name("data/batch")->QUERN_BATCH_SHAPES;
BENCHMARK(training_batches<MappedShards, true>)->Name("data/batch_int64")->QUERN_BATCH_SHAPES;
BENCHMARK(training_batches<PreadShards, false>)->Name("data/batch_pread")->QUERN_BATCH_SHAPES;

/// From nothing to the first batch of a sparse trillion tokens, in some shards, with at most 1,024 descriptors.
void first_batch(benchmark::State& state) {
  const ScratchFolder folder;
  for (Index shard = 0; shard < state.range(0); ++shard) {
    const auto path = folder.path / (std::to_string(shard) + ".bin");
    std::ofstream(path).close();
    std::filesystem::resize_file(path, 2'000'000'000'000 / state.range(0));
  }
  rlimit before{};
  ::getrlimit(RLIMIT_NOFILE, &before);
  const rlimit lower{std::min<rlim_t>(1024, before.rlim_cur), before.rlim_max};
  ::setrlimit(RLIMIT_NOFILE, &lower);
  for ([[maybe_unused]] auto turn : state) {
    const TokenSource<MappedShards> tokens(folder.path / "*.bin", {.sequence_length = 1024, .vocab = 50'257});
    benchmark::DoNotOptimize(training_batch(tokens, Sampler<FeistelPermutation>(tokens.size()), {.batch_size = 32}));
  }
  ::setrlimit(RLIMIT_NOFILE, &before);
}
BENCHMARK(first_batch)
    ->Name("data/first_batch")
    ->Arg(1)
    ->Arg(1000)
    ->Arg(10'000)
    ->Iterations(1)
    ->UseRealTime()
    ->Unit(benchmark::kMillisecond);

}  // namespace quern::bench::batch
