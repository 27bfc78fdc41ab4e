#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "framework/base/error.h"
#include "rpc/protocol/shard.h"

namespace cleave {

// What a checkpoint needs to know of a plan's run besides its values. Pserver 0's counts.
struct Ledger {
  int64_t samples = 0;
  // The folder that the job resumes from, and its latest save. Saves elsewhere do not count.
  std::filesystem::path own_folder;
  std::string own_save;
  int64_t saved_step = 0;               // of that save, or -1 once another was loaded
  std::vector<DataPosition> positions;  // the most recent last

  void record(DataPosition position);
};

// A command failed half-way, so that the pserver's values are no longer those of any step.
class StateLost : public Error {
 public:
  using Error::Error;
};

// Carries out a command and fills in its reply. With `storage`, no path outside it is touched.
// Unless it throws StateLost, a command that throws has changed no value.
// `scopes` are what a save or a load covers.
void run_command(const Message& request, Shard& shard, std::span<Scope* const> scopes,
                 Ledger& ledger, const std::optional<std::filesystem::path>& storage,
                 Message& reply);

}  // namespace cleave
