#include "framework/runtime/value.h"

#include <algorithm>
#include <vector>

#include "framework/base/error.h"

namespace cleave {
namespace {

bool fits(const Shape& actual, const Shape& declared) {
  return std::ranges::equal(
      actual, declared, [](int64_t dim, int64_t wanted) { return wanted < 0 || dim == wanted; });
}

Type type_of(const Value& value) {
  Type type{.kind = value.kind, .dtype = value.data.dtype(), .shape = value.data.shape()};
  if (value.kind == VarKind::kRagged) {
    type.shape = {std::max<int64_t>(value.samples(), 0), kDynamic};
    for (int axis = 1; axis < value.data.shape().rank(); ++axis) {
      type.shape.push_back(value.data.shape()[axis]);
    }
  }
  return type;
}

void check_index(const Value& value, const Type& type) {
  const Tensor& index = value.index;
  const char* what = value.kind == VarKind::kRagged ? "offsets" : "ids";
  if (!index.defined() || index.dtype() != DType::kInt64 || index.shape().rank() != 1 ||
      value.data.shape().rank() == 0) {
    fail("expected a list of values and a list of int64 {}", what);
  }
  const auto entries = index.read<int64_t>();
  const int64_t rows = value.data.rows();
  if (value.kind == VarKind::kRagged) {
    if (entries.empty() || entries.front() != 0 || entries.back() != rows ||
        !std::ranges::is_sorted(entries)) {
      fail("the offsets must rise from 0 to the number of values, {}", rows);
    }
    return;
  }
  if (index.size() != rows) fail("got {} ids for {} rows", index.size(), rows);
  const int64_t bound = type.shape[0];
  if (bound < 0) return;
  for (const int64_t id : entries) {
    if (id < 0 || id >= bound) fail("the id {} is outside 0 to {}", id, bound - 1);
  }
}

}  // namespace

void check_value(const Value& value, const Type& type) {
  if (!value.data.defined()) fail("expected {}, got nothing", to_string(type));
  const Type actual = type_of(value);
  const bool sparse = type.kind == VarKind::kSparseRows;
  if (actual.kind != type.kind || actual.dtype != type.dtype ||
      !fits(actual.shape, sparse ? type.shape.with_rows(kDynamic) : type.shape)) {
    fail("expected {}, got {}", to_string(type), to_string(actual));
  }
  if (value.kind != VarKind::kDense) check_index(value, type);
}

Value slice_samples(const Value& value, int64_t first, int64_t count) {
  if (value.kind != VarKind::kRagged) return value.data.slice_rows(first, count);
  Tensor offsets = value.index.slice_rows(first, count + 1);
  const int64_t start = offsets.read<int64_t>().front();
  const int64_t end = offsets.read<int64_t>().back();
  for (int64_t& offset : offsets.write<int64_t>()) offset -= start;
  return Value::ragged(value.data.slice_rows(start, end - start), std::move(offsets));
}

Value join_samples(std::span<const Value> parts) {
  std::vector<Tensor> data;
  std::vector<int64_t> offsets{0};
  for (const Value& part : parts) {
    data.push_back(part.data);
    if (part.kind != VarKind::kRagged) continue;
    const int64_t start = offsets.back();
    for (const int64_t end : part.index.read<int64_t>().subspan(1)) offsets.push_back(start + end);
  }
  Tensor joined = concat_rows(data);
  if (parts[0].kind != VarKind::kRagged) return joined;
  return Value::ragged(std::move(joined), Tensor::of<int64_t>({std::ssize(offsets)}, offsets));
}

}  // namespace cleave
