#pragma once

#include <filesystem>
#include <optional>

#include "engine/data/schema.h"

// The folder of `cleave train --out`, which python/cleave/cli/_run_folder.py writes.
namespace cleave {

// Its checkpoint's folder. Any other path is taken for a checkpoint itself.
std::filesystem::path checkpoint_of_run(const std::filesystem::path& path);
// Nothing if the path is no such folder.
std::optional<data::Schema> schema_of_run(const std::filesystem::path& path);

}  // namespace cleave
