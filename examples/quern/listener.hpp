// The part of `quern serve` that needs cpp-httplib.
#pragma once

#include "quern/serve/catalog.hpp"
#include "quern/serve/options.hpp"

namespace program {

/// Prints the server's address, and serves until a signal stops it.
void listen_until_stopped(quern::ModelCatalog models, quern::ServerOptions options);

}  // namespace program
