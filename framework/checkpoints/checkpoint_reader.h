#pragma once

#include <algorithm>
#include <filesystem>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "framework/base/file.h"
#include "framework/checkpoints/checkpoint.h"
#include "framework/checkpoints/manifest.h"
#include "framework/checkpoints/saved_rows.h"
#include "framework/runtime/tensor.h"

namespace cleave {

class Table;

// One save, with its files held open, and locked so that later saves do not remove it meanwhile.
// Opening checks that the files are there and that their tensors make up the program's variables.
// The reads that return a tensor compare the checksums of what they read, the first time; for the
// others, check_share does. Threads can share one.
class CheckpointReader {
 public:
  // A folder that was saved to, or one of its saves.
  explicit CheckpointReader(const std::filesystem::path& folder);

  [[nodiscard]] const CheckpointInfo& info() const { return info_; }
  [[nodiscard]] const std::filesystem::path& save() const { return save_; }
  // For each pserver, the newest first.
  [[nodiscard]] const std::vector<std::vector<OpenFile>>& files() const { return files_; }
  [[nodiscard]] bool holds(const std::string& name) const { return pieces_.contains(name); }
  // Throws unless the program has a persistent variable of this name.
  [[nodiscard]] const Var& variable(const std::string& name) const;

  // Throws unless it has this variable of another program, with its type and in its table.
  void check_variable(const Var& var) const;

  // All pservers' shares together cover every byte, or every byte of `only`.
  void check_share(PserverPlace place, const std::optional<Names>& only) const;
  // Throws unless float16 can hold the table's numbers in that share.
  void check_fits_float16(const std::string& table, PserverPlace place) const;

  // Fills `out` with the rows of a dense variable from `first_row` on.
  void read_dense(const std::string& name, int64_t first_row, Tensor& out) const;
  [[nodiscard]] Tensor read_dense(const std::string& name) const;
  // Those whose files can have rows that this pserver owns, of a table with so many shards.
  [[nodiscard]] std::vector<int> pservers_with(const std::string& table, PserverPlace place,
                                               uint32_t shards) const;
  // Adds the rows that this pserver owns. Columns without a name keep their initial values.
  void read_table(const Names& columns, PserverPlace place, Table& table) const;

  [[nodiscard]] int64_t row_count(const std::string& table) const;
  // Of one pserver. An estimate, if another number of them saved.
  [[nodiscard]] int64_t row_count(const std::string& table, PserverPlace place) const;
  // In increasing order.
  [[nodiscard]] Tensor read_ids(const std::string& table) const;
  // Of a table or one of its slots. An id with no row gives its initial value.
  [[nodiscard]] Tensor read_rows(const std::string& name, std::span<const int64_t> ids) const;
  // The table that this variable is, or is a slot of.
  [[nodiscard]] std::string table_of(const std::string& name) const;

 private:
  struct Piece {
    int pserver;
    const SavedTensor* tensor;
  };

  void open_files();
  void check_layout() const;
  void check_dense_layout(const Var& var) const;
  void check_table_layout(const Var& var) const;
  [[nodiscard]] std::span<const Piece> pieces_of(const std::string& name) const;
  void check_once(const std::string& name) const;
  void check_tensors(int pserver, const std::string& name) const;

  std::filesystem::path folder_;
  std::filesystem::path save_;
  Manifest manifest_;
  CheckpointInfo info_;
  std::optional<File> lock_;
  std::vector<std::vector<OpenFile>> files_;
  // By variable, in order of first row and pserver.
  std::map<std::string, std::vector<Piece>> pieces_;
  mutable std::mutex mutex_;
  mutable std::set<std::string> checked_;
};

inline bool is_wanted(const std::optional<Names>& only, const std::string& name) {
  return !only || std::ranges::count(*only, name) > 0;
}

// The subfolder and the manifest of the save that loading `folder` means.
std::pair<std::filesystem::path, Manifest> find_save(const std::filesystem::path& folder);
// The same, with a lock that keeps later saves from removing it.
struct HeldSave {
  std::filesystem::path path;
  Manifest manifest;
  File lock;
};
HeldSave hold_save(const std::filesystem::path& folder);
CheckpointInfo read_save_info(const std::filesystem::path& save, const Manifest& manifest);

}  // namespace cleave
