#include "operators/update/updated_rows.h"

#include <algorithm>

#include "framework/base/error.h"
#include "framework/base/hash.h"
#include "framework/tables/row_layout.h"
#include "framework/tables/table.h"
#include "operators/structural/structural.h"
#include "operators/update/update.h"

namespace cleave {
namespace {

constexpr int kGradient = 1;
constexpr int kRate = 2;
constexpr int kFirstSlot = 3;

void check_slot(const ShapeContext& op, int input, const Type& wanted) {
  const Var& slot = op.input_var(input);
  const Var& parameter = op.input_var(0);
  if (slot.role != Role::kState || slot.type != wanted) {
    fail("'{}' must be state of type {}", slot.name, to_string(wanted));
  }
  if (slot.is_table() && slot.attrs.get_or<std::string>("slot_of", "") != parameter.name) {
    fail("'{}' must be a slot of '{}'", slot.name, parameter.name);
  }
}

}  // namespace

void infer_optimizer(ShapeContext& op, const OptimizerLayout& layout) {
  const Var& parameter = op.input_var(0);
  const Type& type = parameter.type;
  if (parameter.role != Role::kParameter || type.dtype != DType::kFloat32) {
    fail("'{}' must be a float32 parameter or a table", parameter.name);
  }
  const Var& gradient = op.input_var(kGradient);
  if (gradient.type != Type{VarKind::kSparseRows, type.dtype, type.shape} &&
      (parameter.is_table() || gradient.type != type)) {
    fail("'{}' is not a gradient of '{}'", gradient.name, parameter.name);
  }
  if (gradient.persistent()) fail("the gradient cannot be a parameter or state");
  expect_scalar(op, kRate, DType::kFloat32);
  check_update_settings(op.attrs());

  op.add_output_in_place(0);
  Type slot = type;
  if (layout.slot_per_row && type.shape.rank() > 0) slot.shape = {type.shape[0], 1};
  for (int input = kFirstSlot; input < op.inputs(); ++input) {
    check_slot(op, input, input < kFirstSlot + layout.slots ? slot : dense({}, DType::kInt64));
    op.add_output_in_place(input);
  }
}

void UpdatedRows::check(const KernelContext& op) {
  check_value(op.input(kGradient), op.input_var(kGradient).type);
  if (op.input(kGradient).kind != VarKind::kSparseRows) return;
  const auto ids = op.input(kGradient).index.read<int64_t>();
  const auto repeat = op.input(kGradient).distinct ? std::nullopt : repeats_.find(ids);
  if (repeat) fail("the gradient has the id {} twice", *repeat);
  const auto padding_id = op.input_var(0).padding_id();
  if (padding_id && std::ranges::count(ids, *padding_id) > 0) {
    fail("the gradient has a row for the padding id, {}", *padding_id);
  }
}

void UpdatedRows::find_in_table(KernelContext& op, int slots) {
  const auto ids = op.input(kGradient).index.read<int64_t>();
  Table& table = *op.output(0).table;
  columns_[0].resize(ids.size());
  table.find_for_update(ids, columns_[0]);
  for (int slot = 1; slot <= slots; ++slot) {
    columns_[slot].resize(ids.size());
    std::ranges::transform(
        columns_[0], columns_[slot].begin(),
        [offset = table.offset(op.output(slot).column)](float* row) { return row + offset; });
  }
  if (table.layout().columns[0].dtype == RowDtype::kFloat32) return;
  packed_.table = &table;
  packed_.key = hash_bytes(op.input_var(0).name, op.options().random_key);
  packed_.ids = ids;
  packed_.rows.swap(columns_[0]);
  use_copies(0, ids.size(), width_);
}

void UpdatedRows::use_copies(int column, size_t rows, size_t width) {
  copies_[column].resize(std::max(copies_[column].size(), rows * width));
  columns_[column].resize(rows);
  for (size_t i = 0; i < rows; ++i) columns_[column][i] = &copies_[column][i * width];
}

void UpdatedRows::copy_from_table(KernelContext& op, int slots) {
  const auto ids = op.input(kGradient).index.read<int64_t>();
  for (int column = 0; column <= slots; ++column) {
    const Value& value = op.output(column);
    use_copies(column, ids.size(), value.table->width(value.column));
    value.table->read(ids, value.column, Table::Missing::kInitialValue, copies_[column]);
  }
}

void UpdatedRows::write_out(const Value& gradient, int64_t size) {
  written_out_.assign(size, 0);
  const float* row = gradient_;
  for (const int64_t id : gradient.index.read<int64_t>()) {
    std::copy_n(std::exchange(row, row + width_), width_, written_out_.data() + (id * width_));
  }
  gradient_ = written_out_.data();
}

void UpdatedRows::share_out(absl::FunctionRef<void(int64_t, int64_t)> work) const {
  constexpr int64_t kLeastElements = 8192;
  constexpr int64_t kPerRow = 32;  // what a cache miss costs, in elements
  const int64_t count = is_whole_ ? width_ : std::ssize(columns_[0]);
  const int64_t least = is_whole_ ? 2 * kLeastElements : kLeastElements / (width_ + kPerRow);
  if (packed_.table == nullptr) return parallel_ranges(count, least, work);
  parallel_ranges(count, least, [&](int64_t first, int64_t end) {
    // So few that they stay in the first cache.
    for (int64_t some = 0; first < end; first += some) {
      some = std::min(end - first, 1 + (kLeastElements / 2 / width_));
      float* values = columns_[0][first];
      packed_.table->get(std::span(packed_.rows).subspan(first, some), 0, values);
      work(first, first + some);
      pack_at_random(packed_.table->layout().columns[0].dtype, values, width_, packed_.key,
                     packed_.ids.subspan(first, some), &packed_.rows[first]);
    }
  });
}

void UpdatedRows::find(KernelContext& op, const OptimizerLayout& layout, bool listed_only) {
  const Value& gradient = op.input(kGradient);
  const Shape& shape = op.input_var(0).type.shape;
  const bool sparse = gradient.kind == VarKind::kSparseRows;
  check(op);
  gradient_ = gradient.data.read<float>().data();
  width_ = shape.row_size();
  slot_width_ = layout.slot_per_row ? 1 : width_;
  is_whole_ = false;
  packed_.table = nullptr;
  if (op.input_var(0).is_table()) {
    const UpdateWatch* watch = op.options().updates;
    watch != nullptr && watch->trial ? copy_from_table(op, layout.slots)
                                     : find_in_table(op, layout.slots);
    return;
  }

  const bool listed = sparse && listed_only;
  if (sparse && !listed) write_out(gradient, shape.elements());
  const auto ids = listed ? gradient.index.read<int64_t>() : std::span<const int64_t>();
  int64_t count = listed ? std::ssize(ids) : shape.rows();
  if (!listed && !layout.slot_per_row) {
    is_whole_ = true;
    count = 1;
    width_ = shape.elements();
  }
  for (int column = 0; column <= layout.slots; ++column) {
    float* start = op.output(column).data.write<float>().data();
    const int64_t stride = column == 0 ? width_ : slot_width_;
    columns_[column].resize(count);
    for (int64_t i = 0; i < count; ++i) {
      columns_[column][i] = start + ((listed ? ids[i] : i) * stride);
    }
  }
}

}  // namespace cleave
