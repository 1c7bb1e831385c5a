// The server over loopback, with clients that behave and clients that do not.
#include "quern/serve/server.hpp"

#include <arpa/inet.h>

#include <cstdlib>
#include <fstream>
#include <iostream>

#include "quern/models/decoder.hpp"
#include "serve/parrot.hpp"
#include "support/sanitizers.hpp"

namespace quern::test::serving::http {

/// A client that sends exactly the bytes that it is given.
class Client {
 public:
  Client(int port, std::string_view bytes) : socket_(::socket(AF_INET, SOCK_STREAM, 0)) {
    sockaddr_in address{};
    address.sin_family = AF_INET;
    address.sin_port = htons(static_cast<std::uint16_t>(port));
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    if (::connect(socket_.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0) send(bytes);
  }

  bool send(std::string_view bytes) const {
    return ::send(socket_.get(), bytes.data(), bytes.size(), 0) == std::ssize(bytes);
  }

  /// Everything up to the mark, or without one until the server closes the connection.
  std::string read(std::string_view mark = {}) const {
    std::string text;
    std::array<char, 4096> buffer{};
    while (mark.empty() || text.find(mark) == std::string::npos) {
      const ssize_t size = ::recv(socket_.get(), buffer.data(), buffer.size(), 0);
      if (size <= 0) break;
      text.append(buffer.data(), size);
    }
    return text;
  }

 private:
  detail::Descriptor socket_;
};

std::string post(const std::string& body, const char* headers = "Connection: close\r\n") {
  return message("POST /v1/", body.find("prompt") == std::string::npos ? "chat/" : "", "completions HTTP/1.1\r\n",
                 "Host: localhost\r\n", headers, "Content-Length: ", body.size(), "\r\n\r\n", body);
}

std::string get(const char* path) { return message("GET ", path, " HTTP/1.1\r\nConnection: close\r\n\r\n"); }

std::string body_of(std::string_view response) {
  const std::size_t start = std::min(response.find("\r\n\r\n"), response.size());
  if (response.substr(0, start).find("chunked") == std::string::npos) return std::string(response.substr(start));
  std::string body;
  const std::vector<std::string_view> lines = detail::split_at(response.substr(start + 4), "\r\n");
  for (std::size_t at = 1; at < lines.size(); at += 2) body += lines[at];
  return body;
}

std::string status_of(const std::string& response) {
  return response.substr(std::min<std::size_t>(9, response.size()), 3);
}

const std::string endless = R"({"prompt": "a", "max_tokens": 1000000, "temperature": 0)";

struct Running {
  explicit Running(const ServerLimits& limits = {})
      : server(catalog(), {.port = 0, .limits = limits}), thread([this] { server.run(); }) {}
  ~Running() {
    parrot.allow();
    server.stop();
    if (thread.joinable()) thread.join();
  }

  std::string exchange(std::string_view request) const { return Client(server.port(), request).read(); }
  bool reaches(Index pending) const {
    return eventually([&] { return Json::parse(body_of(exchange(get("/health"))))["pending"] == pending; });
  }

  ModelCatalog catalog() const {
    ModelCatalog models = catalog_of(parrot, Parrot::context());
    models.add("tiny", tiny, format_of());
    return models;
  }

  Parrot parrot;
  Decoder<Cpu> tiny{{.vocab = parrot.vocab(), .layers = 2, .width = 32, .context = 128}};
  Server server;
  std::thread thread;
};

TEST_CASE("a connection serves one request after another") {
  const Running running;
  const Client client(running.server.port(), post(saying("One").dump(), "Range: bytes=0-1\r\n"));
  CHECK_THAT(client.read("total_tokens"), ContainsSubstring(R"("content":"One")"));
  client.send(post(saying("Two", {{"stream", true}}).dump()));
  const std::string streamed = client.read();
  CHECK_THAT(streamed, ContainsSubstring("text/event-stream"));
  CHECK(joined(events_in(body_of(streamed)), "content") == "Two");
  CHECK_THAT(running.exchange(get("/")), ContainsSubstring("frame-ancestors 'none'") && ContainsSubstring("<textarea"));
  CHECK(Json::parse(body_of(running.exchange(get("/v1/models"))))["data"][1]["id"] == "toolless");
  CHECK_THROWS_WITH(Server(catalog_of(running.parrot), {.port = running.server.port()}),
                    ContainsSubstring("cannot listen"));
}

TEST_CASE("faulty HTTP gets an error in the API's shape, and ends the connection") {
  const Running running({.body_bytes = 1000});
  const std::string start = "POST /v1/completions HTTP/1.1\r\n", large(2000, ' ');
  for (const auto& [request, status] : std::vector<std::pair<std::string, std::string>>{
           {"nonsense\r\n\r\n", "400"},
           {post("{", ""), "400"},
           {post("{}", "Origin: http://other.test\r\n"), "403"},
           {"GET / HTTP/1.1\r\nHost: other.test\r\n\r\n", "403"},
           {"GET / HTTP/1.1\r\nContent-Length: 1\r\n\r\na", "400"},
           {"GET /v2 HTTP/1.1\r\n\r\n", "404"},
           {"GET /v1/completions HTTP/1.1\r\n\r\n", "405"},
           {start + "\r\n", "411"},
           {post(large, ""), "413"},
           {message(start, "Transfer-Encoding: chunked\r\n\r\n7d0\r\n", large, "\r\n0\r\n\r\n"), "413"},
           {post("{}", "Content-Type: multipart/form-data; boundary=a\r\n"), "415"}}) {
    const std::string response = running.exchange(request);
    INFO(request.substr(0, 100) << response);
    CHECK(status_of(response) == status);
    CHECK(Json::parse(body_of(response)).at("error")["message"].is_string());
  }
  // The answer does not wait for a body that would be refused.
  CHECK(status_of(Client(running.server.port(), start + "Content-Length: 1000000000\r\n\r\n").read()) == "413");
}

TEST_CASE("a client that leaves frees its slot, and one that stalls holds up nobody") {
  const Running running;
  for (const char* ending : {"}", R"(, "stream": true})"}) {
    {
      const Client deaf(running.server.port(), post(endless + ending)), mute(running.server.port(), "POST /v1/");
      CHECK(running.reaches(1));
      CHECK_THAT(running.exchange(post(saying("Hi").dump())), ContainsSubstring(R"("content":"Hi")"));
    }
    CHECK(running.reaches(0));
  }
}

TEST_CASE("a request that trickles in is cut off") {
  const Running running({.transfer_seconds = 0.05});
  const Client client(running.server.port(), "POST /v1/completions HTTP/1.1\r\nContent-Length: 1000000\r\n\r\n");
  CHECK(eventually([&] { return !client.send(" "); }));
}

TEST_CASE("a connection beyond the limit is refused at once") {
  const Running running({.connections = 1});
  {
    const Client first(running.server.port(), "");
    CHECK(status_of(running.exchange("")) == "503");
  }
  CHECK(eventually([&] { return status_of(running.exchange(get("/health"))) == "200"; }));
}

TEST_CASE("stopping finishes the pending requests and refuses new ones") {
  Running running({.transfer_seconds = 1000, .drain_seconds = 1000});
  running.parrot.allow(2);
  const Client idle(running.server.port(), "");
  const Client pending(running.server.port(), post(saying("Goodbye", {{"stream", true}}).dump()));
  std::string response = pending.read("data: ");
  running.server.stop();
  CHECK(status_of(running.exchange(post(saying("Hi").dump()))) == "503");
  CHECK(status_of(running.exchange(get("/health"))) == "503");
  running.parrot.allow();
  running.thread.join();
  response += pending.read();
  CHECK(joined(events_in(body_of(response)), "content") == "Goodbye");
  CHECK(events_in(body_of(response)).back() == "[DONE]");
  CHECK(idle.read().empty());
}

/// Sends one request of the soak, and returns what was wrong with its answer.
std::string fault_of(const Running& running, int number) {
  // Texts repeat, since the tokenizer's cache of words would otherwise grow to its own limit.
  const std::string text = message("request ", number % 700);
  const bool streams = number % 20 < 10;
  Json request = saying(text, {{"stream", streams}, {"model", number % 3 == 0 ? "toolless" : "parrot"}});
  std::string expected = text;
  switch (number % 10) {
    case 0: Client(running.server.port(), post(endless + R"(, "stream": true})")).read("data: "); return "";
    case 1: Client(running.server.port(), post(request.dump()).substr(0, number % 200)).send(""); return "";
    case 2: return status_of(running.exchange(post(request.dump().substr(0, number % 50)))) == "400" ? "" : text;
    case 3: return status_of(running.exchange(message("\x01\xFF ", number, "\r\n\r\n"))) == "400" ? "" : text;
    case 4:
      request["response_format"] = {{"type", "json_schema"}, {"json_schema", {{"schema", {{"const", number % 700}}}}}};
      expected = message(number % 700);  // There are more of these schemas than are kept.
      break;
    case 5:
      request.update({{"model", "tiny"}, {"max_tokens", 1 + number % 31}, {"ignore_eos", true}, {"stream", false}});
      return running.exchange(post(request.dump())).find(message(R"("completion_tokens":)", 1 + number % 31, ',')) !=
                     std::string::npos
                 ? ""
                 : text;
    case 6:
      request.update({{"model", "tiny"}, {"n", 2}, {"ignore_eos", true}, {"stream", true}});
      return status_of(Client(running.server.port(), post(request.dump())).read("\r\n\r\n")) == "200" ? "" : text;
    default: break;
  }
  std::string response = running.exchange(post(request.dump()));
  if (status_of(response) != "200") return response;
  const std::string content = streams ? joined(events_in(body_of(response)), "content")
                                      : Json::parse(body_of(response))["choices"][0]["message"].value("content", "");
  return detail::strip(content) == expected ? "" : response;
}

/// 0 where the system has no /proc.
Index resident_bytes() {
  Index size = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident * ::sysconf(_SC_PAGESIZE);
}

TEST_CASE("among disconnects and malformed requests every good one is answered, in flat memory", "[soak]") {
  const char* given = std::getenv("QUERN_SOAK_REQUESTS");
  const int rounds = 5, clients = 16, each_round = (given != nullptr ? std::stoi(given) : 500) / rounds;
  const Running running;
  std::vector<Index> memory;
  for (int round = 0; round < rounds; ++round) {
    std::vector<std::future<std::string>> faults(clients);
    for (int client = 0; client < clients; ++client) {
      faults[client] = std::async(std::launch::async, [&, client] {
        std::string all;
        for (int at = client; at < each_round; at += clients) all += fault_of(running, round * each_round + at);
        return all;
      });
    }
    for (std::future<std::string>& fault : faults) CHECK(fault.get().empty());
    CHECK(running.reaches(0));
    memory.push_back(resident_bytes());
    if (given != nullptr) std::cout << (round + 1) * each_round << " requests: " << memory.back() / 1024 << " KiB\n";
  }
#ifndef QUERN_SANITIZED
  // The allocator's arenas and cached stacks are still filling in the first rounds.
  CHECK(memory.back() - memory[1] < 4 << 20);
#endif
}

}  // namespace quern::test::serving::http
