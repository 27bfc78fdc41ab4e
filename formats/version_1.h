#pragma once

#include <cstdint>
#include <string_view>

#include "formats/cell.h"

// How the columns of a schema of version 1 get their ids, which its model keeps.
namespace cleave::data::version_1 {

uint64_t column_seed(std::string_view column);
int64_t category_id(const Cell& cell, uint64_t column_seed, char decimal);
Cell as_list(const Cell& cell, char separator, Arena& arena);

}  // namespace cleave::data::version_1
