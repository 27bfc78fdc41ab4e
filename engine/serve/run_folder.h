#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "engine/data/schema.h"

namespace cleave {

// The folder of `cleave train --out`, which python/cleave/cli/_run_folder.py writes.
class RunFolder {
 public:
  // Null if the path is no such folder.
  static std::unique_ptr<RunFolder> open(const std::filesystem::path& path);
  explicit RunFolder(std::filesystem::path path);

  [[nodiscard]] std::filesystem::path checkpoint() const { return path_ / "checkpoint"; }
  // Whether it was trained on a log of events, whose samples are made from several rows.
  [[nodiscard]] bool is_of_events() const;
  // As it was when the folder was opened.
  [[nodiscard]] data::Schema schema() const;
  // Throws if the folder now has another schema, whose weights would misread rows of this one.
  void check_same_schema() const;

 private:
  [[nodiscard]] std::string read(const char* name) const;

  std::filesystem::path path_;
  std::string schema_;
};

}  // namespace cleave
