#include "engine/checkpoint.h"

#include <algorithm>
#include <mutex>
#include <set>

#include "engine/all_ops.h"
#include "framework/base/error.h"
#include "framework/ir/verifier.h"
#include "framework/storage/checkpoint_reader.h"

namespace cleave {
namespace {

void check_bound(const Var& var, std::span<const int64_t> ids) {
  if (var.type.shape.rank() == 0) fail("'{}' is one number, and has no rows", var.name);
  const int64_t bound = var.type.shape[0];
  if (bound == kDynamic) return;
  for (const int64_t id : ids) {
    if ((id < 0 || id >= bound) && id != var.padding_id()) {
      fail("'{}' has {} rows, so it has no id {}", var.name, bound, id);
    }
  }
}

Tensor gather(const Tensor& whole, std::span<const int64_t> ids) {
  Tensor rows(whole.dtype(), whole.shape().with_rows(std::ssize(ids)));
  auto next = rows.writable_bytes().begin();
  for (const int64_t id : ids) next = std::ranges::copy(whole.slice_rows(id, 1).bytes(), next).out;
  return rows;
}

}  // namespace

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

Checkpoint::Checkpoint(const std::filesystem::path& path) : files_(std::make_shared<Files>(path)) {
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
  const Var& var = files_->reader.variable(name);
  check_bound(var, ids);
  if (!var.is_table()) return gather(read(name), ids);
  files_->check_once(files_->reader.table_of(name), Part::kIds);
  files_->check_once(name, Part::kValues);
  Tensor rows = files_->reader.read_rows(name, ids);
  const std::optional<int64_t> padding_id = var.padding_id();
  const int64_t width = rows.row_size();
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] == padding_id) std::ranges::fill(rows.write<float>().subspan(i * width, width), 0);
  }
  return rows;
}

Tensor Checkpoint::ids(const std::string& table) const {
  files_->check_once(files_->reader.table_of(table), Part::kIds);
  return files_->reader.read_ids(table);
}

int64_t Checkpoint::row_count(const std::string& table) const {
  return files_->reader.row_count(table);
}

}  // namespace cleave
