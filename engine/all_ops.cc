#include "engine/all_ops.h"

#include "operators/operators.h"
#include "rpc/ops/rpc_ops.h"

namespace cleave {

const OpRegistry& all_ops() {
  static const OpRegistry registry = [] {
    OpRegistry ops;
    add_operators(ops);
    add_rpc_ops(ops);
    return ops;
  }();
  return registry;
}

}  // namespace cleave
