#include "framework/runtime/tensor.h"

#include "framework/base/error.h"
#include "framework/base/hash.h"

namespace cleave {

void Tensor::reset(DType dtype, const Shape& shape) {
  const int64_t size = shape.elements();
  const size_t bytes = size * size_of(dtype);
  if (!buffer_.unique() || buffer_.capacity() < bytes) buffer_ = Buffer(bytes);
  offset_bytes_ = 0;
  size_ = size;
  shape_ = shape;
  dtype_ = dtype;
}

std::span<const std::byte> Tensor::bytes() const {
  return {buffer_.data() + offset_bytes_, size_ * size_of(dtype_)};
}

std::span<std::byte> Tensor::writable_bytes() {
  const std::span<const std::byte> old = bytes();
  if (!buffer_.unique()) {
    Buffer own(old.size());
    std::copy_n(old.data(), old.size(), own.data());
    buffer_ = std::move(own);
    offset_bytes_ = 0;
  }
  return {buffer_.data() + offset_bytes_, old.size()};
}

Tensor Tensor::reshaped(const Shape& shape) const {
  expect_size(shape.elements());
  Tensor view = *this;
  view.shape_ = shape;
  return view;
}

Tensor Tensor::slice_rows(int64_t first, int64_t count) const {
  if (first < 0 || count < 0 || first > rows() - count || (shape_.rank() == 0 && count != 1)) {
    fail("{} rows from row {} are outside {}", count, first, to_string(shape_));
  }
  Tensor view = *this;
  view.shape_ = shape_.with_rows(count);
  view.size_ = count * row_size();
  view.offset_bytes_ += first * row_size() * size_of(dtype_);
  return view;
}

void Tensor::expect_dtype(DType dtype) const {
  if (dtype != dtype_) fail("expected {}, got {}", to_string(dtype), to_string(dtype_));
}

void Tensor::expect_size(size_t size) const {
  if (std::cmp_not_equal(size, size_)) {
    fail("expected {} elements, got {} of shape {}", size, size_, to_string(shape_));
  }
}

uint64_t hash_of(const Tensor& tensor, uint64_t seed) {
  const std::span<const std::byte> bytes = tensor.bytes();
  return hash_bytes({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, seed);
}

Tensor concat_rows(std::span<const Tensor> parts) {
  if (parts.empty()) fail("there is nothing to join");
  if (parts.size() == 1) return parts[0];
  const Shape row = parts[0].shape().with_rows(0);
  int64_t rows = 0;
  for (const Tensor& part : parts) {
    if (row.rank() == 0 || part.dtype() != parts[0].dtype() || part.shape().with_rows(0) != row) {
      fail("cannot join {} and {}", to_string(parts[0].shape()), to_string(part.shape()));
    }
    rows += part.rows();
  }
  Tensor whole(parts[0].dtype(), row.with_rows(rows));
  std::byte* next = whole.writable_bytes().data();
  for (const Tensor& part : parts)
    next = std::copy_n(part.bytes().data(), part.bytes().size(), next);
  return whole;
}

}  // namespace cleave
