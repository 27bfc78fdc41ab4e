#include "engine/kvstore/key_source.h"

#include "engine/build/nn.h"
#include "framework/base/error.h"
#include "transpiler/pass.h"

namespace cleave {
namespace {

// The loss is never computed. It only gives the variable a gradient of the right type.
Program key_source(const std::string& key, const Variable& used,
                   const std::optional<optim::Optimizer>& optimizer) {
  optimizer.value_or(optim::Optimizer("replace", 1, {}, {}, {})).minimize(nn::sum(used));
  const Program& built = used.builder().program();
  const auto own_name = [&](const std::string& name) {
    if (name == kStepVar) return key + kStepVar;
    return built.var(name).attrs.flag("rate") ? rate_name(key) : name;
  };
  Program program = change_variables(built, [&](Var var) {
    var.name = own_name(var.name);
    return var;
  });
  program.attrs.set("counter", key + kStepVar);
  for (Op& op : program.block(kUpdateBlock).ops) {
    for (std::string& name : op.inputs) name = own_name(name);
    for (std::string& name : op.outputs) name = own_name(name);
    // A push of some rows changes no others.
    if (op.outputs[0] == key && !built.var(key).is_table()) op.attrs.set("lazy", true);
  }
  return program;
}

}  // namespace

std::string rate_name(const std::string& key) { return key + "@RATE"; }

Program array_source(const std::string& key, const Shape& shape,
                     const std::optional<optim::Optimizer>& optimizer) {
  return key_source(key, Builder().parameter(key, shape, {.init = 0.0}), optimizer);
}

Program table_source(const std::string& key, int64_t dim, const TableOptions& options, int64_t seed,
                     const std::optional<optim::Optimizer>& optimizer) {
  if (!options.trainable) fail("'{}' cannot be frozen: a key changes only if it is pushed to", key);
  Builder builder({.seed = seed});
  const Variable table = builder.table(key, dim, options);
  const Variable ids = builder.input(builder.new_name("", "ids"), {kBatch}, DType::kInt64);
  return key_source(key, nn::lookup(table, ids), optimizer);
}

}  // namespace cleave
