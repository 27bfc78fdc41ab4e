#include "engine/build/all_ops.h"

#include "engine/transpile.h"
#include "operators/operators.h"
#include "rpc/client/rpc_ops.h"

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

Plan transpile(Program program, const PlanOptions& options, const PassObserver& observer) {
  return {std::move(program), options, all_ops(), observer};
}

}  // namespace cleave
