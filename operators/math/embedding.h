#pragma once

#include <absl/functional/function_ref.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "operators/math/operands.h"

// What gather shares and lookup share with the other kernels that read rows.
namespace cleave::math {

// The type of the rows of one input at the ids or positions of another.
Type gathered_type(const ShapeContext& op, int rows, int positions);

// What a lookup gives for these ids of the table that is its first input.
void read_table(const KernelContext& op, std::span<const int64_t> ids, float* out);

// Throws unless each position is -1 or one of the rows.
void check_positions(std::span<const int64_t> positions, int64_t rows);

// to[i] = rows[positions[i]], or zeros for -1. After each `group` of rows, `gap` floats of `to` are
// left alone.
void gather_rows(float* to, const Tensor& rows, std::span<const int64_t> positions, int64_t group,
                 int64_t gap);

// One of the parts into which threads divide a list of rows. Each row's terms then keep their
// order.
struct RowShare {
  static constexpr int64_t kRun = 16;  // rows that go together

  // Calls visit(i) for each positions[i] of this share. Whose it is cannot be predicted, so this
  // does not branch on it.
  void for_each_own(std::span<const int64_t> positions, auto visit) const {
    constexpr size_t kAtOnce = 256;
    constexpr uint64_t kSign = uint64_t{1} << 63U;  // which leaves out -1
    for (size_t first = 0; first < positions.size(); first += kAtOnce) {
      std::array<int64_t, kAtOnce> own;  // NOLINT(*-member-init)
      size_t count = 0;
      for (size_t i = first; i < std::min(first + kAtOnce, positions.size()); ++i) {
        const auto row = static_cast<uint64_t>(positions[i]);
        own[count] = static_cast<int64_t>(i);
        count += static_cast<size_t>((((row / kRun) & (parts - 1)) | (row & kSign)) ==
                                     static_cast<uint64_t>(part));
      }
      for (const int64_t i : std::span(own).first(count)) visit(i);
    }
  }

  int64_t part = 0;
  int64_t parts = 1;  // a power of two
};

// Calls `work` for each share, with as many as so many terms of that width repay.
void for_each_share(int64_t terms, int64_t width, absl::FunctionRef<void(const RowShare&)> work);

void zero_rows(float* rows, int64_t count, int64_t width, const RowShare& share);
// rows[positions[i]] += from[i], except for -1. The rows of `from` start `step` floats apart.
void scatter_rows(float* rows, int64_t width, std::span<const int64_t> positions, const float* from,
                  int64_t step, const RowShare& share);

}  // namespace cleave::math
