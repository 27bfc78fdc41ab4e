#pragma once

#include <filesystem>

#include "framework/checkpoints/manifest.h"
#include "framework/runtime/scope.h"

namespace cleave {

// Streams the scopes' persistent values into a new safetensors file in `save`, and syncs it.
// If that fails, it leaves no file.
SavedFile write_pserver_file(std::span<Scope* const> scopes, PserverPlace place,
                             const std::filesystem::path& save);

}  // namespace cleave
