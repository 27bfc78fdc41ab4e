#pragma once

#include <filesystem>

#include "framework/runtime/scope.h"
#include "framework/storage/manifest.h"

namespace cleave {

// Streams the scopes' persistent values into a new safetensors file in `save`, and syncs it.
// If that fails, it leaves no file.
SavedShard write_shard_file(std::span<Scope* const> scopes, ShardPlace place,
                            const std::filesystem::path& save);

}  // namespace cleave
