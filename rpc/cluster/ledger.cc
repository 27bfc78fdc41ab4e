#include "rpc/cluster/ledger.h"

#include <algorithm>

#include "framework/base/error.h"

namespace cleave {

namespace fs = std::filesystem;

// NOLINTNEXTLINE(misc-use-internal-linkage): Archive finds it by its argument.
void transfer_fields(Archive& archive, DataPosition& position) {
  archive(position.source, position.rank, position.world_size, position.epoch, position.batch,
          position.deal, position.batch_size, position.even_end, position.first_hash, position.hash,
          position.length, position.marks);
}

void Ledger::Save::transfer(Archive& archive) {
  archive(folder, info.save_name, info.step, info.positions, info.samples, info.passes, info.calls,
          info.interrupted, options.job, options.follows, parent, changes);
}

void Ledger::transfer(Archive& archive) {
  archive(samples, passes, saved_step, unsaved, job_, jobs_by_folder_, own_folder_, own_saves_,
          changes_, calls_, calls_to_recall_, resumes_run_);
}

void Ledger::inherit_folder() {
  inherits_ = true;
  lock_if_free();
}

// Until then, a commit still finds out if another job has saved there.
void Ledger::lock_if_free() {
  if (!own_folder_ || folder_lock_) return;
  try {
    File folder = File::open_folder(*own_folder_);
    if (folder.lock(File::Lock::kExclusive)) folder_lock_.emplace(std::move(folder));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next save tells what is wrong.
  }
}

bool Ledger::claim(const fs::path& folder) {
  // Better to hear of it now than at the first save. A finished job's folder may be read-only.
  if (!has_checkpoint(folder)) check_can_write(folder);
  folder_lock_.reset();  // a call whose leader is lost is made again
  own_folder_.reset();
  if (!inherits_) folder_lock_.emplace(claim_folder(folder));
  own_folder_ = folder;
  lock_if_free();
  if (!has_checkpoint(folder)) return false;
  const CheckpointInfo info = read_checkpoint_info(folder);
  own_saves_ = {info.save_name};
  if (info.step > 0) calls_to_recall_ = info.calls;
  resumes_run_ = info.interrupted;
  // Saves that name no job are told apart by their folder alone.
  const std::string job = job_of_save(folder / info.save_name).value_or("");
  if (!job.empty()) job_ = job;
  return true;
}

Ledger::Save Ledger::begin_save(const fs::path& folder, const std::string& name, int64_t step) {
  found_save.reset();  // if its load has failed
  make_save_folder(folder, name);
  lock_if_free();
  Save save{.folder = folder, .changes = changes_};
  CheckpointInfo& info = save.info;
  info.save_name = name;
  info.step = step;
  info.samples = samples;
  info.calls = calls_;
  info.calls.insert(info.calls.end(), calls_to_recall_.begin(), calls_to_recall_.end());
  passes.describe(info);
  const auto continued = jobs_by_folder_.find(resolved_path(folder));
  save.options.job = continued == jobs_by_folder_.end() ? job_ : continued->second;
  const bool is_own = own_folder_ && is_same_path(folder, *own_folder_);
  // A save elsewhere must not break the chain in the job's own folder.
  if (is_own || !own_folder_) save.parent = latest_save_of(folder, save.options.job);
  if (is_own) {
    info.interrupted = true;
    save.options.follows = own_saves_;
    own_saves_.push_back(name);
  }
  return save;
}

void Ledger::note_commit(const Save& save) {
  if (!save.options.follows) return;
  own_saves_ = {save.info.save_name};
  saved_step = save.info.step;
  unsaved = changes_ != save.changes;
}

void Ledger::note_load(const fs::path& save, const CheckpointInfo& info) {
  passes = PassLedger(info);
  if (!resumes_run_ || own_saves_[0] != info.save_name) passes.begin_run();
  samples = info.samples;
  saved_step = !own_saves_.empty() && info.save_name == own_saves_[0] ? info.step : -1;
  unsaved = false;
  const fs::path listed = resolved_path(save).parent_path() / info.save_name;
  if (const std::optional<std::string> job = job_of_save(listed)) {
    jobs_by_folder_[listed.parent_path()] = *job;
  }
}

bool Ledger::recall(const std::string& call) {
  const auto at = std::ranges::find(calls_to_recall_, call);
  if (at == calls_to_recall_.end()) return false;
  calls_to_recall_.erase(at);
  note_call(call);
  return true;
}

void Ledger::note_write() {
  unsaved = true;
  ++changes_;
}

void Ledger::note_step() {
  note_write();
  resumes_run_ = false;
  calls_to_recall_.clear();
}

void Ledger::close() {
  if (own_folder_ && !own_saves_.empty()) mark_closed(*own_folder_ / own_saves_[0]);
}

}  // namespace cleave
