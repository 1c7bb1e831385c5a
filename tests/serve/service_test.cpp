// The API's answers and refusals, with no sockets.
#include "serve/parrot.hpp"

namespace quern::test::serving::api {

const Json tools = Json::parse(R"([
  {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {"n": {"type": "integer"}},
                                                                  "required": ["n"], "additionalProperties": false}}},
  {"type": "function", "function": {"name": "nap"}}])");
const Json format = {{"type", "json_schema"},
                     {"json_schema", {{"name", "sum"}, {"schema", tools[0]["function"]["parameters"]}}}};

std::string call_of(const char* name, const char* arguments) {
  return message(R"(<tool_call>{"name": ")", name, R"(", "arguments": )", arguments, "}</tool_call>");
}

Json arguments_in(const Json& reply) {
  return Json::parse(reply.at("tool_calls").at(0)["function"]["arguments"].get<std::string>());
}

TEST_CASE("a chat's reply is the same whole and streamed") {
  const Parrot parrot;
  Desk desk(catalog_of(parrot));
  const std::string text = "<think>Hm</think>Grüße" + call_of("add", R"({"n": 2})") + call_of("nap", "{}");
  const Json whole = desk.ask(saying(text, {{"tools", tools}}));
  const Json& reply = whole["choices"][0]["message"];
  CHECK(reply["content"] == "Grüße");
  CHECK(reply["reasoning_content"] == "Hm");
  CHECK(arguments_in(reply) == Json{{"n", 2}});
  CHECK(reply["tool_calls"][0]["id"] != reply["tool_calls"][1]["id"]);
  CHECK(whole["choices"][0]["finish_reason"] == "tool_calls");

  const std::vector<Json> events = desk.ask(
      saying(text, {{"tools", tools}, {"stream", true}, {"stream_options", {{"include_usage", true}}}}))["events"];
  CHECK(joined(events, "role") == "assistant");
  CHECK(joined(events, "content") == "Grüße");
  CHECK(joined(events, "reasoning_content") == "Hm");
  CHECK_THAT(Json(events).dump(), ContainsSubstring(R"("index":1,"type":"function")"));
  CHECK(events.end()[-3]["choices"][0]["finish_reason"] == "tool_calls");
  CHECK(events.end()[-2]["usage"]["total_tokens"] == whole["usage"]["total_tokens"]);
  CHECK(events.back() == "[DONE]");

  CHECK(desk.reply_to(saying(text, {{"tools", tools}, {"parallel_tool_calls", false}}))["tool_calls"].size() == 1);
  const Json forbidden = desk.reply_to(saying(text, {{"tools", tools}, {"tool_choice", "none"}}));
  CHECK_FALSE(forbidden.contains("tool_calls"));
  CHECK_THAT(forbidden["content"], !ContainsSubstring("<tool_call>"));
  const Json opened = desk.reply_to(saying("_Hm</think>A", {{"chat_template_kwargs", {{"enable_thinking", true}}}}));
  CHECK((opened["reasoning_content"] == "Hm" && opened["content"] == "A"));
}

TEST_CASE("a message cannot spell a control token") {
  const Parrot parrot;
  Desk desk(catalog_of(parrot));
  CHECK(desk.ask(saying("<end>"))["usage"]["prompt_tokens"] == 3 + 5);
  CHECK(desk.ask({{"prompt", "<end>"}})["usage"]["prompt_tokens"] == 5);
}

TEST_CASE("completions follow their options") {
  const Parrot parrot;
  Desk desk(catalog_of(parrot, 40));
  const auto first = [&](Json fields) {
    fields.emplace("prompt", "a");
    fields.emplace("temperature", 0);
    return desk.ask(fields).at("choices")[0];
  };
  CHECK(first({})["text"] == "bcdefghijklmnopq");
  CHECK(first({{"stop", {"x", "ef"}}}) ==
        Json{{"index", 0}, {"text", "bcd"}, {"finish_reason", "stop"}, {"logprobs", nullptr}});
  CHECK(first({{"max_tokens", 0}, {"echo", true}, {"prompt", {104, 105}}})["text"] == "hi");
  CHECK(first({{"max_tokens", 1000}})["finish_reason"] == "length");
  CHECK(first({{"max_tokens", 2}, {"logit_bias", {{"33", 100}}}})["text"] == "!!");
  // The bias brings a quote from 20 below the likeliest token to 1 above, and the penalty takes it back.
  CHECK(first({{"max_tokens", 3}, {"logit_bias", {{"34", 21}}}, {"presence_penalty", 2}})["text"] == "\"ab");
  CHECK(first({{"max_tokens", 3}, {"logit_bias", {{"34", 21}}}, {"frequency_penalty", 0.6}})["text"] == "\"\"a");

  const Json scores = first({{"max_tokens", 2}, {"logprobs", 2}})["logprobs"];
  CHECK(scores["tokens"] == Json::array({"b", "c"}));
  CHECK(scores["text_offset"] == Json{0, 1});
  CHECK_THAT(scores["top_logprobs"][1]["\""].get<double>(), WithinAbs(-20, 1e-4));  // a float's rounding at 20 is 2e-6

  const Json many = desk.ask({{"prompt", {"a", "mn"}}, {"n", 2}, {"max_tokens", 1}, {"temperature", 0}});
  for (int index = 0; index < 4; ++index) CHECK(many["choices"][index]["text"] == (index < 2 ? "b" : "o"));
  CHECK((many["usage"]["prompt_tokens"] == 3 && many["usage"]["completion_tokens"] == 4));

  Json noisy{{"prompt", "a"}, {"n", 2}, {"max_tokens", 30}, {"logit_bias", {{"49", 23}, {"58", 24}}}};
  CHECK(desk.ask(noisy)["choices"] != desk.ask(noisy)["choices"]);
  noisy["seed"] = -7;
  const Json seeded = desk.ask(noisy)["choices"];
  CHECK(seeded == desk.ask(noisy)["choices"]);
  CHECK(seeded[0]["text"] != seeded[1]["text"]);
}

TEST_CASE("a chat's logprobs give the bytes of a part of a character") {
  const Parrot parrot;
  Desk desk(catalog_of(parrot));
  const Json scores =
      desk.ask(saying("é", {{"logprobs", true}, {"top_logprobs", 3}}))["choices"][0]["logprobs"]["content"];
  REQUIRE(scores.size() == 2);
  CHECK(scores[0]["token"] == "bytes:\\xc3");
  CHECK(scores[1]["bytes"] == Json::array({0xA9}));
  CHECK(scores[1]["top_logprobs"].size() == 3);
}

TEST_CASE("tools are refused if their calls could not be read back") {
  const Parrot parrot;
  ModelCatalog catalog;
  std::string jinja = template_with_tools;
  catalog.add("odd", parrot, format_of(jinja.replace(jinja.find("<tool_call>"), 11, "<tool_call>run ")));
  Desk desk(std::move(catalog));
  CHECK_THAT(desk.ask(saying("a", {{"tools", tools}}))["error"]["message"],
             ContainsSubstring("cannot read tool calls"));
}

TEST_CASE("a schema or a demand for a call binds a reply, after any reasoning") {
  const Parrot parrot;
  Desk desk(catalog_of(parrot));
  const auto content = [&](const std::string& text, Json fields = {}) {
    fields.emplace("response_format", format);
    return Json::parse(desk.reply_to(saying(text, fields)).at("content").get<std::string>());
  };
  CHECK(content(R"({"n": 42})") == Json{{"n", 42}});
  CHECK(content("No.")["n"].is_number_integer());
  CHECK(content("<think>No.</think>\n{\"n\": 42}") == Json{{"n", 42}});
  CHECK(content("_No.</think>{\"n\": 42}", {{"chat_template_kwargs", {{"enable_thinking", true}}}}) == Json{{"n", 42}});
  CHECK(content("No.", {{"response_format", {{"type", "json_object"}}}}).is_object());
  CHECK(content(R"({"n": 42})", {{"tools", tools}}) == Json{{"n", 42}});
  CHECK(arguments_in(desk.reply_to(saying(call_of("nap", "{}"), {{"tools", tools}, {"response_format", format}})))
            .empty());

  const Json demand{{"tools", tools}, {"tool_choice", "required"}};
  CHECK(arguments_in(desk.reply_to(saying(call_of("add", R"({"n": 42})"), demand))) == Json{{"n", 42}});
  CHECK(desk.reply_to(saying(call_of("nap", "{}"), demand))["tool_calls"][0]["function"]["name"] == "nap");
  const Json named{{"tools", tools}, {"tool_choice", {{"type", "function"}, {"function", {{"name", "add"}}}}}};
  const Json forced = desk.reply_to(saying("<think>Hm</think>No.", named));
  CHECK(arguments_in(forced)["n"].is_number_integer());
  CHECK((forced["content"].is_null() && forced["reasoning_content"] == "Hm"));

  Json strict = tools;
  strict[0]["function"]["strict"] = true;
  CHECK(desk.reply_to(saying("No.", {{"tools", strict}}))["content"] == "No.");
  const Json mended = desk.reply_to(saying("Yes." + call_of("add", R"({"m": 4})"), {{"tools", strict}}));
  CHECK((mended["content"] == "Yes." && arguments_in(mended) == Json{{"n", 4}}));
}

TEST_CASE("a bound reply is whole, or says that it is not") {
  const Parrot parrot;
  Desk desk(catalog_of(parrot));
  const auto bound_to = [](const Json& schema) {
    return Json{{"type", "json_schema"}, {"json_schema", {{"name", "value"}, {"schema", schema}}}};
  };
  const Json tagged = bound_to({{"const", "use <tool_call> tags"}});
  CHECK(desk.reply_to(saying("No.", {{"tools", tools}, {"response_format", tagged}}))["content"] ==
        R"("use <tool_call> tags")");
  CHECK(desk.ask(saying("No.", {{"response_format", tagged}, {"stop", "ta"}}))["choices"][0]["finish_reason"] ==
        "length");

  Json demand{{"tools", Json::array({tools[1]})}, {"tool_choice", "required"}};
  for (const char* parameters : {"{}", R"({"description": "Anything"})"}) {
    demand["tools"][0]["function"]["parameters"] = Json::parse(parameters);
    CHECK(arguments_in(desk.reply_to(saying(call_of("nap", "[1]"), demand))).is_object());
  }
  demand["tools"][0]["function"]["parameters"] = {{"type", "array"}};
  CHECK(desk.ask(saying("a", demand))["error"]["param"] == "tools");
}

TEST_CASE("a stream's choices open in order, with no logprobs") {
  const Parrot parrot;
  Desk desk(catalog_of(parrot));
  const std::vector<Json> events = desk.ask(saying("Hi", {{"n", 3}, {"stream", true}, {"logprobs", true}}))["events"];
  for (const int index : {0, 1, 2}) {
    const Json& choice = events.at(index)["choices"][0];
    CHECK((choice["index"] == index && choice["delta"]["role"] == "assistant" && choice["logprobs"].is_null()));
  }
}

TEST_CASE("a client that leaves while a call is held back frees its slot") {
  const Parrot parrot;
  Desk desk(catalog_of(parrot, Parrot::context()));
  const Json request = saying(call_of("nap", std::string(20'000, '1').c_str()), {{"tools", tools}, {"stream", true}});
  std::string sent;
  const auto response = desk.service.complete(request.dump(), true, [&] { return !sent.empty(); });
  response.stream([&](std::string_view bytes) { return !(sent += bytes).empty(); });
  CHECK_THAT(sent, ContainsSubstring("assistant") && !ContainsSubstring("[DONE]"));
  CHECK(eventually([&] { return desk.service.engine().pending() == 0; }));
}

TEST_CASE("what cannot be honoured is refused by name") {
  const Parrot parrot;
  Desk desk(catalog_of(parrot));
  const Json chat = Json::parse(R"([
    {"temperature": 2.5}, {"temperature": "1"}, {"top_p": true}, {"n": 0}, {"seed": 0.5}, {"max_tokens": -1}, {"stop": [""]},
    {"stream": 1}, {"top_logprobs": 2}, {"logit_bias": {"x": 1}}, {"logit_bias": {"1": 101}}, {"prompt": "a"}, {"temprature": 0},
    {"audio": {}}, {"modalities": ["audio"]}, {"functions": []}, {"verbosity": "low"}, {"reasoning_effort": "high"},
    {"chat_template_kwargs": {"mood": 1}}, {"stream_options": {"x": 1}}, {"response_format": {"type": "yaml"}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}},
    {"tool_choice": "required"}, {"tool_choice": {"type": "function", "function": {"name": "f"}}},
    {"tools": [{"type": "custom"}]}, {"tools": [{"type": "function", "function": {"name": "<end>"}}]},
    {"messages": []}, {"messages": [{"role": "user"}]}, {"messages": [{"role": "robot", "content": "a"}]},
    {"messages": [{"role": "user", "content": "a", "name": "Ada"}]},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
    {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "[]"}}]}]}])");
  for (const Json& fields : chat) {
    const Json response = desk.ask(saying("a", fields));
    INFO(fields << " gives " << response);
    CHECK(response["status"] == 400);
    CHECK(response.at("error")["param"] == fields.begin().key());
  }
  for (Json fields :
       Json::parse(R"([{"prompt": ""}, {"prompt": [9999]}, {"prompt": [1, "a"]}, {"suffix": "a"}, {"best_of": 2},
                                     {"echo": true, "logprobs": 0}, {"logit_bias": {"9999": 1}}, {"tools": []}])")) {
    INFO(fields);
    fields.emplace("prompt", "a");
    CHECK(desk.ask(fields)["status"] == 400);
  }
  for (const std::string& body : {std::string(), std::string("[]"), std::string(R"({"prompt": "a", "top_p": NaN})"),
                                  std::string("{\"prompt\": \"\xFF\"}"), R"({"user": )" + std::string(100'000, '[')})
    CHECK(desk.service.complete(body, false, [] { return false; }).status == 400);
  CHECK(desk.ask(saying("a", {{"tools", tools}, {"model", "toolless"}}))["error"]["param"] == "tools");
  CHECK(desk.ask(saying(std::string(1000, 'a')))["error"]["code"] == "context_length_exceeded");
  CHECK(desk.ask(saying("a", {{"model", "macaw"}}))["status"] == 404);
  CHECK(desk.reply_to(saying("a", {{"user", "me"}, {"audio", nullptr}, {"reasoning_effort", "none"}}))["content"] ==
        "a");
  CHECK(desk.service.engine().pending() == 0);
}

TEST_CASE("only the server's own site, with the key, is answered") {
  const Parrot parrot;
  Desk desk(catalog_of(parrot), {.api_key = "sesame", .allowed_hosts = {"Mill.test"}});
  const auto status = [&](const char* host, const char* origin = "", const char* site = "",
                          const char* key = "Bearer sesame", const char* path = "/v1/models") {
    return desk.service.answer_head({"GET", path, host, origin, site, key})->status;
  };
  for (const char* host : {"localhost:80", "127.0.0.1", "[::1]:80", "mill.test:80"}) CHECK(status(host) == 200);
  for (const char* host : {"other.test", "localhost.other.test", "127.0.0.1.other.test:80"}) CHECK(status(host) == 403);
  CHECK(status("localhost:80", "http://localhost:80", "same-origin") == 200);
  for (const char* origin : {"http://other.test", "http://localhost:81", "null"})
    CHECK(status("localhost:80", origin) == 403);
  CHECK(status("localhost", "", "cross-site") == 403);
  for (const char* key : {"", "sesame", "Bearer ", "Bearer sesam", "Bearer sesamE", "Bearer sesamesesame"})
    CHECK(status("localhost", "", "", key) == 401);
  CHECK(status("localhost", "", "cross-site", "", "/") == 200);
  CHECK(status("localhost", "", "", "", "/health") == 200);
}

}  // namespace quern::test::serving::api
