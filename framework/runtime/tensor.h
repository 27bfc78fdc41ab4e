#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "framework/ir/type.h"
#include "framework/runtime/buffer.h"

namespace cleave {

template <typename T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, float>) {
    return DType::kFloat32;
  } else if constexpr (std::is_same_v<T, int64_t>) {
    return DType::kInt64;
  } else if constexpr (std::is_same_v<T, double>) {
    return DType::kFloat64;
  } else {
    static_assert(std::is_same_v<T, char>);
    return DType::kByte;
  }
}

// A row-major array that behaves as a value. Copies and views share memory until one is written.
// It may be on a GPU: then reading its elements fetches them, and writing them moves it to the
// host.
class Tensor {
 public:
  Tensor() = default;
  // The elements are not initialised.
  Tensor(DType dtype, const Shape& shape) { reset(dtype, shape); }
  // The buffer must have that many elements.
  Tensor(DType dtype, const Shape& shape, Buffer buffer)
      : buffer_(std::move(buffer)), size_(shape.elements()), shape_(shape), dtype_(dtype) {}

  template <typename T>
  static Tensor of(const Shape& shape, std::span<const T> elements) {
    Tensor tensor(dtype_of<T>(), shape);
    tensor.expect_size(elements.size());
    std::copy(elements.begin(), elements.end(), tensor.write<T>().begin());
    return tensor;
  }
  template <typename T>
  static Tensor of(const Shape& shape, std::initializer_list<T> elements) {
    return of(shape, std::span(elements.begin(), elements.size()));
  }
  template <typename T>
  static Tensor scalar(T value) {
    return of<T>({}, {value});
  }
  static Tensor of_bytes(std::string_view bytes) {
    return of<char>({static_cast<int64_t>(bytes.size())}, std::span(bytes));
  }

  [[nodiscard]] bool defined() const { return static_cast<bool>(buffer_); }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] int64_t rows() const { return shape_.rows(); }
  [[nodiscard]] int64_t row_size() const { return shape_.row_size(); }
  [[nodiscard]] const Buffer& buffer() const { return buffer_; }
  [[nodiscard]] size_t offset_bytes() const { return offset_bytes_; }

  // These throw if T is not the dtype.
  template <typename T>
  [[nodiscard]] std::span<const T> read() const {
    expect_dtype(dtype_of<T>());
    return {reinterpret_cast<const T*>(bytes().data()), static_cast<size_t>(size_)};
  }
  template <typename T>
  [[nodiscard]] T item() const {
    expect_size(1);
    return read<T>()[0];
  }
  // Keeps the elements, copying them first if they are shared.
  template <typename T>
  std::span<T> write() {
    expect_dtype(dtype_of<T>());
    return {reinterpret_cast<T*>(writable_bytes().data()), static_cast<size_t>(size_)};
  }
  // Takes a new shape, with elements that are not initialised.
  template <typename T>
  std::span<T> reset(const Shape& shape) {
    reset(dtype_of<T>(), shape);
    return write<T>();
  }
  void reset(DType dtype, const Shape& shape);

  [[nodiscard]] std::span<const std::byte> bytes() const;
  std::span<std::byte> writable_bytes();
  [[nodiscard]] std::string_view as_bytes_view() const {
    return {read<char>().data(), bytes().size()};
  }

  // Views, which copy nothing.
  [[nodiscard]] Tensor reshaped(const Shape& shape) const;
  [[nodiscard]] Tensor slice_rows(int64_t first, int64_t count) const;

 private:
  void expect_dtype(DType dtype) const;
  void expect_size(size_t size) const;

  Buffer buffer_;
  size_t offset_bytes_ = 0;
  int64_t size_ = 0;
  Shape shape_;
  DType dtype_ = DType::kFloat32;
};

// hash_bytes of its elements.
uint64_t hash_of(const Tensor& tensor, uint64_t seed = 0);

// Joins tensors of one dtype and row shape along their first axis.
Tensor concat_rows(std::span<const Tensor> parts);

}  // namespace cleave
