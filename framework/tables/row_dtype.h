#pragma once

#include <cstdint>
#include <span>

#include "framework/ir/program.h"

// Numbers in fewer bits. One beyond the range becomes the largest there is.
namespace cleave {

// kByte is only for serving: a row's largest magnitude as a float, and then 127ths of that.
enum class RowDtype : uint8_t { kFloat32, kBfloat16, kFloat16, kByte };

// The room that a row of so many numbers takes.
inline size_t floats_for(RowDtype dtype, size_t width) {
  if (dtype == RowDtype::kByte) return 1 + ((width + 3) / 4);
  return dtype == RowDtype::kFloat32 ? width : (width + 1) / 2;
}

// That in which a table stores its own values.
RowDtype dtype_of_rows(const Var& var);
float largest_of(RowDtype dtype);
// Throws, naming the table, if float16 cannot hold these.
void check_range(const std::string& table, RowDtype dtype, std::span<const float> values);

// These are not for kFloat32. The last two are not for kByte either.
void unpack_rows(RowDtype dtype, std::span<const float* const> rows, size_t width, float* out);
void pack_nearest(RowDtype dtype, std::span<const float> values, float* row);
void round_to_nearest(RowDtype dtype, std::span<float> values);
// Rounds up with a chance that makes the mean exact, so that small updates add up. The draws are a
// function of the key and the id.
void pack_at_random(RowDtype dtype, const float* values, size_t width, uint64_t key,
                    std::span<const int64_t> ids, float* const* rows);

}  // namespace cleave
