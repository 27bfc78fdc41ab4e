#include "engine/serve/run_folder.h"

#include "framework/base/error.h"
#include "framework/base/file.h"

namespace cleave {
namespace {

bool is_run(const std::filesystem::path& path) {
  return is_there(path / "job.json") && !is_there(path / "manifest.json");
}

}  // namespace

std::filesystem::path checkpoint_of_run(const std::filesystem::path& path) {
  return is_run(path) ? path / "checkpoint" : path;
}

std::optional<data::Schema> schema_of_run(const std::filesystem::path& path) {
  constexpr size_t kMostBytes = size_t{1} << 28U;
  if (!is_run(path)) return std::nullopt;
  const std::filesystem::path file = path / "schema.json";
  const std::string text = read_file(file, kMostBytes);
  try {
    return data::Schema::from_json(text);
  } catch (const Error& error) {
    fail("{}: {}", file.native(), error.what());
  }
}

}  // namespace cleave
