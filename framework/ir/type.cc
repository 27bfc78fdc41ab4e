#include "framework/ir/type.h"

#include "framework/base/error.h"

namespace cleave {

size_t size_of(DType dtype) {
  constexpr std::array<size_t, 4> kSizes{4, 8, 8, 1};
  return kSizes.at(static_cast<size_t>(dtype));
}

std::string_view to_string(DType dtype) {
  constexpr std::array<std::string_view, 4> kNames{"float32", "int64", "float64", "byte"};
  return kNames.at(static_cast<size_t>(dtype));
}

std::string_view to_string(VarKind kind) {
  constexpr std::array<std::string_view, 4> kNames{"dense", "ragged", "sparse", "table"};
  return kNames.at(static_cast<size_t>(kind));
}

Shape::Shape(std::span<const int64_t> dims) {
  for (const int64_t dim : dims) push_back(dim);
}

void Shape::push_back(int64_t dim) {
  if (rank_ == kMaxRank) fail("a shape can have at most {} axes", kMaxRank);
  dims_[rank_++] = dim;
}

int64_t Shape::elements(int first_axis) const {
  // Far beyond any memory, and small enough that a count of bytes cannot overflow.
  constexpr int64_t kMaxElements = int64_t{1} << 56;
  int64_t product = 1;
  for (int axis = first_axis; axis < rank_; ++axis) {
    if (dims_[axis] < 0) fail("the size of {} is not known", to_string(*this));
    if (__builtin_mul_overflow(product, dims_[axis], &product) || product > kMaxElements) {
      fail("the shape {} is too large", to_string(*this));
    }
  }
  return product;
}

Shape Shape::with_rows(int64_t rows) const {
  Shape result = *this;
  result.dims_[0] = rows;
  return result;
}

std::string to_string(const Shape& shape) {
  std::string text = "[";
  for (const int64_t dim : shape) {
    if (text.size() > 1) text += ", ";
    if (dim == kBatch) {
      text += "batch";
    } else {
      text += dim == kDynamic ? "?" : std::to_string(dim);
    }
  }
  return text + "]";
}

std::string to_string(const Type& type) {
  const std::string rest = fmt::format("{}{}", to_string(type.dtype), to_string(type.shape));
  return type.kind == VarKind::kDense ? rest : fmt::format("{} {}", to_string(type.kind), rest);
}

}  // namespace cleave
