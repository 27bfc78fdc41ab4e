#include "framework/tables/row_layout.h"

#include <cstring>
#include <numeric>
#include <type_traits>
#include <utility>

namespace cleave {
namespace {

constexpr size_t kRowsAtOnce = 512;

// A call to memcpy would cost more than a narrow row's copy, and copy_row is slower on wide rows.
void copy_floats(const float* from, size_t count, float* to) {
  constexpr size_t kStep = 4;
  size_t i = 0;
  for (; i + kStep <= count; i += kStep) std::memcpy(to + i, from + i, kStep * sizeof(float));
  for (size_t rest = 1; rest < kStep; ++rest, ++i) {
    if (i < count) to[i] = from[i];
  }
}

void copy_column(std::span<const float* const> rows, const RowLayout::Column& column, auto width,
                 float* out) {
  const bool is_packed = column.dtype != RowDtype::kFloat32;
  const size_t stored = is_packed ? floats_for(column.dtype, width) : width;
  // A group's misses overlap, and its rows are still in the first cache when they are copied.
  const size_t most = std::max<size_t>(kRowsAtOnce / (1 + (width / 4)), 1);
  for (size_t first = 0; first < rows.size(); first += most) {
    const auto group = rows.subspan(first, std::min(most, rows.size() - first));
    for (const float* row : group) {
      for (size_t at = 0; at < stored; at += kLineFloats)
        __builtin_prefetch(row + column.offset + at);
      if (width > 1) __builtin_prefetch(row + column.offset + stored - 1);
    }
    float* to = out + (first * width);
    if (is_packed) {
      unpack_rows(column.dtype, group, width, to);
      continue;
    }
    for (const float* row : group)
      copy_floats(row + column.offset, width, std::exchange(to, to + width));
  }
}

}  // namespace

void RowLayout::Column::get(std::span<const float* const> rows, float* out) const {
  width == 1 ? copy_column(rows, *this, std::integral_constant<size_t, 1>(), out)
             : copy_column(rows, *this, width, out);
}

void RowLayout::set(float* row, int column, const float* values) const {
  const Column& to = columns[column];
  if (to.dtype == RowDtype::kFloat32) return copy_floats(values, to.width, row + to.offset);
  check_range(name, to.dtype, {values, to.width});
  pack_nearest(to.dtype, {values, to.width}, row + to.offset);
}

RowLayout::RowLayout(std::span<const Var* const> vars, uint64_t seed, bool needs_stamps,
                     bool in_bytes)
    : name(vars[0]->name),
      admit_after(vars[0]->attrs.get_or<int64_t>("admit_after", 1)),
      expire_after(vars[0]->attrs.get_if<int64_t>("expire_after")),
      max_rows(vars[0]->attrs.get_if<int64_t>("max_rows")),
      shards(vars[0]->shards()),
      has_stamps(expire_after || max_rows || needs_stamps) {
  for (const Var* var : vars) {
    const int64_t width = var->type.shape[1];
    RowDtype dtype = dtype_of_rows(*var);
    if (in_bytes && floats_for(RowDtype::kByte, width) < floats_for(dtype, width))
      dtype = RowDtype::kByte;
    columns.push_back({value_floats, static_cast<size_t>(width), dtype, {*var, seed}});
    value_floats += floats_for(dtype, width);
  }
  floats = value_floats + (has_stamps ? sizeof(Stamp) / sizeof(float) : 0);
}

float RowLayout::size_of_values(const float* row) const {
  const Column& values = columns[0];
  std::vector<float> widened(values.dtype == RowDtype::kFloat32 ? 0 : values.width);
  if (!widened.empty()) unpack_rows(values.dtype, {&row, 1}, values.width, widened.data());
  const float* first = widened.empty() ? row : widened.data();
  return std::inner_product(first, first + values.width, first, 0.0F);
}

void RowLayout::initialize(std::span<const InitialValues::Row> rows, size_t first_column) const {
  for (const Column& column : std::span(columns).subspan(first_column)) {
    if (column.dtype == RowDtype::kFloat32) {
      column.initializer.fill_rows(rows, column.offset, column.width);
      continue;
    }
    std::vector<float> values(rows.size() * column.width);
    std::vector<InitialValues::Row> wide(rows.size());
    for (size_t i = 0; i < rows.size(); ++i) wide[i] = {rows[i].id, &values[i * column.width]};
    column.initializer.fill_rows(wide, 0, column.width);
    for (size_t i = 0; i < rows.size(); ++i) {
      pack_nearest(column.dtype, {wide[i].start, column.width}, rows[i].start + column.offset);
    }
  }
}

}  // namespace cleave
