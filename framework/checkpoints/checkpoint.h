#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "framework/base/marks.h"
#include "framework/ir/program.h"
#include "framework/runtime/scope.h"

namespace cleave {

class CheckpointReader;
class File;

// One pserver's part of a job's state. Its scopes hold whole variables, or slices and copies that
// name their whole with `slice_of` and `first_row`, and its shards of every table. Small variables
// such as counters may be on several pservers, with equal values.
struct PserverPlace {
  int pserver = 0;
  int pservers = 1;
};

// How far one share of a pass has come. A pass over a dataset is dealt to the trainers in batches.
// When their number or the batch size changes, the samples that are left are dealt anew.
struct DataPosition {
  std::string source;  // the dataset's identity; empty for an iterable, which has none
  int rank = 0;
  int world_size = 1;
  int64_t epoch = 0;
  int64_t batch = 0;  // the batches of this share that were applied

  int deal = 0;            // the deals of this pass before this one
  int64_t batch_size = 0;  // 0 if the source does not say
  bool even_end = false;

  // What an iterable is recognized by: hashes of its first batch and of all that were applied, and
  // its number of batches. Each is 0 if unknown.
  uint64_t first_hash = 0;
  uint64_t hash = 0;
  int64_t length = 0;

  Marks marks;  // of a stream, which `source` then names; it has nothing else

  bool operator==(const DataPosition&) const = default;
};

// What a checkpoint holds besides the values.
struct CheckpointInfo {
  std::string save_name;
  Program source;  // untranspiled
  int64_t step = 0;
  std::vector<DataPosition> positions;  // those of the data that was trained on last come last
  int64_t samples = 0;                  // applied, over all trainers
  // Three numbers for each other piece of data: its hash, its complete passes, and those of them
  // that came before this run of the script.
  Ints passes;
  // Hashes of the calls that set or saved values outside train, which a restart must not repeat.
  Names calls;
  // Of a job that was still running, and has not closed since.
  bool interrupted = false;
};

struct CommitOptions {
  int keep = 1;
  // Whose save it is. Only saves of the same job are ever removed.
  std::string job;
  // Given by the holder of claim_folder: the saves that can be the latest, if it is the only
  // writer.
  std::optional<Names> follows;
  // Bytes of the caller's own, which are committed with the values.
  std::string_view attachment;
};

// Saving: each pserver writes its file into a new subfolder of `folder`, then one commits.
// Until the commit, the checkpoint that `folder` held before stays whole.

// A name for that subfolder which no other save has.
std::string new_save_name(int64_t step);
// The job's latest save in the folder, on which the next can build; or empty.
std::string latest_save_of(const std::filesystem::path& folder, const std::string& job);
// Throws if the folder holds something other than saves.
void make_save_folder(const std::filesystem::path& folder, const std::string& save_name);
// Checks that every file is there, adds the program, replaces the manifest atomically, and removes
// all but the job's last `keep` saves, except for the files that others build on. One that a reader
// has open stays until a later commit. The records are those of ShardSaver.
void commit_checkpoint(const std::filesystem::path& folder, const CheckpointInfo& info,
                       const std::vector<std::string>& records, const CommitOptions& options = {});
// Makes the caller the folder's only writer, for the life of the result. Throws if it has one.
File claim_folder(const std::filesystem::path& folder);
// Notes in a job's latest save that the job has come to its end. Never throws.
void mark_closed(const std::filesystem::path& save);
// The job that committed this save, if the folder around it lists it.
std::optional<std::string> job_of_save(const std::filesystem::path& save);
// Frees the space of a save that failed. It spares one that was committed, and never throws.
void discard_save(const std::filesystem::path& folder, const std::string& save_name);

// Commits a copy of a save to `folder`, with all of its rows in its own subfolder. Returns that.
std::filesystem::path fold_checkpoint(const CheckpointReader& from,
                                      const std::filesystem::path& folder);

// The paths by which saving to this folder, or loading from it, could leave it: symbolic links, and
// the earlier files of a save.
std::vector<std::filesystem::path> ways_out_of_checkpoint(const std::filesystem::path& folder);

// Loading: every pserver checks, and only if all succeed does each load. `folder` is one that was
// saved to, or the subfolder of one of the saves that it keeps.

bool has_checkpoint(const std::filesystem::path& folder);
CheckpointInfo read_checkpoint_info(const std::filesystem::path& folder);
std::string read_attachment(const std::filesystem::path& folder);
// Throws, naming the file or the variable, unless the checkpoint holds exactly the persistent
// variables of `source`, with their types, and this pserver's share of the files is intact.
// With `only`, it need hold just those.
void check_checkpoint(const std::filesystem::path& folder, const Program& source,
                      PserverPlace place, const std::optional<Names>& only = {});
// Replaces the scopes' persistent values, or `only` those of these whole names, by what this
// pserver owns, however many pservers saved. A table's slots are loaded only with their table, and
// those that are left out start afresh.
void load_pserver(std::span<Scope* const> scopes, PserverPlace place,
                  const std::filesystem::path& folder, const std::optional<Names>& only = {});
// The same for one scope, from a save that is open.
void load_scope(Scope& scope, PserverPlace place, const CheckpointReader& reader,
                const std::optional<Names>& only);

}  // namespace cleave
