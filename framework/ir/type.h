#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <span>
#include <string>
#include <string_view>

namespace cleave {

// Programs compute in float32 and int64. The other two carry totals and bytes between processes.
enum class DType : uint8_t { kFloat32, kInt64, kFloat64, kByte };

size_t size_of(DType dtype);
std::string_view to_string(DType dtype);
// False for NaN too.
inline bool fits_float32(double value) {
  return std::abs(value) <= std::numeric_limits<float>::max();
}

inline constexpr int64_t kBatch = -1;    // one entry per sample
inline constexpr int64_t kDynamic = -2;  // any other length that is known only when running

// Dimensions, held inline so that kernels can copy them without allocating.
class Shape {
 public:
  static constexpr int kMaxRank = 8;

  Shape() = default;
  Shape(std::initializer_list<int64_t> dims) : Shape(std::span(dims.begin(), dims.size())) {}
  explicit Shape(std::span<const int64_t> dims);

  [[nodiscard]] int rank() const { return rank_; }
  int64_t operator[](int axis) const { return dims_[axis]; }
  int64_t& operator[](int axis) { return dims_[axis]; }
  [[nodiscard]] int64_t back() const { return dims_[rank_ - 1]; }
  [[nodiscard]] const int64_t* begin() const { return dims_.data(); }
  [[nodiscard]] const int64_t* end() const { return dims_.data() + rank_; }
  void push_back(int64_t dim);

  // The product of the dimensions from `first_axis` on, which must be known. Throws on overflow.
  [[nodiscard]] int64_t elements(int first_axis = 0) const;
  // A scalar counts as one row of one element.
  [[nodiscard]] int64_t rows() const { return rank_ == 0 ? 1 : dims_[0]; }
  [[nodiscard]] int64_t row_size() const { return elements(1); }
  [[nodiscard]] Shape with_rows(int64_t rows) const;

  [[nodiscard]] bool is_static(int first_axis = 0) const {
    return rank_ >= first_axis &&
           std::all_of(begin() + first_axis, end(), [](int64_t dim) { return dim >= 0; });
  }
  [[nodiscard]] bool has_batch() const { return std::find(begin(), end(), kBatch) != end(); }

  bool operator==(const Shape& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }

 private:
  std::array<int64_t, kMaxRank> dims_{};
  int rank_ = 0;
};

std::string to_string(const Shape& shape);  // "[batch, ?, 16]"

enum class VarKind : uint8_t {
  kDense,
  kRagged,      // a list per sample: [batch, ?, ...]
  kSparseRows,  // some rows, by distinct id, of a whole that has this shape
  kTable,       // rows keyed by 64-bit id: [?, width], or [num_rows, width] if bounded
};

std::string_view to_string(VarKind kind);

struct Type {
  VarKind kind = VarKind::kDense;
  DType dtype = DType::kFloat32;
  Shape shape;

  bool operator==(const Type&) const = default;
};

inline Type dense(const Shape& shape, DType dtype = DType::kFloat32) {
  return {.kind = VarKind::kDense, .dtype = dtype, .shape = shape};
}

// Dense, of this dtype, and with one element, whatever its rank.
inline bool is_one_number(const Type& type, DType dtype = DType::kFloat32) {
  return type == dense(type.shape, dtype) && type.shape.is_static() && type.shape.elements() == 1;
}

std::string to_string(const Type& type);  // "float32[batch, 13]", "ragged int64[batch, ?]"

}  // namespace cleave
