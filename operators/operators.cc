#include "operators/operators.h"

#include "operators/structural/structural.h"

namespace cleave {

// An op exists because its family is listed here; nothing registers itself.
void add_operators(OpRegistry& registry) {
  add_step_ops(registry);
  add_merging_ops(registry);
  add_routing_ops(registry);
}

}  // namespace cleave
