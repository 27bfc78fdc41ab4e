#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "engine/data/schema.h"
#include "formats/cell.h"

// What one cell of a column is to a model. All of these throw BadLine.
namespace cleave::data {

double required_number_in(const Cell& cell, char decimal, std::string_view what);
// NaN if the cell is missing.
float scaled_number_in(const Cell& cell, char decimal, const Column& column);
// Of the part of the cell that the column takes.
int64_t id_in(const Cell& cell, char decimal, const Column& column, uint64_t seed);
// A list without its padding, or a map.
Cell list_in(const Cell& cell, char decimal, const Column& column, Arena& arena);

}  // namespace cleave::data
