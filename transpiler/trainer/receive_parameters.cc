#include <map>

#include "framework/ir/roles.h"
#include "framework/ir/structural_ops.h"
#include "transpiler/trainer/passes.h"

namespace cleave::trainer_passes {

Program receive_parameters(Program program, const Target& trainer) {
  Names received;
  program = change_variables(program, [&](Var var) {
    if (!var.persistent()) return var;
    received.push_back(var.name);
    Var copy{.name = var.name, .type = var.type};
    if (trainer->source.trains(var.name) && var.attrs.has("minimizes")) {
      copy.attrs.set("minimizes", var.attrs.get<std::string>("minimizes"));
    }
    return copy;
  });

  std::map<std::pair<int64_t, bool>, Names> names_by_pserver_and_frozen;
  std::vector<Op> joins;
  for (const std::string& name : received) {
    const Var& whole = trainer->source.var(name);
    if (whole.role == Role::kState) {
      names_by_pserver_and_frozen[{0, false}].push_back(name);
      continue;
    }
    const bool frozen = !trainer->source.trains(name);
    Names blocks;
    for (const Slice& slice : trainer->slices(name)) {
      names_by_pserver_and_frozen[{slice.pserver, frozen}].push_back(slice.name());
      if (slice.suffix.empty()) continue;
      blocks.push_back(slice.name());
      program.add_var({.name = slice.name(),
                       .type = dense(whole.type.shape.with_rows(slice.rows), whole.type.dtype)});
    }
    if (!blocks.empty()) joins.push_back({ops::kConcat, blocks, {name}, {{"axis", int64_t{0}}}});
  }

  const std::vector<Op> earlier = std::exchange(program.block(kPullBlock).ops, {});
  for (const auto& [key, names] : names_by_pserver_and_frozen) {
    Op recv{ops::kRecv, {}, names, {{"pserver", key.first}}};
    if (key.second) recv.attrs.set("frozen", true);
    trainer.append(program, kPullBlock, std::move(recv));
  }
  for (const Op& op : earlier) trainer.append(program, kPullBlock, op);
  for (const Op& op : joins) trainer.append(program, kPullBlock, op);
  return program;
}

}  // namespace cleave::trainer_passes
