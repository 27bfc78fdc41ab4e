#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>

namespace cleave {

// A hidden subfolder in which files are written before they take their places. It goes with this
// object. If the process is killed, the next Drafts of the same folder removes it. For a folder in
// an object store, it is in the temporary folder.
class Drafts {
 public:
  explicit Drafts(std::filesystem::path folder);
  Drafts(const Drafts&) = delete;
  Drafts& operator=(const Drafts&) = delete;
  ~Drafts();

  // Where to write the file that is to have this name in the folder.
  [[nodiscard]] std::filesystem::path path_of(const std::string& name) const;
  // Moves the files to the folder in this order; on a disk, sets of several files do so one at a
  // time. Even after a crash, each has its old content or all of the new.
  void publish(std::span<const std::string> names) const;

 private:
  class Claim;

  std::filesystem::path folder_;
  std::unique_ptr<Claim> own_;
};

}  // namespace cleave
