#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "framework/ir/program.h"
#include "framework/runtime/scope.h"

namespace cleave {

class CheckpointReader;

// One pserver's part of a job's state. Its scopes hold whole variables, or slices and copies that
// name their whole with `slice_of` and `first_row`, and its shards of every table. Small variables
// such as counters may be on several pservers, with equal values.
struct ShardPlace {
  int pserver = 0;
  int pservers = 1;
};

// How far one trainer process has come in one dataset.
struct DataPosition {
  std::string source;  // the dataset's identity
  int rank = 0;
  int world_size = 1;
  int64_t epoch = 0;
  int64_t batch = 0;  // the batches of that epoch that were applied

  bool operator==(const DataPosition&) const = default;
};

// What a checkpoint holds besides the values.
struct CheckpointInfo {
  std::string save_name;
  Program source;  // untranspiled
  int64_t step = 0;
  std::vector<DataPosition> positions;
  int64_t samples = 0;  // applied, over all trainers
};

// Saving: each pserver writes its file into a new subfolder of `folder`, then one commits.
// Until the commit, the checkpoint that `folder` held before stays whole.

// A name for that subfolder which no other save has.
std::string new_save_name(int64_t step);
// Writes and syncs one safetensors file. Returns a record of it for commit_checkpoint.
std::string write_shard(std::span<Scope* const> scopes, ShardPlace place,
                        const std::filesystem::path& folder, const std::string& save_name);
// Checks that every file is there, adds the program, replaces the manifest atomically, and removes
// all but the last `keep` committed saves.
void commit_checkpoint(const std::filesystem::path& folder, const CheckpointInfo& info,
                       const std::vector<std::string>& records, int keep = 1);
// Frees the space of a save that failed. It spares one that was committed, and never throws.
void discard_save(const std::filesystem::path& folder, const std::string& save_name);

// The symbolic links that saving to this folder, or loading from it, could follow.
std::vector<std::filesystem::path> links_in_checkpoint(const std::filesystem::path& folder);

// Loading: every pserver checks, and only if all succeed does each load. `folder` is one that was
// saved to, or the subfolder of one of the saves that it keeps.

bool has_checkpoint(const std::filesystem::path& folder);
CheckpointInfo read_checkpoint_info(const std::filesystem::path& folder);
// Throws, naming the file or the variable, unless the checkpoint holds exactly the persistent
// variables of `source`, with their types, and this pserver's share of the files is intact.
// With `only`, it need hold just those.
void check_checkpoint(const std::filesystem::path& folder, const Program& source, ShardPlace place,
                      const std::optional<Names>& only = {});
// Replaces the scopes' persistent values, or `only` those of these whole names, by what this
// pserver owns, however many pservers saved. A table's slots are loaded only with their table, and
// those that are left out start afresh.
void load_shard(std::span<Scope* const> scopes, ShardPlace place,
                const std::filesystem::path& folder, const std::optional<Names>& only = {});
// The same for one scope, from a save that is open.
void load_scope(Scope& scope, ShardPlace place, const CheckpointReader& reader,
                const std::optional<Names>& only);

}  // namespace cleave
