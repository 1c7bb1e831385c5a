// The files of a checkpoint, which training writes and the loader of models reads.
#pragma once

namespace quern::detail {

inline constexpr const char* checkpoint_record_name = "checkpoint.json";
inline constexpr const char* checkpoint_weights_name = "weights.safetensors";
inline constexpr const char* checkpoint_optimizer_name = "optimizer.safetensors";
inline constexpr const char* checkpoint_frozen_name = "frozen.safetensors";

}  // namespace quern::detail
