#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "framework/checkpoints/checkpoint.h"

namespace cleave {

struct ShardSaverOptions {
  // With fewer bytes than this in its tables, each save is whole.
  int64_t small_bytes = int64_t{4} << 20U;
  // Runs a fold, as a rule on another thread.
  std::function<void(std::function<void()>)> in_background = [](const auto& fold) { fold(); };
};

// One pserver's part in a job's saves. It knows the files that hold its tables, so that the next
// save need add only what has changed, and it folds those files into fewer. Not thread-safe.
class ShardSaver {
 public:
  explicit ShardSaver(ShardSaverOptions options = {});
  ShardSaver(ShardSaver&&) noexcept;
  ~ShardSaver();

  // Takes a snapshot, in the place of any that is not written yet. `parent` is the folder's latest
  // save, or empty. With none, the save is whole and the next one does not build on it.
  // Tables that spill cannot change under a snapshot, and so it writes theirs at once. True if
  // there is much left to write.
  bool freeze(std::span<Scope* const> scopes, PserverPlace place,
              const std::filesystem::path& folder, const std::string& save_name,
              const std::optional<std::string>& parent);
  // Writes and syncs one safetensors file, while another thread may change the scopes. Returns a
  // record of it for commit_checkpoint.
  std::string write(const std::string& save_name);
  [[nodiscard]] bool has_snapshot() const;
  // Lets go of its snapshot, or only of one with that name.
  void drop(const std::optional<std::string>& save_name = {});

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace cleave
