#pragma once

#include <memory>

namespace cleave {

template <auto Free>
struct FreedBy {
  void operator()(auto* object) const { Free(object); }
};

// An object of a C library, with the function that frees it.
template <typename Object, auto Free>
using Owned = std::unique_ptr<Object, FreedBy<Free>>;

}  // namespace cleave
