#include "framework/runtime/variables.h"

#include <algorithm>

#include "framework/base/error.h"
#include "framework/base/magnitude.h"
#include "framework/tables/id_index.h"
#include "framework/tables/table.h"

namespace cleave {

void check_ids(std::span<const int64_t> ids, std::string_view table, int64_t bound,
               std::optional<int64_t> padding_id) {
  if (bound < 0) return;
  for (const int64_t id : ids) {
    if ((id < 0 || id >= bound) && id != padding_id) {
      fail("the id {} is outside '{}', which has {} rows (ids 0 to {})", id, table, bound,
           bound - 1);
    }
  }
}

}  // namespace cleave

namespace cleave::variables {
namespace {

std::span<const std::byte> row_of(const Tensor& tensor, int64_t row) {
  const size_t bytes = tensor.row_size() * size_of(tensor.dtype());
  return tensor.bytes().subspan(row * bytes, bytes);
}

void set_row(Tensor& tensor, int64_t row, std::span<const std::byte> bytes) {
  std::ranges::copy(bytes, tensor.writable_bytes().subspan(row * bytes.size()).begin());
}

}  // namespace

const Var& persistent(const Program& program, const std::string& name, bool with_ids) {
  const Var& var = program.var(name);
  if (!var.persistent()) fail("'{}' is not a parameter or state: fetch it instead", name);
  if (var.is_table() && !with_ids) fail("'{}' is a table, so it needs ids", name);
  if (with_ids && var.type.shape.rank() == 0) fail("'{}' is one number, and has no rows", name);
  return var;
}

Var like_its_table(const Program& program, Var var) {
  if (var.is_table() && var.attrs.has("slot_of")) {
    const Var& table = program.var(var.attrs.get<std::string>("slot_of"));
    if (const auto padding = table.padding_id()) var.attrs.set("padding_id", *padding);
    if (const auto most = table.attrs.get_if<int64_t>("max_rows")) var.attrs.set("max_rows", *most);
  }
  return var;
}

void check_written(const std::string& name, const Tensor& value, const Type& type) {
  try {
    check_value(value, type);
    if (type.dtype == DType::kFloat32 && !all_finite(value.read<float>())) {
      fail("the value holds NaN or infinity");
    }
  } catch (const Error& error) {
    fail("cannot write '{}': {}", name, error.what());
  }
}

void check_rows(const Var& var, const Tensor& rows, std::span<const int64_t> ids) {
  check_ids(ids, var);
  check_written(var.name, rows, dense(var.type.shape.with_rows(std::ssize(ids)), var.type.dtype));
}

std::pair<Tensor, Tensor> unite(const Var& var, const std::map<int, std::vector<Value>>& by_rank) {
  IdIndex index;
  index.reset(0);
  std::vector<std::span<const std::byte>> rows;
  for (const auto& [rank, values] : by_rank) {
    const auto ids = values.at(0).data.read<int64_t>();
    check_value(values.at(1), dense(var.type.shape.with_rows(std::ssize(ids)), var.type.dtype));
    for (int64_t i = 0; i < std::ssize(ids); ++i) {
      const std::span<const std::byte> row = row_of(values[1].data, i);
      if (ids[i] == var.padding_id()) continue;
      const int64_t place = index.insert(ids[i]);
      if (place == std::ssize(rows)) rows.push_back(row);
      if (!std::ranges::equal(rows[place], row)) {
        fail(
            "cannot write '{}': trainer {} gives id {} a second row, which conflicts with the "
            "first",
            var.name, rank, ids[i]);
      }
    }
  }
  Tensor united(var.type.dtype, var.type.shape.with_rows(index.size()));
  for (int64_t place = 0; place < index.size(); ++place) set_row(united, place, rows[place]);
  return {Tensor::of<int64_t>({index.size()}, index.ids()), united};
}

Tensor read_rows(const Program& program, const std::string& name, std::span<const int64_t> ids,
                 const std::function<Tensor(const Var&)>& fetch) {
  const Var& var = persistent(program, name, true);
  check_ids(ids, like_its_table(program, var));
  Tensor rows = fetch(var);
  if (!var.is_table()) return pick_rows(rows, ids);
  const std::optional<int64_t> padding = var.padding_id();
  for (int64_t place = 0; padding && place < std::ssize(ids); ++place) {
    if (ids[place] != *padding) continue;
    std::ranges::fill(rows.write<float>().subspan(place * rows.row_size(), rows.row_size()), 0.0F);
  }
  return rows;
}

Tensor read_rows(const Scope& scope, const std::string& name, std::span<const int64_t> ids) {
  return read_rows(scope.program(), name, ids, [&](const Var& var) {
    const Value& value = scope.at(name);
    if (!var.is_table()) return value.data;
    Tensor rows;
    value.table->read(ids, value.column, Table::Missing::kInitialValue,
                      rows.reset<float>({std::ssize(ids), var.type.shape[1]}));
    return rows;
  });
}

void put_rows(Tensor& whole, std::span<const int64_t> ids, const Tensor& rows) {
  for (int64_t place = 0; const int64_t id : ids) set_row(whole, id, row_of(rows, place++));
}

Tensor pick_rows(const Tensor& whole, std::span<const int64_t> ids) {
  Tensor rows(whole.dtype(), whole.shape().with_rows(std::ssize(ids)));
  const size_t bytes = whole.row_size() * size_of(whole.dtype());
  const std::byte* from = whole.bytes().data();
  std::byte* to = rows.writable_bytes().data();
  for (const int64_t id : ids) to = std::copy_n(from + (id * bytes), bytes, to);
  return rows;
}

}  // namespace cleave::variables
