#include "engine/state/access.h"

#include <algorithm>
#include <cmath>

#include "framework/base/error.h"
#include "framework/runtime/value.h"

namespace cleave::variables {

const Var& persistent(const Program& program, const std::string& name, bool with_ids) {
  const Var& var = program.var(name);
  if (!var.persistent()) fail("'{}' is not a parameter or state: fetch it instead", name);
  if (var.is_table() && !with_ids) fail("'{}' is a table, so it needs ids", name);
  if (with_ids && var.type.shape.rank() == 0) fail("'{}' is one number, and has no rows", name);
  return var;
}

std::filesystem::path absolute_folder(const std::filesystem::path& folder) {
  if (folder.empty()) fail("a checkpoint's folder cannot be an empty path");
  return std::filesystem::absolute(folder);
}

void check_ids(const Var& var, std::span<const int64_t> ids) {
  const int64_t bound = var.type.shape[0];
  for (const int64_t id : ids) {
    if (bound < 0 || (id >= 0 && id < bound) || id == var.padding_id()) continue;
    fail("'{}' has {} rows, so it has no id {}", var.name, bound, id);
  }
}

void check_written(const std::string& name, const Tensor& value, const Type& type) {
  try {
    check_value(value, type);
    if (type.dtype == DType::kFloat32 &&
        !std::ranges::all_of(value.read<float>(), [](float x) { return std::isfinite(x); })) {
      fail("the value holds NaN or infinity");
    }
  } catch (const Error& error) {
    fail("cannot write '{}': {}", name, error.what());
  }
}

void check_rows(const Var& var, const Tensor& rows, std::span<const int64_t> ids) {
  check_ids(var, ids);
  check_written(var.name, rows, dense(var.type.shape.with_rows(std::ssize(ids)), var.type.dtype));
}

std::span<const std::byte> row_of(const Tensor& tensor, int64_t row) {
  const size_t bytes = tensor.row_size() * size_of(tensor.dtype());
  return tensor.bytes().subspan(row * bytes, bytes);
}

void set_row(Tensor& tensor, int64_t row, std::span<const std::byte> bytes) {
  std::ranges::copy(bytes, tensor.writable_bytes().subspan(row * bytes.size()).begin());
}

Tensor pick_rows(const Tensor& whole, std::span<const int64_t> ids) {
  Tensor rows(whole.dtype(), whole.shape().with_rows(std::ssize(ids)));
  for (int64_t place = 0; const int64_t id : ids) set_row(rows, place++, row_of(whole, id));
  return rows;
}

}  // namespace cleave::variables
