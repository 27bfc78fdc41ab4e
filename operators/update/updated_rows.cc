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
constexpr int64_t kLeastElements = 8192;  // that repay a thread's part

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

void UpdatedRows::share_out_table(KernelContext& op, int slots, Work work) const {
  Table& table = *op.output(0).table;
  const RowDtype dtype = table.layout().columns[0].dtype;
  table.update(op.input(kGradient).index.read<int64_t>(), [&](const Table::Part& part) {
    const auto run_from = [&](size_t first, size_t count) {
      Run run{.places = part.places.data() + first, .count = count};
      for (int column = 0; column <= slots; ++column) {
        run.rows[column] = part.rows.data() + first;
        run.offsets[column] = table.offset(op.output(column).column);
      }
      return run;
    };
    if (dtype == RowDtype::kFloat32) return work(run_from(0, part.rows.size()));
    // Values in 16 bits are updated as floats, so few at a time that they stay in the first cache.
    const uint64_t key = hash_bytes(op.input_var(0).name, op.options().random_key);
    std::vector<float*> widened(1 + (4096 / width_));
    std::vector<float> values(widened.size() * width_);
    for (size_t i = 0; i < widened.size(); ++i) widened[i] = &values[i * width_];
    for (size_t first = 0; first < part.rows.size(); first += widened.size()) {
      Run run = run_from(first, std::min(widened.size(), part.rows.size() - first));
      run.rows[0] = widened.data();
      table.get(part.rows.subspan(first, run.count), 0, values.data());
      work(run);
      pack_at_random(dtype, values.data(), width_, key, part.ids.subspan(first, run.count),
                     &part.rows[first]);
    }
  });
}

void UpdatedRows::copy_from_table(KernelContext& op, int slots) {
  const auto ids = op.input(kGradient).index.read<int64_t>();
  for (int column = 0; column <= slots; ++column) {
    const Value& value = op.output(column);
    const size_t width = value.table->width(value.column);
    copies_[column].resize(ids.size() * width);
    value.table->read(ids, value.column, Table::Missing::kInitialValue, copies_[column]);
    columns_[column].resize(ids.size());
    for (size_t i = 0; i < ids.size(); ++i) columns_[column][i] = &copies_[column][i * width];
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

void UpdatedRows::share_out_columns(Work work) {
  constexpr int64_t kPerRow = 32;  // what a cache miss costs, in elements
  while (places_.size() < columns_[0].size()) places_.push_back(places_.size());
  parallel_ranges(std::ssize(columns_[0]), kLeastElements / (width_ + kPerRow),
                  [&](int64_t first, int64_t end) {
                    Run run{.places = places_.data() + first,
                            .count = static_cast<size_t>(end - first)};
                    for (size_t column = 0; column < columns_.size(); ++column) {
                      if (!columns_[column].empty())
                        run.rows[column] = columns_[column].data() + first;
                    }
                    work(run);
                  });
}

void UpdatedRows::share_out_dense(KernelContext& op, const OptimizerLayout& layout,
                                  bool listed_only, Work work) {
  const Value& gradient = op.input(kGradient);
  const Shape& shape = op.input_var(0).type.shape;
  const bool sparse = gradient.kind == VarKind::kSparseRows;
  const bool listed = sparse && listed_only;
  const bool is_whole = !listed && !layout.slot_per_row;
  if (sparse && !listed) write_out(gradient, shape.elements());
  const auto ids = listed ? gradient.index.read<int64_t>() : std::span<const int64_t>();
  const int64_t count = listed ? std::ssize(ids) : is_whole ? 1 : shape.rows();
  for (int column = 0; column <= layout.slots; ++column) {
    float* start = op.output(column).data.write<float>().data();
    const int64_t stride = column == 0 ? width_ : slot_width_;
    columns_[column].resize(count);
    for (int64_t i = 0; i < count; ++i) {
      columns_[column][i] = start + ((listed ? ids[i] : i) * stride);
    }
  }
  if (!is_whole) return share_out_columns(work);
  parallel_ranges(shape.elements(), 2 * kLeastElements, [&](int64_t first, int64_t end) {
    work({.rows = {columns_[0].data(), columns_[1].data(), columns_[2].data()},
          .offsets = {first, first, first},
          .count = static_cast<size_t>(end - first),
          .is_whole = true});
  });
}

void UpdatedRows::share_out(KernelContext& op, const OptimizerLayout& layout, bool listed_only,
                            Work work) {
  check(op);
  gradient_ = op.input(kGradient).data.read<float>().data();
  width_ = op.input_var(0).type.shape.row_size();
  slot_width_ = layout.slot_per_row ? 1 : width_;
  if (!op.input_var(0).is_table()) return share_out_dense(op, layout, listed_only, work);
  const UpdateWatch* watch = op.options().updates;
  if (watch == nullptr || !watch->trial) return share_out_table(op, layout.slots, work);
  copy_from_table(op, layout.slots);
  share_out_columns(work);
}

}  // namespace cleave
