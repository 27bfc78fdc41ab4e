#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "framework/base/error.h"
#include "framework/runtime/tensor.h"

namespace cleave {

// Row-major elements that someone else owns.
struct ArrayView {
  ArrayView(DType dtype, const Shape& shape, const void* elements)
      : type(dense(shape, dtype)),
        bytes(static_cast<const std::byte*>(elements), shape.elements() * size_of(dtype)) {}
  // NOLINTNEXTLINE(google-explicit-constructor): a tensor is an array.
  ArrayView(const Tensor& tensor)
      : ArrayView(tensor.dtype(), tensor.shape(), tensor.bytes().data()) {
    owner = std::make_shared<Buffer>(tensor.buffer());
  }

  Type type;
  std::span<const std::byte> bytes;
  // Keeps the elements alive, which saves a blocking allreduce from copying them. Any thread may
  // release it, even a little after the call has returned.
  std::shared_ptr<const void> owner;
};

inline void check_result_fits(const Type& result, std::span<const std::byte> out) {
  if (out.size() == result.shape.elements() * size_of(result.dtype)) return;
  fail("a result of {} does not fit {} bytes", to_string(result), out.size());
}

// A call of a KVStore that is under way. It takes effect whether or not anyone waits for it.
class Handle {
 public:
  // Waits, and writes the result. It can be called again.
  using Finish = std::function<void(std::span<std::byte> out)>;

  Handle(Finish finish, const Type& result) : finish_(std::move(finish)), type_(result) {}

  // That of a push has no elements.
  [[nodiscard]] const Type& type() const { return type_; }
  Tensor wait() const {
    Tensor result(type_.dtype, type_.shape);
    finish_(result.writable_bytes());
    return result;
  }
  void wait(std::span<std::byte> out) const {
    check_result_fits(type_, out);
    finish_(out);
  }

 private:
  Finish finish_;
  Type type_;
};

}  // namespace cleave
