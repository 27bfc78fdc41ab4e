#include "engine/checkpoint.h"

#include <algorithm>
#include <mutex>
#include <set>

#include "engine/build/all_ops.h"
#include "framework/base/error.h"
#include "framework/checkpoints/checkpoint_reader.h"
#include "framework/ir/verifier.h"
#include "framework/runtime/variables.h"

namespace cleave {

class Checkpoint::Files {
 public:
  explicit Files(const std::filesystem::path& path) : reader(path) {}

  void check_once(const std::string& name, Part part) {
    const std::scoped_lock lock(mutex_);
    if (checked_.contains({name, part})) return;
    reader.check_part(name, part);
    checked_.emplace(name, part);
  }

  const CheckpointReader reader;

 private:
  std::mutex mutex_;
  std::set<std::pair<std::string, Part>> checked_;
};

Checkpoint::Checkpoint(const std::filesystem::path& path) {
  // A running job may remove the latest save, for a newer one, before its files are open.
  constexpr int kMostTries = 100;
  const auto saves = [&] { return read_manifest(path).value_or(Manifest()).saves; };
  for (int tries = 1; !files_; ++tries) {
    const Names listed = saves();
    try {
      files_ = std::make_shared<Files>(path);
    } catch (const Error&) {
      if (tries == kMostTries || saves() == listed) throw;
    }
  }
  try {
    verify(program(), all_ops());
  } catch (const Error& error) {
    fail("{}: {}", (this->path() / kProgramFile).string(), error.what());
  }
}

const std::filesystem::path& Checkpoint::path() const { return files_->reader.save(); }
const Program& Checkpoint::program() const { return files_->reader.info().source; }
int64_t Checkpoint::step() const { return files_->reader.info().step; }
int64_t Checkpoint::samples() const { return files_->reader.info().samples; }

int64_t Checkpoint::epoch() const {
  const std::vector<DataPosition>& positions = files_->reader.info().positions;
  int64_t least = positions.empty() ? 0 : positions.back().epoch;
  for (const DataPosition& position : positions) {
    if (position.source == positions.back().source) least = std::min(least, position.epoch);
  }
  return least;
}

Names Checkpoint::names() const {
  Names names;
  for (const Var& var : program().vars()) {
    if (var.persistent()) names.push_back(var.name);
  }
  return names;
}

Tensor Checkpoint::read(const std::string& name) const {
  const Var& var = files_->reader.variable(name);
  if (var.is_table()) fail("'{}' is a table: give the ids of the rows to read", name);
  files_->check_once(name, Part::kValues);
  Tensor value(var.type.dtype, var.type.shape);
  files_->reader.read_dense(name, 0, value);
  return value;
}

Tensor Checkpoint::read(const std::string& name, std::span<const int64_t> ids) const {
  return variables::read_rows(program(), files_->reader.variable(name).name, ids,
                              [&](const Var& var) {
                                if (!var.is_table()) return read(name);
                                files_->check_once(files_->reader.table_of(name), Part::kIds);
                                files_->check_once(name, Part::kValues);
                                return files_->reader.read_rows(name, ids);
                              });
}

Tensor Checkpoint::ids(const std::string& table) const {
  files_->check_once(files_->reader.table_of(table), Part::kIds);
  return files_->reader.read_ids(table);
}

int64_t Checkpoint::row_count(const std::string& table) const {
  return files_->reader.row_count(table);
}

void Checkpoint::load_into(Scope& scope) const {
  Names names;
  for (const Var& var : scope.program().vars()) {
    if (!var.persistent()) continue;
    if (files_->reader.variable(var.name).type != var.type) {
      fail("'{}' has another type in the checkpoint", var.name);
    }
    names.push_back(var.name);
  }
  files_->reader.check_share({}, names);
  load_scope(scope, {}, files_->reader, names);
}

}  // namespace cleave
