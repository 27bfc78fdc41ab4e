#include "engine/serve/run_folder.h"

#include "framework/base/error.h"
#include "framework/base/file.h"

namespace cleave {

std::unique_ptr<RunFolder> RunFolder::open(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!exists(path / "job.json", ignored) || exists(path / "manifest.json", ignored)) return {};
  return std::make_unique<RunFolder>(path);
}

RunFolder::RunFolder(std::filesystem::path path) : path_(std::move(path)), schema_(read_schema()) {}

std::string RunFolder::read_schema() const {
  constexpr size_t kMostBytes = size_t{1} << 28U;
  return read_file(schema_file(), kMostBytes);
}

data::Schema RunFolder::schema() const {
  try {
    return data::Schema::from_json(schema_);
  } catch (const Error& error) {
    fail("{}: {}", schema_file().native(), error.what());
  }
}

void RunFolder::check_same_schema() const {
  if (read_schema() == schema_) return;
  fail("{} now holds another job, which reads its columns differently; open it anew",
       path_.native());
}

}  // namespace cleave
