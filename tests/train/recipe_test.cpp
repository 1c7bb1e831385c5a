#include "quern/train/recipe.hpp"

#include "quern/data/shards/memory_shards.hpp"
#include "quern/data/token_source.hpp"
#include "quern/optim/optimizer.hpp"
#include "quern/train/pretraining/recipe_file.hpp"
#include "quern/train/train.hpp"
#include "support/tensors.hpp"

namespace quern::test::recipes {

using Both = Optimizer<Muon, AdamW>;

double deviation_of(const Decoder<Cpu>& model, const std::string& name) {
  const auto found = std::ranges::find(model.parameters(), name, &Parameter<Cpu>::name);
  REQUIRE(found != model.parameters().end());
  return length(found->master().to_vector()) / std::sqrt(found->shape().size());
}

TEST_CASE("the classic recipe trains to the bits that the first release's functions give") {
  const TokenSource<MemoryShards> tokens(random_ids(2000, 50, 1), {.sequence_length = 8});
  const Recipe recipe = Recipe::classic();
  const DecoderConfig config = recipe.config({.vocab = 50, .layers = 2, .width = 48});
  for (const bool muon : {true, false}) {
    const Decoder<Cpu> released({.vocab = 50, .layers = 2, .width = 48});
    Both usual({.max_gradient_norm = 1, .schedule = linear_schedule(usual_schedule(41))});
    add_groups(usual, released.parameters(), pretraining_recipe(config, muon));
    train(released, usual, tokens, {.steps = 41, .batch_size = 3});

    const Decoder<Cpu> model(config, {.initialization = recipe.initialization_for(config)});
    Both optimizer;
    configure_optimizer(optimizer, model.parameters(), recipe.updates(config, {41, 24, muon}));
    train(model, optimizer, tokens, {.steps = 41, .batch_size = 3});
    CHECK(all_weights(model.parameters()) == all_weights(released.parameters()));
  }
  CHECK(recipe.sampled_softmax_steps(50000, 1000) == 0);
}

TEST_CASE("a recipe starts each role and place at its own size") {
  const Recipe recipe = Recipe::fast();
  const DecoderConfig config = recipe.config({.vocab = 300, .layers = 3});
  CHECK((name_of(config.family) == "lfm2" && config.ffn == 384 && config.recurrent_layers == std::vector<Index>{0, 1}));
  CHECK(recipe.config({.vocab = 300, .layers = 3, .ffn = 100}).ffn == 100);
  CHECK(Recipe::standard().config({.vocab = 300, .layers = 3}) == DecoderConfig{.vocab = 300, .layers = 3}.resolved());

  const Decoder<Cpu> model(config, {.initialization = recipe.initialization_for(config)});
  // Each has over 30,000 uniform values, so the standard error of its deviation is under 0.3%.
  CHECK_THAT(deviation_of(model, "model.embed_tokens.weight"), WithinRel(0.8, 0.015));
  CHECK_THAT(deviation_of(model, "lm_head.weight"), WithinRel(0.001, 0.015));
  CHECK_THAT(deviation_of(model, "model.layers.0.feed_forward.w1.weight"), WithinRel(0.5 / std::sqrt(192), 0.015));
  CHECK_THAT(deviation_of(model, "model.layers.2.self_attn.v_proj.weight"), WithinRel(1 / std::sqrt(192), 0.015));
  for (const std::string output : {"0.conv.out_proj", "0.feed_forward.w2", "2.self_attn.out_proj"})
    CHECK(deviation_of(model, "model.layers." + output + ".weight") == 0);

  const DecoderConfig tied = recipe.config({.vocab = 300, .layers = 3, .tie_embeddings = true});
  CHECK(recipe.initialization_for(tied).embedding == 1);
  CHECK(recipe.updates(tied, {100, 2048}).embedding == recipe.updates(config, {100, 2048}).head);
}

TEST_CASE("a recipe's rates and decay follow the width, batch and length") {
  const Recipe recipe = Recipe::standard();
  const auto plan = [&](Index width, Index tokens, Index steps) {
    return recipe.updates({.vocab = 10, .layers = 1, .width = width}, {steps, tokens});
  };
  const auto muon = [&](Index width, Index tokens, Index steps) {
    return plan(width, tokens, steps).muon.value_or(Muon{});
  };
  CHECK((plan(256, 2048, 100).embedding == recipe.embedding && muon(256, 2048, 100).lr == recipe.muon.lr));
  CHECK(plan(1024, 2048, 100).head.lr == recipe.head.lr / 2);
  CHECK(muon(1024, 2048, 100).lr == recipe.muon.lr / 2);
  CHECK(muon(256, 32768, 100).lr == recipe.muon.lr * 2);
  CHECK(plan(256, 2048, 100).weight_decay() == recipe.muon.weight_decay);
  CHECK_THAT(plan(256, 2048, 100000).weight_decay() * recipe.muon.lr * 100000,
             WithinRel(recipe.most_total_decay, 1e-12));
  CHECK((plan(256, 2048, 100).momentum_steps == 50 && plan(256, 2048, 1000).momentum_steps == 200));
  CHECK((recipe.sampled_softmax_steps(4096, 1024) == 716 && recipe.sampled_softmax_steps(4096, 60) == 10));
  CHECK((recipe.sampled_softmax_steps(256, 1024) == 0 && recipe.sampled_softmax_steps(4096, 30) == 0));

  UpdatePlan slower = plan(256, 2048, 100);
  slower.set_adamw_lr(recipe.head.lr / 4);
  CHECK_THAT(slower.embedding.lr, WithinRel(recipe.embedding.lr / 4, 1e-12));
  CHECK(slower.vectors.lr == recipe.head.lr / 4);
}

TEST_CASE("an optimizer follows a plan's momentum and weight decay, also after it has been moved") {
  const Recipe recipe = Recipe::standard();
  const Decoder<Cpu> model({.vocab = 20, .layers = 1, .width = 16});
  Both first;
  configure_optimizer(first, model.parameters(), recipe.updates(model.config(), {20, 16}));
  Both optimizer = std::move(first);
  const TokenSource<MemoryShards> tokens(random_ids(500, 20, 1), {.sequence_length = 8});
  std::vector<Muon> seen;
  train(model, optimizer, tokens, {.steps = 20, .batch_size = 2, .on_step = [&](const StepMetrics&) {
                                     seen.push_back(optimizer.group<Muon>());
                                   }});
  CHECK((seen[0].momentum == 0.85 && seen[10].momentum == 0.95 && seen[19].momentum == 0.95));
  CHECK_THAT(seen[5].momentum, WithinRel(0.9, 1e-12));
  CHECK((seen[0].weight_decay == recipe.muon.weight_decay && seen[10].weight_decay == recipe.muon.weight_decay / 2));
  CHECK((optimizer.group<AdamW>(0).lr > optimizer.group<AdamW>(1).lr &&
         optimizer.group<AdamW>(1).lr > optimizer.group<AdamW>(2).lr));
}

TEST_CASE("a recipe survives JSON, and a file may change a few fields of another") {
  for (const std::string& name : recipe_names())
    CHECK(to_json(parse_recipe(to_json(load_recipe(name)), "text")) == to_json(load_recipe(name)));
  const Recipe edited = parse_recipe(R"({"base": "fast", "muon.lr": 0.1, "family": "qwen3"})", "text");
  CHECK((edited.muon.lr == 0.1 && edited.name == "custom" && edited.family == ModelFamily::qwen3));
  CHECK(detail::recipe_changes(Recipe::fast(), edited).size() == 2);

  const std::filesystem::path fixture = QUERN_SOURCE_DIR "/tests/fixtures/recipe-v1.json";
  const Recipe stored = load_recipe(fixture);
  CHECK(
      (stored.name == "fast" && stored.ffn_ratio == 2 && stored.head.betas[0] == 0.6 && stored.momentum_steps == 200));
  const detail::Json again = detail::parse_json(to_json(stored), "text"), before = detail::read_json(fixture);
  for (const auto& item : before.items()) CHECK(again.at(item.key()) == item.value());

  const auto refuses = [](const char* text, const char* words) {
    CHECK_THROWS_WITH(parse_recipe(text, "r.json"), ContainsSubstring("r.json") && ContainsSubstring(words));
  };
  refuses(R"({"muon": {"lr": 1}})", "muon is no field");
  refuses(R"({"muon.lr": "0.1"})", "muon.lr must be a number");
  refuses(R"({"decay_share": 2})", "decay_share must be from 0 to 1");
  refuses(R"({"head.beta1": 1})", "beta");
  refuses(R"({"momentum_steps": 1.5})", "whole number");
  refuses(R"({"weight_decay_falls": null})", "true or false");
  refuses(R"({"base": "quick"})", "base must be");
  refuses(R"({"family": "lama"})", "no family");
  refuses(R"({"quern_recipe_version": 2})", "reads version 1");
  refuses(R"({"muon.lr": 0.1})", "must name the recipe that it changes");
  refuses("[]", "object");
  CHECK_THROWS_WITH(load_recipe("quick"), ContainsSubstring("there is no recipe quick"));
}

}  // namespace quern::test::recipes
