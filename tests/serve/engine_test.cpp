// Requests that share the engine: adapters, failures, the queue and time.
#include <future>

#include "quern/models/decoder.hpp"
#include "serve/parrot.hpp"

namespace quern::test::serving::engine {

std::future<Json> ask_later(Desk& desk, const Json& request) {
  return std::async(std::launch::async, [&desk, request] { return desk.ask(request); });
}

bool reaches(Desk& desk, Index pending) {
  return eventually([&] { return desk.service.engine().pending() == pending; });
}

TEST_CASE("each name computes with its own adapter, and keeps its cache while others run") {
  const ChatFormat format = format_of();
  Decoder<Cpu> model({.vocab = format.tokenizer().vocab(), .layers = 2, .width = 32, .context = 64});
  const std::string prompt = "a quern grinds corn";
  const GenerateOptions greedy{.max_tokens = 12, .temperature = 0, .ignore_eos = true, .top_scores = 0};
  ModelCatalog catalog;
  std::vector<float> expected;
  for (const int name : {0, 1, 2}) {
    if (name > 0) {
      for (const Parameter<Cpu>& part : model.add_adapter({.rank = 2}).parameters()) {
        std::vector<float> values(part.value().size());
        for (std::size_t at = 0; at < values.size(); ++at) values[at] = std::sin(static_cast<float>(at * name)) / 2;
        part.assign(Op<Cpu>(model.backend()).upload(values, part.value().shape()));
      }
    }
    catalog.add(message(name), model, format);
    expected.push_back(
        Generator(model, format.tokenizer()).generate(prompt, greedy).scores.back().drawn.log_probability);
  }
  CHECK_THROWS_WITH(catalog.add("0", model, format), ContainsSubstring("two models have the name"));
  // The passes are the same, so only the order of a few sums of floats near 5 may differ.
  constexpr float tolerance = 1e-5F;
  for (const int name : {0, 1, 2}) REQUIRE(std::abs(expected[name] - expected[(name + 1) % 3]) > 10 * tolerance);

  // The engine takes its first step only once every name has a request, so they take turns.
  std::promise<void> start;
  Desk desk(std::move(catalog), {.should_stop = [ready = start.get_future().share()] { return ready.wait(), false; }});
  for (const bool is_cached : {false, true}) {
    std::vector<std::future<Json>> replies;
    for (const int name : {0, 1, 2}) {
      replies.push_back(ask_later(desk, {{"model", message(name)},
                                         {"prompt", prompt},
                                         {"max_tokens", 12},
                                         {"temperature", 0},
                                         {"ignore_eos", true},
                                         {"logprobs", 0}}));
    }
    if (!is_cached) {
      CHECK(reaches(desk, 3));
      start.set_value();
    }
    for (const int name : {0, 1, 2}) {
      const Json reply = replies[name].get();
      CHECK_THAT(reply["choices"][0]["logprobs"]["token_logprobs"].back().get<float>(),
                 WithinAbs(expected[name], tolerance));
      CHECK(reply["usage"]["prompt_tokens_details"]["cached_tokens"] == (is_cached ? prompt.size() - 1 : 0));
    }
  }
}

TEST_CASE("a short request does not wait for a long one, under any name") {
  const Parrot parrot;
  Desk desk(catalog_of(parrot, Parrot::context()));
  const auto endless = desk.service.complete(
      R"({"prompt": "a", "max_tokens": 1000000, "stream": true, "temperature": 0})", false, [] { return false; });
  for (const char* name : {"parrot", "toolless"})
    CHECK(desk.reply_to(saying("Hi", {{"model", name}}))["content"] == "Hi");
  CHECK(desk.service.engine().pending() == 1);
}

TEST_CASE("a request that makes the model fail harms no other") {
  Parrot parrot;
  std::atomic<int> failures = 0;
  Desk desk(catalog_of(parrot), {.on_error = [&](std::string_view) { ++failures; }});
  for (const char* fault : {"nan", "throw"}) {
    parrot.allow(0);
    std::future<Json> good = ask_later(desk, saying("Hi")), bad = ask_later(desk, saying(fault, {{"n", 3}}));
    CHECK(reaches(desk, 4));
    parrot.allow();
    CHECK(good.get().at("choices")[0]["message"]["content"] == "Hi");
    const Json refusal = bad.get();
    CHECK(refusal["status"] == 500);
    CHECK_THAT(refusal["error"]["message"], ContainsSubstring(*fault == 'n' ? "not finite" : "out of memory"));
    CHECK(reaches(desk, 0));
  }
  CHECK(failures > 0);
}

TEST_CASE("a full queue refuses at once, and a late reply is given up") {
  Parrot parrot;
  parrot.allow(0);
  SECTION("the queue") {
    Desk desk(catalog_of(parrot), {.limits = {.pending = 2}});
    std::future<Json> first = ask_later(desk, saying("Hi", {{"n", 2}}));
    CHECK(reaches(desk, 2));
    CHECK(desk.ask(saying("Hi"))["error"]["code"] == "queue_full");
    CHECK(desk.ask(saying("Hi", {{"n", 3}}))["status"] == 400);
    parrot.allow();
    CHECK(first.get()["status"] == 200);
    CHECK(desk.ask(saying("Hi"))["status"] == 200);
  }
  SECTION("the time") {
    for (const ServerLimits& limits :
         {ServerLimits{.first_token_seconds = 0.001}, ServerLimits{.reply_seconds = 0.001}}) {
      parrot.allow(0);
      Desk desk(catalog_of(parrot), {.limits = limits});
      const Json late = desk.ask(saying("Hi", {{"stream", true}}));
      parrot.allow();
      CHECK((late["status"] == 503 && late["error"]["code"] == "timeout"));
      CHECK(reaches(desk, 0));
    }
  }
}

TEST_CASE("a stream that outlasts the draining ends with an error") {
  const Parrot parrot;
  Desk desk(catalog_of(parrot, Parrot::context()), {.limits = {.drain_seconds = 0}});
  const auto endless = desk.service.complete(
      R"({"prompt": "a", "max_tokens": 1000000, "stream": true, "temperature": 0})", false, [] { return false; });
  desk.service.engine().drain();
  std::string body;
  endless.stream([&](std::string_view bytes) { return !(body += bytes).empty(); });
  CHECK(events_in(body).back()["error"]["code"] == "shutting_down");
}

}  // namespace quern::test::serving::engine
