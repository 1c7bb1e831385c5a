// The definitions of text/.
#include "quern/io/json_field-inl.hpp"
#include "quern/text/bpe_trainer-inl.hpp"
#include "quern/text/chat/formats-inl.hpp"
#include "quern/text/chat/policy-inl.hpp"
#include "quern/text/chat_format-inl.hpp"
#include "quern/text/tokenizer-inl.hpp"
