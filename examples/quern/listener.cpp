// The definitions for listener.hpp.
#include "listener.hpp"

#include <iostream>
#include <optional>
#include <utility>

#include "quern/serve/server.hpp"
#include "quern/train/stop_signals.hpp"

namespace program {

void listen_until_stopped(quern::ModelCatalog models, quern::ServerOptions options) {
  std::optional<quern::StopSignals> signals;
  options.should_stop = [&] { return signals->received() != 0; };
  options.on_error = [](std::string_view message) { std::cerr << "warning: " << message << '\n'; };
  quern::Server server(std::move(models), std::move(options));
  // After the server has had SIGPIPE ignored, or a client that left would stop it.
  signals.emplace("\nfinishing the pending requests; Ctrl-C again ends them\n");
  std::cout << server.url() << '\n' << std::flush;
  server.run();
}

}  // namespace program
