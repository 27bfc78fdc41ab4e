#pragma once

#include <absl/functional/function_ref.h>

#include <filesystem>
#include <functional>
#include <optional>

#include "framework/checkpoints/manifest.h"
#include "framework/runtime/tensor.h"
#include "framework/tables/snapshot.h"

namespace cleave {

// What goes into a pserver's file.
struct FileContents {
  struct Dense {
    std::string name;
    std::string variable;  // the whole
    int64_t first_row = 0;
    Tensor value;
  };
  struct Rows {
    std::vector<std::pair<std::string, int64_t>> columns;  // the table and its slots, with widths
    int64_t count = 0;
    bool has_ages = false;
    bool has_uses = false;
    std::optional<TableDelta> delta;
    std::pair<Ints, Ints> waiting;  // ids and their counts
    // It is called once, since the rows may be on a disk.
    std::function<void(absl::FunctionRef<void(const RowBatch&)>)> read;
  };

  std::vector<Dense> dense;
  std::vector<Rows> tables;
};

// Streams them into a new safetensors file at `saved.path` in `folder`, syncs it, and describes it
// in `saved`. If that fails, it leaves no file.
void write_pserver_file(const FileContents& contents, const std::filesystem::path& folder,
                        SavedFile& saved);

}  // namespace cleave
