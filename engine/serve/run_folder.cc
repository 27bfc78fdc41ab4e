#include "engine/serve/run_folder.h"

#include <nlohmann/json.hpp>

#include "framework/base/error.h"
#include "framework/base/file.h"

namespace cleave {
namespace {

constexpr const char* kJobFile = "job.json";
constexpr const char* kSchemaFile = "schema.json";

}  // namespace

std::unique_ptr<RunFolder> RunFolder::open(const std::filesystem::path& path) {
  if (!is_there(path / kJobFile) || is_there(path / "manifest.json")) return {};
  return std::make_unique<RunFolder>(path);
}

RunFolder::RunFolder(std::filesystem::path path)
    : path_(std::move(path)), schema_(read(kSchemaFile)) {}

std::string RunFolder::read(const char* name) const {
  constexpr size_t kMostBytes = size_t{1} << 28U;
  return read_file(path_ / name, kMostBytes);
}

bool RunFolder::is_of_events() const {
  const auto job = nlohmann::json::parse(read(kJobFile), nullptr, false);
  return job.contains("settings") && job["settings"].contains("item");
}

data::Schema RunFolder::schema() const {
  try {
    return data::Schema::from_json(schema_);
  } catch (const Error& error) {
    fail("{}: {}", (path_ / kSchemaFile).native(), error.what());
  }
}

void RunFolder::check_same_schema() const {
  if (read(kSchemaFile) == schema_) return;
  fail("{} now holds another job, which reads its columns differently; open it anew",
       path_.native());
}

}  // namespace cleave
