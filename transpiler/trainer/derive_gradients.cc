#include <map>

#include "framework/ir/autodiff.h"
#include "framework/ir/roles.h"
#include "framework/ir/structural_ops.h"
#include "transpiler/trainer/passes.h"

namespace cleave::trainer_passes {

Program derive_gradients(Program program, const Target& trainer) {
  const auto append = [&](Op op) { trainer.append(program, kComputeBlock, std::move(op)); };
  std::vector<Objective> objectives;
  std::map<std::string, Names> rows_by_table;
  for (const Var& var : program.vars()) {
    if (var.role != Role::kTemporary || !var.attrs.has("minimizes")) continue;
    add_target(objectives, var.attrs.get<std::string>("minimizes"), var.name);
    if (var.attrs.has(kRowsOf)) rows_by_table[var.attrs.get<Names>(kRowsOf)[0]].push_back(var.name);
  }
  const std::vector<Op> forward = program.ops(kComputeBlock);
  append_backward(program, forward, objectives, kComputeBlock, *trainer->registry);

  for (const auto& [table, all_rows] : rows_by_table) {
    const Shape& shape = trainer->source.var(table).type.shape;
    Names parts;
    for (const std::string& rows : all_rows) {
      parts.push_back(all_rows.size() == 1 ? grad_name(table) : grad_name(rows) + ".sparse");
      append({ops::kAsSparse,
              {program.var(rows).attrs.get<Names>(kRowsOf)[1], grad_name(rows)},
              {parts.back()},
              {{"shape", Ints(shape.begin(), shape.end())}}});
    }
    if (parts.size() > 1) append({ops::kSum, parts, {grad_name(table)}});
  }

  Op check{ops::kCheckFinite, {kWeightVar}};
  for (const std::string& name : trainer->updates.trained) check.inputs.push_back(grad_name(name));
  if (std::ranges::any_of(trainer->source.vars(), &Var::is_float16))
    check.attrs.set("float16", true);
  append(std::move(check));
  for (const Objective& objective : objectives) {
    for (const std::string& target : objective.targets) {
      program.var_attrs(target).erase("minimizes");
      program.var_attrs(target).erase(kRowsOf);
    }
  }
  return program;
}

}  // namespace cleave::trainer_passes
