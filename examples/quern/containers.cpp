// The definition for containers.hpp.
#include "containers.hpp"

#include "quern/io/containers/compression.hpp"
#ifdef QUERN_ARROW
#include "quern/io/containers/arrow.hpp"
#endif

namespace program {

quern::Containers containers() {
#ifdef QUERN_ARROW
  return quern::with_arrow(quern::with_compression());
#else
  return quern::with_compression();
#endif
}

}  // namespace program
