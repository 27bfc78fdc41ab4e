#pragma once

#include <cstddef>
#include <memory>
#include <span>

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

// A call of a KVStore that is under way. It takes effect whether or not anyone waits for it.
class Handle {
 public:
  class Call {
   public:
    virtual ~Call() = default;
    // Waits, and writes the result. It can be called again.
    virtual void finish(std::span<std::byte> out) = 0;
  };

  Handle(std::shared_ptr<Call> call, const Type& result) : call_(std::move(call)), type_(result) {}

  // That of a push has no elements.
  [[nodiscard]] const Type& type() const { return type_; }
  Tensor wait() const;
  void wait(std::span<std::byte> out) const;

 private:
  std::shared_ptr<Call> call_;
  Type type_;
};

}  // namespace cleave
