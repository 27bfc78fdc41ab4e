#include "framework/tables/row_layout.h"

#include <numeric>

#include "framework/base/rows.h"

namespace cleave {

RowLayout::RowLayout(std::span<const Var* const> vars, uint64_t seed, bool spills)
    : name(vars[0]->name),
      admit_after(vars[0]->attrs.get_or<int64_t>("admit_after", 1)),
      expire_after(vars[0]->attrs.get_if<int64_t>("expire_after")),
      max_rows(vars[0]->attrs.get_if<int64_t>("max_rows")),
      shards(vars[0]->shards()),
      has_stamps(expire_after || max_rows || spills) {
  for (const Var* var : vars) {
    const int64_t width = var->type.shape[1];
    const RowDtype dtype = dtype_of_rows(*var);
    columns.push_back({value_floats, static_cast<size_t>(width), dtype, {*var, seed}});
    value_floats += dtype == RowDtype::kFloat32 ? width : ceil_div(width, 2);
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
