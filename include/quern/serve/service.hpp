// OpenAI's API over an Engine: everything that the server does but move bytes over sockets.
#pragma once

#include <ctime>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "quern/serve/access.hpp"
#include "quern/serve/chat_page.hpp"
#include "quern/serve/engine.hpp"
#include "quern/serve/response_writer.hpp"

namespace quern::detail::serve {

/// Returns false once the client cannot be reached.
using Send = std::function<bool(std::string_view bytes)>;

struct Response {
  int status = 200;
  std::string body{};
  std::string type = "application/json";
  std::function<void(const Send& send)> stream{};  ///< If given, it sends the body. Dropping it cancels the work.
};

inline Response response_of(const ApiError& error) { return {error.status(), error.body()}; }

/// A job from its connection's side. Its end, however that comes, cancels whatever is left of the job.
class Exchange {
 public:
  Exchange(ResponseWriter writer, Order order, const ServerLimits& limits, std::function<bool()> client_has_left)
      : writer_(std::move(writer)),
        job_(std::make_shared<Job>(std::move(order))),
        limits_(limits),
        client_has_left_(std::move(client_has_left)) {}
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  ~Exchange() { job_->cancel(); }

  const std::shared_ptr<Job>& job() const { return job_; }

  /// Sleeps until the job has news, and wakes a few times a second to see whether the client is still there.
  void await_news() {
    for (bool has_news = false; !has_news;) {
      const std::vector<Progress> news = job_->take(std::chrono::milliseconds(200));
      writer_.add(news);
      has_news = !news.empty();
      has_begun_ = has_begun_ || has_news;
      if (writer_.is_finished()) return;
      const double limit = std::min(limits_.reply_seconds, has_begun_ ? 1e6 : limits_.first_token_seconds);
      if (Clock::now() - start_ > duration_of(limit))
        throw ApiError(503, message("the reply did not ", has_begun_ ? "end" : "begin", " within ", limit, " s"),
                       "timeout");
      // A stream that has news finds that out by writing.
      if (!(has_news && job_->order.streams) && client_has_left_()) throw ApiError(400, "the client has left");
    }
  }

  std::string whole() {
    while (!writer_.is_finished()) await_news();
    return writer_.whole();
  }

  void stream(const Send& send) try {
    while (true) {
      const std::string events = writer_.events();
      if ((!events.empty() && !send(events)) || writer_.is_finished()) return job_->cancel();
      if (events.empty() && client_has_left_()) return job_->cancel();  // while a call is held back
      await_news();
    }
  } catch (const ApiError& error) {
    job_->cancel();
    send(event_of(error.body()));
  }

 private:
  ResponseWriter writer_;
  std::shared_ptr<Job> job_;
  ServerLimits limits_;
  std::function<bool()> client_has_left_;
  Clock::time_point start_ = Clock::now();
  bool has_begun_ = false;
};

/// One thread runs the engine, and any number of others may ask for answers.
class Service {
 public:
  static constexpr const char *chat_path = "/v1/chat/completions", *completion_path = "/v1/completions";

  Service(ModelCatalog catalog, ServerOptions options)
      : catalog_(std::move(catalog)), options_(checked(std::move(options))), engine_(catalog_, options_) {
    require(!catalog_.models().empty(), "serve: there is no model to serve");
    for (const ServedModel& model : catalog_.models()) planners_.emplace_back(model, std::ssize(planners_));
  }

  const ServerOptions& options() const { return options_; }
  Engine& engine() { return engine_; }

  /// Gives nothing if the request may go on to `complete`, so that no body is read for one that may not.
  std::optional<Response> answer_head(const RequestHead& head) try {
    require_own_site(head, options_);
    const std::string_view path = head.path, one_model = "/v1/models/";
    if (path != "/" && path != "/health") require_key(head.authorization, options_.api_key);
    const bool completes = path == chat_path || path == completion_path;
    if (!completes && path != "/" && path != "/health" && path != "/v1/models" && !path.starts_with(one_model))
      throw ApiError(404, message("there is nothing at ", path.substr(0, 100)), "unknown_url");
    if (completes ? head.method != "POST" : head.method != "GET" && head.method != "HEAD")
      throw ApiError(405, message("this path takes only ", completes ? "POST" : "GET"));
    if (completes) return std::nullopt;
    if (path == "/") return Response{.body = std::string(chat_page), .type = "text/html; charset=utf-8"};
    if (path == "/health") return health();
    if (path == "/v1/models") return models();
    return Response{.body = print_json(describe(planner_of(path.substr(one_model.size())).model()))};
  } catch (const ApiError& error) {
    return response_of(error);
  }

  /// A stream's status is that of its first token, so a request that fails before then gets a plain error.
  Response complete(std::string_view body, bool is_chat, std::function<bool()> client_has_left) try {
    // Parsing takes many times a body's size, so large ones take turns.
    constexpr std::size_t large_body = std::size_t{64} << 10;
    auto turn = body.size() > large_body ? std::unique_lock(parsing_) : std::unique_lock<std::mutex>();
    const ApiRequest request = RequestParser::parse(body, is_chat);
    Planner& planner = request.model ? planner_of(*request.model) : planners_.front();
    engine_.require_room(request.n * std::max<Index>(std::ssize(request.prompts), 1));  // before any tokenizing
    Plan plan = planner.plan(request);
    turn = {};
    ResponseWriter writer(request, plan, planner.model());
    const auto exchange = std::make_shared<Exchange>(std::move(writer), std::move(plan.order), options_.limits,
                                                     std::move(client_has_left));
    engine_.submit(exchange->job());
    if (!request.streams) return {.body = exchange->whole()};
    exchange->await_news();
    return {.type = "text/event-stream", .stream = [exchange](const Send& send) { exchange->stream(send); }};
  } catch (const ApiError& error) {
    return response_of(error);
  } catch (const InputError& error) {
    return response_of({400, error.what()});
  } catch (const std::exception& error) {
    return response_of({500, error.what()});
  }

 private:
  Planner& planner_of(std::string_view name) {
    for (Planner& planner : planners_) {
      if (planner.model().name == name) return planner;
    }
    throw ApiError(404, message("there is no model called \"", name.substr(0, 100), "\"; /v1/models lists them"),
                   "model_not_found", "model");
  }

  Response health() const {
    if (engine_.is_draining()) throw shutting_down();
    return {.body = print_json({{"status", "ok"}, {"pending", engine_.pending()}})};
  }

  Json describe(const ServedModel& model) const {
    return {{"id", model.name},
            {"object", "model"},
            {"created", started_},
            {"owned_by", "quern"},
            {"context_length", model.context}};
  }

  Response models() const {
    Json list = Json::array();
    for (const ServedModel& model : catalog_.models()) list.push_back(describe(model));
    return {.body = print_json({{"object", "list"}, {"data", std::move(list)}})};
  }

  ModelCatalog catalog_;
  ServerOptions options_;
  std::list<Planner> planners_;
  Engine engine_;
  std::mutex parsing_;
  std::time_t started_ = std::time(nullptr);
};

}  // namespace quern::detail::serve
