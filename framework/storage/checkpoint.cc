#include "framework/storage/checkpoint.h"

#include <fnmatch.h>

#include <algorithm>
#include <map>

#include "framework/base/error.h"
#include "framework/base/hash.h"
#include "framework/ir/binary.h"
#include "framework/storage/checkpoint_reader.h"
#include "framework/storage/file.h"
#include "framework/storage/manifest.h"
#include "framework/storage/shard_writer.h"
#include "framework/storage/table.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

// An empty folder in a save that is about to enter or leave the list of saves. It tells what a
// crash left from a save that a user put there, which is never removed.
constexpr const char* kInTransit = "in-transit";

fs::path save_path(const fs::path& folder, const std::string& save_name) {
  if (folder.empty()) fail("a checkpoint's folder cannot be an empty path");
  if (!is_save_name(save_name)) fail("'{}' is not the name of a save", save_name);
  return folder / save_name;
}

// Throws if saving there would replace a manifest that is not a list of saves.
Names committed_saves(const fs::path& folder) {
  try {
    std::optional<Manifest> manifest = read_manifest(folder);
    if (manifest && manifest->saves.empty()) fail("it is itself one save of a checkpoint");
    return manifest ? std::move(manifest->saves) : Names();
  } catch (const Error& error) {
    fail("cannot save to {}: {}", folder.string(), error.what());
  }
}

// Clearing up is never worth failing a save for, so this and its callers ignore errors.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator at(folder, error); !error && at != fs::directory_iterator();
       at.increment(error)) {
    entries.push_back(at->path());
  }
  return entries;
}

bool is_draft_of(const fs::path& file, std::string_view name) {
  const std::string pattern = fmt::format("{}.{}.tmp", name, std::string(16, '?'));
  return ::fnmatch(pattern.c_str(), file.filename().c_str(), 0) == 0;
}

bool is_file_of_save(const fs::path& file) {
  const std::string name = file.filename();
  return name == kManifestFile || name == kProgramFile || is_draft_of(file, kProgramFile) ||
         is_draft_of(file, kManifestFile) ||
         ::fnmatch("shard-+([0-9])-of-+([0-9]).safetensors", name.c_str(), FNM_EXTMATCH) == 0;
}

// Removes only what a save writes, and the subfolder only if that empties it. The manifest goes
// first, so that what a crash leaves counts as unfinished.
void remove_save(const fs::path& save) {
  std::error_code ignored;
  if (!fs::is_directory(fs::symlink_status(save, ignored))) return;
  fs::remove(save / kManifestFile, ignored);
  for (const fs::path& file : entries_of(save)) {
    if (is_file_of_save(file)) fs::remove(file, ignored);
  }
  if (fs::is_directory(save / kInTransit, ignored)) fs::remove(save / kInTransit, ignored);
  fs::remove(save, ignored);
}

// For a save that is not in the list.
bool is_left_over(const fs::path& save) {
  std::error_code error;
  return fs::exists(save / kInTransit, error) ||
         (!fs::exists(save / kManifestFile, error) && !error);
}

void clear_up(const fs::path& folder, const Names& listed) {
  std::error_code ignored;
  for (const fs::path& entry : entries_of(folder)) {
    const std::string name = entry.filename();
    if (is_draft_of(entry, kManifestFile)) fs::remove(entry, ignored);
    if (!is_save_name(name) || fs::is_symlink(entry, ignored)) continue;
    if (std::ranges::count(listed, name) > 0) {
      fs::remove(entry / kInTransit, ignored);
    } else if (is_left_over(entry)) {
      remove_save(entry);
    }
  }
}

std::vector<SavedShard> find_shards(const fs::path& save, const std::vector<std::string>& records) {
  std::vector<SavedShard> shards;
  for (const std::string& record : records) {
    const SavedShard& shard = shards.emplace_back(parse_record(record));
    const fs::path path = save / shard.file_name();
    std::error_code error;
    if (!fs::exists(path, error) && !error) {
      fail(
          "pserver {} wrote {}, but the process that commits the save does not find it: "
          "all pservers must see the same folder, and no other job may save to it",
          shard.place.pserver, path.string());
    }
  }
  std::ranges::sort(shards, {}, [](const SavedShard& shard) { return shard.place.pserver; });
  return shards;
}

void finish_save(const fs::path& save, const CheckpointInfo& info,
                 const std::vector<std::string>& records) {
  const std::string program = to_binary(info.source);
  const Manifest manifest{
      .step = info.step,
      .positions = info.positions,
      .samples = info.samples,
      .program = {.bytes = std::ssize(program), .checksum = hash_bytes(program)},
      .shards = find_shards(save, records)};
  make_folder(save / kInTransit);
  replace_file(save / kProgramFile, program);
  write_manifest(save, manifest);
  const CheckpointReader opens(save);  // a save that would not load must replace no other
}

bool is_wanted(const std::optional<Names>& only, const std::string& name) {
  return !only || std::ranges::count(*only, name) > 0;
}

}  // namespace

void load_scope(Scope& scope, ShardPlace place, const CheckpointReader& reader,
                const std::optional<Names>& only) {
  std::map<Table*, Names> tables;  // the name of each column that is loaded
  for (const Var& var : scope.program().vars()) {
    if (!var.persistent()) continue;
    const std::string name = var.whole_name();
    // A pserver may have state of its own, which a save from a single process lacks.
    const bool wanted = is_wanted(only, name) && (reader.holds(name) || var.role != Role::kState);
    Value& value = scope.at(var.name);
    if (var.is_table()) {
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

std::string write_shard(std::span<Scope* const> scopes, ShardPlace place, const fs::path& folder,
                        const std::string& save_name) {
  const fs::path save = save_path(folder, save_name);
  committed_saves(folder);
  make_folder(save);
  return to_record(write_shard_file(scopes, place, save));
}

void commit_checkpoint(const fs::path& folder, const CheckpointInfo& info,
                       const std::vector<std::string>& records, int keep) {
  const fs::path save = save_path(folder, info.save_name);
  if (keep < 1) fail("keep must be at least 1, not {}", keep);
  make_folder(folder);
  const File lock = File::lock_folder(folder);
  Names saves = committed_saves(folder);
  if (std::ranges::count(saves, info.save_name) > 0) fail("{} is already committed", save.string());
  saves.push_back(info.save_name);
  const auto first_kept = saves.end() - std::min<ptrdiff_t>(keep, std::ssize(saves));
  const Names dropped(saves.begin(), first_kept);
  const Names kept(first_kept, saves.end());
  try {
    finish_save(save, info, records);
    for (const std::string& old : dropped) {
      std::error_code ignored;
      if (fs::is_symlink(folder / old, ignored)) continue;
      fs::create_directory(folder / old / kInTransit, ignored);
    }
    write_manifest(folder, {.saves = kept});
  } catch (const Error&) {
    discard_save(folder, info.save_name);
    throw;
  }
  for (const std::string& old : dropped) remove_save(folder / old);
  clear_up(folder, kept);
}

void discard_save(const fs::path& folder, const std::string& save_name) {
  try {
    if (std::ranges::count(committed_saves(folder), save_name) == 0) {
      remove_save(save_path(folder, save_name));
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a later commit clears it up.
  }
}

std::vector<fs::path> links_in_checkpoint(const fs::path& folder) {
  std::vector<fs::path> used;
  for (const fs::path& entry : entries_of(folder)) {
    const bool is_save = is_save_name(entry.filename().string());
    if (is_save || is_file_of_save(entry)) used.push_back(entry);
    if (is_save) std::ranges::copy_if(entries_of(entry), std::back_inserter(used), is_file_of_save);
  }
  std::error_code ignored;
  std::erase_if(used, [&](const fs::path& path) { return !fs::is_symlink(path, ignored); });
  return used;
}

bool has_checkpoint(const fs::path& folder) {
  if (read_manifest(folder)) return true;
  for (const fs::path& entry : entries_of(folder)) {
    if (is_save_name(entry.filename().string()) && !is_left_over(entry)) {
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

void check_checkpoint(const fs::path& folder, const Program& source, ShardPlace place,
                      const std::optional<Names>& only) {
  const CheckpointReader reader(folder);
  for (const Var& var : source.vars()) {
    if (!var.persistent() || !is_wanted(only, var.name)) continue;
    const Var& saved = reader.variable(var.name);
    if (saved.type != var.type) {
      fail("'{}' is {} in the checkpoint {}, but {} in the program", var.name,
           to_string(saved.type), folder.string(), to_string(var.type));
    }
    if (var.is_table() && reader.table_of(var.name) != var.attrs.get_or("slot_of", var.name)) {
      fail("'{}' belongs to another table in the checkpoint {}", var.name, folder.string());
    }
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

void load_shard(std::span<Scope* const> scopes, ShardPlace place, const fs::path& folder,
                const std::optional<Names>& only) {
  const CheckpointReader reader(folder);
  for (Scope* scope : scopes) load_scope(*scope, place, reader, only);
}

}  // namespace cleave
