#include "transpiler/analysis/layout.h"

#include <algorithm>
#include <utility>

#include "framework/base/error.h"
#include "framework/base/hash.h"

namespace cleave {
namespace {

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The largest first, each to the pserver that has least so far.
void balance(std::vector<Slice*> slices, int pservers) {
  std::ranges::stable_sort(slices, std::greater(), &Slice::bytes);
  std::vector<int64_t> loads(pservers);
  for (Slice* slice : slices) {
    const auto lightest = std::ranges::min_element(loads);
    slice->pserver = static_cast<int>(lightest - loads.begin());
    *lightest += slice->bytes;
  }
}

void place(const std::vector<Slice*>& slices, const PlanOptions& options) {
  if (options.placement == Placement::kBalanced) {
    balance(slices, options.pservers);
    return;
  }
  for (uint64_t turn = 0; Slice* slice : slices) {
    const uint64_t key = options.placement == Placement::kHash ? hash_bytes(slice->name()) : turn++;
    slice->pserver = static_cast<int>(key % options.pservers);
  }
}

}  // namespace

Ints slice_rows(const Shape& shape, int most, int64_t min_block_size) {
  const int64_t elements = shape.elements();
  if (elements == 0) return {shape.rows()};
  const int64_t blocks = std::clamp<int64_t>(elements / min_block_size, 1, most);
  const int64_t rows_each = divide_up(divide_up(elements, blocks), shape.row_size());
  Ints rows;
  for (int64_t left = shape.rows(); left > 0; left -= rows_each) {
    rows.push_back(std::min(left, rows_each));
  }
  return rows;
}

int64_t bytes_of(const Type& static_type) {
  return static_type.shape.elements() * static_cast<int64_t>(size_of(static_type.dtype));
}

std::string slice_name(const Var& whole, const Slice& slice) {
  const bool named_after = whole.name.starts_with(slice.parameter + ".");
  return std::string(whole.name)
      .insert(named_after ? slice.parameter.size() : whole.name.size(), slice.suffix);
}

Var slice_variable(const Program& source, const Var& whole, const Slice& slice) {
  if (slice.suffix.empty()) return whole;
  Var var = whole;
  var.name = slice_name(whole, slice);
  var.attrs.set("slice_of", whole.name);
  const Shape& shape = whole.type.shape;
  if (shape.rank() == 0) return var;  // each slice has its own copy of a counter
  if (shape[0] != source.var(slice.parameter).type.shape[0]) {
    fail("cannot slice '{}': its slot '{}' has other rows", slice.parameter, whole.name);
  }
  var.type.shape = shape.with_rows(slice.rows);
  var.attrs.set("first_row", slice.first_row);
  if (whole.attrs.get<std::string>("init") == "values") {
    const auto first =
        whole.attrs.get<Reals>("init_args").begin() + (slice.first_row * shape.row_size());
    var.attrs.set("init_args", Reals(first, first + var.type.shape.elements()));
  }
  return var;
}

Layout find_layout(const Program& source, const PlanOptions& options) {
  auto slots = slots_by_parameter(source);
  Layout layout;
  std::vector<Slice*> in_order;
  for (const Var& var : source.vars()) {
    if (var.role != Role::kParameter || var.is_table()) continue;
    const Shape& shape = var.type.shape;
    int64_t bytes = bytes_of(var.type);
    for (const Var* slot : slots[var.name]) bytes += bytes_of(slot->type);
    const int64_t bytes_per_row = bytes / std::max<int64_t>(shape.rows(), 1);

    const Ints blocks = slice_rows(shape, options.pservers, options.min_block_size);
    std::vector<Slice>& slices = layout[var.name];
    int64_t first_row = 0;
    for (const int64_t rows : blocks) {
      slices.push_back({.parameter = var.name,
                        .suffix = blocks.size() == 1 ? "" : fmt::format(".block{}", slices.size()),
                        .first_row = std::exchange(first_row, first_row + rows),
                        .rows = rows,
                        .bytes = rows * bytes_per_row});
      if (blocks.size() > 1 && source.has_var(slices.back().name())) {
        fail("cannot slice '{}': the name '{}' is taken", var.name, slices.back().name());
      }
    }
    for (Slice& slice : slices) in_order.push_back(&slice);
  }
  place(in_order, options);
  return layout;
}

}  // namespace cleave
