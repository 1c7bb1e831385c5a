// DecoderConfig, with its functions. They call the families, which need its declaration first, so that stands apart.
#pragma once

#include "quern/models/families/config.hpp"

#ifndef QUERN_COMPILED
#include "quern/models/decoder_config-inl.hpp"
#endif
