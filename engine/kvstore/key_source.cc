#include "engine/kvstore/key_source.h"

#include "engine/all_ops.h"
#include "engine/build/nn.h"
#include "framework/base/error.h"
#include "framework/ir/roles.h"
#include "framework/ir/structural_ops.h"

namespace cleave {
namespace {

// The loss is never computed. It only gives the variable a gradient of the right type.
Program with_optimizer(const Variable& used, const std::optional<optim::Optimizer>& optimizer) {
  optimizer.value_or(optim::Optimizer("replace", 1, {}, {}, {})).minimize(nn::sum(used));
  return used.builder().program();
}

}  // namespace

Program array_source(const std::string& key, const Shape& shape,
                     const std::optional<optim::Optimizer>& optimizer) {
  return with_optimizer(Builder().parameter(key, shape, {.init = 0.0}), optimizer);
}

Program table_source(const std::string& key, int64_t dim, const TableOptions& options, int64_t seed,
                     const std::optional<optim::Optimizer>& optimizer) {
  if (!options.trainable) fail("'{}' cannot be frozen: a key changes only if it is pushed to", key);
  Builder builder({.seed = seed});
  const Variable table = builder.table(key, dim, options);
  const Variable ids = builder.input(builder.new_name("", "ids"), {kBatch}, DType::kInt64);
  return with_optimizer(nn::lookup(table, ids), optimizer);
}

Program store_program(Attrs plan_attrs, int pserver) {
  Program program;
  program.attrs = std::move(plan_attrs);
  program.attrs.set("pserver", int64_t{pserver});
  const Attrs attrs{{"phases", Names()}, {"grad_to_block", Names()}, {"prefetch", Names()}};
  append_op(program, kServeBlock, {ops::kListenAndServe, {}, {}, attrs}, all_ops());
  return program;
}

}  // namespace cleave
