#include "engine/kvstore/handle.h"

#include "framework/base/error.h"

namespace cleave {

Tensor Handle::wait() const {
  Tensor result(type_.dtype, type_.shape);
  call_->finish(result.writable_bytes());
  return result;
}

void Handle::wait(std::span<std::byte> out) const {
  if (out.size() != type_.shape.elements() * size_of(type_.dtype)) {
    fail("a result of {} does not fit {} bytes", to_string(type_), out.size());
  }
  call_->finish(out);
}

}  // namespace cleave
