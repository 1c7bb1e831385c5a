#include "quern/train/training_bytes.hpp"

#include "quern/data/shards/memory_shards.hpp"
#include "quern/data/token_source.hpp"
#include "quern/dist/sharded_optimizer.hpp"
#include "quern/train/train.hpp"
#include "support/hybrids.hpp"
#include "support/tensors.hpp"
#include "support/thread_ranks.hpp"

namespace quern::test::memory_of_training {

constexpr Index length = 64;
const DecoderConfig config{.vocab = 2048, .layers = 6, .width = 128, .heads = 4, .kv_heads = 2};

double measured_peak(const TrainingBytesOptions& plan, const DecoderConfig& sizes = config) {
  Cpu backend({.threads = 1});
  ModelOptions<Cpu> options{.precision = plan.precision,
                            .frozen = plan.lora.rank > 0,
                            .int8_activations = false,
                            .int8_training = plan.int8_training};
  if (plan.bits > 0) options.quantization = {{.bits = plan.bits, .group = 32, .scale_dtype = DType::f16}};
  Decoder<Cpu> model(sizes, options, backend);
  model.recompute_activations(plan.recompute);
  if (plan.lora.rank > 0) model.add_adapter(plan.lora);
  Optimizer<Muon, AdamW> optimizer = plan.muon ? Optimizer<Muon, AdamW>(model.parameters()) : Optimizer<Muon, AdamW>();
  if (!plan.muon) optimizer.add_group(AdamW{}, model.parameters());
  const Index rows = plan.tokens / length;
  const AnySampleSource text =
      TokenSource<MemoryShards>(random_ids(2000, config.vocab, 1), {.sequence_length = length});
  quern::train(model, optimizer, text,
               {.steps = 1, .batch_size = plan.accumulates ? 2 * rows : rows, .micro_batch = rows});
  return static_cast<double>(backend.memory().peak);
}

TEST_CASE("the estimate of memory is near the peak") {
  for (const TrainingBytesOptions& plan : std::vector<TrainingBytesOptions>{
           {.tokens = 512},
           {.tokens = 64, .muon = true},
           {.tokens = 256, .accumulates = true},
           {.tokens = 512, .precision = DType::bf16},
           {.tokens = 512, .recompute = true},
           {.tokens = 512, .lora = {.rank = 16}},
           {.tokens = 512, .recompute = true, .lora = {.rank = 64, .targets = {"q_proj", "v_proj"}}},
           {.tokens = 512, .lora = {.rank = 16}, .bits = 4},
           {.tokens = 512, .int8_training = true},
           {.tokens = 64, .muon = true, .int8_training = true},
           {.tokens = 512, .precision = DType::bf16, .int8_training = true},
           {.tokens = 512, .lora = {.rank = 16}, .int8_training = true},
           {.tokens = 512, .lora = {.rank = 16}, .bits = 4, .int8_training = true},
       }) {
    const double estimate = training_bytes(config, plan), peak = measured_peak(plan);
    CAPTURE(estimate, peak);
    // It leaves out the kernels' scratch and the rows' statistics, which do not grow with the model's weights.
    CHECK(std::abs(estimate - peak) < 3e6);
  }
}

TEST_CASE("the estimate of memory is near the peak of a hybrid") {
  for (DecoderConfig sizes : hybrid_families({.vocab = config.vocab, .width = 256, .heads = 4, .kv_heads = 2})) {
    if (sizes.experts.count > 0) sizes.experts = {.count = 8, .per_token = 4, .ffn = 128};
    if (sizes.settings.find("linear_key_head_dim")) sizes.settings["linear_key_head_dim"] = 128;
    if (!sizes.recurrent_layers.empty()) {
      sizes.layers = 4;
      sizes.recurrent_layers = {0, 1, 2};
    }
    for (const TrainingBytesOptions& plan :
         std::vector<TrainingBytesOptions>{{.tokens = 1024, .muon = true},
                                           {.tokens = 1024, .recompute = true},
                                           {.tokens = 1024, .lora = {.rank = 8}, .int8_training = true}}) {
      const double estimate = training_bytes(sizes, plan), peak = measured_peak(plan, sizes);
      CAPTURE(name_of(sizes.family), plan.recompute, plan.lora.rank, estimate, peak);
      CHECK(std::abs(estimate - peak) < 0.1 * peak);  // as docs/reports.md says
    }
    const LoraOptions lora{.rank = 3};
    CHECK(detail::DecoderCounts(sizes, lora).adapter ==
          static_cast<double>(count_weights(Decoder<Cpu>(sizes).add_adapter(lora).parameters())));
  }
}

TEST_CASE("the estimate counts an adapter's weights") {
  for (const ModelFamily family : {ModelFamily::llama, ModelFamily::gpt2}) {
    const DecoderConfig sizes =
        DecoderConfig{.vocab = 9, .layers = 2, .width = 8, .context = 4, .family = family}.resolved();
    const char* some = family == ModelFamily::gpt2 ? "c_proj" : "1.mlp.up_proj";
    for (const LoraOptions& lora : {LoraOptions{.rank = 3}, LoraOptions{.rank = 2, .targets = {some}}}) {
      const Index weights = count_weights(Decoder<Cpu>(sizes).add_adapter(lora).parameters());
      CHECK(detail::DecoderCounts(sizes, lora).adapter == static_cast<double>(weights));
    }
  }
}

TEST_CASE("the estimate of memory is near the peak of the fullest rank") {
  const DecoderConfig sizes{.vocab = 256, .layers = 12, .width = 128, .heads = 4};
  for (const int size : {2, 4}) {
    for (const bool muon : {false, true}) {
      const auto peaks = ThreadRanks::run(size, [&](ThreadRanks& ranks, Cpu& backend) {
        backend.guard_memory(false);
        const Decoder<Cpu> model(sizes, {}, backend);
        using Sharded = ShardedOptimizer<ThreadRanks, Muon, AdamW>;
        Sharded optimizer = muon ? Sharded(ranks, model.parameters()) : Sharded(ranks);
        if (!muon) optimizer.add_group(AdamW{}, model.parameters());
        const TokenSource<MemoryShards> text(random_ids(200, sizes.vocab, 1), {.sequence_length = 8});
        quern::train(model, optimizer, text, {.steps = 1, .batch_size = size});
        return static_cast<double>(backend.memory().peak);
      });
      const double estimate = training_bytes(sizes, {.tokens = 8, .muon = muon, .ranks = size});
      CAPTURE(size, muon, estimate, peaks);
      CHECK(std::abs(estimate - std::ranges::max(peaks)) < 3e6);  // the scratch, as on one rank
    }
  }
}

}  // namespace quern::test::memory_of_training
