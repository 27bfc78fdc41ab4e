#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "framework/ir/program.h"
#include "framework/runtime/tensor.h"

namespace cleave {

class CheckpointReader;
class Scope;

// Reads a checkpoint with no trainer, and holds none of its values in memory. It stays at the save
// that it opened, even when a running job replaces that. Whatever it returns has passed its
// checksum. Threads can share one.
class Checkpoint {
 public:
  // A folder that was saved to or a run, which mean the latest save, or the subfolder of one save.
  explicit Checkpoint(const std::filesystem::path& path);

  // The subfolder of the save.
  [[nodiscard]] const std::filesystem::path& path() const;
  // Untranspiled, and verified.
  [[nodiscard]] const Program& program() const;
  [[nodiscard]] int64_t step() const;
  // The samples that those steps trained on, over all trainers.
  [[nodiscard]] int64_t samples() const;
  // The passes over the data that every trainer had completed.
  [[nodiscard]] int64_t epoch() const;
  // Of the parameters, tables, optimizer slots and counters.
  [[nodiscard]] Names names() const;

  [[nodiscard]] Tensor read(const std::string& name) const;
  // Rows of a dense variable, or of a table as training would read them.
  [[nodiscard]] Tensor read(const std::string& name, std::span<const int64_t> ids) const;
  // The ids that have a row, in increasing order.
  [[nodiscard]] Tensor ids(const std::string& table) const;
  [[nodiscard]] int64_t row_count(const std::string& table) const;
  // Writes a copy that stands alone, as a new save in that folder. Returns its subfolder.
  std::filesystem::path fold(const std::filesystem::path& folder) const;  // NOLINT(*-nodiscard)
  // Fills the persistent variables of a scope whose program is a part of this one.
  void load_into(Scope& scope) const;

 private:
  friend class ServedModel;

  std::shared_ptr<CheckpointReader> files_;
};

}  // namespace cleave
