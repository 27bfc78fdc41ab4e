#include "framework/checkpoints/checkpoint_reader.h"

#include <algorithm>

#include "framework/base/error.h"
#include "framework/base/hash.h"
#include "framework/base/rows.h"
#include "framework/ir/binary.h"
#include "framework/ir/format.h"
#include "framework/tables/initializer.h"
#include "framework/tables/row_index.h"
#include "framework/tables/row_layout.h"
#include "framework/tables/sharding.h"
#include "framework/tables/snapshot.h"
#include "framework/tables/table.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_checksum(const fs::path& path) {
  fail("{} is damaged: its checksum does not match", path.string());
}

void expect_file(const fs::path& path) {
  if (is_there(path)) return;
  fail("{} is missing: it was deleted, or the job's processes do not all see the same folder",
       path.string());
}

File open_expected(const fs::path& path) {
  if (std::optional<File> file = File::open_if_there(path)) return std::move(*file);
  expect_file(path);
  return File::open(path);
}

std::string read_whole(const fs::path& path, const Extent& extent, size_t max_bytes) {
  std::string bytes = open_expected(path).read_all(max_bytes);
  if (hash_bytes(bytes) != extent.checksum) fail_checksum(path);
  return bytes;
}

// What a pserver owns of a table with so many shards, as a range of the finest shards.
std::pair<int64_t, int64_t> run_of(PserverPlace place, int64_t shards) {
  const auto first = [&](int64_t pserver) {
    return ceil_div(pserver * shards, place.pservers) * (kLogicalShards / shards);
  };
  return {first(place.pserver), first(place.pserver + 1)};
}

// That its tensors of a table, or of a slot, fit the table's ids.
void check_rows_in(const SavedFile& saved, const Var& var, const std::string& table) {
  if (saved.find(var.name, Part::kValues) == nullptr)
    fail("the file of pserver {} lacks '{}'", saved.place.pserver, var.name);
  for (const SavedTensor& tensor : saved.tensors) {
    if (tensor.variable != var.name) continue;
    const bool waits = tensor.part == Part::kWaitingIds || tensor.part == Part::kWaitingSteps;
    const SavedTensor* ids = saved.find(table, waits ? Part::kWaitingIds : Part::kIds);
    if (tensor.part == Part::kGoneIds) ids = &tensor;
    const int64_t rows = ids == nullptr ? kDynamic : ids->shape.rows();
    const Type expected = tensor.part == Part::kValues ? dense({rows, var.type.shape[1]})
                                                       : dense({rows}, DType::kInt64);
    if (dense(tensor.shape, tensor.dtype) != expected || tensor.first_row != 0) {
      fail("'{}' does not fit the ids of '{}'", tensor.name, table);
    }
  }
}

void restore_rows(const SavedRows& rows, const Names& columns, PserverPlace place, Table& table) {
  const auto is_own = [&, shards = table.layout().shards](int64_t id) {
    return owner_of(id, place.pservers, shards) == place.pserver;
  };
  Ints ages;
  Ints uses;
  std::vector<std::vector<float>> values(columns.size());
  rows.read([&](SavedRows::Batch& batch) {
    if (place.pservers > 1) batch.keep_if(is_own);
    batch.read_ages(ages);
    batch.read_uses(uses);
    for (size_t column = 0; column < columns.size(); ++column) {
      if (!columns[column].empty()) batch.read_values(columns[column], values[column]);
    }
    restore_columns(table, batch.ids(), ages, uses,
                    std::vector<std::span<const float>>(values.begin(), values.end()));
  });
  const auto [ids, steps] = rows.waiting();
  for (size_t i = 0; i < ids.size(); ++i) {
    if (is_own(ids[i])) table.restore_admission({&ids[i], 1}, {&steps[i], 1});
  }
}

// Fills a matrix that has a row for each of some ids, from saved rows that come in any order.
class WantedRows {
 public:
  WantedRows(std::span<const int64_t> ids, Tensor& matrix)
      : ids_(ids), width_(matrix.row_size()), out_(matrix.write<float>()), filled_(ids.size()) {
    if (ids.size() >= UINT32_MAX) fail("cannot read {} rows at once", ids.size());
    index_.reserve(ids.size());
    for (size_t place = 0; place < ids.size(); ++place) {
      if (place % kAhead == 0) {
        index_.prefetch(ids.subspan(place, std::min(kAhead, ids.size() - place)));
      }
      least_ = std::min(least_, ids[place]);
      most_ = std::max(most_, ids[place]);
      if (const RowIndex::Row earlier = index_.find(ids[place]); earlier != RowIndex::kNone) {
        repeats_.emplace_back(place, earlier - 1);
        filled_[place] = true;
      } else {
        index_.insert(ids[place], place + 1);
      }
    }
  }

  // Whether any of these ids is wanted. If so, `take` must get their rows.
  bool match(std::span<const int64_t> saved) {
    // A large table is read one range of ids at a time, so most ids need no lookup.
    candidates_.resize(saved.size());
    sources_.resize(saved.size());
    size_t count = 0;
    for (size_t i = 0; i < saved.size(); ++i) {
      candidates_[count] = saved[i];
      sources_[count] = i;
      count += static_cast<size_t>(saved[i] >= least_) & static_cast<size_t>(saved[i] <= most_);
    }
    matches_.resize(count);
    index_.find(std::span(candidates_).first(count), matches_);
    return std::ranges::any_of(matches_, [](RowIndex::Row row) { return row != RowIndex::kNone; });
  }

  void take(std::span<const float> rows) {
    for (size_t i = 0; i < matches_.size(); ++i) {
      if (matches_[i] == RowIndex::kNone) continue;
      std::copy_n(&rows[sources_[i] * width_], width_, row(matches_[i] - 1));
      filled_[matches_[i] - 1] = true;
    }
  }

  void fill_the_rest(const InitialValues& initial) {
    std::vector<InitialValues::Row> unsaved;
    for (size_t first = 0; first < ids_.size(); first += kAhead) {
      unsaved.clear();
      for (size_t place = first; place < std::min(first + kAhead, ids_.size()); ++place) {
        if (!filled_[place]) unsaved.push_back({ids_[place], row(place)});
      }
      if (!unsaved.empty()) initial.fill_rows(unsaved, 0, width_);
    }
    for (const auto& [place, earlier] : repeats_) std::copy_n(row(earlier), width_, row(place));
  }

 private:
  static constexpr size_t kAhead = 256;

  float* row(size_t place) { return &out_[place * width_]; }

  std::span<const int64_t> ids_;
  size_t width_;
  std::span<float> out_;
  std::vector<bool> filled_;  // or to be filled as a repeat
  RowIndex index_;            // each id's first place, plus one
  int64_t least_ = INT64_MAX;
  int64_t most_ = INT64_MIN;
  std::vector<std::pair<size_t, size_t>> repeats_;
  // Of the latest call of `match`.
  Ints candidates_;
  std::vector<size_t> sources_;
  std::vector<RowIndex::Row> matches_;
};

}  // namespace

std::pair<fs::path, Manifest> find_save(const fs::path& folder) {
  std::optional<Manifest> manifest = read_manifest(folder);
  if (!manifest) {
    const PathKind kind = kind_of(folder);
    if (kind == PathKind::kFile) {
      fail("there is no checkpoint at {}: it is a file, not a folder", folder.string());
    }
    fail("there is no checkpoint at {}: {}; all of a job's processes must see the same folder",
         folder.string(),
         kind == PathKind::kFolder ? "it has no manifest.json" : "there is no such folder");
  }
  if (manifest->saves.empty()) return {folder, std::move(*manifest)};
  const fs::path save = folder / manifest->saves.back();
  manifest = read_manifest(save);
  if (!manifest) fail("{} is missing", (save / kManifestFile).string());
  return {save, std::move(*manifest)};
}

HeldSave hold_save(const fs::path& folder) {
  // A running job may remove the latest save, for a newer one, before it is locked.
  constexpr int kMostTries = 100;
  const auto saves = [&] { return read_manifest(folder).value_or(Manifest()).saves; };
  for (int tries = 1;; ++tries) {
    const Names listed = saves();
    try {
      auto [save, manifest] = find_save(folder);
      File lock = open_expected(save / kProgramFile);
      if (!lock.lock(File::Lock::kShared)) fail("{} is being removed", save.string());
      expect_file(save / kManifestFile);  // which goes first, if the lock came too late
      return {std::move(save), std::move(manifest), std::move(lock)};
    } catch (const Error&) {
      if (tries == kMostTries || saves() == listed) throw;
    }
  }
}

std::string read_attachment(const fs::path& folder) {
  const auto [save, manifest] = find_save(folder);
  const Extent& extent = manifest.attachment;
  return extent.bytes > 0 ? read_whole(save / kAttachmentFile, extent, extent.bytes) : "";
}

CheckpointInfo read_save_info(const fs::path& save, const Manifest& manifest) {
  const fs::path path = save / kProgramFile;
  const std::string bytes = read_whole(path, manifest.program, kMaxProgramBytes);
  CheckpointInfo info = manifest.info;
  info.save_name = (save / "").parent_path().filename();
  info.interrupted = info.interrupted && !is_there(save / kClosedMark);
  if (manifest.passes.bytes > 0) {
    const std::string numbers = read_whole(save / kPassesFile, manifest.passes, kMaxManifestBytes);
    info.passes.resize(numbers.size() / sizeof(int64_t));
    numbers.copy(reinterpret_cast<char*>(info.passes.data()), info.passes.size() * sizeof(int64_t));
  }
  try {
    info.source = parse_binary(bytes);
    return info;
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

CheckpointReader::CheckpointReader(const fs::path& folder) : folder_(folder) {
  HeldSave held = hold_save(folder);
  save_ = std::move(held.path);
  manifest_ = std::move(held.manifest);
  lock_.emplace(std::move(held.lock));
  info_ = read_save_info(save_, manifest_);
  for (int pserver = 0; pserver < std::ssize(manifest_.files); ++pserver) {
    for (const SavedTensor& tensor : manifest_.files[pserver].tensors) {
      pieces_[tensor.variable].push_back({pserver, &tensor});
    }
  }
  for (auto& [name, pieces] : pieces_) {
    std::ranges::stable_sort(pieces, {}, [](Piece piece) { return piece.tensor->first_row; });
  }
  try {
    check_layout();
  } catch (const Error& error) {
    fail("{} does not describe a whole save: {}", (save_ / kManifestFile).string(), error.what());
  }
  open_files();
}

void CheckpointReader::open_files() {
  for (const SavedFile& saved : manifest_.files) {
    std::vector<OpenFile>& files = files_.emplace_back();
    files.emplace_back(open_expected(save_ / saved.file_name()), saved);
    for (const SavedFile& earlier : saved.earlier) {
      const fs::path path = save_ / ".." / earlier.path;
      std::optional<File> file = File::open_if_there(path);
      if (!file) {
        fail(
            "{} is missing. The save {} holds only what changed since: copy a checkpoint's whole "
            "folder, or make a save that stands alone with `cleave fold`",
            resolved_path(path).string(), info_.save_name);
      }
      // The lock keeps it. In a store, an open file takes no descriptor.
      files.emplace_back(std::move(*file), earlier, is_remote(path));
    }
  }
}

void CheckpointReader::check_layout() const {
  if (manifest_.files.empty()) fail("it lists no file");
  for (int pserver = 0; pserver < std::ssize(manifest_.files); ++pserver) {
    const PserverPlace place = manifest_.files[pserver].place;
    if (place.pserver != pserver || place.pservers != std::ssize(manifest_.files)) {
      fail("it lacks the file of some pserver");
    }
  }
  for (const Var& var : info_.source.vars()) {
    if (!var.persistent()) continue;
    if (!holds(var.name)) fail("no file holds '{}'", var.name);
    if (var.is_table()) {
      check_table_layout(var);
    } else {
      check_dense_layout(var);
    }
  }
}

void CheckpointReader::check_dense_layout(const Var& var) const {
  const Shape& whole = var.type.shape;
  int64_t covered = 0;
  for (const auto& [pserver, tensor] : pieces_of(var.name)) {
    if (tensor->part != Part::kValues || tensor->dtype != var.type.dtype ||
        tensor->shape.with_rows(0) != whole.with_rows(0) || tensor->first_row > covered) {
      fail("'{}' is not the next piece of '{}'", tensor->name, var.name);
    }
    covered = std::max(covered, tensor->first_row + tensor->shape.rows());
  }
  if (covered != whole.rows())
    fail("it has {} rows of '{}', not {}", covered, var.name, whole.rows());
}

void CheckpointReader::check_table_layout(const Var& var) const {
  const std::string table = table_of(var.name);
  if (var.type.shape.rank() != 2 || var.type.shape[1] < 1 || table_of(table) != table) {
    fail("'{}' is a malformed table", var.name);
  }
  for (const SavedFile& newest : manifest_.files) {
    check_rows_in(newest, var, table);
    const SavedFile* saved = &newest;
    int64_t most = saved->find(table, Part::kIds)->shape.rows();
    for (auto next = newest.earlier.begin(); saved->deltas.contains(table); ++next) {
      if (next == newest.earlier.end()) fail("no file has the earlier rows of '{}'", table);
      check_rows_in(*(saved = &*next), var, table);
      most = std::min(most + saved->find(table, Part::kIds)->shape.rows(), INT64_MAX / 2);
    }
    if (saved != &newest && newest.deltas.at(table).rows_after > most)
      fail("it counts more rows of '{}' than its files have", table);
  }
}

const Var& CheckpointReader::variable(const std::string& name) const {
  if (!info_.source.has_var(name) || !info_.source.var(name).persistent()) {
    fail("the checkpoint {} has no variable '{}'", save_.string(), name);
  }
  return info_.source.var(name);
}

void CheckpointReader::check_variable(const Var& var) const {
  const Var& saved = variable(var.name);
  if (saved.type != var.type) {
    fail("'{}' is {} in the checkpoint {}, but {} in the program", var.name, to_string(saved.type),
         folder_.string(), to_string(var.type));
  }
  if (var.is_table() && table_of(var.name) != var.attrs.get_or("slot_of", var.name)) {
    fail("'{}' belongs to another table in the checkpoint {}", var.name, folder_.string());
  }
}

std::string CheckpointReader::table_of(const std::string& name) const {
  const Var& var = variable(name);
  if (!var.is_table()) fail("'{}' is not a table", name);
  return var.attrs.get_or("slot_of", name);
}

std::span<const CheckpointReader::Piece> CheckpointReader::pieces_of(
    const std::string& name) const {
  const auto at = pieces_.find(name);
  return at == pieces_.end() ? std::span<const Piece>() : at->second;
}

void CheckpointReader::check_tensors(int pserver, const std::string& name) const {
  if (info_.source.has_var(name) && variable(name).is_table())
    return SavedRows(files_[pserver], table_of(name)).check(name);
  for (const Piece& piece : pieces_of(name)) {
    if (piece.pserver == pserver) files_[pserver][0].check(piece.tensor->extent);
  }
}

void CheckpointReader::check_share(PserverPlace place, const std::optional<Names>& only) const {
  for (int pserver = place.pserver; pserver < std::ssize(files_); pserver += place.pservers) {
    for (const OpenFile& file : files_[pserver]) file.check(file.saved->header);
    for (const auto& [name, pieces] : pieces_) {
      if (is_wanted(only, name)) check_tensors(pserver, name);
    }
  }
}

void CheckpointReader::check_once(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  if (checked_.contains(name)) return;
  for (int pserver = 0; pserver < std::ssize(files_); ++pserver) check_tensors(pserver, name);
  checked_.insert(name);
}

Tensor CheckpointReader::read_dense(const std::string& name) const {
  check_once(name);
  Tensor value(variable(name).type.dtype, variable(name).type.shape);
  read_dense(name, 0, value);
  return value;
}

void CheckpointReader::read_dense(const std::string& name, int64_t first_row, Tensor& out) const {
  const int64_t row_bytes = out.row_size() * static_cast<int64_t>(size_of(out.dtype()));
  const std::span<std::byte> bytes = out.writable_bytes();
  const int64_t end = first_row + out.rows();
  int64_t next = first_row;
  for (const auto& [pserver, tensor] : pieces_of(name)) {
    const int64_t count = std::min(end, tensor->first_row + tensor->shape.rows()) - next;
    if (count <= 0 || tensor->first_row > next || tensor->dtype != out.dtype() ||
        tensor->shape.with_rows(0) != out.shape().with_rows(0)) {
      continue;
    }
    files_[pserver][0].file()->read(
        tensor->extent.offset + ((next - tensor->first_row) * row_bytes),
        bytes.subspan((next - first_row) * row_bytes, count * row_bytes));
    next += count;
  }
  if (next != end) fail("the checkpoint {} lacks row {} of '{}'", save_.string(), next, name);
}

void CheckpointReader::check_fits_float16(const std::string& table, PserverPlace place) const {
  if (variable(table).is_float16()) return;
  std::vector<float> values;
  for (int pserver = place.pserver; pserver < std::ssize(files_); pserver += place.pservers) {
    SavedRows(files_[pserver], table).read([&](SavedRows::Batch& batch) {
      batch.read_values(table, values);
      check_range(table, RowDtype::kFloat16, values);
    });
  }
}

std::vector<int> CheckpointReader::pservers_with(const std::string& table, PserverPlace place,
                                                 uint32_t shards) const {
  const auto [own_first, own_end] = run_of(place, shards);
  std::vector<int> pservers;
  for (const SavedFile& saved : manifest_.files) {
    const auto [first, end] = run_of(saved.place, variable(table).shards());
    if (std::max(first, own_first) < std::min(end, own_end))
      pservers.push_back(saved.place.pserver);
  }
  return pservers;
}

void CheckpointReader::read_table(const Names& columns, PserverPlace place, Table& table) const {
  for (int column = 0; column < std::ssize(columns); ++column) {
    const std::string& name = columns[column];
    if (name.empty()) continue;
    if (table_of(name) != columns[0] || variable(name).type.shape[1] != table.width(column)) {
      fail("'{}' in the checkpoint {} does not fit the table", name, save_.string());
    }
  }
  const int64_t share = row_count(columns[0], place);
  table.reserve(share + (share / 32));
  for (const int pserver : pservers_with(columns[0], place, table.layout().shards))
    restore_rows(SavedRows(files_[pserver], columns[0]), columns, place, table);
  table.end_restore();
}

int64_t CheckpointReader::row_count(const std::string& table) const {
  int64_t rows = 0;
  for (const auto& files : files_) rows += SavedRows(files, table_of(table)).row_count();
  return rows;
}

int64_t CheckpointReader::row_count(const std::string& table, PserverPlace place) const {
  if (place.pservers != std::ssize(files_)) return row_count(table) / place.pservers;
  return SavedRows(files_[place.pserver], table_of(table)).row_count();
}

Tensor CheckpointReader::read_ids(const std::string& table) const {
  Tensor ids(DType::kInt64, {row_count(table)});
  std::span<int64_t> rest = ids.write<int64_t>();
  const auto miscounted = [&] { fail("{} miscounts the rows of '{}'", save_.string(), table); };
  for (const auto& files : files_) {
    const SavedRows rows(files, table_of(table));
    rows.check_ids();
    rows.read([&](SavedRows::Batch& batch) {
      if (batch.ids().size() > rest.size()) miscounted();
      std::ranges::copy(batch.ids(), rest.begin());
      rest = rest.subspan(batch.ids().size());
    });
  }
  if (!rest.empty()) miscounted();
  std::ranges::sort(ids.write<int64_t>());
  return ids;
}

Tensor CheckpointReader::read_rows(const std::string& name, std::span<const int64_t> ids) const {
  const std::string table = table_of(name);
  check_once(table);
  check_once(name);
  const Var& var = variable(name);
  const int64_t width = var.type.shape[1];
  Tensor result(DType::kFloat32, {std::ssize(ids), width});
  WantedRows wanted(ids, result);
  std::vector<float> values;
  for (const auto& files : files_) {
    SavedRows(files, table).read([&](SavedRows::Batch& batch) {
      if (!wanted.match(batch.ids())) return;
      batch.read_values(name, values);
      wanted.take(values);
    });
  }
  wanted.fill_the_rest(InitialValues(var, info_.source.seed()));
  return result;
}

}  // namespace cleave
