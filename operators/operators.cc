#include "operators/operators.h"

#include "operators/structural/structural.h"
#include "operators/update/update.h"

namespace cleave {

// An op exists because its family is listed here; nothing registers itself.
void add_operators(OpRegistry& registry) {
  add_step_ops(registry);
  add_merging_ops(registry);
  add_routing_ops(registry);
  add_optimizer_ops(registry);
  add_schedule_ops(registry);
  add_clipping_ops(registry);
}

}  // namespace cleave
