#pragma once

#include <atomic>
#include <map>
#include <span>

#include "framework/checkpoints/pserver_file.h"
#include "framework/checkpoints/saved_rows.h"

namespace cleave {

// The names of each table's columns, its own first, by its name.
using TableColumns = std::map<std::string, Names>;

TableColumns table_columns(const Program& program);

// The tables of the first of some consecutive files, the newest first, as one file would have them.
// It checks their checksums. Reading the result throws once `cancelled` is set.
std::vector<FileContents::Rows> fold_tables(std::span<const OpenFile> files,
                                            const TableColumns& tables,
                                            const std::atomic<bool>& cancelled);

}  // namespace cleave
