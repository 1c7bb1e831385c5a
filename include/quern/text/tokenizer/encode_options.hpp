// The options of Tokenizer::encode.
#pragma once

namespace quern {

/// How a text is encoded.
struct EncodeOptions {
  bool allow_special = false;  ///< Text that spells a control token becomes that token. Never for untrusted text.
  bool post_process = false;   ///< Adds what the tokenizer puts around a whole text, such as Llama's BOS.
  bool continues = false;      ///< The text goes on from an earlier piece, so it gets no leading space or BOS.
  bool after_token = false;    ///< The text follows a control token, so it gets a leading space only if such text does.
};

}  // namespace quern
