#include "operators/operators.h"

#include "operators/math/families.h"
#include "operators/structural/structural.h"
#include "operators/update/update.h"

namespace cleave {

// An op exists because its family is listed here; nothing registers itself.
void add_operators(OpRegistry& registry) {
  registry.add(math::unary_ops());
  registry.add(math::binary_ops());
  registry.add(math::reduction_ops());
  registry.add(math::layout_ops());
  registry.add(math::product_ops());
  registry.add(math::embedding_ops());
  registry.add(math::list_ops());
  registry.add(math::along_ops());
  registry.add(math::joining_ops());
  registry.add(math::softmax_ops());
  registry.add(math::source_ops());
  registry.add(math::metric_ops());
  registry.add(math::fused_ops());
  registry.add(math::whole_ops());
  registry.add(math::factored_ops());
  add_step_ops(registry);
  add_merging_ops(registry);
  add_routing_ops(registry);
  add_optimizer_ops(registry);
  add_schedule_ops(registry);
  add_clipping_ops(registry);
}

}  // namespace cleave
