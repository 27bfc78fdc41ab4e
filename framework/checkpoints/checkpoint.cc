#include "framework/checkpoints/checkpoint.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <set>

#include "framework/base/error.h"
#include "framework/base/file.h"
#include "framework/base/hash.h"
#include "framework/checkpoints/checkpoint_reader.h"
#include "framework/checkpoints/fold.h"
#include "framework/checkpoints/manifest.h"
#include "framework/ir/binary.h"
#include "framework/tables/table.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

// A mark in a save that is about to enter or leave the list of saves. It tells what a
// crash left from a save that a user put there, which is never removed.
constexpr const char* kInTransit = "in-transit";
constexpr const char* kCommitLock = "commit.lock";

fs::path save_path(const fs::path& folder, const std::string& save_name) {
  if (folder.empty()) fail("a checkpoint's folder cannot be an empty path");
  if (!is_save_name(save_name)) fail("'{}' is not the name of a save", save_name);
  return folder / save_name;
}

// Throws if saving there would replace a manifest that is not a list of saves.
Manifest committed_saves(const fs::path& folder) {
  try {
    std::optional<Manifest> manifest = read_manifest(folder);
    if (manifest && manifest->saves.empty()) fail("it is itself one save of a checkpoint");
    return std::move(manifest).value_or(Manifest());
  } catch (const Error& error) {
    fail("cannot save to {}: {}", folder.string(), error.what());
  }
}

bool is_draft_of(const fs::path& file, std::string_view name) {
  const std::string pattern = fmt::format("{}.{}.tmp", name, std::string(16, '?'));
  return ::fnmatch(pattern.c_str(), file.filename().c_str(), 0) == 0;
}

bool is_file_of_save(const fs::path& file) {
  return is_pserver_file(file) ||
         std::ranges::any_of(std::array{kManifestFile, kProgramFile, kPassesFile, kAttachmentFile},
                             [&](std::string_view name) {
                               return file.filename() == name || is_draft_of(file, name);
                             });
}

bool has_entry(const std::vector<FolderEntry>& entries, const fs::path& path) {
  return std::ranges::count(entries, path, &FolderEntry::path) > 0;
}

bool is_link(const fs::path& path) {
  std::error_code ignored;
  return !is_remote(path) && fs::is_symlink(path, ignored);
}

// Takes its manifest, so that what a crash leaves counts as unfinished. False if it has a reader.
bool retire_save(const fs::path& save, const std::vector<FolderEntry>& entries) {
  std::optional<File> unread;
  try {
    // A reader locks the program, since on NFS a file that is removed goes stale in its hands.
    if (has_entry(entries, save / kProgramFile) &&
        !unread.emplace(File::open_to_lock(save / kProgramFile)).lock(File::Lock::kExclusive)) {
      return false;
    }
  } catch (const Error&) {
    if (is_remote(save)) throw;  // on a disk, nobody can read it
  }
  if (has_entry(entries, save / kManifestFile)) remove_path(save / kManifestFile);
  return true;
}

// Of a retired save. Removes only what a save writes, and the subfolder only if that empties it.
void remove_files(const fs::path& save, const std::vector<FolderEntry>& entries,
                  const std::set<fs::path>& needed = {}) {
  const auto pserver_of = [](const fs::path& file) {
    const std::string name = file.filename();
    return name.substr(0, name.find('.'));
  };
  // A fold that no save lists yet lies beside the newest of the files that it will replace.
  const auto is_awaited = [&](const fs::path& file) {
    return file.stem().has_extension() && std::ranges::any_of(needed, [&](const fs::path& other) {
             return other.parent_path() == save && pserver_of(other) == pserver_of(file);
           });
  };
  bool is_emptied = true;
  for (const auto& [path, kind, version] : entries) {
    const bool is_mark = (path.filename() == kClosedMark || path.filename() == kInTransit) &&
                         (kind == PathKind::kFolder || is_remote(path));
    // A reader that died in a store leaves its lock beside the program.
    const bool is_lock = is_remote(path) && path.stem() == kProgramFile;
    if (is_mark || is_lock ||
        (is_file_of_save(path) && !needed.contains(path) && !is_awaited(path))) {
      remove_if_possible(path);
    } else {
      is_emptied = false;
    }
  }
  if (is_emptied) remove_if_possible(save);
}

// The paths of the files that a save builds on, from the folder around it.
Names earlier_files(const fs::path& save) {
  Names paths;
  const Manifest manifest = read_manifest(save).value_or(Manifest());
  for (const SavedFile& saved : manifest.files) {
    for (const SavedFile& earlier : saved.earlier) paths.push_back(earlier.path);
  }
  return paths;
}

// For a save that is not in the list.
bool is_left_over(const fs::path& save, const std::vector<FolderEntry>& entries) {
  return has_entry(entries, save / kInTransit) || !has_entry(entries, save / kManifestFile);
}

// Those of these saves and of their earlier files, on which no other job builds.
std::set<fs::path> subfolders_of(const fs::path& folder, const Names& saves) {
  std::set<fs::path> subfolders;
  for (const std::string& save : saves) {
    subfolders.insert(folder / save);
    try {
      for (const std::string& path : earlier_files(folder / save))
        subfolders.insert((folder / path).parent_path());
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): they count as left over.
    }
  }
  return subfolders;
}

// Never throws, since the next commit clears up what this one leaves.
void clear_up(const fs::path& folder, const Manifest& list, const Names& dropped,
              const File& lock) {
  Names own;
  for (size_t i = 0; i < list.saves.size(); ++i) {
    if (list.jobs[i] == list.jobs.back()) own.push_back(list.saves[i]);
  }
  std::map<fs::path, std::vector<FolderEntry>> retired;
  std::set<fs::path> needed;
  bool knows_needs = true;
  const std::set<fs::path> of_dropped = subfolders_of(folder, dropped);
  for (const fs::path& entry : entries_of(folder)) {
    const std::string name = entry.filename();
    if (is_draft_of(entry, kManifestFile)) remove_if_possible(entry);
    if (!is_save_name(name)) continue;
    const bool is_listed = std::ranges::count(list.saves, name) > 0;
    try {
      if (is_listed && !is_link(entry)) remove_if_possible(entry / kInTransit);
      if (!is_listed && !is_link(entry)) {
        std::vector<FolderEntry> entries = list_folder(entry);
        // Without the lock, what looks left over may be another job's next save.
        if (!lock.is_at_path()) return;
        if ((std::ranges::count(dropped, name) > 0 || is_left_over(entry, entries)) &&
            retire_save(entry, entries)) {
          retired[entry] = std::move(entries);
          continue;
        }
      }
      for (const std::string& path : earlier_files(entry)) needed.insert(folder / path);
    } catch (const Error&) {
      // It may only be the disk or the store that fails for a moment.
      if (std::ranges::count(own, name) > 0) return;
      knows_needs = false;
    }
  }
  if (!lock.is_at_path()) return;
  for (const auto& [save, entries] : retired) {
    if (knows_needs || of_dropped.contains(save)) remove_files(save, entries, needed);
  }
}

std::vector<SavedFile> find_files(const fs::path& save, const std::vector<std::string>& records) {
  std::vector<SavedFile> files;
  for (const std::string& record : records) {
    const SavedFile& saved = files.emplace_back(parse_record(record));
    const fs::path path = save / saved.file_name();
    if (!is_there(path)) {
      fail(
          "pserver {} wrote {}, but the process that commits the save does not find it: "
          "all pservers must see the same folder, and no other job may save to it",
          saved.place.pserver, path.string());
    }
  }
  std::ranges::sort(files, {}, [](const SavedFile& saved) { return saved.place.pserver; });
  return files;
}

Extent write_whole(const fs::path& path, std::string_view bytes) {
  if (!bytes.empty()) replace_file(path, bytes);
  return {.bytes = std::ssize(bytes), .checksum = hash_bytes(bytes)};
}

void finish_save(const fs::path& save, const CheckpointInfo& info,
                 const std::vector<std::string>& records, std::string_view attachment) {
  Manifest manifest{.info = info, .files = find_files(save, records)};
  make_mark(save / kInTransit);
  sync_folder(save);
  manifest.program = write_whole(save / kProgramFile, to_binary(info.source));
  manifest.passes = write_whole(
      save / kPassesFile,
      {reinterpret_cast<const char*>(info.passes.data()), info.passes.size() * sizeof(int64_t)});
  manifest.attachment = write_whole(save / kAttachmentFile, attachment);
  write_manifest(save, manifest);
  const CheckpointReader opens(save);  // a save that would not load must replace no other
}

File lock_folder(const fs::path& folder, File::Lock kind) {
  constexpr double kPatience = 1;  // for a job that is just ending
  make_folder(folder);
  File file = File::open_folder(folder);
  if (!file.lock(kind, kPatience)) {
    fail(
        "{} is the checkpoint folder of another job that is running, or of a Trainer that is "
        "still open",
        folder.string());
  }
  return file;
}

// Commits take turns, also from several hosts. A lock on a folder holds on one host only.
class CommitLock {
 public:
  explicit CommitLock(const fs::path& folder) {
    constexpr double kPatience = 60;
    do {
      if (!file_.emplace(File::open_to_lock(folder / kCommitLock))
               .lock(File::Lock::kExclusive, kPatience)) {
        fail("another process has been saving to {} for over a minute", folder.string());
      }
    } while (!file_->is_at_path());
  }
  CommitLock(const CommitLock&) = delete;
  CommitLock& operator=(const CommitLock&) = delete;
  ~CommitLock() {
    if (!is_remote(file_->path())) remove_if_possible(file_->path());
  }

  [[nodiscard]] const File& file() const { return *file_; }

 private:
  std::optional<File> file_;
};

void mark_if_possible(const fs::path& mark) {
  try {
    make_mark(mark);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): its save may be gone, or read-only.
  }
}

// Takes the job's oldest saves off the list, and returns them.
Names drop_old_saves(Manifest& list, const CommitOptions& options) {
  int64_t spare = std::ranges::count(list.jobs, options.job) - options.keep;
  Manifest kept{.version = list.version};
  Names dropped;
  for (size_t i = 0; i < list.saves.size(); ++i) {
    if (list.jobs[i] == options.job && spare-- > 0) {
      dropped.push_back(list.saves[i]);
    } else {
      kept.saves.push_back(list.saves[i]);
      kept.jobs.push_back(list.jobs[i]);
    }
  }
  list = std::move(kept);
  return dropped;
}

}  // namespace

void load_scope(Scope& scope, PserverPlace place, const CheckpointReader& reader,
                const std::optional<Names>& only) {
  std::map<Table*, Names> tables;  // the name of each column that is loaded
  for (const Var& var : scope.program().vars()) {
    if (!var.persistent()) continue;
    const std::string name = var.whole_name();
    // A pserver may have state of its own, which a save from a single process lacks.
    const bool wanted = is_wanted(only, name) && (reader.holds(name) || var.role != Role::kState);
    Value& value = scope.at(var.name);
    if (wanted && var.is_table() && var.attrs.flag("tally") && !reader.holds(name)) {
      value.table->clear();  // it only counts, and can start again
    } else if (var.is_table()) {
      Names& columns = tables[value.table];
      columns.resize(std::max<size_t>(columns.size(), value.column + 1));
      if (wanted) columns[value.column] = name;
    } else if (wanted) {
      value.data.reset(var.type.dtype, var.type.shape);
      reader.read_dense(name, var.first_row(), value.data);
    }
  }
  for (const auto& [table, columns] : tables) {
    if (columns[0].empty()) continue;
    table->clear();
    reader.read_table(columns, place, *table);
  }
}

std::string latest_save_of(const fs::path& folder, const std::string& job) {
  const Manifest list = read_manifest(folder).value_or(Manifest());
  for (size_t i = list.saves.size(); i-- > 0;) {
    if (list.jobs[i] == job) return list.saves[i];
  }
  return {};
}

void make_save_folder(const fs::path& folder, const std::string& save_name) {
  const fs::path save = save_path(folder, save_name);
  committed_saves(folder);
  make_folder(save);
}

fs::path fold_checkpoint(const CheckpointReader& from, const fs::path& folder) {
  CheckpointInfo info = from.info();
  info.save_name = new_save_name(info.step);
  const std::string attachment = read_attachment(from.save());
  const std::atomic<bool> never = false;
  Names records;
  make_save_folder(folder, info.save_name);
  try {
    for (const std::span<const OpenFile> files : from.files()) {
      FileContents contents{.tables = fold_tables(files, table_columns(info.source), never)};
      for (const SavedTensor& tensor : files[0].saved->tensors) {
        if (!info.source.has_var(tensor.variable) || !info.source.var(tensor.variable).is_table()) {
          Tensor value(tensor.dtype, tensor.shape);
          files[0].check(tensor.extent);
          files[0].file()->read(tensor.extent.offset, value.writable_bytes());
          contents.dense.push_back({tensor.name, tensor.variable, tensor.first_row, value});
        }
      }
      SavedFile saved{.place = files[0].saved->place};
      saved.path = fs::path(info.save_name) / saved.file_name();
      write_pserver_file(contents, folder, saved);
      records.push_back(to_record(saved));
    }
    commit_checkpoint(folder, info, records, {.job = unique_suffix(), .attachment = attachment});
  } catch (const Error&) {
    discard_save(folder, info.save_name);
    throw;
  }
  return folder / info.save_name;
}

void commit_checkpoint(const fs::path& folder, const CheckpointInfo& info,
                       const std::vector<std::string>& records, const CommitOptions& options) {
  const fs::path save = save_path(folder, info.save_name);
  if (options.keep < 1) fail("keep must be at least 1, not {}", options.keep);
  std::optional<File> unclaimed;
  if (options.follows) {
    make_folder(folder);
  } else {
    unclaimed.emplace(lock_folder(folder, File::Lock::kShared));
  }
  const CommitLock lock(folder);
  Manifest list = committed_saves(folder);
  if (std::ranges::count(list.saves, info.save_name) > 0) {
    fail("{} is already committed", save.string());
  }
  if (options.follows && !list.saves.empty() &&
      std::ranges::count(*options.follows, list.saves.back()) == 0) {
    fail("another job has saved {} there, and a checkpoint folder has one writer",
         list.saves.back());
  }
  list.saves.push_back(info.save_name);
  list.jobs.push_back(options.job);
  const Names dropped = drop_old_saves(list, options);
  try {
    finish_save(save, info, records, options.attachment);
    for (const std::string& old : dropped) {
      if (!is_link(folder / old)) mark_if_possible(folder / old / kInTransit);
    }
    write_manifest(folder, list);
  } catch (const Error&) {
    discard_save(folder, info.save_name);
    throw;
  }
  clear_up(folder, list, dropped, lock.file());
}

File claim_folder(const fs::path& folder) {
  File claim = lock_folder(folder, File::Lock::kExclusive);
  try {
    drop_unfinished_files(folder, [own = resolved_path(folder)](const fs::path& file) {
      return is_pserver_file(file) && file.parent_path().parent_path() == own;
    });
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the keys need not allow it.
  }
  return claim;
}

void mark_closed(const fs::path& save) { mark_if_possible(save / kClosedMark); }

std::optional<std::string> job_of_save(const fs::path& save) {
  try {
    const Manifest list = committed_saves(save.parent_path());
    const auto at = std::ranges::find(list.saves, save.filename().string());
    if (at != list.saves.end()) return list.jobs[at - list.saves.begin()];
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a save can be copied anywhere.
  }
  return std::nullopt;
}

void discard_save(const fs::path& folder, const std::string& save_name) {
  try {
    const fs::path save = save_path(folder, save_name);
    if (std::ranges::count(committed_saves(folder).saves, save_name) > 0 || is_link(save)) return;
    const std::vector<FolderEntry> entries = list_folder(save);
    // A commit that a store has not answered can still take effect, until the next one does.
    if (is_remote(save) && has_entry(entries, save / kManifestFile)) return;
    if (retire_save(save, entries)) remove_files(save, entries);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a later commit clears it up.
  }
}

std::vector<fs::path> ways_out_of_checkpoint(const fs::path& folder) {
  std::vector<fs::path> used;
  for (const fs::path& entry : is_remote(folder) ? std::vector<fs::path>() : entries_of(folder)) {
    const bool is_save = is_save_name(entry.filename().string());
    if (is_save || is_file_of_save(entry)) used.push_back(entry);
    if (is_save) std::ranges::copy_if(entries_of(entry), std::back_inserter(used), is_file_of_save);
  }
  std::erase_if(used, std::not_fn(is_link));
  try {
    for (const std::string& path : earlier_files(folder)) used.push_back(folder / ".." / path);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): loading it will say what is wrong.
  }
  return used;
}

bool has_checkpoint(const fs::path& folder) {
  if (read_manifest(folder)) return true;
  for (const fs::path& entry : entries_of(folder)) {
    if (is_save_name(entry.filename().string()) && kind_of(entry) == PathKind::kFolder &&
        !is_left_over(entry, list_folder(entry))) {
      fail("{} is missing, though there is a save in {}: load that, or move it away",
           (folder / kManifestFile).string(), entry.string());
    }
  }
  return false;
}

CheckpointInfo read_checkpoint_info(const fs::path& folder) {
  const auto [save, manifest] = find_save(folder);
  return read_save_info(save, manifest);
}

void check_checkpoint(const fs::path& folder, const Program& source, PserverPlace place,
                      const std::optional<Names>& only) {
  const CheckpointReader reader(folder);
  for (const Var& var : source.vars()) {
    if (!var.persistent() || !is_wanted(only, var.name)) continue;
    if (!var.attrs.flag("tally") || reader.holds(var.name)) reader.check_variable(var);
  }
  for (const Var& saved : reader.info().source.vars()) {
    if (only || !saved.persistent()) continue;
    if (!source.has_var(saved.name) || !source.var(saved.name).persistent()) {
      fail(
          "the checkpoint {} has '{}', which the program lacks; warm_start loads by name into a "
          "changed model",
          folder.string(), saved.name);
    }
  }
  reader.check_share(place, only);
}

void load_pserver(std::span<Scope* const> scopes, PserverPlace place, const fs::path& folder,
                  const std::optional<Names>& only) {
  const CheckpointReader reader(folder);
  for (Scope* scope : scopes) load_scope(*scope, place, reader, only);
}

}  // namespace cleave
