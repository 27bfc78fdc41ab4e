#include "engine/all_ops.h"

#include "operators/operators.h"

namespace cleave {

const OpRegistry& all_ops() {
  static const OpRegistry registry = [] {
    OpRegistry ops;
    add_operators(ops);
    return ops;
  }();
  return registry;
}

}  // namespace cleave
