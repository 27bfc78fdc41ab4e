#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "framework/base/file.h"
#include "rpc/cluster/pass_ledger.h"

namespace cleave {

// What a checkpoint needs to know of a plan's run besides its values, and which saves are the
// job's. The coordinator's counts.
class Ledger {
 public:
  // A save that has begun, with what the ledger knew then.
  struct Save {
    void transfer(Archive& archive);

    std::filesystem::path folder;
    CheckpointInfo info;
    CommitOptions options;
    std::optional<std::string> parent;  // as in ShardSaver
    int64_t changes = 0;
  };

  int64_t samples = 0;
  PassLedger passes;
  // Of the latest save in the job's own folder, or -1 once another was loaded.
  int64_t saved_step = 0;
  bool unsaved = false;            // a step or a write has come since
  std::optional<File> found_save;  // a lock, which keeps it until all pservers have loaded it

  // Makes this the folder that the job resumes from, and the job its only writer. True if it has a
  // checkpoint.
  bool claim(const std::filesystem::path& folder);
  void give_up_folder() { folder_lock_.reset(); }
  // For a new primary. The old one may be frozen, with the lock in its hands.
  void inherit_folder();
  Save begin_save(const std::filesystem::path& folder, const std::string& name, int64_t step);
  void note_commit(const Save& save);
  // Once all of that save's values are in place. Throws, changing nothing, if it is malformed.
  void note_load(const std::filesystem::path& save, const CheckpointInfo& info);
  // For the calls that a restart must not repeat. The second is true once for each time that the
  // job made the call before its restart, until its first step.
  void note_call(const std::string& call) { calls_.push_back(call); }
  bool recall(const std::string& call);
  void note_write();
  void note_step();
  // The job has come to its end, with all saved.
  void close();
  void transfer(Archive& archive);

 private:
  void lock_if_free();

  std::string job_ = unique_suffix();
  // Loading a save continues the job that wrote it, within that save's folder.
  std::map<std::filesystem::path, std::string> jobs_by_folder_;
  std::optional<std::filesystem::path> own_folder_;
  std::optional<File> folder_lock_;
  bool inherits_ = false;
  Names own_saves_;      // the latest, and those that have begun after it
  int64_t changes_ = 0;  // steps and writes
  Names calls_;
  Names calls_to_recall_;
  bool resumes_run_ = false;  // from a save that was interrupted, and has yet to take a step
};

}  // namespace cleave
