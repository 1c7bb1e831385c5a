// Models and adapters as Hugging Face's folders.
#pragma once

#include "quern/models/hugging_face/peft.hpp"
#include "quern/models/hugging_face/save.hpp"
#include "quern/models/load.hpp"
