// The compressed files and tables that this build of the program reads.
#pragma once

#include "quern/io/containers.hpp"

namespace program {

quern::Containers containers();

}  // namespace program
