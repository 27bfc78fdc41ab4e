#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "formats/cell.h"

// The ids of categories. Models keep them, so they never change; docs/data.md has the rule.
namespace cleave::data {

// The one way to write a value, whatever its type or its file: the bytes that its id is a hash of.
std::string spelling_of(const Cell& cell, char decimal = '.');

uint64_t column_seed(std::string_view column);
int64_t category_id(const Cell& cell, uint64_t column_seed, char decimal = '.');
// The same for as many rows as there are ids. False if a cell is a list, or of an unknown type.
bool category_ids(CellColumn cells, uint64_t column_seed, char decimal, std::span<int64_t> ids);

// A whole number from -2^63 to 2^64 - 1, by its bits. 260.0 is 260.
std::optional<int64_t> integer_of(const Cell& cell, char decimal = '.');

// The form in which labels are compared: lower case, and without a final full stop.
std::string class_key(const Cell& cell, char decimal = '.');
inline std::string class_key(std::string_view text) { return class_key(Cell::of_text(text)); }

}  // namespace cleave::data
