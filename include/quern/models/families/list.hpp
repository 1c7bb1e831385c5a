// The families. Each takes the next number; docs/extending.md shows how to add one.
#pragma once

#include "quern/models/families/arcee.hpp"
#include "quern/models/families/gemma3.hpp"
#include "quern/models/families/gpt2.hpp"
#include "quern/models/families/granite.hpp"
#include "quern/models/families/granite4.hpp"
#include "quern/models/families/llama.hpp"
#include "quern/models/families/ministral3.hpp"
#include "quern/models/families/nanochat.hpp"
#include "quern/models/families/olmo2.hpp"
#include "quern/models/families/olmo3.hpp"
#include "quern/models/families/phi3.hpp"
#include "quern/models/families/qwen2.hpp"
#include "quern/models/families/qwen3.hpp"
#include "quern/models/families/smollm3.hpp"
