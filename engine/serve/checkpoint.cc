#include "engine/checkpoint.h"

#include <algorithm>

#include "engine/build/all_ops.h"
#include "engine/serve/run_folder.h"
#include "framework/base/error.h"
#include "framework/checkpoints/checkpoint_reader.h"
#include "framework/ir/verifier.h"
#include "framework/runtime/variables.h"

namespace cleave {

Checkpoint::Checkpoint(const std::filesystem::path& path) {
  const std::unique_ptr<RunFolder> run = RunFolder::open(path);
  files_ = std::make_shared<CheckpointReader>(run ? run->checkpoint() : path);
  try {
    verify(program(), all_ops());
  } catch (const Error& error) {
    fail("{}: {}", (this->path() / kProgramFile).string(), error.what());
  }
}

const std::filesystem::path& Checkpoint::path() const { return files_->save(); }
const Program& Checkpoint::program() const { return files_->info().source; }
int64_t Checkpoint::step() const { return files_->info().step; }
int64_t Checkpoint::samples() const { return files_->info().samples; }

int64_t Checkpoint::epoch() const {
  const std::vector<DataPosition>& positions = files_->info().positions;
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
  if (files_->variable(name).is_table())
    fail("'{}' is a table: give the ids of the rows to read", name);
  return files_->read_dense(name);
}

Tensor Checkpoint::read(const std::string& name, std::span<const int64_t> ids) const {
  return variables::read_rows(program(), files_->variable(name).name, ids, [&](const Var& var) {
    return var.is_table() ? files_->read_rows(name, ids) : files_->read_dense(name);
  });
}

Tensor Checkpoint::ids(const std::string& table) const { return files_->read_ids(table); }

int64_t Checkpoint::row_count(const std::string& table) const { return files_->row_count(table); }

std::filesystem::path Checkpoint::fold(const std::filesystem::path& folder) const {
  return fold_checkpoint(*files_, folder);
}

void Checkpoint::load_into(Scope& scope) const {
  Names names;
  for (const Var& var : scope.program().vars()) {
    if (!var.persistent()) continue;
    files_->check_variable(var);
    names.push_back(var.name);
  }
  files_->check_share({}, names);
  load_scope(scope, {}, *files_, names);
}

}  // namespace cleave
